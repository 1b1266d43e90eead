/* Starts one rank of a job of any size: a real hub and the first node, while the other nodes stay away.
 * Run: one_rank NODES RANKS PROGRAM... */
#include "../../tests/programs/test.h"
#include <rollcall.h>
#include <sys/wait.h>

static void check(int error) { REQUIRE(error == ROLLCALL_OK, "%s", rollcall_error_message()); }

int main(int argc, char **argv) {
    REQUIRE(argc > 3, "usage: one_rank NODES RANKS PROGRAM...");
    char hosts[32];
    snprintf(hosts, sizeof hosts, "n[1-%d]", atoi(argv[1]));
    rollcall_config *config;
    rollcall_hub *hub;
    rollcall_node *node;
    const char *contact;
    check(rollcall_config_new(&config));
    check(rollcall_config_set(config, "interfaces", "127.0.0.1"));
    check(rollcall_hub_new(config, "large", &(rollcall_layout){.hosts = hosts, .size = atoi(argv[2])}, &hub));
    check(rollcall_hub_contact(hub, &contact));
    check(rollcall_node_new(config, contact, 0, &node));
    check(rollcall_node_prepare_rank(node, 0, environ));
    pid_t rank = fork();
    if (rank == 0) {
        if (rollcall_node_become_rank(node, 0) == ROLLCALL_OK) execv(argv[3], argv + 3);
        _exit(127);
    }
    REQUIRE(rank > 0, "fork: %m");
    /* A node answers its ranks once it knows where each runs. */
    const uint32_t *ranks;
    size_t count;
    check(rollcall_node_ranks(node, &ranks, &count));
    for (size_t i = 0; i < count; i++) check(rollcall_node_rank_started(node, ranks[i], rank));
    int status;
    REQUIRE(waitpid(rank, &status, 0) == rank && status == 0, "the rank failed");
    rollcall_node_free(node);
    rollcall_hub_free(hub);
    rollcall_config_free(config);
}
