/* Exchanges and checks values round after round, so that a fault can strike at any time. Rank 0
 * prints `round N` for each, and ends the job once the file STOP exists.
 * Run: pmix_busy STOP */
#include "pmix_test.h"

int main(int argc, char **argv) {
    REQUIRE(argc == 2, "usage: pmix_busy STOP");
    start();
    for (int round = 0, stop = 0; !stop; round++) {
        pmix_key_t key;
        snprintf(key, sizeof key, "stop.%d", round);
        if (me.rank == 0) put_number(key, !access(argv[1], F_OK));
        put_test_value(round, 256);
        fence(round % 2 == 0);
        for (uint32_t rank = 0; rank < size; rank++) require_test_value(rank, round, 256);
        stop = get(0, key)->data.uint32;
        if (me.rank == 0) printf("round %d\n", round), fflush(stdout), usleep(20000);
    }
    return finish("busy");
}
