/* Shared by the PMIx programs. Most need at least four ranks on at least two nodes. */
#include "test.h"
#include <pmix.h>
#include <semaphore.h>

static pmix_proc_t me;
static uint32_t size;

static inline void check(pmix_status_t status, const char *what) {
    REQUIRE(status == PMIX_SUCCESS, "rank %u: %s: %s", me.rank, what, PMIx_Error_string(status));
}

static inline pmix_proc_t peer(pmix_rank_t rank) {
    pmix_proc_t proc = me;
    proc.rank = rank;
    return proc;
}

static inline pmix_info_t info_of(const char *key, const void *value, pmix_data_type_t type) {
    pmix_info_t info = {0};
    PMIx_Info_load(&info, key, value, type);
    return info;
}

static inline pmix_info_t flag(const char *key) { return info_of(key, &(bool){true}, PMIX_BOOL); }

static inline pmix_info_t timeout_of(int seconds) { return info_of(PMIX_TIMEOUT, &seconds, PMIX_INT); }

static inline pmix_value_t *get(pmix_rank_t rank, const char *key) {
    pmix_proc_t proc = peer(rank);
    pmix_value_t *value;
    pmix_status_t status = PMIx_Get(&proc, key, NULL, 0, &value);
    REQUIRE(status == PMIX_SUCCESS, "rank %u: %s of rank %d: %s", me.rank, key, (int)rank, PMIx_Error_string(status));
    return value;
}

static inline void put(const char *key, pmix_value_t value) {
    check(PMIx_Put(PMIX_GLOBAL, key, &value), "put");
    check(PMIx_Commit(), "commit");
}

static inline pmix_value_t number(uint32_t number) { return (pmix_value_t){PMIX_UINT32, .data.uint32 = number}; }

static inline void put_number(const char *key, uint32_t value) { put(key, number(value)); }

static inline void require_number(pmix_rank_t rank, const char *key, uint32_t expected) {
    uint32_t found = get(rank, key)->data.uint32;
    REQUIRE(found == expected, "%s of rank %d is %u, expected %u", key, (int)rank, found, expected);
}

/* A test value is what a rank publishes in one round: bytes that any other rank can recompute. */
static inline char *test_value(pmix_key_t key, pmix_rank_t rank, int round, size_t length) {
    static char *bytes;
    bytes = realloc(bytes, length + 1);
    fill(bytes, length, rank, round);
    snprintf(key, sizeof(pmix_key_t), "card.%d", round);
    return bytes;
}

static inline void put_test_value(int round, size_t length) {
    pmix_key_t key;
    char *bytes = test_value(key, me.rank, round, length);
    put(key, (pmix_value_t){PMIX_BYTE_OBJECT, .data.bo = {bytes, length}});
}

static inline void require_test_value(pmix_rank_t rank, int round, size_t length) {
    pmix_key_t key;
    char *bytes = test_value(key, rank, round, length);
    pmix_value_t *value = get(rank, key);
    REQUIRE(value->type == PMIX_BYTE_OBJECT && value->data.bo.size == length &&
                !memcmp(value->data.bo.bytes, bytes, length),
            "rank %u: value %d of rank %u is wrong", me.rank, round, rank);
    PMIX_VALUE_RELEASE(value);
}

static inline void fence(bool collect) {
    pmix_info_t info = flag(PMIX_COLLECT_DATA);
    check(PMIx_Fence(NULL, 0, collect ? &info : NULL, collect), "fence");
}

static inline void join(void) {
    check(PMIx_Init(&me, NULL, 0), "init");
    size = get(PMIX_RANK_WILDCARD, PMIX_JOB_SIZE)->data.uint32;
}

static inline void start(void) {
    join();
    REQUIRE(size >= 4, "needs four ranks, has %u", size);
}

static inline int finish(const char *name) {
    fence(false);
    check(PMIx_Finalize(NULL, 0), "finalize");
    if (me.rank == 0) printf("ok %s\n", name);
    return 0;
}
