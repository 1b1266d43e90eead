/* The last rank kills itself; the others see the failure, shrink the world, reduce and finalize.
 * Open MPI 5 only, with `mpirun --with-ft ulfm` or OMPI_MCA_mpi_ft_enable=1.
 * Run: mpi_ulfm SIZE */
#include "mpi_test.h"
#include <mpi-ext.h>
#include <signal.h>

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD), unused, class;
    MPI_Comm survivors;
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    require_working(MPI_COMM_WORLD, size);
    if (rank == size - 1) {
        sleep(1);
        raise(SIGKILL);
    }
    MPI_Error_class(MPI_Recv(&unused, 1, MPI_INT, size - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &class);
    REQUIRE(class == MPIX_ERR_PROC_FAILED, "receiving from a dead rank gave class %d", class);
    REQUIRE(MPIX_Comm_shrink(MPI_COMM_WORLD, &survivors) == MPI_SUCCESS, "shrink failed");
    require_working(survivors, size - 1);
    MPI_Comm_free(&survivors);
    MPI_Finalize();
    if (rank == 0) puts("ok ulfm");
}
