/* Spawns copies of itself, merges with them, reduces over the result and disconnects.
 * Run, with an absolute path: mpi_spawn SIZE [MODE]
 *   once       two children (the default)
 *   multiple   two commands of one and two ranks, with their own arguments and working directories
 *   nested     two children, which spawn two more
 *   fail-late  two children, which die once they have disconnected: the parents must go on
 *   no-room    more children than any allocation holds: the call must return an error */
#include "mpi_test.h"

static void meet(MPI_Comm inter, bool child, int total) {
    MPI_Comm merged;
    MPI_Intercomm_merge(inter, child, &merged);
    require_working(merged, total);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

static int spawn(char *program, char *mode, int count, MPI_Comm *inter) {
    char size[16];
    snprintf(size, sizeof size, "%d", count);
    return MPI_Comm_spawn(program, (char *[]){size, mode, NULL}, count, MPI_INFO_NULL, 0, MPI_COMM_WORLD, inter,
                          MPI_ERRCODES_IGNORE);
}

static char *directories[] = {"/usr", "/etc"}, *words[] = {"two words", "$HOME;'\"*"};

static void spawn_multiple(char *program, MPI_Comm *inter) {
    MPI_Info infos[2];
    for (int i = 0; i < 2; i++) MPI_Info_create(&infos[i]), MPI_Info_set(infos[i], "wdir", directories[i]);
    char **arguments[] = {(char *[]){"3", "part", words[0], NULL}, (char *[]){"3", "part", words[1], NULL}};
    MPI_Comm_spawn_multiple(2, (char *[]){program, program}, arguments, (int[]){1, 2}, infos, 0, MPI_COMM_WORLD,
                            inter, MPI_ERRCODES_IGNORE);
}

static void require_own_command(const char *word) {
    int *appnum, set, expected = rank_in(MPI_COMM_WORLD) > 0;
    char *directory = getcwd(NULL, 0);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &appnum, &set);
    REQUIRE(set && *appnum == expected, "MPI_APPNUM is %d, expected %d", set ? *appnum : -1, expected);
    REQUIRE(equal(word, words[expected]), "the argument is %s, expected %s", word, words[expected]);
    REQUIRE(equal(directory, directories[expected]), "started in %s, expected %s", directory, directories[expected]);
}

int main(int argc, char **argv) {
    int size = start(argc, argv, 1), parents;
    char *mode = argc > 2 ? argv[2] : "once";
    MPI_Comm parent, children;
    MPI_Comm_get_parent(&parent);
    bool child = parent != MPI_COMM_NULL;
    if (equal(mode, "part")) {
        require_own_command(argv[3]);
    } else if (equal(mode, "multiple")) {
        spawn_multiple(argv[0], &children);
        meet(children, false, size + 3);
    } else if (equal(mode, "no-room")) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        REQUIRE(spawn(argv[0], "leaf", 5000, &children) != MPI_SUCCESS, "spawned 5000 ranks");
    } else if (equal(mode, "fail-late")) {
        spawn(argv[0], "doomed", 2, &children);
        meet(children, false, size + 2);
        sleep(2);
    } else if (!equal(mode, "leaf") && !equal(mode, "doomed")) {
        spawn(argv[0], equal(mode, "nested") ? "once" : "leaf", 2, &children);
        meet(children, false, size + 2);
    }
    if (!child) return finish("spawn");
    MPI_Comm_remote_size(parent, &parents);
    meet(parent, true, parents + size);
    if (equal(mode, "doomed")) _exit(3);
    return MPI_Finalize();
}
