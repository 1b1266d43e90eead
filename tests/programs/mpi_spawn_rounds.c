/* One parent spawns three children at a time, and disconnects from them.
 * Run, with an absolute path: mpi_spawn_rounds 1 MODE
 *   again     three rounds, of children that take a second to exit
 *   missing   a program that does not exist, which must be an error, and then one round
 *   spread    one child on each node, by Open MPI's `npernode`; each prints its host
 *   failing   children that exit with 9 once they have disconnected, while the parent goes on
 *   late      the same, but they finalize first */
#include "mpi_test.h"

static int be_child(const char *mode, MPI_Comm parent) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    if (equal(mode, "spread")) puts(host);
    MPI_Barrier(parent);
    MPI_Comm_disconnect(&parent);
    if (equal(mode, "failing")) exit(9);
    MPI_Finalize();
    if (equal(mode, "again")) sleep(1);
    return equal(mode, "late") ? 9 : 0;
}

static int spawn(const char *program, char *mode, MPI_Comm *children) {
    MPI_Info info;
    MPI_Info_create(&info);
    if (equal(mode, "spread")) MPI_Info_set(info, "npernode", "1");
    return MPI_Comm_spawn(program, (char *[]){"3", mode, NULL}, 3, info, 0, MPI_COMM_WORLD, children,
                          MPI_ERRCODES_IGNORE);
}

int main(int argc, char **argv) {
    start(argc, argv, 2);
    char *mode = argv[2];
    MPI_Comm parent, children;
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) return be_child(mode, parent);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (equal(mode, "missing")) REQUIRE(spawn("/no/such/program", mode, &children) != MPI_SUCCESS, "it started");
    for (int round = 0; round < (equal(mode, "again") ? 3 : 1); round++) {
        REQUIRE(spawn(argv[0], mode, &children) == MPI_SUCCESS, "round %d failed", round);
        MPI_Barrier(children);
        MPI_Comm_disconnect(&children);
    }
    if (equal(mode, "failing") || equal(mode, "late")) sleep(3);
    return finish("rounds");
}
