/* Every rank puts a value of every type that libpmix can put, and compares every other rank's.
 * Run: pmix_values collect|direct */
#include "pmix_test.h"

#define ARRAY(type, element, ...) \
    {PMIX_DATA_ARRAY, .data.darray = &(pmix_data_array_t){type, COUNT(((element[]){__VA_ARGS__})), (element[]){__VA_ARGS__}}}

/* Two values are the same if they pack into the same bytes. */
static pmix_data_buffer_t packed(pmix_value_t *value) {
    pmix_data_buffer_t buffer = {0};
    check(PMIx_Data_pack(NULL, &buffer, value, 1, PMIX_VALUE), PMIx_Data_type_string(value->type));
    return buffer;
}

int main(int argc, char **argv) {
    (void)argc;
    start();
    pmix_proc_t someone = {"elsewhere", 77};
    pmix_coord_t place = {PMIX_COORD_LOGICAL_VIEW, (uint32_t[]){1, 200, 70000}, 3};
    pmix_value_t strings = ARRAY(PMIX_STRING, char *, "a", "", "c");
    pmix_value_t values[] = {
        {PMIX_BOOL, .data.flag = true},
        {PMIX_BYTE, .data.byte = 0xfe},
        {PMIX_STRING, .data.string = "caf\xc3\xa9 \xff;=\n"},
        {PMIX_STRING, .data.string = ""},
        {PMIX_SIZE, .data.size = SIZE_MAX},
        {PMIX_PID, .data.pid = 4194303},
        {PMIX_INT, .data.integer = -123456},
        {PMIX_INT8, .data.int8 = INT8_MIN},
        {PMIX_INT16, .data.int16 = INT16_MIN},
        {PMIX_INT32, .data.int32 = INT32_MIN},
        {PMIX_INT64, .data.int64 = INT64_MIN},
        {PMIX_UINT, .data.uint = 4000000000},
        {PMIX_UINT8, .data.uint8 = UINT8_MAX},
        {PMIX_UINT16, .data.uint16 = UINT16_MAX},
        {PMIX_UINT32, .data.uint32 = UINT32_MAX},
        {PMIX_UINT64, .data.uint64 = UINT64_MAX},
        {PMIX_FLOAT, .data.fval = -1.5},
        {PMIX_DOUBLE, .data.dval = 123456.125},
        {PMIX_TIMEVAL, .data.tv = {1700000000, 999999}},
        {PMIX_TIME, .data.time = 1700000000},
        {PMIX_STATUS, .data.status = PMIX_ERR_NOT_FOUND},
        {PMIX_PROC, .data.proc = &someone},
        {PMIX_PROC_RANK, .data.rank = PMIX_RANK_WILDCARD},
        {PMIX_BYTE_OBJECT, .data.bo = {"\0\1\2", 3}},
        {PMIX_BYTE_OBJECT, .data.bo = {NULL, 0}},
        {PMIX_PERSIST, .data.persist = PMIX_PERSIST_SESSION},
        {PMIX_SCOPE, .data.scope = PMIX_REMOTE},
        {PMIX_DATA_RANGE, .data.range = PMIX_RANGE_GLOBAL},
        {PMIX_PROC_STATE, .data.state = PMIX_PROC_STATE_RUNNING},
        {PMIX_PROC_INFO, .data.pinfo = &(pmix_proc_info_t){someone, "host", "a.out", 9, 0, PMIX_PROC_STATE_RUNNING}},
        {PMIX_ALLOC_DIRECTIVE, .data.adir = PMIX_ALLOC_EXTEND},
        {PMIX_ENVAR, .data.envar = {"PATH", "/bin", ':'}},
        strings,
        ARRAY(PMIX_INT, int, -1, 0, 1 << 30),
        ARRAY(PMIX_SIZE, size_t, 0, 1, SIZE_MAX),
        ARRAY(PMIX_DOUBLE, double, 0.5, -2),
        ARRAY(PMIX_PROC, pmix_proc_t, someone, someone),
        ARRAY(PMIX_INFO, pmix_info_t, {"inner", 0, strings}, {"other", 0, number(5)}),
        {PMIX_COORD, .data.coord = &place},
        {PMIX_LINK_STATE, .data.linkstate = PMIX_LINK_UP},
        {PMIX_JOB_STATE, .data.jstate = PMIX_JOB_STATE_RUNNING},
        {PMIX_LOCTYPE, .data.locality = PMIX_LOCALITY_SHARE_NUMA},
        {PMIX_DEVTYPE, .data.devtype = PMIX_DEVTYPE_GPU},
        {PMIX_PROC_NSPACE, .data.nspace = &someone.nspace},
        {PMIX_GEOMETRY, .data.geometry = &(pmix_geometry_t){3, "uuid", "ib0", &place, 1}},
        {PMIX_DEVICE_DIST, .data.devdist = &(pmix_device_distance_t){"uuid", "gpu0", PMIX_DEVTYPE_GPU, 1, 300}},
        {PMIX_ENDPOINT, .data.endpoint = &(pmix_endpoint_t){"uuid", "ib0", {"address", 7}}},
    };
    static char text[100000];
    memset(text, 'x', sizeof text - 1);

    pmix_key_t key;
    for (size_t i = 0; i < COUNT(values); i++) {
        snprintf(key, sizeof key, "test.%zu.%s", i, PMIx_Data_type_string(values[i].type));
        check(PMIx_Put(PMIX_GLOBAL, key, &values[i]), key);
    }
    /* Long enough for libpmix to compress it, where it can. */
    put("test.long", (pmix_value_t){PMIX_STRING, .data.string = text});
    fence(equal(argv[1], "collect"));
    for (uint32_t rank = 0; rank < size; rank++) {
        for (size_t i = 0; rank != me.rank && i < COUNT(values); i++) {
            snprintf(key, sizeof key, "test.%zu.%s", i, PMIx_Data_type_string(values[i].type));
            pmix_data_buffer_t sent = packed(&values[i]), got = packed(get(rank, key));
            REQUIRE(sent.bytes_used == got.bytes_used && !memcmp(sent.base_ptr, got.base_ptr, got.bytes_used),
                    "%s of rank %u changed", key, rank);
        }
        pmix_data_buffer_t mine = packed(get(me.rank, "test.long")), theirs = packed(get(rank, "test.long"));
        REQUIRE(mine.bytes_used == theirs.bytes_used && !memcmp(mine.base_ptr, theirs.base_ptr, mine.bytes_used),
                "the long string of rank %u changed", rank);
    }
    return finish("values");
}
