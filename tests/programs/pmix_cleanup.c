/* Asks the server to remove files, and folders (written with a final slash), when the rank ends.
 * Also logs a line through the server.
 * Run: pmix_cleanup PATH... */
#include "pmix_test.h"

int main(int argc, char **argv) {
    join();
    for (int i = 1; i < argc; i++) {
        char *last = argv[i] + strlen(argv[i]) - 1, *key = *last == '/' ? PMIX_REGISTER_CLEANUP_DIR : PMIX_REGISTER_CLEANUP;
        if (*last == '/') *last = 0;
        pmix_info_t request[] = {info_of(key, argv[i], PMIX_STRING), flag(PMIX_CLEANUP_RECURSIVE)}, *results = NULL;
        size_t count = 0;
        check(PMIx_Job_control(NULL, 0, request, COUNT(request), &results, &count), argv[i]);
    }
    pmix_info_t line = info_of(PMIX_LOG_STDERR, "logged by the server\n", PMIX_STRING);
    check(PMIx_Log(&line, 1, NULL, 0), "log");
    return finish("cleanup");
}
