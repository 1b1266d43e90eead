/* Prints the milliseconds and the private memory, in kB, that PMIx_Init takes. It waits for no other rank. */
#include "pmix_test.h"

static long private_memory(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long kilobytes = -1;
    while (status && fgets(line, sizeof line, status)) sscanf(line, "RssAnon: %ld", &kilobytes);
    REQUIRE(kilobytes >= 0, "no RssAnon in /proc/self/status");
    fclose(status);
    return kilobytes;
}

int main(void) {
    long before = private_memory();
    double began = now();
    check(PMIx_Init(&me, NULL, 0), "init");
    double took = now() - began;
    size = get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE)->data.uint32;
    printf("ok ranks=%u init=%.2f memory=%ld\n", size, took * 1e3, private_memory() - before);
    check(PMIx_Finalize(NULL, 0), "finalize");
}
