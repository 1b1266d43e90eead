/* A launcher accepts, refuses and ignores spawns. The test plays the ranks itself, in PMI-1. */
#include "check.h"

static rollcall_event *ask_to_spawn(const rollcall_hub *hub, int socket) {
    send_text(socket, "mcmd=spawn\nnprocs=2\nexecname=worker\ntotspawns=1\nspawnssofar=1\narg1=two words\nargcnt=1\n"
                      "preput_num=0\ninfo_num=2\ninfo_key_0=wdir\ninfo_val_0=/there\ninfo_key_1=host\ninfo_val_1=b\nendcmd\n");
    return hub_event(hub, ROLLCALL_EVENT_SPAWN);
}

static void ask_with_key(int socket, const char *key, const char *value) {
    char request[256];
    snprintf(request, sizeof request, "mcmd=spawn\nnprocs=1\nexecname=worker\ntotspawns=1\nspawnssofar=1\nargcnt=0\n"
             "preput_num=0\ninfo_num=1\ninfo_key_0=%s\ninfo_val_0=%s\nendcmd\n", key, value);
    send_text(socket, request);
}

static void expect_refusal(const rollcall_hub *hub, int socket, const char *reason) {
    CHECK(!answer_holds(socket, "rc=0"));
    rollcall_event *message = hub_event(hub, ROLLCALL_EVENT_MESSAGE);
    CHECK(strstr(message->text, reason));
    rollcall_event_free(message);
}

/* Takes back an accepted spawn. The very next events say why, and that only this spawn has ended. */
static void take_back(const rollcall_hub *hub, int parent, rollcall_event *spawn) {
    rollcall_event *event;
    OK(rollcall_event_refuse_spawn(spawn, "no such program"));
    CHECK(!answer_holds(parent, "rc=0"));
    OK(rollcall_hub_next_event(hub, PATIENCE, &event));
    CHECK(event->kind == ROLLCALL_EVENT_MESSAGE && strstr(event->text, "no such program"));
    rollcall_event_free(event);
    OK(rollcall_hub_next_event(hub, PATIENCE, &event));
    CHECK(event->kind == ROLLCALL_EVENT_SPAWN_ENDED && event->spawn == spawn->spawn && event->status == 0);
    CHECK(event->length == 0);
    rollcall_event_free(event);
    rollcall_event_free(spawn);
}

static const char *accept_one_rank(rollcall_event *spawn) {
    const char *contact;
    OK(rollcall_event_accept_spawn(spawn, &(rollcall_layout){.hosts = "b", .size = 1}, &contact));
    return contact;
}

/* The user hears that a mapping is ignored only if the launcher has not asked for it. */
static void check_mappings(const rollcall_hub *hub, int parent) {
    const char *mapping;
    ask_with_key(parent, "npernode", "1");
    rollcall_event *spawn = hub_event(hub, ROLLCALL_EVENT_SPAWN);
    uint64_t first = spawn->spawn;
    FAILS(rollcall_event_mapping(NULL, 0, &mapping), ROLLCALL_INVALID, "event is NULL");
    FAILS(rollcall_event_mapping(spawn, 1, &mapping), ROLLCALL_INVALID, "no program 1");
    OK(rollcall_event_mapping(spawn, 0, &mapping));
    CHECK(!strcmp(mapping, "ppr:1:node"));
    accept_one_rank(spawn);
    take_back(hub, parent, spawn);

    ask_with_key(parent, "map_by", "node");
    spawn = hub_event(hub, ROLLCALL_EVENT_SPAWN);
    CHECK(spawn->spawn != first);
    accept_one_rank(spawn);
    rollcall_event *message = hub_event(hub, ROLLCALL_EVENT_MESSAGE);
    CHECK(strstr(message->text, "ignores the mapping \"node\""));
    rollcall_event_free(message);
    take_back(hub, parent, spawn);
}

static int has(char *const *environment, const char *entry) {
    while (*environment && strcmp(*environment, entry))
        environment++;
    return *environment != NULL;
}

