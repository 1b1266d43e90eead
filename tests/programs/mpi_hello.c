/* Init, allreduce, finalize. Also the payload for the tests that differ only in how they are
 * launched: twice in one shell, in a user namespace, under a nested mpirun.
 * Run: mpi_hello SIZE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    require_working(MPI_COMM_WORLD, start(argc, argv, 1));
    return finish("hello");
}
