/* Starts MPI, and appends one line for each rank to FILE: its requests to the PMIx server so far.
 * With `alltoall`, the line also has those of a first MPI_Alltoall, and the CPU clock of the rank's
 * parent before and after it, in nanoseconds.
 * Run: mpi_start_cost SIZE FILE [alltoall] */
#include "mpi_test.h"
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>

/* libpmix connects before the MPI library opens much. */
enum { DESCRIPTORS = 256 };
enum { SLACK_NANOSECONDS = 100 * 1000 * 1000 };

/* libpmix writes each request at once, so the segments that it has sent count them, whoever the
 * server is. The handshake is one. 0 if the rank does not use PMIx. */
static unsigned requests(void) {
    const char *uri = getenv("PMIX_SERVER_URI3");
    for (int descriptor = 0; uri && descriptor < DESCRIPTORS; descriptor++) {
        struct sockaddr_in peer;
        struct tcp_info info;
        socklen_t peer_size = sizeof peer, info_size = sizeof info;
        if (getpeername(descriptor, (struct sockaddr *)&peer, &peer_size) == 0 && peer.sin_family == AF_INET &&
            ntohl(peer.sin_addr.s_addr) == INADDR_LOOPBACK && ntohs(peer.sin_port) == atoi(strrchr(uri, ':') + 1) &&
            getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &info_size) == 0)
            return info.tcpi_data_segs_out;
    }
    return 0;
}

static long long parent_cpu(void) {
    clockid_t clock;
    struct timespec time;
    REQUIRE(clock_getcpuclockid(getppid(), &clock) == 0 && clock_gettime(clock, &time) == 0, "no CPU clock");
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void alltoall(int size, FILE *file) {
    int *sent = calloc(size, sizeof(int)), *received = calloc(size, sizeof(int));
    for (int rank = 0; rank < size; rank++) sent[rank] = rank_in(MPI_COMM_WORLD);
    unsigned earlier = requests();
    long long before = parent_cpu();
    MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
    fprintf(file, " alltoall=%u parent=%d before=%lld after=%lld", requests() - earlier, getppid(), before, parent_cpu());
    for (int rank = 0; rank < size; rank++) REQUIRE(received[rank] == rank, "rank %d sent %d", rank, received[rank]);
    /* No rank may finalize while another still measures. */
    MPI_Barrier(MPI_COMM_WORLD);
    free(sent);
    free(received);
}

int main(int argc, char **argv) {
    /* Open MPI waits for a fence in sleeps of 100 µs. Hundreds of ranks would fill a few cores with that. */
    prctl(PR_SET_TIMERSLACK, SLACK_NANOSECONDS);
    int size = start(argc, argv, 2);
    FILE *file = fopen(argv[2], "a");
    REQUIRE(file, "cannot open %s", argv[2]);
    fprintf(file, "init=%u", requests());
    if (argc > 3) alltoall(size, file);
    fprintf(file, "\n");
    fclose(file);
    MPI_Finalize();
    return 0;
}
