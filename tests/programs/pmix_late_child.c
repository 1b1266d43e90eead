/* Rank 0 outlives the others, and then spawns a child that reads the key of each of them.
 * Run, with an absolute path and a slot to spare: pmix_late_child */
#include "pmix_test.h"

static int child(const char *parents, uint32_t count) {
    check(PMIx_Init(&me, NULL, 0), "init");
    for (uint32_t rank = 1; rank < count; rank++) {
        pmix_proc_t owner;
        pmix_value_t *value;
        PMIX_LOAD_PROCID(&owner, parents, rank);
        check(PMIx_Get(&owner, "test.square", NULL, 0, &value), "a finished rank's key");
        REQUIRE(value->data.uint32 == rank * rank, "rank %u left %u", rank, value->data.uint32);
    }
    puts("ok child");
    return PMIx_Finalize(NULL, 0);
}

int main(int argc, char **argv) {
    if (argc == 3) return child(argv[1], atoi(argv[2]));
    start();
    put_number("test.square", me.rank * me.rank);
    fence(true);
    if (me.rank == 0) {
        char count[16];
        snprintf(count, sizeof count, "%u", size);
        pmix_app_t app = {.cmd = argv[0], .argv = (char *[]){argv[0], me.nspace, count, NULL}, .maxprocs = 1};
        pmix_nspace_t spawned;
        sleep(1);
        check(PMIx_Spawn(NULL, 0, &app, 1, spawned), "spawn");
    }
    return PMIx_Finalize(NULL, 0);
}
