/* The last rank stays out of a fence with PMIX_TIMEOUT=1 until the others have given up on it, and
 * a later fence over everyone must still work. With `none` it is just 3 s late for the last fence.
 * Run: pmix_timeout [none] */
#include "pmix_test.h"

int main(int argc, char **argv) {
    (void)argc;
    start();
    fence(false);
    if (equal(argv[1], "none")) {
        if (me.rank == size - 1) sleep(3);
    } else if (me.rank == size - 1) {
        for (uint32_t rank = 0; rank < me.rank; rank++) require_number(rank, "test.gave-up", 1);
    } else {
        pmix_info_t timeout = timeout_of(1);
        pmix_status_t status = PMIx_Fence(NULL, 0, &timeout, 1);
        REQUIRE(status == PMIX_ERR_TIMEOUT, "the fence gave %s", PMIx_Error_string(status));
        put_number("test.gave-up", 1);
    }
    return finish("timeout");
}
