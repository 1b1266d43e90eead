/* Before any fence, reads every rank's PMIX_HOSTNAME and PMIX_NODEID and resolves its node's peers.
 * Afterwards compares all three with the host names that the ranks themselves report.
 */
#include "pmix_test.h"

int main(void) {
    start();
    char host[256] = "", *names[size];
    uint32_t ids[size];
    pmix_proc_t *peers[size];
    size_t counts[size];
    for (uint32_t rank = 0; rank < size; rank++) {
        names[rank] = get(rank, PMIX_HOSTNAME)->data.string;
        ids[rank] = get(rank, PMIX_NODEID)->data.uint32;
        check(PMIx_Resolve_peers(names[rank], me.nspace, &peers[rank], &counts[rank]), "resolve peers");
    }
    gethostname(host, sizeof host - 1);
    put("test.host", (pmix_value_t){.type = PMIX_STRING, .data.string = host});
    fence(true);
    for (uint32_t a = 0; a < size; a++) {
        char *truth = get(a, "test.host")->data.string;
        REQUIRE(!strcmp(names[a], truth), "rank %u is on %s, not %s", a, truth, names[a]);
        for (uint32_t b = 0; b < size; b++) {
            bool together = !strcmp(names[a], names[b]), listed = false;
            for (size_t i = 0; i < counts[a]; i++) listed |= peers[a][i].rank == b;
            REQUIRE(together == (ids[a] == ids[b]), "ranks %u, %u have node ids %u, %u", a, b, ids[a], ids[b]);
            REQUIRE(together == listed, "the peers of %s are wrong about rank %u", names[a], b);
        }
    }
    return finish("layout");
}
