/* With no fence, each rank asks for several keys of every other rank at once, before the last rank
 * has put anything. Every get must wait for its value. */
#include "pmix_test.h"

enum { KEYS = 4 };
static sem_t finished;

static void arrived(pmix_status_t status, pmix_value_t *value, void *expected) {
    check(status, "get");
    REQUIRE(value->data.uint32 == (uintptr_t)expected, "got %u, expected %zu", value->data.uint32, (size_t)expected);
    sem_post(&finished);
}

int main(void) {
    const char *keys[KEYS] = {"test.a", "test.b", "test.c", "test.d"};
    start();
    sem_init(&finished, 0, 0);
    if (me.rank == size - 1) usleep(300000);
    for (int key = 0; key < KEYS; key++) {
        pmix_value_t value = number(me.rank * KEYS + key);
        check(PMIx_Put(PMIX_GLOBAL, keys[key], &value), "put");
    }
    check(PMIx_Commit(), "commit");
    pmix_proc_t procs[size];
    for (uintptr_t rank = 0; rank < size; rank++) {
        procs[rank] = peer(rank);
        for (int key = 0; key < KEYS && rank != me.rank; key++)
            check(PMIx_Get_nb(&procs[rank], keys[key], NULL, 0, arrived, (void *)(rank * KEYS + key)), "starting a get");
    }
    for (uint32_t i = 0; i < (size - 1) * KEYS; i++) sem_wait(&finished);
    return finish("many gets");
}