/* A spawn's own PMIX_* variable reaches its rank, and an outer launcher's does not. */
static void check_variables(const rollcall_config *config, const rollcall_hub *hub, int parent) {
    char *inherited[] = {"PMIX_OUTER=1", "PMIX_OWN=old", "KEPT=1", NULL}, *malformed[] = {"NAME", NULL};
    char *const *environment;
    const char *mapping;
    int descriptor;
    ask_with_key(parent, "env", "PMIX_OWN=a=b");
    rollcall_event *spawn = hub_event(hub, ROLLCALL_EVENT_SPAWN);
    OK(rollcall_event_mapping(spawn, 0, &mapping));
    CHECK(!*mapping);
    rollcall_node *node = new_node(config, accept_one_rank(spawn), 0);
    FAILS(rollcall_node_prepare_spawned_rank(node, 0, inherited, malformed), ROLLCALL_INVALID, "NAME=value");
    OK(rollcall_node_prepare_spawned_rank(node, 0, inherited, spawn->programs[0]->environment));
    OK(rollcall_node_environment(node, 0, &environment, &descriptor));
    CHECK(has(environment, "PMIX_OWN=a=b") && has(environment, "KEPT=1"));
    CHECK(!has(environment, "PMIX_OWN=old") && !has(environment, "PMIX_OUTER=1"));
    take_back(hub, parent, spawn);
    rollcall_node_free(node);
}

int main(void) {
    rollcall_config *config = new_config();
    rollcall_hub *hub = new_hub(config, "a", 1);
    rollcall_node *node = new_node(config, contact_of(hub), 0);
    int parent = play_rank(node, 0);
    greet(parent);

    rollcall_event *event = ask_to_spawn(hub, parent);
    const rollcall_program *program = event->programs[0];
    CHECK(event->program_count == 1 && program->ranks == 2 && !strcmp(program->directory, "/there"));
    CHECK(!strcmp(program->command[0], "worker") && !strcmp(program->command[1], "two words") && !program->command[2]);
    CHECK(!strcmp(program->hosts[0], "b") && !program->hosts[1] && !program->environment[0]);
    OK(rollcall_event_refuse_spawn(event, "no room"));
    FAILS(rollcall_event_refuse_spawn(event, "again"), ROLLCALL_INVALID, "awaits an answer");
    rollcall_event_free(event);
    expect_refusal(hub, parent, "no room");

    rollcall_event_free(ask_to_spawn(hub, parent));
    expect_refusal(hub, parent, "does not spawn");

    /* What the event has no field for is never passed over in silence. */
    ask_with_key(parent, "hostfile", "hosts");
    event = hub_event(hub, ROLLCALL_EVENT_MESSAGE);
    CHECK(strstr(event->text, "info key hostfile") && !answer_holds(parent, "rc=0"));
    rollcall_event_free(event);

    check_mappings(hub, parent);
    check_variables(config, hub, parent);

    const char *contact;
    event = ask_to_spawn(hub, parent);
    FAILS(rollcall_event_accept_spawn(event, NULL, &contact), ROLLCALL_INVALID, "layout is NULL");
    FAILS(rollcall_event_accept_spawn(event, &(rollcall_layout){.hosts = "b", .size = 3}, &contact), ROLLCALL_INVALID, "2 ranks");
    OK(rollcall_event_accept_spawn(event, &(rollcall_layout){.hosts = "b", .size = 2}, &contact));
    rollcall_node *new = new_node(config, contact, 0);
    rollcall_event_free(event);
    int sockets[] = {play_rank(new, 0), play_rank(new, 1), parent};
    greet(sockets[0]);
    greet(sockets[1]);
    CHECK(answer_holds(parent, "rc=0"));

    for (int i = 0; i < 3; i++) {
        send_text(sockets[i], "cmd=finalize\n");
        CHECK(answer_holds(sockets[i], "finalize_ack"));
        close(sockets[i]);
    }
    rollcall_node_free(node);
    rollcall_node_free(new);
    rollcall_event_free(hub_event(hub, ROLLCALL_EVENT_FINISHED));
    rollcall_hub_free(hub);
    rollcall_config_free(config);
    return 0;
}
