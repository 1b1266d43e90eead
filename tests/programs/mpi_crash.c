/* Every rank prints a line before MPI_Init and an `ok` line after it, and flushes neither. Then the last
 * rank crashes, while the others sleep outside MPI, so only the launcher can end them.
 * Run: mpi_crash SIZE */
#include "mpi_test.h"
#include <signal.h>

int main(int argc, char **argv) {
    puts("starting");
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD);
    puts("ok so far");
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == size - 1) {
        signal(SIGSEGV, SIG_DFL); /* A library's handler might flush. */
        raise(SIGSEGV);
    }
    sleep(60);
    REQUIRE(0, "a rank outlived the crash");
}
