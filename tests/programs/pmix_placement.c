/* One rank of a job that is dealt in turn to the hosts n1 to nNODES, and whose second half is a second program.
 * Checks what it learns of every rank, with no fence. HOW is `optional`, as Open MPI asks, `refresh`, or `read`, which
 * first gets the rank's key `card`.
 * Run: pmix_placement RELEASE NODES HOW */
#include "pmix_test.h"

static pmix_value_t *ask(pmix_rank_t rank, const char *key, const char *directive) {
    pmix_proc_t proc = peer(rank);
    /* libpmix 3 lacks PMIx_Info_load. */
    pmix_info_t info = {.value = {PMIX_BOOL, .data.flag = true}};
    strcpy(info.key, directive);
    pmix_value_t *value;
    pmix_status_t status = PMIx_Get(&proc, key, &info, 1, &value);
    REQUIRE(status == PMIX_SUCCESS, "%s of rank %u: %s", key, rank, PMIx_Error_string(status));
    return value;
}

static void require_peers(const char *host, uint32_t node, uint32_t nodes) {
    pmix_proc_t *peers;
    size_t count;
    check(PMIx_Resolve_peers(host, me.nspace, &peers, &count), "resolve peers");
    REQUIRE(count == size / nodes, "%s has %zu ranks", host, count);
    for (size_t i = 0; i < count; i++) REQUIRE(peers[i].rank == node + i * nodes, "%s has rank %u", host, peers[i].rank);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4, "usage: pmix_placement RELEASE NODES HOW");
    uint32_t release = atoi(argv[1]), nodes = atoi(argv[2]);
    bool refresh = !strcmp(argv[3], "refresh"), read = !strcmp(argv[3], "read");
    const char *directive = refresh ? PMIX_GET_REFRESH_CACHE : PMIX_OPTIONAL;
    join();
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t node = rank % nodes;
        char host[16];
        snprintf(host, sizeof host, "n%u", node + 1);
        if (read && rank != me.rank) get(rank, "card");
        const char *found = ask(rank, PMIX_HOSTNAME, directive)->data.string;
        REQUIRE(!strcmp(found, host), "rank %u is on %s, not %s", rank, host, found);
        REQUIRE(ask(rank, PMIX_APPNUM, directive)->data.uint32 == (rank >= size / 2), "the program of rank %u", rank);
        /* libpmix 4.2 looks for a node id under the host, where no reply to a get can put one. */
        if (!(read && release == 4))
            REQUIRE(ask(rank, PMIX_NODEID, directive)->data.uint32 == node, "the node id of rank %u", rank);
        if (rank >= nodes) continue;
        require_peers(host, node, nodes);
        /* libpmix 3 takes this for a question about the caller's node. */
        if (release > 3) require_number(rank, PMIX_LOCALLDR, node);
    }
    check(PMIx_Finalize(NULL, 0), "finalize");
}
