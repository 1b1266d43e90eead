/* Spawns two children with one info key, and checks on which hosts they run.
 * Run, with an absolute path: mpi_spawn_info 1 KEY VALUE HOST HOST */
#include "mpi_test.h"

int main(int argc, char **argv) {
    start(argc, argv, 1);
    char host[64] = "";
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) {
        gethostname(host, sizeof host - 1);
        MPI_Send(host, sizeof host, MPI_CHAR, 0, 0, other);
        MPI_Comm_disconnect(&other);
        return MPI_Finalize();
    }
    REQUIRE(argc == 6, "usage: mpi_spawn_info 1 KEY VALUE HOST HOST");
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, argv[2], argv[3]);
    MPI_Comm_spawn(argv[0], (char *[]){"2", NULL}, 2, info, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
    for (int child = 0; child < 2; child++) {
        MPI_Recv(host, sizeof host, MPI_CHAR, child, 0, other, MPI_STATUS_IGNORE);
        REQUIRE(equal(host, argv[4 + child]), "child %d runs on %s, expected %s", child, host, argv[4 + child]);
    }
    MPI_Comm_disconnect(&other);
    return finish("info");
}
