/* rollcall: job start-up for MPI. Generated from src/ffi by `cargo build --features generate`.
 *
 * These rules hold for every function:
 * - It returns ROLLCALL_OK or an error number, and rollcall_error_message() then names the cause.
 *   Outputs come last, and are written only on success.
 * - A pointer may be NULL only where that is said. Every _free function accepts NULL.
 * - Arguments are copied. An object or event that you are given is yours to _free.
 * - A hub, node or peer may be used from several threads at once, until it is freed.
 * - It blocks only where that is said, or where it takes a timeout. Timeouts are in milliseconds:
 *   0 never waits, and ROLLCALL_FOREVER has no limit.
 */

#ifndef ROLLCALL_H
#define ROLLCALL_H

#include <stddef.h>
#include <stdint.h>

// Success.
#define ROLLCALL_OK 0

// An argument, a setting or a request is malformed.
#define ROLLCALL_INVALID 1

// The timeout passed. The call can be made again.
#define ROLLCALL_TIMEOUT 2

// The receiver has not yet taken what was sent before.
#define ROLLCALL_WOULD_BLOCK 3

// No such key, name or namespace.
#define ROLLCALL_NOT_FOUND 4

// The hub cannot be reached, or refused us.
#define ROLLCALL_UNREACHABLE 5

// The job was ended.
#define ROLLCALL_ENDED 6

// A limit of rollcall's or of the system was reached.
#define ROLLCALL_EXHAUSTED 7

// A system call failed.
#define ROLLCALL_SYSTEM 8

// The request is understood, but not served.
#define ROLLCALL_UNSUPPORTED 9

// A fault in rollcall itself.
#define ROLLCALL_INTERNAL 10

// The name is already published.
#define ROLLCALL_EXISTS 11

// A rank that the call needs is gone.
#define ROLLCALL_GONE 12

// From a hub: show `text` to the user, as one line.
#define ROLLCALL_EVENT_MESSAGE 1

// From a hub: write `text` to stdout as it is.
#define ROLLCALL_EVENT_STDOUT 2

// From a hub: write `text` to stderr as it is.
#define ROLLCALL_EVENT_STDERR 3

// The job was ended: show `text` unless it is empty, kill the ranks, and exit with `status`, which may
// be 0. A node's text is empty unless it has lost its hub, so the user sees the reason once. From the
// node of a spawn, it is about that node's ranks only: the hub's event says if the whole job ends.
#define ROLLCALL_EVENT_END 4

// From a hub: a rank asks for `programs` to be started. Accept or refuse; freeing the event refuses.
#define ROLLCALL_EVENT_SPAWN 5

// From a node: all its ranks have exited. From a hub: all nodes have finished or are lost.
#define ROLLCALL_EVENT_FINISHED 6

// From a hub: the spawn numbered `spawn` has failed, and the job goes on. Kill what is left of its
// ranks, and count `status` in place of theirs. It is 0 if the parent was given an error.
#define ROLLCALL_EVENT_SPAWN_ENDED 7

// As a timeout: no limit. Any negative number means the same.
#define ROLLCALL_FOREVER -1

// Settings. A hub, node or peer takes a copy when it is made. Only one thread may use a config while
// it is being changed.
typedef struct rollcall_config rollcall_config;

// The meeting point of a job's nodes. A launcher makes one for each job.
typedef struct rollcall_hub rollcall_hub;

// Serves PMIx, PMI-1 and PMI-2 to the ranks of one job on one machine.
typedef struct rollcall_node rollcall_node;

// One process of a job, with its own links to the others.
typedef struct rollcall_peer rollcall_peer;

// Takes one line of the log, without a newline. Levels run from 1 (error) to 5 (trace). It is called
// on any thread, and must not call rollcall.
typedef void (*rollcall_log_callback)(void *context, int level, const char *line);

