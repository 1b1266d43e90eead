/* Rank 1 runs a line of shell through system(), and prints its status. The job then goes on.
 * Run: mpi_system SIZE LINE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 2);
    if (rank_in(MPI_COMM_WORLD) == 1) puts(system(argv[2]) ? "it failed" : "it succeeded"), fflush(stdout);
    require_working(MPI_COMM_WORLD, size);
    return finish("system");
}
