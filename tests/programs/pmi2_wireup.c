/* Rounds of put, fence and get of every rank's value, through Slurm's libpmi2.
 * Run: pmi2_wireup SIZE [ROUNDS] */
#include "test.h"
#include <slurm/pmi2.h>

int main(int argc, char **argv) {
    int spawned, size, rank, appnum, length, rounds = argc > 2 ? atoi(argv[2]) : 2;
    char job[256], key[PMI2_MAX_KEYLEN], value[PMI2_MAX_VALLEN];
    double began = now();
    REQUIRE(!PMI2_Init(&spawned, &size, &rank, &appnum), "init");
    REQUIRE(argc > 1 && size == atoi(argv[1]), "size is %d", size);
    REQUIRE(!PMI2_Job_GetId(job, sizeof job), "job id");
    double joined = now(), first = joined;
    for (int round = 0; round < rounds; round++) {
        snprintf(key, sizeof key, "key-%d-%d", round, rank);
        REQUIRE(!PMI2_KVS_Put(key, key + 4) && !PMI2_KVS_Fence(), "put and fence");
        for (int peer = 0; peer < size; peer++) {
            snprintf(key, sizeof key, "key-%d-%d", round, peer);
            REQUIRE(!PMI2_KVS_Get(job, PMI2_ID_NULL, key, value, sizeof value, &length), "get %s", key);
            REQUIRE(equal(value, key + 4), "%s is %s", key, value);
        }
        if (round == 0) first = now();
    }
    double ended = now();
    REQUIRE(!PMI2_KVS_Fence() && !PMI2_Finalize(), "finalize");
    if (rank == 0) print_times(size, joined - began, first - joined, ended - first, rounds);
}
