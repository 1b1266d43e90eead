/* A launcher that is root makes and removes a job's directory in a place that the user can write only
 * through a supplementary group. The arguments are the user's uid, and that place. */
#include "check.h"

#include <sys/stat.h>

int main(int argc, char **argv) {
    const char name[] = "PMIX_SERVER_TMPDIR=";
    char directory[4096] = "", *const *environment;
    struct stat status;
    int descriptor, groups = getgroups(0, NULL);
    CHECK(argc == 3);
    uid_t user = (uid_t)atoi(argv[1]);

    rollcall_config *config = new_config();
    OK(rollcall_config_set(config, "tmpdir", argv[2]));
    OK(rollcall_config_set_user(config, user));
    rollcall_hub *hub = new_hub(config, "a", 1);
    rollcall_node *node = new_node(config, contact_of(hub), 0);
    OK(rollcall_node_prepare_rank(node, 0, NULL));
    OK(rollcall_node_environment(node, 0, &environment, &descriptor));
    for (; *environment; environment++)
        if (!strncmp(*environment, name, strlen(name)))
            snprintf(directory, sizeof directory, "%s", *environment + strlen(name));
    CHECK(!strncmp(directory, argv[2], strlen(argv[2])) && stat(directory, &status) == 0 && status.st_uid == user);

    rollcall_node_free(node);
    CHECK(stat(directory, &status) != 0 && getgroups(0, NULL) == groups);
    rollcall_hub_free(hub);
    rollcall_config_free(config);
    return 0;
}
