/* A ring as a graph topology that may be reordered, for which Open MPI reads every rank's node id.
 * Run: mpi_reorder SIZE */
#include "mpi_test.h"

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), rank = rank_in(MPI_COMM_WORLD), next = (rank + 1) % size, one = 1;
    MPI_Comm ring;
    MPI_Dist_graph_create(MPI_COMM_WORLD, 1, &rank, &one, &next, &one, MPI_INFO_NULL, true, &ring);
    require_working(ring, size);
    MPI_Comm_free(&ring);
    return finish("reorder");
}
