/* Preloaded into slurmd, this makes the plugin fail to start on n2, so that it has the step killed.
 * It also aborts if that request comes from slurmstepd's main thread, which runs `fini`. Slurm 24.11.6,
 * 24.11.7 and 25.05.0 to 25.05.3 do the same, because they hold their authentication's lock there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

uid_t slurm_stepd_get_uid(int socket, uint16_t protocol) {
    uid_t (*real)(int, uint16_t) = dlsym(RTLD_NEXT, "slurm_stepd_get_uid");
    const char *node = getenv("SLURMD_NODENAME");
    return node && !strcmp(node, "n2") ? (uid_t)-1 : real(socket, protocol);
}

int slurm_kill_job_step(uint32_t job, uint32_t step, uint16_t signal, uint16_t flags) {
    int (*real)(uint32_t, uint32_t, uint16_t, uint16_t) = dlsym(RTLD_NEXT, "slurm_kill_job_step");
    if (gettid() == getpid()) abort();
    return real(job, step, signal, flags);
}
