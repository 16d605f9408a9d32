// The publisher of the row c-small. It reads one record from its input, and sends numbered copies
// of it through the shared library. It prints their number, and when it began.
// Usage: c-small DIR NANOSECONDS
#define _POSIX_C_SOURCE 200809L
#include <embarcadero.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// As in bench/src/numbered.rs, records are numbered 16 at a time, and timed 1,024 at a time.
enum { MAX_SIZE = 1024, GROUP = 16, STRIDE = 1024 };

static void check(emb_status status) {
    if (status != EMB_OK) {
        fprintf(stderr, "error: %s\n", emb_last_error()->message);
        exit(1);
    }
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

int main(int argc, char **argv) {
    static char records[GROUP * MAX_SIZE];
    size_t size = fread(records, 1, MAX_SIZE, stdin);
    if (argc != 3 || size < sizeof(uint64_t)) {
        fputs("usage: c-small DIR NANOSECONDS < RECORD\n", stderr);
        return 2;
    }
    for (size_t i = 1; i < GROUP; i++) memcpy(records + i * size, records, size);
    uint64_t duration = strtoull(argv[2], NULL, 10);

    emb_log *log;
    emb_publisher *publisher;
    check(emb_log_attach(argv[1], &log));
    check(emb_publisher_open(log, NULL, &publisher));
    uint64_t count = 0;
    uint64_t since = now();
    while (now() - since < duration) {
        for (size_t group = 0; group < STRIDE / GROUP; group++) {
            for (size_t i = 0; i < GROUP; i++, count++) {
                memcpy(records + i * size, &count, sizeof count);
            }
            for (size_t i = 0; i < GROUP; i++) {
                check(emb_publisher_send(publisher, records + i * size, size));
            }
        }
    }
    check(emb_publisher_close(publisher));
    emb_log_free(log);
    printf("%" PRIu64 " %" PRIu64 "\n", count, since);
    return 0;
}
