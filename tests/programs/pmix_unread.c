/* Each rank puts FIRST and reads that of the next rank. It then puts KEY=VALUE, and must get that from
 * the rank after the next, which it has never read.
 * Run: pmix_unread FIRST KEY VALUE */
#include "pmix_test.h"

static void put_bytes(const char *key, char *text) {
    put(key, (pmix_value_t){PMIX_BYTE_OBJECT, .data.bo = {text, strlen(text) + 1}});
    fence(true);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4, "see the source's header");
    start();
    put_bytes(argv[1], "first");
    get((me.rank + 1) % size, argv[1]);
    fence(false);
    put_bytes(argv[2], argv[3]);
    const char *found = get((me.rank + 2) % size, argv[2])->data.bo.bytes;
    REQUIRE(equal(found, argv[3]), "rank %u read the stale value %s", me.rank, found);
    return finish("unread");
}
