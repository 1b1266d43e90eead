/* A peer's descriptor shows everything that is worth a call, and senders wait for a slow receiver. */
#include "check.h"

enum { SIZE = 3, CROWD = 8, MEGABYTE = 1 << 20 };
static rollcall_peer *peers[CROWD];
static char megabyte[MEGABYTE];

static rollcall_hub *start(const rollcall_config *config, const char *hosts, uint32_t size) {
    rollcall_hub *hub = new_hub(config, hosts, size);
    for (uint32_t rank = 0; rank < size; rank++)
        peers[rank] = new_peer(config, hub, rank);
    fence_all(peers, (int)size, 0);
    return hub;
}

static void finish(rollcall_hub *hub, uint32_t size) {
    fence_all(peers, (int)size, 0);
    for (uint32_t rank = 0; rank < size; rank++) {
        OK(rollcall_peer_leave(peers[rank]));
        rollcall_peer_free(peers[rank]);
    }
    rollcall_event_free(hub_event(hub, ROLLCALL_EVENT_FINISHED));
    rollcall_hub_free(hub);
}

static void receive(uint32_t rank, uint32_t count) {
    rollcall_message *message;
    for (uint32_t i = 0; i < count; i++) {
        OK(rollcall_peer_receive(peers[rank], PATIENCE, &message));
        CHECK(message->length == MEGABYTE);
        rollcall_message_free(message);
    }
}

/* Sends until it would block, and returns how many messages that took. */
static uint32_t fill(uint32_t from, uint32_t to) {
    uint32_t sent = 0;
    int error;
    while ((error = rollcall_peer_send(peers[from], to, 0, megabyte, MEGABYTE, 200)) == ROLLCALL_OK)
        CHECK(++sent < 256);
    CHECK(error == ROLLCALL_WOULD_BLOCK);
    return sent;
}

/* Traffic and timers make the descriptor readable for a moment. Something to collect keeps it so,
 * also across calls that do not collect it. */
static void await_steadily_readable(const rollcall_peer *peer) {
    struct pollfd source = {.events = POLLIN};
    OK(rollcall_peer_descriptor(peer, &source.fd));
    for (int round = 0, in_a_row = 0; in_a_row < 20; round++) {
        CHECK(round < PATIENCE / 10);
        OK(rollcall_peer_put(peer, "unrelated", "", 0));
        usleep(10000);
        in_a_row = poll(&source, 1, 0) == 1 ? in_a_row + 1 : 0;
    }
}

static void a_fence_that_ended_is_shown_after_other_calls(const rollcall_config *config) {
    rollcall_hub *hub = start(config, "a,b,c", SIZE);
    CHECK(rollcall_peer_fence(peers[2], 0, 0) == ROLLCALL_TIMEOUT);
    fence_all(peers, 2, 0);
    await_steadily_readable(peers[2]);
    OK(rollcall_peer_fence(peers[2], 0, 0));
    finish(hub, SIZE);
}

static void a_receiver_that_caught_up_is_shown_while_another_has_not(const rollcall_config *config) {
    rollcall_hub *hub = start(config, "a,b,c", SIZE);
    uint32_t to_first = fill(1, 0);
    uint32_t to_last = fill(1, 2);
    receive(0, to_first);
    await_steadily_readable(peers[1]);
    OK(rollcall_peer_send(peers[1], 0, 0, megabyte, MEGABYTE, PATIENCE));
    receive(0, 1);
    receive(2, to_last);
    finish(hub, SIZE);
}

static void many_senders_block_and_the_job_lives(rollcall_config *config) {
    uint32_t sent = 0;
    OK(rollcall_config_set(config, "memory_limit", "64M"));
    rollcall_hub *hub = start(config, "n[1-8]", CROWD);
    for (uint32_t rank = 1; rank < CROWD; rank++)
        sent += fill(rank, 0);
    receive(0, sent);
    for (uint32_t rank = 1; rank < CROWD; rank++) {
        OK(rollcall_peer_send(peers[rank], 0, 0, megabyte, MEGABYTE, PATIENCE));
        receive(0, 1);
    }
    finish(hub, CROWD);
}

int main(void) {
    rollcall_config *config = new_config();
    a_fence_that_ended_is_shown_after_other_calls(config);
    a_receiver_that_caught_up_is_shown_while_another_has_not(config);
    many_senders_block_and_the_job_lives(config);
    rollcall_config_free(config);
    return 0;
}
