/* Publish_name/Lookup_name, then Comm_accept/Comm_connect and a reduction over both sides.
 * Launch `server` and `client` as two steps of SIZE ranks, or `both` to split one even world.
 * Run: mpi_connect SIZE server|client|both */
#include "mpi_test.h"

static const char service[] = "test-connect";

static void look_up(char *port) {
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int tries = 0; MPI_Lookup_name(service, MPI_INFO_NULL, port) != MPI_SUCCESS; tries++) {
        REQUIRE(tries < 16, "the name was never found");
        usleep(500000);
    }
}

int main(int argc, char **argv) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm side, inter, merged;
    int size = start(argc, argv, 2), both = !strcmp(argv[2], "both");
    int server = both ? rank_in(MPI_COMM_WORLD) < size / 2 : !strcmp(argv[2], "server");
    MPI_Comm_split(MPI_COMM_WORLD, server, 0, &side);
    int root = rank_in(side) == 0;
    if (server) {
        if (root) {
            MPI_Open_port(MPI_INFO_NULL, port);
            MPI_Publish_name(service, MPI_INFO_NULL, port);
        }
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, side, &inter);
    } else {
        if (root) look_up(port);
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, side, &inter);
    }
    MPI_Intercomm_merge(inter, !server, &merged);
    require_working(merged, both ? size : 2 * size);
    if (server && root) {
        MPI_Unpublish_name(service, MPI_INFO_NULL, port);
        MPI_Close_port(port);
    }
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
    MPI_Comm_free(&side);
    return finish(argv[2]);
}
