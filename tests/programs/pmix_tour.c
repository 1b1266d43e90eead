/* Makes most PMIx calls once, as rank 0 of the scripted job in src/pmix/tests/recorded.rs.
 * Run: pmix_tour RELEASE    (libpmix's major version) */
#include "pmix_test.h"

/* libpmix 3 lacks these, and PMIx_Info_load too. */
#pragma weak PMIx_Group_construct
#pragma weak PMIx_Group_destruct

enum { OWN_EVENT = -4000, DEATH = -200 };
static sem_t died;

static pmix_info_t info(const char *key, pmix_value_t value) {
    pmix_info_t info = {.value = value};
    strcpy(info.key, key);
    return info;
}

static pmix_value_t text(char *text) { return (pmix_value_t){PMIX_STRING, .data.string = text}; }

static const pmix_value_t yes = {PMIX_BOOL, .data.flag = true};

static void keys(int release) {
    REQUIRE(size == 2 && equal(get(1, PMIX_HOSTNAME)->data.string, "n2"), "the layout is wrong");
    put("mine", text("text"));
    pmix_info_t directives[] = {info(PMIX_COLLECT_DATA, yes), info(PMIX_TIMEOUT, (pmix_value_t){PMIX_INT, .data.integer = 30})};
    check(PMIx_Fence(NULL, 0, directives, 2), "fence");
    REQUIRE(equal(get(1, "theirs")->data.string, "old"), "the value is wrong");
    pmix_proc_t other = peer(1);
    pmix_value_t *value;
    REQUIRE(PMIx_Get(&other, "absent", NULL, 0, &value) != PMIX_SUCCESS, "found a key that nobody put");
    if (release < 4) return;
    pmix_info_t refresh = info(PMIX_GET_REFRESH_CACHE, yes);
    check(PMIx_Get(&other, "theirs", &refresh, 1, &value), "refresh");
    REQUIRE(equal(value->data.string, "new"), "the value is stale");
}

static void group(void) {
    pmix_info_t assign = info(PMIX_GROUP_ASSIGN_CONTEXT_ID, yes), *results;
    size_t count, id = 0;
    check(PMIx_Group_construct("group", (pmix_proc_t[]){me, peer(1)}, 2, &assign, 1, &results, &count), "construct");
    for (size_t i = 0; i < count; i++)
        if (equal(results[i].key, PMIX_GROUP_CONTEXT_ID)) id = results[i].value.data.size;
    REQUIRE(id == 7, "the context id is %zu", id);
    check(PMIx_Group_destruct("group", NULL, 0), "destruct");
}

static void names(void) {
    pmix_info_t name = info("service", text("port"));
    pmix_pdata_t found = {.key = "service"};
    check(PMIx_Publish(&name, 1), "publish");
    check(PMIx_Lookup(&found, 1, NULL, 0), "lookup");
    REQUIRE(found.proc.rank == 1 && equal(found.value.data.string, "port"), "the name is wrong");
    check(PMIx_Unpublish((char *[]){"service", NULL}, NULL, 0), "unpublish");
}

static void handle_death(size_t id, pmix_status_t code, const pmix_proc_t *source, pmix_info_t info[], size_t count,
                         pmix_info_t *results, size_t result_count, pmix_event_notification_cbfunc_fn_t done, void *data) {
    REQUIRE(source->rank == 1, "rank %u has died", source->rank);
    done(PMIX_EVENT_ACTION_COMPLETE, NULL, 0, NULL, NULL, data);
    sem_post(&died);
}

static void registered(pmix_status_t status, size_t id, void *ready) { check(status, "register"), sem_post(ready); }

static void notified(pmix_status_t status, void *ready) { check(status, "notify"), sem_post(ready); }

static void events(void) {
    static sem_t ready;
    sem_init(&ready, 0, 0), sem_init(&died, 0, 0);
    PMIx_Register_event_handler((pmix_status_t[]){DEATH}, 1, NULL, 0, handle_death, registered, &ready);
    sem_wait(&ready);
    check(PMIx_Notify_event(OWN_EVENT, &me, PMIX_RANGE_NAMESPACE, NULL, 0, notified, &ready), "notify");
    sem_wait(&ready), sem_wait(&died);
}

static void controlled(pmix_status_t status, pmix_info_t *info, size_t count, void *ready, pmix_release_cbfunc_t release, void *data) {
    check(status, "job control"), sem_post(ready);
}

static void clean_up(void) {
    static sem_t ready;
    sem_init(&ready, 0, 0);
    pmix_info_t file = info(PMIX_REGISTER_CLEANUP, text("/dev/shm/segment"));
    check(PMIx_Job_control_nb(NULL, 0, &file, 1, controlled, &ready), "job control");
    sem_wait(&ready);
}

static void spawn(void) {
    pmix_info_t host = info(PMIX_HOST, text("n2"));
    pmix_app_t app = {"child", (char *[]){"child", "argument", NULL}, (char *[]){"PMIX_OWN=1", NULL}, "/", 2, &host, 1};
    pmix_proc_t both[] = {me, {.rank = PMIX_RANK_WILDCARD}};
    check(PMIx_Spawn(NULL, 0, &app, 1, both[1].nspace), "spawn");
    REQUIRE(equal(both[1].nspace, "job@1"), "the children are %s", both[1].nspace);
    check(PMIx_Connect(both, 2, NULL, 0), "connect");
    pmix_value_t *value;
    check(PMIx_Get(&both[1], PMIX_JOB_SIZE, NULL, 0, &value), "the children's number");
    REQUIRE(value->data.uint32 == 2, "there are %u children", value->data.uint32);
    check(PMIx_Disconnect(both, 2, NULL, 0), "disconnect");
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2, "usage: pmix_tour RELEASE");
    int release = atoi(argv[1]);
    alarm(60);
    REQUIRE(atoi(strpbrk(PMIx_Get_version(), "0123456789")) == release, "this is %s", PMIx_Get_version());
    join();
    keys(release);
    if (release >= 4) group();
    names();
    events();
    clean_up();
    spawn();
    check(PMIx_Abort(7, "why", NULL, 0), "abort");
    check(PMIx_Finalize(NULL, 0), "finalize");
}
