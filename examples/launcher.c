/* A small mpirun. It loads rollcall at run time, and starts N ranks on this machine, spread over
 * one node or several.
 *
 *   cc launcher.c -o launcher $(pkg-config --cflags rollcall) -ldl
 *   ./launcher [--nodes K] N PROGRAM [ARGUMENT...]
 *
 * On a cluster, each node would be made on its own machine, from the hub's contact string.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <rollcall.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define FUNCTIONS(F)                                                                                  \
    F(error_message) F(config_new) F(config_set) F(config_free) F(event_free) F(hub_new) F(hub_contact) \
    F(hub_descriptor) F(hub_next_event) F(hub_end) F(hub_finish) F(hub_free) F(node_new) F(node_ranks)  \
    F(node_prepare_rank) F(node_become_rank) F(node_rank_started) F(node_rank_exited) F(node_free)
#define DECLARE(name) __typeof__(rollcall_##name) *name;
#define LOAD(name) \
    if (!(*(void **)&rollcall.name = dlsym(library, "rollcall_" #name))) fail(dlerror());

static struct {
    FUNCTIONS(DECLARE)
} rollcall;

static struct rank {
    rollcall_node *node;
    pid_t pid; /* 0 unless it runs */
} *ranks;
static uint32_t size, running, node_count = 1;
static int status, ended;

static void kill_ranks(void) {
    for (uint32_t rank = 0; ranks && rank < size; rank++)
        if (ranks[rank].pid > 0)
            kill(ranks[rank].pid, SIGKILL);
}

static void fail(const char *reason) {
    fprintf(stderr, "launcher: %s\n", reason);
    kill_ranks();
    exit(1);
}

static void check(int error) {
    if (error != ROLLCALL_OK)
        fail(rollcall.error_message());
}

static void load(void) {
    /* A build directory has only the second name. */
    void *library = dlopen("librollcall.so.0", RTLD_NOW);
    if (!library && !(library = dlopen("librollcall.so", RTLD_NOW)))
        fail(dlerror());
    FUNCTIONS(LOAD)
}

static void start_ranks(rollcall_node *node, char **command, const sigset_t *signal_mask) {
    const uint32_t *local;
    size_t count;
    check(rollcall.node_ranks(node, &local, &count));
    for (size_t i = 0; i < count; i++) {
        check(rollcall.node_prepare_rank(node, local[i], environ));
        pid_t pid = fork();
        if (pid < 0)
            fail("cannot fork");
        if (pid == 0) {
            sigprocmask(SIG_SETMASK, signal_mask, NULL);
            if (rollcall.node_become_rank(node, local[i]) == ROLLCALL_OK) {
                /* Open MPI 4 names its shared memory by machine, so nodes that share one must keep it apart. */
                if (node_count > 1 && getenv("PMIX_SERVER_TMPDIR"))
                    setenv("OMPI_MCA_btl_vader_backing_directory", getenv("PMIX_SERVER_TMPDIR"), 0);
                execvp(command[0], command);
            }
            perror(command[0]);
            _exit(127);
        }
        ranks[local[i]] = (struct rank){node, pid};
        running++;
        check(rollcall.node_rank_started(node, local[i], pid));
    }
}

static void reap_ranks(void) {
    int how;
    for (pid_t pid; (pid = waitpid(-1, &how, WNOHANG)) > 0;)
        for (uint32_t rank = 0; rank < size; rank++) {
            if (ranks[rank].pid != pid)
                continue;
            ranks[rank].pid = 0;
            running--;
            if (!ended && !status)
                status = WIFEXITED(how) ? WEXITSTATUS(how) : 128 + WTERMSIG(how);
            check(rollcall.node_rank_exited(ranks[rank].node, rank, how));
        }
}

/* The nodes share this process with the hub, so their own events would add nothing. */
static void take_events(rollcall_hub *hub) {
    rollcall_event *event;
    int error;
    while ((error = rollcall.hub_next_event(hub, 0, &event)) == ROLLCALL_OK) {
        if (event->kind == ROLLCALL_EVENT_STDOUT || event->kind == ROLLCALL_EVENT_STDERR)
            fwrite(event->text, 1, event->length, event->kind == ROLLCALL_EVENT_STDOUT ? stdout : stderr);
        else if (event->length > 0)
            fprintf(stderr, "launcher: %s\n", event->text);
        if (event->kind == ROLLCALL_EVENT_END) {
            ended = 1;
            status = event->status;
            kill_ranks();
        }
        rollcall.event_free(event); /* This also refuses a spawn. */
    }
    if (error != ROLLCALL_TIMEOUT)
        check(error);
}

static uint32_t number(const char *text) {
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > 4096)
        fail("N and K are numbers from 1 to 4096");
    return (uint32_t)value;
}

int main(int argc, char **argv) {
    if (argc > 2 && strcmp(argv[1], "--nodes") == 0) {
        node_count = number(argv[2]);
        argc -= 2, argv += 2;
    }
    if (argc < 3)
        fail("usage: launcher [--nodes K] N PROGRAM [ARGUMENT...]");
    size = number(argv[1]);
    ranks = calloc(size, sizeof *ranks);
    rollcall_node **nodes = calloc(node_count, sizeof *nodes);
    if (!ranks || !nodes)
        fail("out of memory");
    load();

    sigset_t signals, usual_mask;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &usual_mask);
    struct pollfd sources[2] = {{signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK), POLLIN, 0}, {-1, POLLIN, 0}};

    char name[32], hosts[256] = "";
    snprintf(name, sizeof name, "launcher.%d", (int)getpid());
    if (node_count == 1)
        gethostname(hosts, sizeof hosts - 1);
    else
        snprintf(hosts, sizeof hosts, "node[1-%u]", node_count);

    rollcall_config *config;
    rollcall_hub *hub;
    const char *contact;
    rollcall_layout layout = {.hosts = hosts, .size = size};
    check(rollcall.config_new(&config));
    check(rollcall.config_set(config, "interfaces", "lo"));
    check(rollcall.config_set(config, "kill_on_bad_exit", "yes"));
    check(rollcall.hub_new(config, name, &layout, &hub));
    check(rollcall.hub_contact(hub, &contact));
    check(rollcall.hub_descriptor(hub, &sources[1].fd));
    for (uint32_t index = 0; index < node_count; index++)
        check(rollcall.node_new(config, contact, index, &nodes[index]));
    rollcall.config_free(config);
    for (uint32_t index = 0; index < node_count; index++)
        start_ranks(nodes[index], argv + 2, &usual_mask);

    while (running > 0) {
        struct signalfd_siginfo caught;
        poll(sources, 2, -1);
        while (read(sources[0].fd, &caught, sizeof caught) > 0)
            if (caught.ssi_signo != SIGCHLD)
                check(rollcall.hub_end(hub, 128 + (int)caught.ssi_signo, "interrupted"));
        take_events(hub);
        reap_ranks();
    }

    for (uint32_t index = 0; index < node_count; index++)
        rollcall.node_free(nodes[index]);
    check(rollcall.hub_finish(hub, 5000));
    take_events(hub);
    rollcall.hub_free(hub);
    free(nodes);
    free(ranks);
    return status;
}
