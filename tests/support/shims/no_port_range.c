/* Preloaded into slurmd, this withholds SrunPortRange from slurmstepd, as Slurm 23.02 to 24.05.0 does. */
#include <stddef.h>
#include <stdint.h>

uint16_t *slurm_get_srun_port_range(void) { return NULL; }
