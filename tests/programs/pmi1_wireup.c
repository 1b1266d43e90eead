/* Rounds of put, barrier and get of every rank's value, in PMI-1's own words on PMI_FD.
 * Run: pmi1_wireup SIZE [ROUNDS] */
#include "test.h"
#include <stdarg.h>

static int descriptor;
static FILE *answers;

/* Sends one line, and returns the word that follows `field` in the answer. */
static char *ask(const char *field, const char *format, ...) {
    static char line[2048];
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vdprintf(descriptor, format, arguments) > 0 && fgets(line, sizeof line, answers), "no answer");
    va_end(arguments);
    char *found = strstr(line, field), *status = strstr(line, " rc=");
    REQUIRE(found && (!status || atoi(status + 4) == 0), "unexpected answer: %.400s", line);
    return strtok(found + strlen(field), " \n");
}

int main(int argc, char **argv) {
    REQUIRE(argc > 1 && getenv("PMI_FD") && equal(getenv("PMI_SIZE"), argv[1]), "PMI_FD or PMI_SIZE is wrong");
    int size = atoi(argv[1]), rank = atoi(getenv("PMI_RANK")), rounds = argc > 2 ? atoi(argv[2]) : 2;
    answers = fdopen(descriptor = atoi(getenv("PMI_FD")), "r");
    double began = now();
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
