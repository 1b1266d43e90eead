/* Ping-pong or streaming between two ranks, over whichever channel it is linked with. Rank 0 prints
 * the microseconds for one message: half a round trip, or its share of a stream.
 * Run: exchange ping-pong|stream BYTES COUNT */
#include "../../tests/programs/test.h"
#include "channel.h"

static void exchange(int rank, bool stream, char *bytes, size_t size, int count) {
    for (int i = 1; i <= count; i++) {
        (rank == 0 ? channel_send : channel_receive)(bytes, size);
        if (!stream || i == count) (rank == 0 ? channel_receive : channel_send)(bytes, stream ? 1 : size);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4, "usage: exchange ping-pong|stream BYTES COUNT");
    bool stream = equal(argv[1], "stream");
    size_t size = strtoul(argv[2], NULL, 10);
    int count = atoi(argv[3]), rank = channel_open();
    char *bytes = malloc(size);
    fill(bytes, size, 0, 0);
    /* Long enough for a link to reach its best path. */
    for (int i = 0; i < 20; i++) exchange(rank, false, bytes, 1, 1), usleep(2000);
    exchange(rank, stream, bytes, size, count / 10 + 1);
    double began = now();
    exchange(rank, stream, bytes, size, count);
    if (rank == 0) printf("ok message=%.3f\n", (now() - began) * 1e6 / count / (stream ? 1 : 2));
    channel_close();
}
