/* MPI_COMM_TYPE_SHARED holds exactly the ranks with this host name, and they can share a window.
 * Launch with cyclic and arbitrary layouts. The ok line gives each rank's host.
 * Run: mpi_shared SIZE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD), count = 0, *slots;
    char host[64] = "", hosts[size][sizeof host], layout[size * sizeof host + 8];
    int neighbours[size];
    gethostname(host, sizeof host - 1);
    MPI_Allgather(host, sizeof host, MPI_CHAR, hosts, sizeof host, MPI_CHAR, MPI_COMM_WORLD);
    strcpy(layout, "shared");
    for (int i = 0; i < size; i++) {
        if (!strcmp(hosts[i], host)) neighbours[count++] = i;
        strcat(strcat(layout, " "), hosts[i]);
    }

    MPI_Comm node;
    MPI_Win window;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node);
    require_size(node, count);
    MPI_Win_allocate_shared(sizeof(int), sizeof(int), MPI_INFO_NULL, node, &slots, &window);
    MPI_Win_fence(0, window);
    *slots = rank;
    MPI_Win_fence(0, window);
    slots -= rank_in(node);
    REQUIRE(!memcmp(slots, neighbours, count * sizeof(int)), "rank %d has the wrong neighbours", rank);
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
    return finish(layout);
}
