/* Rounds of put, barrier and get of every rank's value, in PMI-1's own words.
 * Run: pmi1_wireup SIZE [ROUNDS] */
#include "pmi1_test.h"

int main(int argc, char **argv) {
    int rounds = argc > 2 ? atoi(argv[2]) : 2;
    double began = now();
    open_connection();
    REQUIRE(argc > 1 && size == atoi(argv[1]), "the job's size is given as %d", size);
    ask("cmd=response_to_init", "cmd=init pmi_version=1 pmi_subversion=1\n");
    char *space = strdup(ask(" kvsname=", "cmd=get_my_kvsname\n")), expected[32];
    double joined = now(), first = joined;
    for (int round = 0; round < rounds; round++) {
        ask("cmd=put_result", "cmd=put kvsname=%s key=key-%d-%d value=%d-%d\n", space, round, rank, round, rank);
        ask("cmd=barrier_out", "cmd=barrier_in\n");
        for (int peer = 0; peer < size; peer++) {
            snprintf(expected, sizeof expected, "%d-%d", round, peer);
            char *value = ask(" value=", "cmd=get kvsname=%s key=key-%s\n", space, expected);
            REQUIRE(equal(value, expected), "key-%s is %s", expected, value);
        }
        if (round == 0) first = now();
    }
    double ended = now();
    ask("cmd=barrier_out", "cmd=barrier_in\n");
    ask("cmd=finalize_ack", "cmd=finalize\n");
    if (rank == 0) print_times(size, joined - began, first - joined, ended - first, rounds);
}
