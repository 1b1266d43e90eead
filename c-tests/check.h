/* What the C tests share. Each test is a program that exits 0 if all its checks hold. */
#ifndef CHECK_H
#define CHECK_H

#define _GNU_SOURCE
#include <poll.h>
#include <rollcall.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Only a hang takes this long, even under Valgrind. */
enum { PATIENCE = 60000 };

#define CHECK(condition) check((condition) != 0, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == ROLLCALL_OK)
/* The call fails with this number, and its message holds these words. */
#define FAILS(call, error, words) CHECK((call) == (error) && strstr(rollcall_error_message(), words))

static inline void check(int holds, const char *condition, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: failed: %s\n  last error: %s\n", file, line, condition, rollcall_error_message());
        _exit(1);
    }
}

static inline rollcall_config *new_config(void) {
    rollcall_config *config;
    OK(rollcall_config_new(&config));
    OK(rollcall_config_set(config, "interfaces", "lo"));
    return config;
}

/* A hub whose ranks lie in even blocks on these hosts. */
static inline rollcall_hub *new_hub(const rollcall_config *config, const char *hosts, uint32_t size) {
    static unsigned jobs;
    char name[64];
    rollcall_hub *hub;
    rollcall_layout layout = {.hosts = hosts, .size = size};
    snprintf(name, sizeof name, "test.%d.%u", (int)getpid(), __sync_fetch_and_add(&jobs, 1));
    OK(rollcall_hub_new(config, name, &layout, &hub));
    return hub;
}

static inline const char *contact_of(const rollcall_hub *hub) {
    const char *contact;
    OK(rollcall_hub_contact(hub, &contact));
    return contact;
}

static inline rollcall_node *new_node(const rollcall_config *config, const char *contact, uint32_t index) {
    rollcall_node *node;
    OK(rollcall_node_new(config, contact, index, &node));
    return node;
}

static inline rollcall_peer *new_peer(const rollcall_config *config, const rollcall_hub *hub, uint32_t rank) {
    rollcall_peer *peer;
    OK(rollcall_peer_join(config, contact_of(hub), rank, &peer));
    return peer;
}

static inline void await_readable(int descriptor) {
    struct pollfd source = {descriptor, POLLIN, 0};
    CHECK(poll(&source, 1, PATIENCE) == 1);
}

/* Takes the hub's events, by way of its descriptor, up to one of this kind. */
static inline rollcall_event *hub_event(const rollcall_hub *hub, int kind) {
    rollcall_event *event;
    int descriptor;
    OK(rollcall_hub_descriptor(hub, &descriptor));
    for (;;) {
        int error = rollcall_hub_next_event(hub, 0, &event);
        if (error == ROLLCALL_TIMEOUT) {
            await_readable(descriptor);
            continue;
        }
        OK(error);
        if (event->kind == kind)
            return event;
        CHECK(event->kind != ROLLCALL_EVENT_END || !fprintf(stderr, "the job was ended: %s\n", event->text));
        rollcall_event_free(event);
    }
}

/* Checks and frees a value or a message. */
static inline void expect(rollcall_message *message, uint32_t rank, uint32_t tag, const void *data, size_t length) {
    CHECK(message->rank == rank && message->tag == tag && message->length == length);
    CHECK(length == 0 || memcmp(message->data, data, length) == 0);
    rollcall_message_free(message);
}

/* Takes peers that share one thread through a fence, by resuming each in turn. */
static inline void fence_all(rollcall_peer *const *peers, int count, int collect) {
    for (int i = 0; i < count - 1; i++)
        CHECK(rollcall_peer_fence(peers[i], collect, 0) == ROLLCALL_TIMEOUT);
    for (int i = count - 1; i >= 0; i--)
        OK(rollcall_peer_fence(peers[i], collect, PATIENCE));
}

/* The test itself can be a rank, and speak PMI-1 on the socket that this returns. */
static inline int play_rank(const rollcall_node *node, uint32_t rank) {
    char *const *environment;
    int descriptor;
    OK(rollcall_node_prepare_rank(node, rank, NULL));
    OK(rollcall_node_environment(node, rank, &environment, &descriptor));
    descriptor = dup(descriptor);
    OK(rollcall_node_rank_started(node, rank, getpid()));
    return descriptor;
}

static inline void send_text(int socket, const char *text) { CHECK(write(socket, text, strlen(text)) == (ssize_t)strlen(text)); }

static inline int answer_holds(int socket, const char *words) {
    char line[1024] = "";
    for (size_t length = 0; !strchr(line, '\n'); length++) {
        await_readable(socket);
        CHECK(length < sizeof line - 1 && read(socket, line + length, 1) == 1);
    }
    return strstr(line, words) != NULL;
}

static inline void greet(int socket) {
    send_text(socket, "cmd=init pmi_version=1 pmi_subversion=1\n");
    CHECK(answer_holds(socket, "rc=0"));
}

#endif
