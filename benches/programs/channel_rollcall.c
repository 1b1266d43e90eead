/* A peer of rollcall's C ABI, with the settings of its environment. */
#include "../../tests/programs/test.h"
#include "channel.h"
#include <rollcall.h>

static rollcall_peer *peer;
static uint32_t rank;

static void check(int error) { REQUIRE(error == ROLLCALL_OK, "%s", rollcall_error_message()); }

int channel_open(void) {
    rollcall_config *config;
    check(rollcall_config_new(&config));
    check(rollcall_peer_join_from_environment(config, &peer));
    rollcall_config_free(config);
    check(rollcall_peer_rank(peer, &rank));
    return rank;
}

void channel_send(char *bytes, size_t size) { check(rollcall_peer_send(peer, !rank, 0, bytes, size, ROLLCALL_FOREVER)); }

void channel_receive(char *bytes, size_t size) {
    (void)bytes;
    rollcall_message *message;
    check(rollcall_peer_receive(peer, ROLLCALL_FOREVER, &message));
    REQUIRE(message->length == size, "got %zu bytes, expected %zu", message->length, size);
    rollcall_message_free(message);
}

void channel_close(void) {
    check(rollcall_peer_leave(peer));
    rollcall_peer_free(peer);
}
