/* Preloaded into slurmd, this makes slurmstepd win every race to a task's exit status. The plugin
 * looks at a status with waitid, and Slurm reaps with other calls. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

int waitid(idtype_t type, id_t id, siginfo_t *information, int options) {
    if (options & WNOHANG) usleep(150000);
    return syscall(SYS_waitid, type, id, information, options, NULL);
}
