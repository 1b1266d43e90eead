/* The last rank never joins a fence with PMIX_TIMEOUT=2. The others must get PMIX_ERR_TIMEOUT in
 * 1 to 6 s, and a later fence over everyone must still work.
 */
#include "pmix_test.h"

int main(void) {
    start();
    fence(false);
    if (me.rank == size - 1) {
        sleep(8);
    } else {
        pmix_info_t timeout = {0};
        PMIx_Info_load(&timeout, PMIX_TIMEOUT, &(int){2}, PMIX_INT);
        double began = now();
        pmix_status_t status = PMIx_Fence(NULL, 0, &timeout, 1);
        double waited = now() - began;
        REQUIRE(status == PMIX_ERR_TIMEOUT && waited > 1 && waited < 6, "fence gave %s after %.1f s",
                PMIx_Error_string(status), waited);
    }
    return finish("timeout");
}
