/* Through Slurm's libpmi2, rank 0 spawns two children. They connect to their parent's job, and read
 * the key that its last rank has put.
 * Run, with an absolute path: pmi2_spawn */
#include "test.h"
#include <slurm/pmi2.h>

static char value[PMI2_MAX_VALLEN];

static int child(const char *parent, int rank) {
    int length;
    REQUIRE(!PMI2_Job_Connect(parent, NULL), "connect");
    REQUIRE(!PMI2_KVS_Get(parent, PMI2_ID_NULL, "key", value, sizeof value, &length), "the parent's key is missing");
    REQUIRE(equal(value, "parent's"), "the value is %s", value);
    REQUIRE(PMI2_KVS_Get(NULL, PMI2_ID_NULL, "key", value, sizeof value, &length), "found the key in the wrong job");
    REQUIRE(!PMI2_Job_Disconnect(parent) && !PMI2_KVS_Fence(), "disconnect");
    if (rank == 0) puts("ok spawn");
    return PMI2_Finalize();
}

int main(int argc, char **argv) {
    int spawned, size, rank, appnum, errors[2];
    char job[256], children[256];
    REQUIRE(!PMI2_Init(&spawned, &size, &rank, &appnum) && !PMI2_Job_GetId(job, sizeof job), "init");
    if (spawned) return child(argv[1], rank);
    if (rank == size - 1) REQUIRE(!PMI2_KVS_Put("key", "parent's"), "put");
    REQUIRE(!PMI2_KVS_Fence(), "fence");
    if (rank == 0)
        REQUIRE(!PMI2_Job_Spawn(1, (const char *[]){argv[0]}, (int[]){1}, (const char **[]){(const char *[]){job}}, (int[]){2},
                                NULL, NULL, 0, NULL, children, sizeof children, errors), "spawn");
    return PMI2_Finalize();
}