// One program of a spawn. Only the library makes one, so later versions may add fields.
typedef struct {
  // The number of ranks.
  uint32_t ranks;
  // The executable and its arguments, up to a NULL.
  char *const *command;
  // NAME=value strings up to a NULL, for rollcall_node_prepare_spawned_rank. If the spawn names an
  // installation prefix, they include this process's PATH and LD_LIBRARY_PATH with that put first.
  char *const *environment;
  // The working directory, or NULL.
  const char *directory;
  // The names of the hosts that it may run on, up to a NULL; any host if there is none.
  char *const *hosts;
} rollcall_program;

// An event. Only the library makes one, so later versions may add fields. Ignore unknown kinds.
typedef struct {
  // One of ROLLCALL_EVENT_.
  int kind;
  // The exit status of the job, or of the spawn that ended.
  int status;
  // Never NULL, and always followed by a zero byte.
  const char *text;
  // The length of `text`. Output may hold zero bytes of its own.
  size_t length;
  // The number of `programs`.
  size_t program_count;
  // What to spawn, in rank order.
  const rollcall_program *const *programs;
  // A spawn's number, the same in its ROLLCALL_EVENT_SPAWN and its ROLLCALL_EVENT_SPAWN_ENDED.
  uint64_t spawn;
} rollcall_event;

// Which rank runs on which node. Start from all zeros, and set what you need.
typedef struct {
  // 0. Its bits will announce fields that later versions add at the end.
  uint64_t field_mask;
  // The nodes, numbered from 0 in this order: "a,b" or "n[1-16]". A name may repeat.
  const char *hosts;
  // The number of ranks. Every node needs at least one.
  uint32_t size;
  // The node of each rank, or NULL for blocks that are as even as possible.
  const uint32_t *placement;
  // The number of programs, or 0 for one.
  uint32_t program_count;
  // The number of ranks of each program, in rank order.
  const uint32_t *program_sizes;
  // How many ranks the job's slots hold, spawned ones included; 0 for `size`.
  uint32_t universe;
} rollcall_layout;

// A value or a message. Only the library makes one.
typedef struct {
  // The bytes, in the buffer that they arrived in. They may have any alignment.
  const void *data;
  // How many there are.
  size_t length;
  // The rank that sent or put them.
  uint32_t rank;
  // The sender's tag; 0 for a value.
  uint32_t tag;
} rollcall_message;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "1.2.3". The string is static.
const char *rollcall_version(void);

// Makes a config from the defaults and this process's ROLLCALL_ variables.
int rollcall_config_new(rollcall_config **config);

// Changes a setting, such as "transport" to "ucx". An empty value means the default.
int rollcall_config_set(rollcall_config *config, const char *name, const char *value);

// Sends the log to a callback instead of stderr. The setting "log" says what is logged. `context` may
// be NULL, and must outlive all objects that are made from this config.
int rollcall_config_set_log(rollcall_config *config, rollcall_log_callback callback, void *context);

// Names the job's user, for a launcher that runs as root. Only that uid may connect to a node, and
// the job's files are made and removed with its rights. The default is the effective uid.
int rollcall_config_set_user(rollcall_config *config, uint32_t uid);

// Frees a config. What was made from it lives on.
void rollcall_config_free(rollcall_config *config);

// Why this thread's last failed call failed, in one line. It is never NULL, and is valid until the
// thread's next call fails.
const char *rollcall_error_message(void);

// How the ranks of `programs[program]` are to be dealt to hosts, in the words of mpirun's --map-by, such
// as "ppr:1:node"; or "" if the spawn does not say. The string lives as long as the event. If you accept
// a spawn without having asked for a mapping that it has, the user is told that it is ignored.
int rollcall_event_mapping(rollcall_event *event, size_t program, const char **mapping);

// Accepts a spawn. `layout` places the ranks of all its programs; its own programs and universe are
// ignored. Make a new node with `contact` for each host of the layout, and start the ranks as for a
// job. `contact` lives as long as the event.
int rollcall_event_accept_spawn(rollcall_event *event, const rollcall_layout *layout, const char **contact);

// Refuses a spawn, or takes back its acceptance if its ranks cannot be started. The rank's call fails,
// and the reason comes back as a message for the user.
int rollcall_event_refuse_spawn(rollcall_event *event, const char *reason);

