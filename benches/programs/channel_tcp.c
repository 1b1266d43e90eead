/* A bare TCP socket, which rank 1 opens to rank 0 on the test cluster's host n1. */
#include "../../tests/programs/test.h"
#include "channel.h"
#include <netdb.h>
#include <netinet/tcp.h>

static int connection;

int channel_open(void) {
    int rank = atoi(getenv("SLURM_PROCID"));
    struct addrinfo *first;
    REQUIRE(!getaddrinfo("n1", "7000", &(struct addrinfo){.ai_family = AF_INET}, &first), "no host n1");
    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (rank == 0) {
        setsockopt(connection, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        REQUIRE(!bind(connection, first->ai_addr, first->ai_addrlen) && !listen(connection, 1), "listen: %m");
        connection = accept(connection, NULL, NULL);
    }
    for (int tries = 0; rank == 1 && connect(connection, first->ai_addr, first->ai_addrlen); usleep(10000))
        REQUIRE(++tries < 1000, "connect: %m");
    setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return rank;
}

void channel_send(char *bytes, size_t size) { REQUIRE(send(connection, bytes, size, 0) == (ssize_t)size, "send: %m"); }

void channel_receive(char *bytes, size_t size) {
    REQUIRE(recv(connection, bytes, size, MSG_WAITALL) == (ssize_t)size, "receive: %m");
}

void channel_close(void) { close(connection); }
