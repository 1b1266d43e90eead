/* A NULL or a wrong argument gives an error number and a message, and leaves outputs alone. */
#include "check.h"

#define INVALID(call, words) FAILS(call, ROLLCALL_INVALID, words)

static void log_nothing(void *context, int level, const char *line) { (void)context, (void)level, (void)line; }

static void configs(rollcall_config *config) {
    INVALID(rollcall_config_new(NULL), "config is NULL");
    INVALID(rollcall_config_set(NULL, "report", "1"), "config is NULL");
    INVALID(rollcall_config_set(config, NULL, "1"), "name is NULL");
    INVALID(rollcall_config_set(config, "report", NULL), "value is NULL");
    INVALID(rollcall_config_set(config, "report", "\xff"), "UTF-8");
    INVALID(rollcall_config_set(config, "colour", "red"), "colour");
    INVALID(rollcall_config_set(config, "transport", "pigeon"), "tcp, ucx, relay");
    INVALID(rollcall_config_set_log(NULL, log_nothing, NULL), "config is NULL");
    INVALID(rollcall_config_set_log(config, NULL, NULL), "callback is NULL");
    INVALID(rollcall_config_set_user(NULL, 0), "config is NULL");

    rollcall_config *untouched = NULL;
    setenv("ROLLCALL_STALL_NOTICE", "soon", 1);
    INVALID(rollcall_config_new(&untouched), "ROLLCALL_STALL_NOTICE");
    unsetenv("ROLLCALL_STALL_NOTICE");
    CHECK(!untouched);
}

static void layouts(const rollcall_config *config) {
    rollcall_hub *hub = NULL;
    const uint32_t stray[] = {0, 2}, three = 3;
#define NEW_HUB(...) rollcall_hub_new(config, "job", &(rollcall_layout){__VA_ARGS__}, &hub)
    INVALID(NEW_HUB(.size = 1), "hosts is NULL");
    INVALID(NEW_HUB(.hosts = "", .size = 1), "host");
    INVALID(NEW_HUB(.hosts = "n[1-", .size = 1), "not closed");
    INVALID(NEW_HUB(.hosts = "a,b", .size = 1), "b has no rank");
    INVALID(NEW_HUB(.hosts = "a,b", .size = 2, .placement = stray), "rank 1");
    INVALID(NEW_HUB(.hosts = "a", .size = 2, .program_count = 1), "program_sizes is NULL");
    INVALID(NEW_HUB(.hosts = "a", .size = 2, .program_count = 1, .program_sizes = &three), "3 ranks");
    FAILS(NEW_HUB(.hosts = "a", .size = UINT32_MAX, .placement = stray), ROLLCALL_EXHAUSTED, "limit");
    FAILS(NEW_HUB(.field_mask = 1, .hosts = "a", .size = 1), ROLLCALL_UNSUPPORTED, "field_mask");

    rollcall_layout good = {.hosts = "a", .size = 1};
    INVALID(rollcall_hub_new(NULL, "job", &good, &hub), "config is NULL");
    INVALID(rollcall_hub_new(config, NULL, &good, &hub), "name is NULL");
    INVALID(rollcall_hub_new(config, "../job", &good, &hub), "name");
    INVALID(rollcall_hub_new(config, "job", NULL, &hub), "layout is NULL");
    INVALID(rollcall_hub_new(config, "job", &good, NULL), "hub is NULL");
    CHECK(!hub);
}

static void hubs(const rollcall_hub *hub) {
    const char *contact;
    rollcall_event *event;
    int descriptor;
    INVALID(rollcall_hub_contact(NULL, &contact), "hub is NULL");
    INVALID(rollcall_hub_contact(hub, NULL), "contact is NULL");
    INVALID(rollcall_hub_next_event(NULL, 0, &event), "hub is NULL");
    INVALID(rollcall_hub_next_event(hub, ROLLCALL_FOREVER, NULL), "event is NULL");
    INVALID(rollcall_hub_wake(NULL), "hub is NULL");
    INVALID(rollcall_hub_descriptor(NULL, &descriptor), "hub is NULL");
    INVALID(rollcall_hub_descriptor(hub, NULL), "descriptor is NULL");
    INVALID(rollcall_hub_end(NULL, 1, ""), "hub is NULL");
    INVALID(rollcall_hub_end(hub, 1, NULL), "message is NULL");
    INVALID(rollcall_hub_finish(NULL, 0), "hub is NULL");
    INVALID(rollcall_event_accept_spawn(NULL, &(rollcall_layout){0}, &contact), "event is NULL");
    INVALID(rollcall_event_refuse_spawn(NULL, ""), "event is NULL");
}

