/* Runs a command, and all that it starts, without what older kernels lack.
 * Run: old_kernel no-exit-info|no-pidfd COMMAND...
 *   no-exit-info   before Linux 6.15: a pidfd does not remember the status of a process that was reaped
 *   no-pidfd       before Linux 5.3, as in RHEL 8: there are no pidfds */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The type and number of PIDFD_GET_INFO. The other bits of a request hold a size, which varies. */
enum { GET_INFO = 0xff0b, TYPE_AND_NUMBER = 0xffff };

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP_UNLESS(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)

int main(int argc, char **argv) {
    if (argc < 3) return fputs("usage: old_kernel no-exit-info|no-pidfd COMMAND...\n", stderr), 2;
    int has_pidfds = strcmp(argv[1], "no-pidfd");
    struct sock_filter rules[] = {
        LOAD(nr),
        SKIP_UNLESS(SYS_pidfd_open, 1),
        RETURN(has_pidfds ? SECCOMP_RET_ALLOW : SECCOMP_RET_ERRNO | ENOSYS),
        SKIP_UNLESS(SYS_ioctl, 4),
        LOAD(args[1]),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, TYPE_AND_NUMBER),
        SKIP_UNLESS(GET_INFO, 1),
        RETURN(SECCOMP_RET_ERRNO | ENOTTY),
        RETURN(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) return perror("old_kernel: seccomp"), 2;
    /* Without the filter these give EBADF and EINVAL. */
    int hides_info = syscall(SYS_ioctl, -1, GET_INFO, NULL) && errno == ENOTTY;
    int hides_pidfds = syscall(SYS_pidfd_open, -1, 0) && errno == ENOSYS;
    if (!hides_info || !(has_pidfds || hides_pidfds)) return fputs("old_kernel: the filter has no effect\n", stderr), 2;
    execvp(argv[2], argv + 2);
    return perror(argv[2]), 127;
}
