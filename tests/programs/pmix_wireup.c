/* Wires up as an MPI library does, checks every byte, and times each phase.
 * Run: pmix_wireup MODE BYTES ROUNDS
 *   collect   put, commit, fence with data, get every rank's value
 *   direct    put, commit, fence without data, get 8 ranks' values on demand
 *   barrier   fence without data; afterwards checks that a fence really waits for a late rank */
#include "pmix_test.h"

static void require_fence_to_wait(void) {
    if (me.rank == size - 1) usleep(100000);
    uint64_t arrived = now() * 1e6;
    fence(false);
    uint64_t left = now() * 1e6;
    put("arrived", (pmix_value_t){PMIX_UINT64, .data.uint64 = arrived});
    fence(true);
    REQUIRE(left >= get(size - 1, "arrived")->data.uint64, "left a fence before the last rank entered it");
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4, "usage: pmix_wireup collect|direct|barrier BYTES ROUNDS");
    bool collect = equal(argv[1], "collect"), barrier = equal(argv[1], "barrier");
    size_t length = strtoul(argv[2], NULL, 10);
    int rounds = atoi(argv[3]);

    double began = now();
    join();
    double joined = now(), first = joined;
    uint32_t peers = barrier ? 0 : collect || size < 8 ? size : 8;
    for (int round = 0; round < rounds; round++) {
        if (!barrier) put_test_value(round, length);
        fence(collect);
        for (uint64_t i = 1; i <= peers; i++) require_test_value((me.rank + i * size / peers) % size, round, length);
        if (round == 0) first = now();
    }
    double ended = now();
    if (barrier) require_fence_to_wait();
    fence(false);
    if (me.rank == 0) print_times(size, joined - began, first - joined, ended - first, rounds);
    check(PMIx_Finalize(NULL, 0), "finalize");
}
