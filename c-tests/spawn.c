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
    ask_with_key(parent, "npernode", "1");
    event = hub_event(hub, ROLLCALL_EVENT_MESSAGE);
    CHECK(strstr(event->text, "ignores the mapping"));
    rollcall_event_free(event);
    rollcall_event_free(hub_event(hub, ROLLCALL_EVENT_SPAWN));
    expect_refusal(hub, parent, "does not spawn");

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
