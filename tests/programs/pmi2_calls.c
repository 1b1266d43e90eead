/* The calls of Slurm's libpmi2 beyond put and get, on ranks placed in blocks of PER_NODE.
 * Run: pmi2_calls ring|attributes|names|abort PER_NODE */
#include "test.h"
#include <slurm/pmi2.h>

static int size, rank, per_node;
static char value[PMI2_MAX_VALLEN], expected[PMI2_MAX_VALLEN];

static void ring(void) {
    char left[32], right[32];
    int place, places;
    /* A place in the ring need not be the rank: a first ring finds it, and a second checks the neighbours. */
    REQUIRE(!PMIX_Ring("first", &place, &places, left, right, sizeof left) && places == size, "ring of %d", places);
    snprintf(value, sizeof value, "%d", place);
    REQUIRE(!PMIX_Ring(value, &place, &places, left, right, sizeof left), "second ring");
    REQUIRE(atoi(left) == (place + size - 1) % size && atoi(right) == (place + 1) % size, "%d is between %s and %s",
            place, left, right);
}

static void attributes(void) {
    int found;
    snprintf(expected, sizeof expected, "(vector,(0,%d,%d))", size / per_node, per_node);
    REQUIRE(!PMI2_Info_GetJobAttr("PMI_process_mapping", value, sizeof value, &found) && found, "no mapping");
    REQUIRE(equal(value, expected), "the mapping is %s", value);
    REQUIRE(!PMI2_Info_GetJobAttr("universeSize", value, sizeof value, &found) && found && atoi(value) >= size, "universe");
    REQUIRE(!PMI2_Info_GetJobAttr("no-such", value, sizeof value, &found) && !found, "found a job attribute");
    REQUIRE(!PMI2_Info_GetNodeAttr("no-such", value, sizeof value, &found, false) && !found, "found a node attribute");
    snprintf(expected, sizeof expected, "node=%d; of some", rank / per_node);
    if (rank % per_node == 0) {
        usleep(200000);
        REQUIRE(!PMI2_Info_PutNodeAttr("segment", expected), "putting a node attribute");
    }
    REQUIRE(!PMI2_Info_GetNodeAttr("segment", value, sizeof value, &found, true) && found, "no node attribute");
    REQUIRE(equal(value, expected), "rank %d got %s", rank, value);
}

static void names(void) {
    if (rank == size - 1) REQUIRE(!PMI2_Nameserv_publish("service", NULL, "port-1"), "publish");
    PMI2_KVS_Fence();
    REQUIRE(!PMI2_Nameserv_lookup("service", NULL, value, sizeof value) && equal(value, "port-1"), "found %s", value);
    PMI2_KVS_Fence();
    if (rank == size - 1) REQUIRE(!PMI2_Nameserv_unpublish("service", NULL), "unpublish");
    PMI2_KVS_Fence();
    REQUIRE(PMI2_Nameserv_lookup("service", NULL, value, sizeof value), "found a name after it was unpublished");
}

int main(int argc, char **argv) {
    int spawned, appnum;
    REQUIRE(argc == 3 && !PMI2_Init(&spawned, &size, &rank, &appnum) && size > 1, "init");
    per_node = atoi(argv[2]);
    if (equal(argv[1], "ring")) ring();
    else if (equal(argv[1], "attributes")) attributes();
    else if (equal(argv[1], "names")) names();
    else if (rank == size - 1) PMI2_Abort(true, "out of cheese");
    else pause();
    REQUIRE(!PMI2_KVS_Fence() && !PMI2_Finalize(), "finalize");
    if (rank == 0) printf("ok %s\n", argv[1]);
}
