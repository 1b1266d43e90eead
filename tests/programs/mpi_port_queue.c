/* Every rank but the first connects to that one's port, all before it accepts any. Each must get its
 * own number back.
 * Run: mpi_port_queue SIZE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD), number = rank;
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm pair;
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        sleep(1);
        for (int client = 1; client < size; client++) {
            MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &pair);
            MPI_Recv(&number, 1, MPI_INT, 0, 0, pair, MPI_STATUS_IGNORE);
            MPI_Send(&number, 1, MPI_INT, 0, 0, pair);
            MPI_Comm_disconnect(&pair);
        }
    } else {
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &pair);
        MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &number, 1, MPI_INT, 0, 0, pair, MPI_STATUS_IGNORE);
        REQUIRE(number == rank, "rank %d was served as rank %d", rank, number);
        MPI_Comm_disconnect(&pair);
    }
    return finish("queue");
}
