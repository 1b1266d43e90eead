/* An MPMD launch forms one world, and MPI_APPNUM is the index of each rank's command.
 * Run: LAUNCHER -n 2 mpi_appnum 4 0 : -n 2 mpi_appnum 4 1    (SIZE, expected APPNUM) */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int *appnum, set;
    require_working(MPI_COMM_WORLD, start(argc, argv, 2));
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &set);
    REQUIRE(set, "one world, but MPI_APPNUM is not set");
    REQUIRE(*appnum == atoi(argv[2]), "one world, but MPI_APPNUM is %d, expected %s", *appnum, argv[2]);
    return finish("appnum");
}
