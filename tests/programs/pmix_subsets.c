/* Fences over overlapping subsets, in flight at once: set k is every rank but k.
 * With `serial`, a rank finishes one fence before it starts the next.
 * Run: pmix_subsets [serial] */
#include "pmix_test.h"

static sem_t finished;

static void done(pmix_status_t status, void *unused) {
    (void)unused;
    check(status, "subset fence");
    sem_post(&finished);
}

int main(int argc, char **argv) {
    bool serial = argc > 1 && !strcmp(argv[1], "serial");
    start();
    sem_init(&finished, 0, 0);
    pmix_proc_t sets[size][size];
    pmix_info_t collect = flag(PMIX_COLLECT_DATA);
    put_number("test.value", 100 + me.rank);
    for (uint32_t i = 0; i < size; i++) {
        uint32_t k = serial ? i : (i + me.rank) % size, count = 0;
        if (k == me.rank) continue;
        for (uint32_t rank = 0; rank < size; rank++)
            if (rank != k) sets[k][count++] = peer(rank);
        check(PMIx_Fence_nb(sets[k], count, &collect, 1, done, NULL), "starting a fence");
        if (serial) sem_wait(&finished);
    }
    for (uint32_t i = 1; !serial && i < size; i++) sem_wait(&finished);
    for (uint32_t rank = 0; rank < size; rank++) require_number(rank, "test.value", 100 + rank);
    return finish("subsets");
}