// Frees an event, and all that it points to. It may outlive its hub or node.
void rollcall_event_free(rollcall_event *event);

// Starts a hub. `name` is the job's PMIx namespace: letters, digits and "-_.@". It should differ from
// that of any other job on the same hosts.
int rollcall_hub_new(const rollcall_config *config,
                     const char *name,
                     const rollcall_layout *layout,
                     rollcall_hub **hub);

// The string that nodes and peers join with. It lives as long as the hub. It holds the job's secret,
// so keep it off command lines and out of logs.
int rollcall_hub_contact(const rollcall_hub *hub, const char **contact);

// Waits for the hub's next event. ROLLCALL_TIMEOUT means that there was none, or that the hub was
// woken. After any other error, end the job.
int rollcall_hub_next_event(const rollcall_hub *hub, int timeout_ms, rollcall_event **event);

// Makes a waiting rollcall_hub_next_event return, or else the next one.
int rollcall_hub_wake(const rollcall_hub *hub);

// A descriptor to poll. When it is readable, take events with a timeout of 0 until there is none.
// It stays the hub's: do not read or close it.
int rollcall_hub_descriptor(const rollcall_hub *hub, int *descriptor);

// Ends the job for a reason of the launcher's own. The hub and its nodes get ROLLCALL_EVENT_END,
// unless they have had it.
int rollcall_hub_end(const rollcall_hub *hub, int status, const char *message);

// Waits for the nodes to finish, and gives up on the rest after the timeout. Afterwards, take events
// with a timeout of 0 for the last messages and the report.
int rollcall_hub_finish(const rollcall_hub *hub, int timeout_ms);

// Stops and frees a hub. Nodes that still run lose it, and end.
void rollcall_hub_free(rollcall_hub *hub);

// Starts node number `index` of the layout. It blocks until the hub has answered, so a hub in this
// process needs the setting "thread" left on, or another thread that waits on it.
int rollcall_node_new(const rollcall_config *config,
                      const char *contact,
                      uint32_t index,
                      rollcall_node **node);

// The ranks that this node is to start, ascending. The array lives as long as the node.
int rollcall_node_ranks(const rollcall_node *node, const uint32_t **ranks, size_t *count);

// Before fork, once for each rank: builds the rank's whole environment. `inherited` is the job's own,
// such as `environ`, or NULL for none; the variables of an outer launcher are dropped from it.
int rollcall_node_prepare_rank(const rollcall_node *node, uint32_t rank, char *const *inherited);

// The same for a rank of a spawn. `requested` is its program's `environment`, or NULL. Those variables
// replace inherited ones, and are kept even if they look like an outer launcher's.
int rollcall_node_prepare_spawned_rank(const rollcall_node *node,
                                       uint32_t rank,
                                       char *const *inherited,
                                       char *const *requested);

// In the child of a fork (not of a vfork): makes the prepared environment this process's own, and lets
// the rank's PMI socket survive exec. Call execv or execvp next. On success it takes no lock and
// allocates nothing.
int rollcall_node_become_rank(const rollcall_node *node, uint32_t rank);

// Instead of rollcall_node_become_rank, for posix_spawn: the prepared environment, which lives as long
// as the node, and a close-on-exec descriptor that the rank must inherit under the same number. The
// descriptor is -1 if the setting "pmi" is "port". This call too takes no lock and allocates nothing.
int rollcall_node_environment(const rollcall_node *node,
                              uint32_t rank,
                              char *const **environment,
                              int *descriptor);

// In the parent, once the child exists and is bound to its CPUs. The node reads that binding, and
// closes its copy of the rank's PMI socket. Ranks wait up to a second for all of these calls.
int rollcall_node_rank_started(const rollcall_node *node, uint32_t rank, int32_t pid);

// Says that a rank's process has ended. `wait_status` is as waitpid gave it. Call it for every rank,
// promptly: this is how a job learns that it waits in vain.
int rollcall_node_rank_exited(const rollcall_node *node, uint32_t rank, int wait_status);

