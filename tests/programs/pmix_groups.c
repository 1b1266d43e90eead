/* The even and the odd ranks each form a group at once, then all ranks form one, ROUNDS times over.
 * Members must agree on a context id, and groups that exist together must have different ones.
 * Run: pmix_groups [ROUNDS] */
#include "pmix_test.h"

static uint32_t construct(const char *name, uint32_t first, uint32_t stride) {
    pmix_proc_t *members = calloc(size, sizeof *members);
    size_t count = 0, results;
    for (uint32_t rank = first; rank < size; rank += stride) members[count++] = peer(rank);
    pmix_info_t assign = flag(PMIX_GROUP_ASSIGN_CONTEXT_ID), *result;
    check(PMIx_Group_construct(name, members, count, &assign, 1, &result, &results), name);
    free(members);
    for (size_t i = 0; i < results; i++)
        if (equal(result[i].key, PMIX_GROUP_CONTEXT_ID)) return result[i].value.data.size;
    REQUIRE(false, "%s has no context id", name);
}

int main(int argc, char **argv) {
    start();
    char half[32], all[32];
    uint32_t half_id = 0, all_id = 0;
    for (int round = argc > 1 ? atoi(argv[1]) : 2; round > 0; round--) {
        snprintf(half, sizeof half, "half-%u-%d", me.rank % 2, round);
        snprintf(all, sizeof all, "all-%d", round);
        half_id = construct(half, me.rank % 2, 2);
        all_id = construct(all, 0, 1);
        check(PMIx_Group_destruct(all, NULL, 0), "destruct");
        check(PMIx_Group_destruct(half, NULL, 0), "destruct");
    }
    put_number("test.half", half_id);
    put_number("test.all", all_id);
    fence(true);
    REQUIRE(half_id != all_id, "two groups have the id %u", all_id);
    for (uint32_t rank = 0; rank < size; rank++) {
        require_number(rank, "test.all", all_id);
        bool same = get(rank, "test.half")->data.uint32 == half_id;
        REQUIRE(same == (rank % 2 == me.rank % 2), "ranks %u and %u disagree about their halves", rank, me.rank);
    }
    return finish("groups");
}
