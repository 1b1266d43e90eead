/* Spawns any command with PMIx_Spawn, and prints `refused` if the call fails.
 * Run: pmix_spawn_command [pmix.KEY=VALUE | VARIABLE=VALUE]... RANKS COMMAND [ARGUMENT]...
 * With no argument, it prints its own host and node id instead. */
#include "test.h"
#include <pmix.h>

static void print_node(const pmix_proc_t *self) {
    pmix_value_t *host, *node;
    REQUIRE(PMIx_Get(self, PMIX_HOSTNAME, NULL, 0, &host) == PMIX_SUCCESS, "no host name");
    REQUIRE(PMIx_Get(self, PMIX_NODEID, NULL, 0, &node) == PMIX_SUCCESS, "no node id");
    printf("%s is node %u\n", host->data.string, node->data.uint32);
}

static void spawn(char **words) {
    pmix_info_t keys[8] = {0};
    char *variables[9] = {0}, *equals;
    size_t key_count = 0, variable_count = 0;
    for (; *words && (equals = strchr(*words, '=')); words++) {
        REQUIRE(key_count + variable_count < COUNT(keys), "too many keys and variables");
        if (strncmp(*words, "pmix.", 5)) {
            variables[variable_count++] = *words;
        } else {
            *equals = 0;
            PMIx_Info_load(&keys[key_count++], *words, equals + 1, PMIX_STRING);
        }
    }
    REQUIRE(words[0] && words[1], "see the source's header");
    pmix_app_t app = {.cmd = words[1], .argv = words + 1, .env = variables, .maxprocs = atoi(words[0]),
                      .info = key_count ? keys : NULL, .ninfo = key_count};
    pmix_nspace_t children;
    if (PMIx_Spawn(NULL, 0, &app, 1, children) != PMIX_SUCCESS) puts("refused");
}

int main(int argc, char **argv) {
    pmix_proc_t self;
    REQUIRE(PMIx_Init(&self, NULL, 0) == PMIX_SUCCESS, "PMIx_Init failed");
    if (argc == 1) print_node(&self);
    else spawn(argv + 1);
    return PMIx_Finalize(NULL, 0) != PMIX_SUCCESS;
}
