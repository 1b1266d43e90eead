/* One process hosts many jobs, side by side and one after another. A failure ends its own job alone,
 * and nothing is left behind. The argument is the number of start and stop cycles. */
#include "check.h"

#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>

enum { JOBS = 16, WARM_UP = 6 };
enum ending { SUCCESS, ABORT, EARLY_EXIT, ENDINGS };

static rollcall_config *config;
static pthread_barrier_t started, failed;

static void exchange(rollcall_peer *const *peers) {
    rollcall_message *message;
    OK(rollcall_peer_put(peers[1], "key", "value", 5));
    fence_all(peers, 2, 1);
    OK(rollcall_peer_get(peers[0], 1, "key", PATIENCE, &message));
    expect(message, 1, 0, "value", 5);
    OK(rollcall_peer_send(peers[0], 1, 4, "packet", 6, PATIENCE));
    OK(rollcall_peer_receive(peers[1], PATIENCE, &message));
    expect(message, 0, 4, "packet", 6);
}

/* In a crowd, the good jobs do their work only after the bad ones have failed beside them. */
static void run_job(enum ending ending, int in_crowd) {
    rollcall_hub *hub = new_hub(config, "a,b", 2);
    rollcall_peer *peers[] = {new_peer(config, hub, 0), ending == EARLY_EXIT ? NULL : new_peer(config, hub, 1)};
    rollcall_node *node = ending == EARLY_EXIT ? new_node(config, contact_of(hub), 1) : NULL;
    if (in_crowd)
        pthread_barrier_wait(&started);

    if (ending != SUCCESS) {
        OK(ending == ABORT ? rollcall_peer_abort(peers[1], 5, "on purpose") : rollcall_node_rank_exited(node, 1, W_EXITCODE(5, 0)));
        CHECK(rollcall_peer_fence(peers[0], 0, PATIENCE) != ROLLCALL_OK);
        rollcall_event *end = hub_event(hub, ROLLCALL_EVENT_END);
        CHECK(end->status == 5 && strstr(end->text, "rank 1"));
        rollcall_event_free(end);
    }
    if (in_crowd)
        pthread_barrier_wait(&failed);
    if (ending == SUCCESS) {
        exchange(peers);
        OK(rollcall_peer_leave(peers[0]));
        OK(rollcall_peer_leave(peers[1]));
        rollcall_event_free(hub_event(hub, ROLLCALL_EVENT_FINISHED));
    }
    rollcall_peer_free(peers[0]);
    rollcall_peer_free(peers[1]);
    rollcall_node_free(node);
    rollcall_hub_free(hub);
}

static void *run_in_crowd(void *number) {
    run_job((enum ending)((size_t)number % ENDINGS), 1);
    return NULL;
}

static int entries(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    CHECK(directory);
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

/* A thread that has been joined stays listed for a moment. */
static void await_threads(int count) {
    for (int waited = 0; entries("/proc/self/task") > count; waited++) {
        CHECK(waited < PATIENCE);
        usleep(1000);
    }
}

static size_t bytes_in_use(void) {
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
#else
    struct mallinfo heap = mallinfo();
#endif
    return (size_t)heap.uordblks + (size_t)heap.hblkhd;
}

int main(int argc, char **argv) {
    int cycles = argc > 1 ? atoi(argv[1]) : 1000;
    char files[] = "/tmp/rollcall-test-XXXXXX";
    CHECK(mkdtemp(files));
    config = new_config();
    OK(rollcall_config_set(config, "tmpdir", files));
    int threads = entries("/proc/self/task"), descriptors = entries("/proc/self/fd");

    pthread_t crowd[JOBS];
    pthread_barrier_init(&started, NULL, JOBS);
    pthread_barrier_init(&failed, NULL, JOBS);
    for (size_t number = 0; number < JOBS; number++)
        CHECK(pthread_create(&crowd[number], NULL, run_in_crowd, (void *)number) == 0);
    for (size_t number = 0; number < JOBS; number++)
        pthread_join(crowd[number], NULL);

    size_t memory = 0;
    for (int cycle = -WARM_UP; cycle < cycles; cycle++) {
        if (cycle == 0)
            memory = bytes_in_use();
        /* The hub takes a second over an early exit, so those are few. */
        run_job(cycle % 200 == 0 ? EARLY_EXIT : cycle % 2 ? ABORT : SUCCESS, 0);
    }
    await_threads(threads);
    CHECK(entries("/proc/self/fd") == descriptors);
    CHECK(rmdir(files) == 0);
    /* The allocator's caches count as in use. Valgrind finds what is smaller than this. */
    CHECK(bytes_in_use() < memory + 128 * 1024);
    rollcall_config_free(config);
    return 0;
}
