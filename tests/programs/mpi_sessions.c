/* MPI-4 Sessions without MPI_Init: a communicator from mpi://WORLD, or one from its even ranks
 * and one from its odd ranks at once. Needs Open MPI 5 or MPICH 4 and later.
 * Run: mpi_sessions SIZE world|subset */
#include "mpi_test.h"

int main(int argc, char **argv) {
    MPI_Session session;
    MPI_Group world, group;
    MPI_Comm comm;
    int rank, size;
    REQUIRE(argc == 3, "usage: mpi_sessions SIZE world|subset");
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &world);
    MPI_Group_rank(world, &rank);
    MPI_Group_size(world, &size);
    REQUIRE(size == atoi(argv[1]), "size is %d, expected %s", size, argv[1]);

    int stride = strcmp(argv[2], "subset") ? 1 : 2;
    int range[1][3] = {{rank % stride, size - 1, stride}};
    MPI_Group_range_incl(world, 1, range, &group);
    MPI_Group_size(group, &size);
    int status = MPI_Comm_create_from_group(group, rank % stride ? "test.odd" : "test.even",
                                            MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
    REQUIRE(status == MPI_SUCCESS, "MPI_Comm_create_from_group returned %d", status);
    require_working(comm, size);

    MPI_Comm_free(&comm);
    MPI_Group_free(&group);
    MPI_Group_free(&world);
    MPI_Session_finalize(&session);
    if (rank == 0) printf("ok sessions %s\n", argv[2]);
}
