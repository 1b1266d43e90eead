/* The last rank fails while the others compute, so only the launcher can end them. With `none` no rank
 * fails, and all finish once the file `stop` exists. Rank 0 prints `computing` when all have joined.
 * Run: mpi_last_rank SIZE abort|segv|exit|none */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 2), rank = rank_in(MPI_COMM_WORLD);
    if (rank == 0) puts("computing"), fflush(stdout);
    require_working(MPI_COMM_WORLD, size);
    if (rank == size - 1) {
        if (equal(argv[2], "abort")) MPI_Abort(MPI_COMM_WORLD, 7);
        if (equal(argv[2], "segv")) *(volatile int *)NULL = 1;
        if (equal(argv[2], "exit")) exit(3);
    }
    while (!equal(argv[2], "none") || access("stop", F_OK)) usleep(50000);
    return finish("computed");
}
