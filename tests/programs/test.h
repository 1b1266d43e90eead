/* Shared by all test programs. A program that finds everything right prints one line that starts
 * with `ok`, from one rank. Any rank that does not prints FAIL and the reason, and exits with 1. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition, ...)                                     \
    do {                                                            \
        if (condition) break;                                       \
        char why[2048];                                             \
        snprintf(why, sizeof why, __VA_ARGS__);                     \
        fprintf(stderr, "FAIL %s:%d: %s\n", __FILE__, __LINE__, why); \
        exit(1);                                                    \
    } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline bool equal(const char *left, const char *right) { return left && right && !strcmp(left, right); }

/* In seconds. All "nodes" of a test are on one machine, so ranks can compare theirs. */
static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Incompressible, and different for every rank and round. */
static inline void fill(char *bytes, size_t size, uint32_t rank, int round) {
    uint64_t state = ((uint64_t)rank << 32 | (uint32_t)round) * 0x9e3779b97f4a7c15u + 1;
    for (size_t at = 0; at < size; at += sizeof state) {
        state ^= state << 13, state ^= state >> 7, state ^= state << 17;
        if (size - at >= sizeof state) memcpy(bytes + at, &state, sizeof state);
        else memcpy(bytes + at, &state, size - at);
    }
}

/* The line that benchmarks read, in microseconds: initialization, round 0, the mean of the rest. */
static inline void print_times(uint32_t ranks, double init, double first, double rest, int rounds) {
    printf("ok ranks=%u init=%.0f first=%.0f round=%.1f\n", ranks, init * 1e6, first * 1e6,
           rounds > 1 ? rest * 1e6 / (rounds - 1) : 0);
}
