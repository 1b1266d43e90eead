/* For bound ranks of one node: by their locality strings two share a hardware thread exactly if the
 * kernel says so. The topology must have come with the job data. The ok line counts the ranks that
 * share none with rank 0. */
#include "pmix_test.h"
#include <sched.h>

/* PMIx_Get_relative_locality wants a prefix that OpenPMIx's own server does not write either. */
static char *locality(pmix_rank_t rank) {
    char *text;
    REQUIRE(asprintf(&text, "hwloc:%s", get(rank, PMIX_LOCALITY_STRING)->data.string) > 0, "no memory");
    return text;
}

int main(void) {
    join();
    cpu_set_t mine, both;
    sched_getaffinity(0, sizeof mine, &mine);
    put("test.cpus", (pmix_value_t){PMIX_BYTE_OBJECT, .data.bo = {(char *)&mine, sizeof mine}});
    fence(true);
    REQUIRE(strstr(get(PMIX_RANK_WILDCARD, "pmix.hwlocxml2")->data.string, "<topology"), "no topology");
    char *here = locality(me.rank), verdict[32];
    int apart = 0;
    for (uint32_t rank = 0; rank < size; rank++) {
        char *there = locality(rank);
        pmix_locality_t shared = 0;
        PMIx_Get_relative_locality(here, there, &shared); /* libpmix 4.2 returns an error even when it worked. */
        REQUIRE(shared & PMIX_LOCALITY_SHARE_NODE, "cannot compare %s with %s", here, there);
        CPU_AND(&both, &mine, (cpu_set_t *)get(rank, "test.cpus")->data.bo.bytes);
        REQUIRE(!CPU_COUNT(&both) == !(shared & PMIX_LOCALITY_SHARE_HWTHREAD), "ranks %u (%s) and %u (%s) share %d CPUs",
                me.rank, here, rank, there, CPU_COUNT(&both));
        apart += !CPU_COUNT(&both);
    }
    snprintf(verdict, sizeof verdict, "apart=%d", apart);
    return finish(verdict);
}
