/* A rank can list its node's ranks without naming the node. With `spawn`, rank 0 also starts two
 * children on the host of the last rank, and reads where they are. They must know that host by the
 * same node id as their parent does.
 * Run, with an absolute path: pmix_neighbours [spawn] */
#include "pmix_test.h"

static void require_neighbours(void) {
    uint32_t expected = get(PMIX_RANK_WILDCARD, PMIX_LOCAL_SIZE)->data.uint32;
    REQUIRE(get(PMIX_RANK_WILDCARD, PMIX_LOCAL_PROCS)->data.darray->size == expected, "PMIX_LOCAL_PROCS is wrong");
    pmix_proc_t *peers;
    size_t count;
    check(PMIx_Resolve_peers(NULL, me.nspace, &peers, &count), "resolve peers");
    REQUIRE(count == expected, "%zu peers, expected %u", count, expected);
    char *host = get(me.rank, PMIX_HOSTNAME)->data.string;
    for (size_t i = 0; i < count; i++)
        REQUIRE(equal(get(peers[i].rank, PMIX_HOSTNAME)->data.string, host), "rank %u is elsewhere", peers[i].rank);
}

static void spawn(char *program) {
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%u", get(size - 1, PMIX_NODEID)->data.uint32);
    pmix_info_t host = info_of(PMIX_HOST, get(size - 1, PMIX_HOSTNAME)->data.string, PMIX_STRING);
    pmix_app_t app = {program, (char *[]){program, "child", node_id, NULL}, NULL, "/", 2, &host, 1};
    pmix_proc_t child;
    check(PMIx_Spawn(NULL, 0, &app, 1, child.nspace), "spawn");
    for (child.rank = 0; child.rank < 2; child.rank++) {
        pmix_value_t *value;
        check(PMIx_Get(&child, PMIX_LOCAL_RANK, NULL, 0, &value), "a child's local rank");
        REQUIRE(value->data.uint16 == child.rank, "child %u has the local rank %u", child.rank, value->data.uint16);
    }
}

int main(int argc, char **argv) {
    join();
    require_neighbours();
    if (equal(argv[1], "child")) {
        require_number(me.rank, PMIX_NODEID, atoi(argv[2]));
        return PMIx_Finalize(NULL, 0);
    }
    if (equal(argv[1], "spawn") && me.rank == 0) spawn(argv[0]);
    return finish("neighbours");
}
