/* Every rank says where it runs, and rank 0 checks that all of them can be reached.
 *
 *   mpicc mpi_hello.c -o mpi_hello
 *   rollcall run -n 4 ./mpi_hello
 */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    char host[MPI_MAX_PROCESSOR_NAME];
    int rank, size, length, one = 1, present = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);
    printf("hello from rank %d of %d on %s\n", rank, size, host);
    fflush(stdout);

    MPI_Allreduce(&one, &present, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%d of %d ranks answered\n", present, size);
    MPI_Finalize();
    return present != size;
}