// Waits for the node's next event, as rollcall_hub_next_event does for a hub.
int rollcall_node_next_event(const rollcall_node *node, int timeout_ms, rollcall_event **event);

// Makes a waiting rollcall_node_next_event return, or else the next one.
int rollcall_node_wake(const rollcall_node *node);

// A descriptor to poll, as rollcall_hub_descriptor gives for a hub.
int rollcall_node_descriptor(const rollcall_node *node, int *descriptor);

// Counts any remaining ranks as exited, leaves the hub and removes the job's files. It blocks
// for 5 seconds at most. No other thread may be waiting on the node.
int rollcall_node_finish(const rollcall_node *node);

// Finishes a node, if that has not been done, and frees it. It kills no process.
void rollcall_node_free(rollcall_node *node);

// Joins a job whose layout has one node for each rank, with rank r on node r. It blocks until the hub
// has answered.
int rollcall_peer_join(const rollcall_config *config,
                       const char *contact,
                       uint32_t rank,
                       rollcall_peer **peer);

// Joins the job that started this process: by ROLLCALL_CONTACT and ROLLCALL_RANK, or else over PMI,
// as under `rollcall run`, srun and Hydra. With neither, it makes a job of one. It blocks.
int rollcall_peer_join_from_environment(const rollcall_config *config, rollcall_peer **peer);

// This peer's rank.
int rollcall_peer_rank(const rollcall_peer *peer, uint32_t *rank);

// The number of ranks in the job.
int rollcall_peer_size(const rollcall_peer *peer, uint32_t *size);

// The path that now carries data to a rank: "ucx", "tcp", "relay", or "none". The string is static.
int rollcall_peer_path(const rollcall_peer *peer, uint32_t rank, const char **path);

// Stores a value under a key of this rank's, for others to get. A key has at most 511 bytes, and a
// value 256 MiB. `value` may be NULL if `length` is 0.
int rollcall_peer_put(const rollcall_peer *peer, const char *key, const void *value, size_t length);

// Waits until every rank has called it. Values that were put before it can then be got; if `collect`
// is not 0, they travel with the fence, and otherwise on demand. After ROLLCALL_TIMEOUT the fence is
// still open: call again to go on waiting.
int rollcall_peer_fence(const rollcall_peer *peer, int collect, int timeout_ms);

// Gets a rank's value. It waits for that rank's first put, and then 2 seconds for the key before it
// gives ROLLCALL_NOT_FOUND.
int rollcall_peer_get(const rollcall_peer *peer,
                      uint32_t rank,
                      const char *key,
                      int timeout_ms,
                      rollcall_message **value);

// Sends up to 256 MiB to a rank. Messages from one rank to another arrive once, and in order. It waits
// only while the receiver is behind; after ROLLCALL_WOULD_BLOCK nothing was sent. `data` may be NULL if `length` is 0.
int rollcall_peer_send(const rollcall_peer *peer,
                       uint32_t rank,
                       uint32_t tag,
                       const void *data,
                       size_t length,
                       int timeout_ms);

// Takes the next message, from any rank and with any tag.
int rollcall_peer_receive(const rollcall_peer *peer, int timeout_ms, rollcall_message **message);

// A descriptor to poll. When it is readable, repeat what you are waiting for with a timeout of 0. It
// stays the peer's: do not read or close it.
int rollcall_peer_descriptor(const rollcall_peer *peer, int *descriptor);

// Ends the whole job with this status and message. It returns, and does not exit the process.
int rollcall_peer_abort(const rollcall_peer *peer, int status, const char *message);

// Leaves the job in good order. It blocks until what was sent has been handed over.
int rollcall_peer_leave(const rollcall_peer *peer);

// Frees a peer. One that has not left counts as having died.
void rollcall_peer_free(rollcall_peer *peer);

// Frees a value or a message. It may outlive its peer.
void rollcall_message_free(rollcall_message *message);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ROLLCALL_H */
