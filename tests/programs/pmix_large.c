/* The last rank puts 20 MB of incompressible bytes; every rank gets and compares them, after a
 * fence that collected data or (`direct`) one that did not.
 * Run: pmix_large collect|direct [BYTES] */
#include "pmix_test.h"

int main(int argc, char **argv) {
    size_t length = argc > 2 ? strtoul(argv[2], NULL, 10) : 20 << 20;
    start();
    if (me.rank == size - 1) put_test_value(0, length);
    fence(!equal(argv[1], "direct"));
    require_test_value(size - 1, 0, length);
    return finish("large");
}
