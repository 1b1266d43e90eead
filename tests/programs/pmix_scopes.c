/* A local key is seen only on its owner's node, a remote one only off it, a global one everywhere.
 * Run: pmix_scopes collect|direct */
#include "pmix_test.h"

static void require_seen(pmix_rank_t rank, const char *key, bool expected) {
    if (expected) return require_number(rank, key, rank);
    pmix_proc_t proc = peer(rank);
    pmix_info_t timeout = timeout_of(1);
    pmix_value_t *value;
    REQUIRE(PMIx_Get(&proc, key, &timeout, 1, &value) != PMIX_SUCCESS, "rank %u sees %s of rank %u", me.rank, key, rank);
}

int main(int argc, char **argv) {
    (void)argc;
    start();
    pmix_value_t mine = number(me.rank);
    check(PMIx_Put(PMIX_LOCAL, "test.local", &mine), "put");
    check(PMIx_Put(PMIX_REMOTE, "test.remote", &mine), "put");
    put("test.global", mine);
    fence(equal(argv[1], "collect"));
    uint32_t next = (me.rank + 1) % size;
    bool together = get(next, PMIX_NODEID)->data.uint32 == get(me.rank, PMIX_NODEID)->data.uint32;
    require_seen(next, "test.global", true);
    require_seen(next, "test.local", together);
    require_seen(next, "test.remote", !together);
    return finish("scopes");
}
