/* Shared by the MPI programs. Each takes the expected world size as its first argument, so that
 * ranks which silently became singletons fail instead of passing alone. */
#include "test.h"
#include <mpi.h>

static inline int rank_in(MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

static inline void require_size(MPI_Comm comm, int expected) {
    int size;
    MPI_Comm_size(comm, &size);
    REQUIRE(size == expected, "size is %d, expected %d", size, expected);
}

/* Every one of `size` ranks is present and can communicate. */
static inline void require_working(MPI_Comm comm, int size) {
    int mine = rank_in(comm) + 1, sum;
    require_size(comm, size);
    MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, comm);
    REQUIRE(sum == size * (size + 1) / 2, "allreduce over %d ranks gave %d", size, sum);
}

static inline int start(int argc, char **argv, int arguments) {
    REQUIRE(argc > arguments, "needs %d argument(s); see the source's header", arguments);
    MPI_Init(NULL, NULL);
    require_size(MPI_COMM_WORLD, atoi(argv[1]));
    return atoi(argv[1]);
}

static inline int finish(const char *name) {
    MPI_Barrier(MPI_COMM_WORLD);
    int rank = rank_in(MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank == 0) printf("ok %s\n", name);
    return 0;
}
