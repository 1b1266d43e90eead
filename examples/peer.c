/* Processes that find each other through rollcall alone: each publishes a value, reads its
 * neighbour's, and passes a message round the ring.
 *
 *   cc peer.c -o peer $(pkg-config --cflags --libs rollcall)
 *   rollcall run -n 4 ./peer
 */
#include <rollcall.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int error) {
    if (error != ROLLCALL_OK) {
        fprintf(stderr, "peer: %s\n", rollcall_error_message());
        exit(1);
    }
}

int main(void) {
    rollcall_config *config;
    rollcall_peer *peer;
    rollcall_message *value, *message;
    uint32_t rank, size;
    char text[32];

    check(rollcall_config_new(&config));
    check(rollcall_peer_join_from_environment(config, &peer));
    rollcall_config_free(config);
    check(rollcall_peer_rank(peer, &rank));
    check(rollcall_peer_size(peer, &size));
    uint32_t next = (rank + 1) % size;

    int length = snprintf(text, sizeof text, "I am %u", rank);
    check(rollcall_peer_put(peer, "greeting", text, (size_t)length));
    check(rollcall_peer_fence(peer, 1, ROLLCALL_FOREVER));
    check(rollcall_peer_get(peer, next, "greeting", ROLLCALL_FOREVER, &value));

    check(rollcall_peer_send(peer, next, 0, "hello", 5, ROLLCALL_FOREVER));
    check(rollcall_peer_receive(peer, ROLLCALL_FOREVER, &message));

    printf("rank %u of %u read \"%.*s\", and heard \"%.*s\" from rank %u\n", rank, size, (int)value->length,
           (const char *)value->data, (int)message->length, (const char *)message->data, message->rank);
    rollcall_message_free(value);
    rollcall_message_free(message);

    check(rollcall_peer_leave(peer));
    rollcall_peer_free(peer);
    return 0;
}