static void nodes(const rollcall_config *config, const char *contact) {
    rollcall_node *node = NULL;
    rollcall_event *event;
    const uint32_t *ranks;
    char *const *environment;
    size_t count;
    int descriptor;
    INVALID(rollcall_node_new(NULL, contact, 0, &node), "config is NULL");
    INVALID(rollcall_node_new(config, NULL, 0, &node), "contact is NULL");
    INVALID(rollcall_node_new(config, "nonsense", 0, &node), "contact");
    INVALID(rollcall_node_new(config, contact, 0, NULL), "node is NULL");
    CHECK(rollcall_node_new(config, contact, 2, &node) != ROLLCALL_OK && !node);

    node = new_node(config, contact, 0);
    INVALID(rollcall_node_ranks(NULL, &ranks, &count), "node is NULL");
    INVALID(rollcall_node_ranks(node, NULL, &count), "ranks is NULL");
    INVALID(rollcall_node_ranks(node, &ranks, NULL), "count is NULL");
    INVALID(rollcall_node_prepare_rank(NULL, 0, NULL), "node is NULL");
    INVALID(rollcall_node_prepare_rank(node, 1, NULL), "rank 1");
    INVALID(rollcall_node_become_rank(NULL, 0), "node is NULL");
    INVALID(rollcall_node_become_rank(node, 0), "rollcall_node_prepare_rank");
    INVALID(rollcall_node_environment(node, 0, &environment, &descriptor), "rollcall_node_prepare_rank");
    OK(rollcall_node_prepare_rank(node, 0, NULL));
    INVALID(rollcall_node_prepare_rank(node, 0, NULL), "already");
    INVALID(rollcall_node_environment(NULL, 0, &environment, &descriptor), "node is NULL");
    INVALID(rollcall_node_environment(node, 0, NULL, &descriptor), "environment is NULL");
    INVALID(rollcall_node_environment(node, 0, &environment, NULL), "descriptor is NULL");
    INVALID(rollcall_node_rank_started(NULL, 0, 1), "node is NULL");
    INVALID(rollcall_node_rank_started(node, 0, -1), "process id");
    INVALID(rollcall_node_rank_started(node, 1, getpid()), "rank 1");
    INVALID(rollcall_node_rank_exited(NULL, 0, 0), "node is NULL");
    INVALID(rollcall_node_rank_exited(node, 1, 0), "rank 1");
    INVALID(rollcall_node_rank_exited(node, 0, 0xffff), "wait status");
    INVALID(rollcall_node_next_event(NULL, 0, &event), "node is NULL");
    INVALID(rollcall_node_next_event(node, ROLLCALL_FOREVER, NULL), "event is NULL");
    INVALID(rollcall_node_wake(NULL), "node is NULL");
    INVALID(rollcall_node_descriptor(NULL, &descriptor), "node is NULL");
    INVALID(rollcall_node_descriptor(node, NULL), "descriptor is NULL");
    INVALID(rollcall_node_finish(NULL), "node is NULL");
    rollcall_node_free(node);
}

