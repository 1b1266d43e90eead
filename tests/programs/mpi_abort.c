/* The last rank aborts while the others sleep outside MPI, so only the launcher can end them.
 * Right: `ok aborting`, no FAIL line, and the launcher promptly exits with CODE (try 7 and 0).
 * Run: mpi_abort SIZE CODE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 2);
    require_working(MPI_COMM_WORLD, size);
    if (rank_in(MPI_COMM_WORLD) == size - 1) {
        printf("ok aborting with %s\n", argv[2]);
        fflush(stdout);
        usleep(300000); /* Lets the launcher forward that line. */
        MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    }
    sleep(60);
    REQUIRE(0, "a rank outlived the abort");
}
