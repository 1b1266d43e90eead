/* A launcher starts ranks by fork and by posix_spawn, and learns how their job ends.
 * The ranks are this program again, with an argument. */
#include "check.h"

#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

static char *self;

static int is(const char *variable, const char *value) { return getenv(variable) && !strcmp(getenv(variable), value); }

static int be_a_rank(void) {
    CHECK(is("KEPT", "a=b") && is("MPIR_CVAR_PMI_VERSION", "mine") && is("PMI_SIZE", "3"));
    CHECK(getenv("PMIX_NAMESPACE") && !is("PMIX_NAMESPACE", "outer") && !getenv("PMIX_SERVER_URI99"));
    rollcall_config *config = new_config();
    rollcall_peer *peer;
    rollcall_message *value;
    uint32_t rank;
    OK(rollcall_peer_join_from_environment(config, &peer));
    OK(rollcall_peer_rank(peer, &rank));
    OK(rollcall_peer_put(peer, "rank", &rank, sizeof rank));
    OK(rollcall_peer_fence(peer, 1, PATIENCE));
    uint32_t next = (rank + 1) % 3;
    OK(rollcall_peer_get(peer, next, "rank", PATIENCE, &value));
    expect(value, next, 0, &next, sizeof next);
    OK(rollcall_peer_leave(peer));
    rollcall_peer_free(peer);
    rollcall_config_free(config);
    return 0;
}

static pid_t start(const rollcall_node *node, uint32_t rank, int by_fork) {
    char *command[] = {self, "rank", NULL};
    pid_t pid;
    OK(rollcall_node_prepare_rank(node, rank, environ));
    if (by_fork && (pid = fork()) == 0) {
        OK(rollcall_node_become_rank(node, rank));
        CHECK(execv(self, command) == 0);
    } else if (!by_fork) {
        posix_spawn_file_actions_t actions;
        char *const *environment;
        int descriptor;
        OK(rollcall_node_environment(node, rank, &environment, &descriptor));
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, descriptor, descriptor);
        CHECK(posix_spawn(&pid, self, &actions, NULL, command, environment) == 0);
        posix_spawn_file_actions_destroy(&actions);
    }
    OK(rollcall_node_rank_started(node, rank, pid));
    return pid;
}

static int reap(const rollcall_node *node, uint32_t rank, pid_t pid) {
    int status;
    CHECK(waitpid(pid, &status, 0) == pid);
    OK(rollcall_node_rank_exited(node, rank, status));
    return status;
}

static rollcall_event *node_event(const rollcall_node *node, int kind) {
    rollcall_event *event;
    int descriptor, error;
    OK(rollcall_node_descriptor(node, &descriptor));
    while ((error = rollcall_node_next_event(node, 0, &event)) == ROLLCALL_TIMEOUT)
        await_readable(descriptor);
    OK(error);
    CHECK(event->kind == kind);
    return event;
}

static void count_line(void *count, int level, const char *line) {
    CHECK(level >= 1 && level <= 4 && !strchr(line, '\n') && !strstr(line, "rollcall1/"));
    __sync_fetch_and_add((int *)count, 1);
}