static void peers(const rollcall_config *config) {
    rollcall_hub *hub = new_hub(config, "a", 1);
    rollcall_peer *peer;
    rollcall_message *message;
    const char *path;
    char long_key[513] = "";
    uint32_t number;
    int descriptor;
    memset(long_key, 'k', sizeof long_key - 1);
    INVALID(rollcall_peer_join(NULL, contact_of(hub), 0, &peer), "config is NULL");
    INVALID(rollcall_peer_join(config, NULL, 0, &peer), "contact is NULL");
    INVALID(rollcall_peer_join(config, contact_of(hub), 0, NULL), "peer is NULL");
    INVALID(rollcall_peer_join_from_environment(NULL, &peer), "config is NULL");
    INVALID(rollcall_peer_join_from_environment(config, NULL), "peer is NULL");

    peer = new_peer(config, hub, 0);
    INVALID(rollcall_peer_rank(NULL, &number), "peer is NULL");
    INVALID(rollcall_peer_rank(peer, NULL), "rank is NULL");
    INVALID(rollcall_peer_size(NULL, &number), "peer is NULL");
    INVALID(rollcall_peer_size(peer, NULL), "size is NULL");
    INVALID(rollcall_peer_path(NULL, 0, &path), "peer is NULL");
    INVALID(rollcall_peer_path(peer, 1, &path), "rank 1");
    INVALID(rollcall_peer_path(peer, 0, NULL), "path is NULL");
    INVALID(rollcall_peer_put(NULL, "key", "", 0), "peer is NULL");
    INVALID(rollcall_peer_put(peer, NULL, "", 0), "key is NULL");
    INVALID(rollcall_peer_put(peer, "key", NULL, 1), "value is NULL");
    FAILS(rollcall_peer_put(peer, "key", "", SIZE_MAX), ROLLCALL_EXHAUSTED, "limit");
    INVALID(rollcall_peer_put(peer, long_key, "", 0), "511");
    INVALID(rollcall_peer_fence(NULL, 0, 0), "peer is NULL");
    INVALID(rollcall_peer_get(NULL, 0, "key", 0, &message), "peer is NULL");
    INVALID(rollcall_peer_get(peer, 0, NULL, 0, &message), "key is NULL");
    INVALID(rollcall_peer_get(peer, 1, "key", PATIENCE, &message), "rank 1");
    INVALID(rollcall_peer_get(peer, 0, "key", 0, NULL), "value is NULL");
    INVALID(rollcall_peer_send(NULL, 0, 0, "", 0, 0), "peer is NULL");
    INVALID(rollcall_peer_send(peer, 1, 0, "", 0, 0), "rank 1");
    INVALID(rollcall_peer_send(peer, 0, 0, NULL, 1, 0), "data is NULL");
    FAILS(rollcall_peer_send(peer, 0, 0, "", SIZE_MAX, 0), ROLLCALL_EXHAUSTED, "limit");
    INVALID(rollcall_peer_receive(NULL, 0, &message), "peer is NULL");
    INVALID(rollcall_peer_receive(peer, ROLLCALL_FOREVER, NULL), "message is NULL");
    INVALID(rollcall_peer_descriptor(NULL, &descriptor), "peer is NULL");
    INVALID(rollcall_peer_descriptor(peer, NULL), "descriptor is NULL");
    INVALID(rollcall_peer_abort(NULL, 1, ""), "peer is NULL");
    INVALID(rollcall_peer_abort(peer, 1, NULL), "message is NULL");
    INVALID(rollcall_peer_leave(NULL), "peer is NULL");
    OK(rollcall_peer_leave(peer));
    CHECK(rollcall_peer_fence(peer, 0, PATIENCE) != ROLLCALL_OK);
    rollcall_peer_free(peer);
    rollcall_hub_free(hub);
}

int main(void) {
    unsigned major, minor, patch;
    CHECK(sscanf(rollcall_version(), "%u.%u.%u", &major, &minor, &patch) == 3);
    CHECK(strcmp(rollcall_error_message(), "") == 0);

    rollcall_config *config = new_config();
    rollcall_hub *hub = new_hub(config, "a,b", 2);
    configs(config);
    layouts(config);
    hubs(hub);
    nodes(config, contact_of(hub));
    peers(config);
    rollcall_hub_free(hub);
    rollcall_config_free(config);

    rollcall_config_free(NULL);
    rollcall_hub_free(NULL);
    rollcall_node_free(NULL);
    rollcall_peer_free(NULL);
    rollcall_event_free(NULL);
    rollcall_message_free(NULL);
    return 0;
}
