/* A bare PMI-1 client, which finds its server as MPICH does. */
#include "test.h"
#include <arpa/inet.h>
#include <stdarg.h>

static int descriptor, rank, size;
static FILE *answers;

/* Reads one line, and returns the word that follows `field` in it. */
static inline char *expect(const char *field) {
    static char line[2048];
    REQUIRE(fgets(line, sizeof line, answers), "no answer");
    char *found = strstr(line, field), *status = strstr(line, " rc=");
    REQUIRE(found && (!status || atoi(status + 4) == 0), "unexpected answer: %.400s", line);
    return strtok(found + strlen(field), " \n");
}

/* Sends one line, and returns the word that follows `field` in the answer. */
static inline char *ask(const char *field, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vdprintf(descriptor, format, arguments) > 0, "cannot send");
    va_end(arguments);
    return expect(field);
}

/* Sets `rank` and `size`: from variables with PMI_FD, and from the server with PMI_PORT. */
static inline void open_connection(void) {
    if (getenv("PMI_FD")) {
        REQUIRE(getenv("PMI_RANK") && getenv("PMI_SIZE"), "PMI_RANK or PMI_SIZE is missing");
        answers = fdopen(descriptor = atoi(getenv("PMI_FD")), "r");
        rank = atoi(getenv("PMI_RANK"));
        size = atoi(getenv("PMI_SIZE"));
        return;
    }
    char host[64];
    unsigned short port;
    REQUIRE(getenv("PMI_PORT") && getenv("PMI_ID"), "there is neither PMI_FD nor PMI_PORT with PMI_ID");
    REQUIRE(sscanf(getenv("PMI_PORT"), "%63[^:]:%hu", host, &port) == 2, "PMI_PORT is malformed");
    struct sockaddr_in server = {AF_INET, htons(port), {inet_addr(host)}};
    descriptor = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(!connect(descriptor, (struct sockaddr *)&server, sizeof server), "cannot connect: %m");
    answers = fdopen(descriptor, "r");
    ask("cmd=initack", "cmd=initack pmiid=%s\n", getenv("PMI_ID"));
    size = atoi(expect("cmd=set size="));
    rank = atoi(expect("cmd=set rank="));
    expect("cmd=set debug=");
}
