/* Every round overwrites a large key, adds a small one, and reads the next rank's small one.
 * The rank's parent, which is its server, must never have grown by more than this many MiB.
 *
 *   pmix_overwrites collect|direct MIB */
#include "pmix_test.h"

enum { ROUNDS = 60, LARGE = 1 << 20 };

static long parent_peak_kib(void) {
    char path[64], line[256];
    long peak = 0;
    snprintf(path, sizeof path, "/proc/%d/status", getppid());
    FILE *status = fopen(path, "r");
    REQUIRE(status, "cannot open %s", path);
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &peak);
    fclose(status);
    REQUIRE(peak > 0, "%s has no VmHWM", path);
    return peak;
}

int main(int argc, char **argv) {
    static char large[LARGE];
    REQUIRE(argc == 3, "usage: pmix_overwrites collect|direct MIB");
    start();
    long before = parent_peak_kib();
    for (int round = 0; round < ROUNDS; round++) {
        fill(large, LARGE, me.rank, round);
        put("large", (pmix_value_t){PMIX_BYTE_OBJECT, .data.bo = {large, LARGE}});
        put_test_value(round, 8);
        fence(!strcmp(argv[1], "collect"));
        require_test_value((me.rank + 1) % size, round, 8);
    }
    long growth = (parent_peak_kib() - before) / 1024;
    REQUIRE(growth <= atol(argv[2]), "the server of rank %u grew by %ld MiB", me.rank, growth);
    return finish("overwrites");
}
