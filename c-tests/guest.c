/* Loading UCX leaves its host's environment, signal actions, mmap and working directory alone.
 * With the argument "confined", the kernel refuses unshare, as in a default Docker container. UCX then
 * cannot be given its settings, and only mmap may change. */
#include "check.h"

#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static const int signals[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
enum { SIGNALS = sizeof signals / sizeof *signals, CODE_BYTES = 32 };
static char **first_environment;
static int is_loaded;

static void handler(int signal) { _exit(128 + signal); }

static void *watch_environment(void *unused) {
    while (!__atomic_load_n(&is_loaded, __ATOMIC_SEQ_CST)) {
        CHECK(__atomic_load_n(&environ, __ATOMIC_SEQ_CST) == first_environment && !getenv("UCX_MEM_EVENTS"));
        sched_yield();
    }
    return unused;
}

static void refuse_unshare(void) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_unshare, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

static void load_ucx(void) {
    rollcall_config *config = new_config();
    CHECK(!dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD));
    OK(rollcall_config_set(config, "transport", "ucx"));
    rollcall_hub *hub = new_hub(config, "a,b", 2);
    rollcall_peer *peers[] = {new_peer(config, hub, 0), new_peer(config, hub, 1)};
    fence_all(peers, 2, 0);
    CHECK(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD));
    for (int i = 0; i < 2; i++) {
        OK(rollcall_peer_leave(peers[i]));
        rollcall_peer_free(peers[i]);
    }
    rollcall_hub_free(hub);
    rollcall_config_free(config);
}

int main(int argc, char **argv) {
    int is_confined = argc > 1 && !strcmp(argv[1], "confined");
    const void *mmap_code = dlsym(dlopen("libc.so.6", RTLD_LAZY), "mmap");
    char code_before[CODE_BYTES], directory_before[4096], directory[4096];
    pthread_t watcher;
    memcpy(code_before, mmap_code, CODE_BYTES);
    CHECK(getcwd(directory_before, sizeof directory_before));
    for (int i = 0; i < SIGNALS; i++)
        signal(signals[i], handler);
    if (is_confined)
        refuse_unshare();

    first_environment = environ;
    CHECK(pthread_create(&watcher, NULL, watch_environment, NULL) == 0);
    load_ucx();
    __atomic_store_n(&is_loaded, 1, __ATOMIC_SEQ_CST);
    pthread_join(watcher, NULL);

    for (int i = 0; i < SIGNALS; i++) {
        struct sigaction action;
        CHECK(sigaction(signals[i], NULL, &action) == 0 && action.sa_handler == handler);
    }
    CHECK(getcwd(directory, sizeof directory) && !strcmp(directory, directory_before));
    CHECK(is_confined || memcmp(code_before, mmap_code, CODE_BYTES) == 0);
    return 0;
}