static void a_job_runs(void) {
    const uint32_t placement[] = {0, 1, 0}, programs[] = {1, 2}, *ranks;
    rollcall_layout layout = {.hosts = "a,b", .size = 3, .placement = placement, .program_count = 2, .program_sizes = programs};
    rollcall_config *config = new_config();
    rollcall_hub *hub;
    rollcall_event *event;
    size_t count;
    pid_t pids[3];
    int lines = 0;
    OK(rollcall_config_set(config, "report", "yes"));
    OK(rollcall_config_set(config, "log", "debug"));
    OK(rollcall_config_set_log(config, count_line, &lines));
    OK(rollcall_config_set_user(config, geteuid()));
    OK(rollcall_hub_new(config, "launch", &layout, &hub));
    rollcall_node *nodes[] = {new_node(config, contact_of(hub), 0), new_node(config, contact_of(hub), 1)};
    rollcall_config_free(config);
    OK(rollcall_node_ranks(nodes[0], &ranks, &count));
    CHECK(count == 2 && ranks[0] == 0 && ranks[1] == 2);

    OK(rollcall_hub_wake(hub));
    CHECK(rollcall_hub_next_event(hub, ROLLCALL_FOREVER, &event) == ROLLCALL_TIMEOUT);
    OK(rollcall_node_wake(nodes[0]));
    CHECK(rollcall_node_next_event(nodes[0], ROLLCALL_FOREVER, &event) == ROLLCALL_TIMEOUT);

    for (uint32_t rank = 0; rank < 3; rank++)
        pids[rank] = start(nodes[placement[rank]], rank, rank != 1);
    for (uint32_t rank = 0; rank < 3; rank++)
        CHECK(reap(nodes[placement[rank]], rank, pids[rank]) == 0);
    for (int index = 0; index < 2; index++) {
        rollcall_event_free(node_event(nodes[index], ROLLCALL_EVENT_FINISHED));
        OK(rollcall_node_finish(nodes[index]));
        rollcall_node_free(nodes[index]);
    }
    OK(rollcall_hub_finish(hub, ROLLCALL_FOREVER));
    event = hub_event(hub, ROLLCALL_EVENT_STDERR);
    CHECK(strstr(event->text, "links:"));
    rollcall_event_free(event);
    rollcall_hub_free(hub);
    CHECK(lines > 0);
}

static void a_dead_rank_is_named(const rollcall_config *config) {
    rollcall_hub *hub = new_hub(config, "a,b", 3);
    rollcall_node *nodes[] = {new_node(config, contact_of(hub), 0), new_node(config, contact_of(hub), 1)};
    pid_t pids[] = {start(nodes[0], 0, 1), start(nodes[0], 1, 1)};
    OK(rollcall_node_rank_exited(nodes[1], 2, W_EXITCODE(3, 0)));

    rollcall_event *at_hub = hub_event(hub, ROLLCALL_EVENT_END), *at_node = node_event(nodes[0], ROLLCALL_EVENT_END);
    CHECK(at_hub->status == 3 && strstr(at_hub->text, "rank 2 on b"));
    CHECK(at_node->status == 3 && at_node->length == 0);
    FAILS(rollcall_event_refuse_spawn(at_hub, "no"), ROLLCALL_INVALID, "not a spawn");
    rollcall_event_free(at_hub);
    rollcall_event_free(at_node);
    for (uint32_t rank = 0; rank < 2; rank++) {
        kill(pids[rank], SIGKILL);
        reap(nodes[0], rank, pids[rank]);
    }
    rollcall_node_free(nodes[0]);
    rollcall_node_free(nodes[1]);
    rollcall_hub_free(hub);
}

static void the_launcher_ends_a_job(const rollcall_config *config) {
    rollcall_hub *hub = new_hub(config, "a", 1);
    OK(rollcall_hub_end(hub, 9, "time is up"));
    rollcall_event *end = hub_event(hub, ROLLCALL_EVENT_END);
    CHECK(end->status == 9 && strcmp(end->text, "time is up") == 0);
    rollcall_event_free(end);
    rollcall_hub_free(hub);
}

static void a_node_tells_of_a_lost_hub(const rollcall_config *config) {
    rollcall_hub *hub = new_hub(config, "a", 1);
    rollcall_node *node = new_node(config, contact_of(hub), 0);
    int socket = play_rank(node, 0);
    greet(socket);
    rollcall_hub_free(hub);
    rollcall_event *end = node_event(node, ROLLCALL_EVENT_END);
    CHECK(end->status != 0 && end->length > 0);
    rollcall_event_free(end);
    close(socket);
    rollcall_node_free(node);
}

int main(int argc, char **argv) {
    if (argc > 1)
        return be_a_rank();
    self = argv[0];
    setenv("KEPT", "a=b", 1);
    setenv("MPIR_CVAR_PMI_VERSION", "mine", 1);
    setenv("PMI_SIZE", "99", 1);
    setenv("PMIX_NAMESPACE", "outer", 1);
    setenv("PMIX_SERVER_URI99", "outer", 1);

    rollcall_config *config = new_config();
    a_job_runs();
    a_dead_rank_is_named(config);
    the_launcher_ends_a_job(config);
    a_node_tells_of_a_lost_hub(config);
    rollcall_config_free(config);
    return 0;
}
