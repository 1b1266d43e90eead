/* Publish and lookup: a lookup can wait for a name, a name cannot be taken twice, and it is gone
 * once it is unpublished. */
#include "pmix_test.h"

static pmix_status_t look_up(pmix_pdata_t *found, bool wait) {
    pmix_info_t info = flag(PMIX_WAIT);
    *found = (pmix_pdata_t){.key = "test.service"};
    return PMIx_Lookup(found, 1, wait ? &info : NULL, wait);
}

int main(void) {
    start();
    bool owner = me.rank == size - 1;
    pmix_info_t name = info_of("test.service", "port 1", PMIX_STRING);
    pmix_pdata_t found;
    REQUIRE(look_up(&found, false) == PMIX_ERR_NOT_FOUND, "found a name before it was published");
    fence(false);
    if (owner) usleep(200000), check(PMIx_Publish(&name, 1), "publish");
    check(look_up(&found, true), "lookup");
    REQUIRE(found.value.type == PMIX_STRING && equal(found.value.data.string, "port 1"), "the value is wrong");
    REQUIRE(found.proc.rank == size - 1 && equal(found.proc.nspace, me.nspace), "the publisher is wrong");
    if (me.rank == 0) REQUIRE(PMIx_Publish(&name, 1) != PMIX_SUCCESS, "took another rank's name");
    fence(false);
    if (owner) check(PMIx_Unpublish((char *[]){"test.service", NULL}, NULL, 0), "unpublish");
    fence(false);
    REQUIRE(look_up(&found, false) == PMIX_ERR_NOT_FOUND, "found a name after it was unpublished");
    return finish("names");
}
