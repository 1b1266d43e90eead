/* Rank 0 invites rank 1 to a group, or both bootstrap one. Neither is served, so the calls must fail.
 * Run: pmix_invite invite|bootstrap */
#include "pmix_test.h"

int main(int argc, char **argv) {
    join();
    pmix_info_t *results;
    size_t count;
    if (equal(argv[1], "bootstrap")) {
        pmix_info_t leaders = info_of("pmix.grp.btstrp", &(size_t){size}, PMIX_SIZE);
        REQUIRE(PMIx_Group_construct("group", &me, 1, &leaders, 1, &results, &count) != PMIX_SUCCESS, "bootstrapped");
    } else if (me.rank == 0) {
        pmix_status_t status = PMIx_Group_invite("group", (pmix_proc_t[]){me, peer(1)}, 2, NULL, 0, &results, &count);
        REQUIRE(status != PMIX_SUCCESS, "invited");
    }
    return finish(argv[1]);
}
