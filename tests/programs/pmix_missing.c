/* Rank 0 asks for what is not there.
 *   unput   a key of each other rank, none of which has ever committed; it must not be found
 *   key     a key of the last rank, which puts it once the file FILE exists
 *   name    a name that the last rank publishes once FILE exists
 *   fence   a second fence, which the last rank enters once FILE exists
 * Run: pmix_missing unput|key|name|fence [FILE] */
#include "pmix_test.h"

int main(int argc, char **argv) {
    REQUIRE(argc > 1, "see the source's header");
    const char *what = argv[1];
    start();
    if (!equal(what, "key")) fence(true);
    if (me.rank == size - 1 && argc > 2)
        while (access(argv[2], F_OK)) usleep(50000);

    if (equal(what, "unput") && me.rank == 0) {
        for (uint32_t rank = 1; rank < size; rank++) {
            pmix_proc_t owner = peer(rank);
            pmix_value_t *value;
            pmix_status_t status = PMIx_Get(&owner, "test.unput", NULL, 0, &value);
            REQUIRE(status != PMIX_SUCCESS, "found a key that rank %u never put", rank);
        }
    } else if (equal(what, "key")) {
        if (me.rank == size - 1) put_number("test.late", 7);
        if (me.rank == 0) require_number(size - 1, "test.late", 7);
        check(PMIx_Finalize(NULL, 0), "finalize");
        if (me.rank == 0) puts("ok key");
        return 0;
    } else if (equal(what, "name")) {
        pmix_info_t name = info_of("test.late", "port", PMIX_STRING), wait = flag(PMIX_WAIT);
        pmix_pdata_t found = {.key = "test.late"};
        if (me.rank == size - 1) check(PMIx_Publish(&name, 1), "publish");
        if (me.rank == 0) check(PMIx_Lookup(&found, 1, &wait, 1), "lookup");
    }
    return finish(what);
}
