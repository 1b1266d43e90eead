/* The last rank kills itself, and MPICH's MPIX_Comm_get_failed names it to the others.
 * Run: mpi_failed SIZE */
#include "mpi_test.h"
#include <signal.h>

/* The rank that has died, or -1. */
static int failed_rank(void) {
    MPI_Group failed, world;
    int count, rank = -1;
    MPIX_Comm_get_failed(MPI_COMM_WORLD, &failed);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_size(failed, &count);
    REQUIRE(count <= 1, "%d ranks have died", count);
    if (count) MPI_Group_translate_ranks(failed, 1, (int[]){0}, world, &rank);
    return rank;
}

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD);
    REQUIRE(failed_rank() == -1, "a rank has died too soon");
    MPI_Comm survivors;
    MPI_Comm_split(MPI_COMM_WORLD, rank == size - 1, 0, &survivors);
    if (rank == size - 1) sleep(1), raise(SIGKILL);
    while (failed_rank() == -1) usleep(20000);
    REQUIRE(failed_rank() == size - 1, "rank %d has died", failed_rank());
    puts("ok failed");
    /* MPICH cannot finalize without the dead rank, so a survivor that leaves counts as dead too. */
    MPI_Barrier(survivors);
    _exit(0);
}
