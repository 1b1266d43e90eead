/* One parent spawns COUNT children with these info keys, ROUNDS times, each right after it has
 * disconnected from the last. For each spawn it prints `error`, or a line `child RANK HOST DIRECTORY
 * PROBE PMIX_PROBE` for each child, with the values of those two variables or `-`.
 * A key `command` names another program. With `then=linger` the children take a second to exit after
 * they have disconnected. With `then=fail` they exit with 5 while the parent runs on, and with
 * `then=fail-late` they finalize first.
 * Run, with an absolute path: mpi_spawn_request ROUNDS COUNT [KEY=VALUE...] */
#include "mpi_test.h"

enum { LINE = 1024 };

static const char *variable(const char *name) { return getenv(name) ? getenv(name) : "-"; }

static int child(MPI_Comm parent, const char *then) {
    char line[LINE], host[64];
    gethostname(host, sizeof host);
    snprintf(line, LINE, "child %d %s %s %s %s", rank_in(MPI_COMM_WORLD), host, getcwd(NULL, 0), variable("PROBE"),
             variable("PMIX_PROBE"));
    MPI_Send(line, LINE, MPI_CHAR, 0, 0, parent);
    MPI_Comm_disconnect(&parent);
    if (equal(then, "fail")) exit(5);
    MPI_Finalize();
    if (equal(then, "linger")) sleep(1);
    return equal(then, "fail-late") ? 5 : 0;
}

int main(int argc, char **argv) {
    char *command = argv[0], *then = "exit", line[LINE];
    MPI_Comm other;
    MPI_Info info;
    MPI_Init(NULL, NULL);
    MPI_Comm_get_parent(&other);
    if (other != MPI_COMM_NULL) return child(other, argv[1]);
    REQUIRE(argc >= 3, "see the source's header");
    MPI_Info_create(&info);
    for (int i = 3; i < argc; i++) {
        char *value = argv[i], *key = strsep(&value, "=");
        if (equal(key, "command")) command = value;
        else if (equal(key, "then")) then = value;
        else MPI_Info_set(info, key, value);
    }
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    for (int round = 0, count = atoi(argv[2]); round < atoi(argv[1]); round++) {
        if (MPI_Comm_spawn(command, (char *[]){then, NULL}, count, info, 0, MPI_COMM_WORLD, &other,
                           MPI_ERRCODES_IGNORE) != MPI_SUCCESS) {
            puts("error");
            continue;
        }
        for (int rank = 0; rank < count; rank++) {
            MPI_Recv(line, LINE, MPI_CHAR, rank, 0, other, MPI_STATUS_IGNORE);
            puts(line);
        }
        MPI_Comm_disconnect(&other);
    }
    if (strstr(then, "fail")) sleep(3);
    return finish("spawned");
}
