/* Open MPI's OMPI_Affinity_str names the CPU that the launcher has bound each rank to.
 * Run: mpi_affinity SIZE */
#include "mpi_test.h"
#include <dlfcn.h>
#include <mpi-ext.h>

int main(int argc, char **argv) {
    start(argc, argv, 1);
    /* Under any launcher, Open MPI 5 gives empty strings until something has made it load the topology. */
    int (*load_topology)(void) = dlsym(RTLD_DEFAULT, "opal_hwloc_base_get_topology");
    REQUIRE(load_topology && !load_topology(), "no topology");
    char at_launch[OMPI_AFFINITY_STRING_MAX], current[OMPI_AFFINITY_STRING_MAX], all[OMPI_AFFINITY_STRING_MAX];
    OMPI_Affinity_str(OMPI_AFFINITY_RSRC_STRING_FMT, at_launch, current, all);
    /* Up to the core, since Open MPI 5 garbles the hardware threads in the second string. */
    char *threads = strstr(current, "[hwt");
    REQUIRE(threads && !strncmp(at_launch, current, threads - current), "bound at launch: %s; now: %s", at_launch, current);
    return finish("affinity");
}
