/* Rank 0 notifies its own node, then only the last rank, then the whole namespace. Each other rank
 * must get just the events that were meant for it, with their source and payload. */
#include "pmix_test.h"

enum { NODE, LAST, EVERYONE, EVENTS, FIRST_CODE = PMIX_EXTERNAL_ERR_BASE - 100 };
static sem_t arrived[EVENTS];

static void handle(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[], size_t count,
                   pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *data) {
    (void)id, (void)results, (void)result_count;
    bool intact = false;
    for (size_t i = 0; i < count; i++) intact |= equal(info[i].key, "test.text") && equal(info[i].value.data.string, "news");
    REQUIRE(intact && source->rank == 0 && equal(source->nspace, me.nspace), "event %d lost its payload or source", code);
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post(&arrived[code - FIRST_CODE]);
}

static void notify(int event, pmix_data_range_t range) {
    pmix_proc_t last = peer(size - 1);
    pmix_info_t info[] = {info_of("test.text", "news", PMIX_STRING),
                          info_of(PMIX_EVENT_CUSTOM_RANGE, &(pmix_data_array_t){PMIX_PROC, 1, &last}, PMIX_DATA_ARRAY)};
    check(PMIx_Notify_event(FIRST_CODE + event, &me, range, info, 1 + (event == LAST), NULL, NULL), "notify");
}

int main(void) {
    start();
    pmix_status_t codes[EVENTS];
    for (int event = 0; event < EVENTS; event++) codes[event] = FIRST_CODE + event, sem_init(&arrived[event], 0, 0);
    REQUIRE(PMIx_Register_event_handler(codes, EVENTS, NULL, 0, handle, NULL, NULL) >= 0, "registering");
    fence(false);
    if (me.rank == 0) notify(NODE, PMIX_RANGE_LOCAL), notify(LAST, PMIX_RANGE_CUSTOM), notify(EVERYONE, PMIX_RANGE_NAMESPACE);
    bool near = get(0, PMIX_NODEID)->data.uint32 == get(me.rank, PMIX_NODEID)->data.uint32;
    bool meant[EVENTS] = {[NODE] = near, [LAST] = me.rank == size - 1, [EVERYONE] = true};
    for (int event = 0; me.rank && event < EVENTS; event++)
        if (meant[event]) sem_wait(&arrived[event]);
    fence(false);
    for (int event = 0; me.rank && event < EVENTS; event++)
        REQUIRE(sem_trywait(&arrived[event]), "rank %u got event %d once too often", me.rank, event);
    return finish("events");
}
