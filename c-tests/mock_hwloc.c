/* As much of libhwloc.so.15 as rollcall calls. Like hwloc 2.5 to 2.7.0, it puts a string of its own
 * into the environment as it loads, so whoever unloads it crashes in a later getenv. */
#define _GNU_SOURCE
#include <stdlib.h>

static char variable[] = "ZES_ENABLE_SYSMAN=1";
static char xml[] = "<topology><object type=\"PU\" cpuset=\"0x1\"/><object type=\"PU\" cpuset=\"0x2\"/>"
                    "<object type=\"PU\" cpuset=\"0x4\"/></topology>";

__attribute__((constructor)) static void announce(void) { putenv(variable); }

int hwloc_topology_init(void **topology) {
    *topology = xml;
    return 0;
}

int hwloc_topology_set_flags(void *topology, unsigned long flags) { return 0; }
int hwloc_topology_set_io_types_filter(void *topology, int filter) { return 0; }
int hwloc_topology_load(void *topology) { return 0; }
void hwloc_free_xmlbuffer(void *topology, char *buffer) {}
void hwloc_topology_destroy(void *topology) {}

int hwloc_topology_export_xmlbuffer(void *topology, char **buffer, int *length, unsigned long flags) {
    *buffer = xml;
    *length = sizeof xml;
    return 0;
}
