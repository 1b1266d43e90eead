/* Open MPI's MPI_INFO_ENV describes the launch, although MPI_Init was given no arguments.
 * Run: LAUNCHER -n 1 mpi_info_env 4 first : -n 3 mpi_info_env 4 second */
#include "mpi_test.h"

static char *value_of(const char *key) {
    static char value[MPI_MAX_INFO_VAL + 1];
    int found;
    MPI_Info_get(MPI_INFO_ENV, key, MPI_MAX_INFO_VAL, value, &found);
    REQUIRE(found, "MPI_INFO_ENV lacks %s", key);
    return value;
}

static void require_value(const char *key, const char *expected) {
    REQUIRE(equal(value_of(key), expected), "%s is %s, expected %s", key, value_of(key), expected);
}

int main(int argc, char **argv) {
    start(argc, argv, 2);
    REQUIRE(equal(basename(value_of("command")), "mpi_info_env"), "command is %s", value_of("command"));
    require_value("argv", rank_in(MPI_COMM_WORLD) == 0 ? "4 first" : "4 second");
    require_value("wdir", getcwd(NULL, 0));
    require_value("maxprocs", "4");
    require_value("ompi_num_apps", "2");
    require_value("ompi_np", "1 3");
    require_value("ompi_first_rank", "0 1");
    return finish("info");
}
