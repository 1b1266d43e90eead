/* Peers put, fence, get, send and receive over the path that ROLLCALL_TRANSPORT names. */
#include "check.h"

enum { SIZE = 3, LARGE = 3 << 20 };
static rollcall_peer *peers[SIZE];
static unsigned char large[LARGE];

static void values(void) {
    rollcall_message *value;
    CHECK(rollcall_peer_get(peers[0], 1, "round", 10, &value) == ROLLCALL_TIMEOUT);
    for (uint32_t collect = 0; collect < 2; collect++) {
        for (uint32_t rank = 0; rank < SIZE; rank++)
            OK(rollcall_peer_put(peers[rank], "round", (uint32_t[]){rank, collect}, 8));
        OK(rollcall_peer_put(peers[2], "large", large + collect, LARGE - 1));
        OK(rollcall_peer_put(peers[2], "empty", NULL, 0));
        fence_all(peers, SIZE, (int)collect);
        for (uint32_t reader = 0; reader < SIZE; reader++)
            for (uint32_t rank = 0; rank < SIZE; rank++) {
                OK(rollcall_peer_get(peers[reader], rank, "round", PATIENCE, &value));
                expect(value, rank, 0, (uint32_t[]){rank, collect}, 8);
            }
        OK(rollcall_peer_get(peers[0], 2, "large", PATIENCE, &value));
        expect(value, 2, 0, large + collect, LARGE - 1);
        OK(rollcall_peer_get(peers[0], 2, "empty", PATIENCE, &value));
        expect(value, 2, 0, NULL, 0);
    }
    CHECK(rollcall_peer_get(peers[0], 1, "never put", PATIENCE, &value) == ROLLCALL_NOT_FOUND);
}

static void messages(void) {
    const size_t lengths[] = {0, 1, LARGE, 70000, 8};
    rollcall_message *message;
    CHECK(rollcall_peer_receive(peers[1], 0, &message) == ROLLCALL_TIMEOUT);
    for (uint32_t to = 0; to < SIZE; to++)
        for (uint32_t tag = 0; tag < 5; tag++) {
            OK(rollcall_peer_send(peers[0], to, tag, large, lengths[tag], PATIENCE));
            OK(rollcall_peer_receive(peers[to], PATIENCE, &message));
            expect(message, 0, tag, large, lengths[tag]);
        }

    int descriptor;
    OK(rollcall_peer_descriptor(peers[2], &descriptor));
    OK(rollcall_peer_send(peers[1], 2, 9, "polled", 6, PATIENCE));
    do
        await_readable(descriptor);
    while (rollcall_peer_receive(peers[2], 0, &message) == ROLLCALL_TIMEOUT);
    expect(message, 1, 9, "polled", 6);
}

/* A receiver that takes nothing stops its sender, and loses nothing. */
static void back_pressure(void) {
    rollcall_message *message;
    uint32_t sent = 0;
    int error;
    while ((error = rollcall_peer_send(peers[0], 1, sent, large, 1 << 20, 200)) == ROLLCALL_OK)
        CHECK(++sent < 256);
    CHECK(error == ROLLCALL_WOULD_BLOCK && sent > 0);
    for (uint32_t tag = 0; tag < sent; tag++) {
        OK(rollcall_peer_receive(peers[1], PATIENCE, &message));
        expect(message, 0, tag, large, 1 << 20);
    }
    OK(rollcall_peer_send(peers[0], 1, 999, "", 0, PATIENCE));
    OK(rollcall_peer_receive(peers[1], PATIENCE, &message));
    expect(message, 0, 999, NULL, 0);
}

static void an_abort_reaches_everyone(const rollcall_config *config) {
    rollcall_hub *hub = new_hub(config, "a,b", 2);
    rollcall_peer *first = new_peer(config, hub, 0), *second = new_peer(config, hub, 1);
    rollcall_message *message;
    OK(rollcall_peer_abort(second, 7, "out of cheese"));
    rollcall_event *end = hub_event(hub, ROLLCALL_EVENT_END);
    CHECK(end->status == 7 && strstr(end->text, "out of cheese") && end->length == strlen(end->text));
    FAILS(rollcall_peer_receive(first, PATIENCE, &message), ROLLCALL_ENDED, "out of cheese");
    rollcall_peer_free(first);
    rollcall_peer_free(second);
    rollcall_hub_free(hub);
    rollcall_event_free(end);
}

static void alone(const rollcall_config *config) {
    rollcall_peer *peer;
    uint32_t size;
    OK(rollcall_peer_join_from_environment(config, &peer));
    OK(rollcall_peer_size(peer, &size));
    CHECK(size == 1);
    OK(rollcall_peer_fence(peer, 1, PATIENCE));
    rollcall_peer_free(peer);
}

int main(void) {
    for (size_t i = 0; i < LARGE; i++)
        large[i] = (unsigned char)(i % 251);
    rollcall_config *config = new_config();
    rollcall_hub *hub = new_hub(config, "a,b,c", SIZE);
    for (uint32_t rank = 0; rank < SIZE; rank++) {
        uint32_t told_rank, told_size;
        peers[rank] = new_peer(config, hub, rank);
        OK(rollcall_peer_rank(peers[rank], &told_rank));
        OK(rollcall_peer_size(peers[rank], &told_size));
        CHECK(told_rank == rank && told_size == SIZE);
    }
    values();
    messages();
    back_pressure();

    const char *path, *preferred = getenv("ROLLCALL_TRANSPORT");
    OK(rollcall_peer_path(peers[0], 1, &path));
    CHECK(strcmp(path, preferred ? preferred : "tcp") == 0);

    for (uint32_t rank = 0; rank < SIZE; rank++) {
        OK(rollcall_peer_leave(peers[rank]));
        rollcall_peer_free(peers[rank]);
    }
    rollcall_event_free(hub_event(hub, ROLLCALL_EVENT_FINISHED));
    rollcall_hub_free(hub);

    an_abort_reaches_everyone(config);
    alone(config);
    rollcall_config_free(config);
    return 0;
}
