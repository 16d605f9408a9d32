// Checks the C library's promises against a running server.
// Usage: behaviour attach DIR, or behaviour connect HOST:PORT
#define _GNU_SOURCE
#include <embarcadero.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            const emb_error *error = emb_last_error();                                             \
            fprintf(stderr, "line %d: %s; the last error: %s\n", __LINE__, #condition,             \
                    error ? error->message : "none");                                              \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
#define OK(call) REQUIRE((call) == EMB_OK)

static emb_log *the_log;
static emb_stream *stream;
static emb_publisher *publisher;

static emb_bytes text(const char *string) { return (emb_bytes){string, strlen(string)}; }

static bool equals(emb_bytes bytes, const char *string) {
    return bytes.data && bytes.len == strlen(string) && memcmp(bytes.data, string, bytes.len) == 0;
}

static emb_reader *open_reader(emb_reader_options options) {
    const emb_stream *streams[] = {stream};
    options.streams = streams;
    options.stream_count = 1;
    emb_reader *reader;
    OK(emb_reader_open(the_log, &options, &reader));
    return reader;
}

static emb_batch *batch_of(const char *value) {
    emb_batch *batch;
    OK(emb_batch_new(&batch));
    OK(emb_batch_push(batch, text(value), NULL));
    return batch;
}

static void wait_for(int descriptor) {
    eventfd_t count;
    REQUIRE(poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, 60000) == 1);
    REQUIRE(eventfd_read(descriptor, &count) == 0);
}

static void attributes_nulls_and_empty_values_come_back(void) {
    emb_header headers[] = {{text("a"), text("1")}, {text("a"), {NULL, 0}}};
    emb_attributes attributes = {text(""), headers, 2, true, 5};
    emb_batch *batch = batch_of("");
    OK(emb_batch_push(batch, (emb_bytes){NULL, 0}, &attributes));
    attributes.header_count = 1;
    OK(emb_batch_push(batch, text("last"), &attributes));
    OK(emb_publisher_append(publisher, batch, NULL));
    emb_batch_free(batch);

    emb_reader *reader = open_reader((emb_reader_options){0});
    emb_delivery got;
    OK(emb_reader_next(reader, -1, &got));
    REQUIRE(got.count == 3 && got.stream_seq == 1 && equals(got.client, "test"));
    REQUIRE(equals(got.values[0], "") && !got.values[1].data && equals(got.values[2], "last"));
    REQUIRE(!got.attributes[0].record_key.data && !got.attributes[0].has_timestamp);
    REQUIRE(equals(got.attributes[1].record_key, "") && got.attributes[1].timestamp_ns == 5);
    REQUIRE(got.attributes[1].header_count == 2 && !got.attributes[1].headers[1].value.data);
    REQUIRE(got.attributes[2].header_count == 1 && equals(got.attributes[2].headers[0].value, "1"));
    REQUIRE(emb_reader_next(reader, -1, &got) == EMB_END);
    emb_reader_free(reader);
}

static void refusals_have_their_codes_and_numbers(void) {
    emb_batch *batch = batch_of("a");
    OK(emb_batch_set_key(batch, "k"));
    OK(emb_batch_set_expect(batch, 0));
    OK(emb_publisher_append(publisher, batch, NULL));
    OK(emb_batch_set_key(batch, "other"));
    REQUIRE(emb_publisher_append(publisher, batch, NULL) == EMB_SEQUENCE_MISMATCH);
    REQUIRE(emb_last_error()->number == 1);
    OK(emb_batch_clear(batch));
    OK(emb_batch_push(batch, text("b"), NULL));
    OK(emb_batch_set_key(batch, "k"));
    REQUIRE(emb_publisher_append(publisher, batch, NULL) == EMB_IDEMPOTENCY_KEY_REUSED);
    emb_batch_free(batch);
}

static void *read_last_error(void *unused) {
    (void)unused;
    return (void *)emb_last_error();
}

static void bad_arguments_are_errors_of_the_calling_thread(void) {
    emb_stream *absent = NULL;
    emb_reader *reader;
    void *bytes;
    REQUIRE(emb_log_stream(the_log, "absent", &absent) == EMB_UNKNOWN_STREAM && !absent);
    REQUIRE(emb_log_stream(the_log, "\xff", &absent) == EMB_INVALID);
    REQUIRE(emb_log_stream(the_log, "default", NULL) == EMB_INVALID);
    REQUIRE(emb_publisher_send(publisher, NULL, 1) == EMB_INVALID);
    REQUIRE(emb_publisher_claim(publisher, SIZE_MAX, &bytes) == EMB_TOO_LARGE);
    REQUIRE(emb_reader_open(the_log, &(emb_reader_options){.from = 1, .last = 1}, &reader) ==
            EMB_INVALID);
    REQUIRE(emb_publisher_send(NULL, "a", 1) == EMB_INVALID);
    REQUIRE(strstr(emb_last_error()->message, "publisher is NULL"));
    REQUIRE(strstr(emb_status_message(EMB_UNKNOWN_STREAM), "no such stream"));
    REQUIRE(strstr(emb_status_message(-5), "unknown"));
    pthread_t other;
    REQUIRE(pthread_create(&other, NULL, read_last_error, NULL) == 0);
    REQUIRE(pthread_join(other, &bytes) == 0 && !bytes);
}

static void only_a_committed_claim_is_sent(void) {
    void *bytes;
    REQUIRE(emb_publisher_commit(publisher) == EMB_INVALID);
    OK(emb_publisher_claim(publisher, 3, &bytes));
    REQUIRE(emb_publisher_send(publisher, "a", 1) == EMB_INVALID);
    OK(emb_publisher_abandon(publisher));
    OK(emb_publisher_claim(publisher, 2, &bytes));
    memcpy(bytes, "ok", 2);
    OK(emb_publisher_commit(publisher));
    OK(emb_publisher_claim(publisher, 1, &bytes));
    OK(emb_publisher_close(publisher));
    publisher = NULL;

    emb_reader *reader = open_reader((emb_reader_options){0});
    emb_delivery got;
    OK(emb_reader_next(reader, -1, &got));
    REQUIRE(got.count == 1 && equals(got.values[0], "ok") && !got.attributes);
    REQUIRE(emb_reader_next(reader, -1, &got) == EMB_END);
    emb_reader_free(reader);
}

static void event_loop_misses_no_append_record_or_save(void) {
    emb_reader *reader = open_reader((emb_reader_options){.follow = true, .cursor = "c"});
    emb_delivery got;
    REQUIRE(emb_reader_next(reader, 1, &got) == EMB_AGAIN);
    int sending, reading;
    OK(emb_publisher_descriptor(publisher, &sending));
    OK(emb_reader_descriptor(reader, &reading));
    emb_batch *batch = batch_of("a");
    emb_status status;
    for (uint64_t number = 1; number <= 50; number++) {
        emb_append *append;
        emb_receipt receipt;
        OK(emb_publisher_begin_append(publisher, batch, &append));
        while ((status = emb_reader_next(reader, 0, &got)) == EMB_AGAIN) wait_for(reading);
        REQUIRE(status == EMB_OK && got.stream_seq == number);
        while ((status = emb_append_wait(append, 0, &receipt)) == EMB_AGAIN) wait_for(sending);
        REQUIRE(status == EMB_OK && receipt.stream_seq == number);
        REQUIRE(emb_append_wait(append, 0, NULL) == EMB_INVALID);
        emb_append_free(append);
    }
    while ((status = emb_reader_save_cursor(reader, 49, 0)) == EMB_AGAIN) wait_for(reading);
    OK(status);
    while ((status = emb_reader_save_cursor(reader, 999, 0)) == EMB_AGAIN) wait_for(reading);
    REQUIRE(status == EMB_INVALID);
    OK(emb_publisher_send_batch(publisher, batch, 60000));
    while ((status = emb_publisher_flush(publisher, 0)) == EMB_AGAIN) wait_for(sending);
    OK(status);
    emb_batch_free(batch);
    emb_reader_free(reader);

    reader = open_reader((emb_reader_options){.cursor = "c"});
    OK(emb_reader_next(reader, -1, &got));
    REQUIRE(got.stream_seq == 50);
    emb_reader_free(reader);
}

static void rejected_job_comes_again(void) {
    emb_attributes attributes = {.record_key = text("k")};
    OK(emb_publisher_send_record(publisher, text("job"), &attributes, -1));
    const char *streams[] = {__func__};
    OK(emb_log_create_group(the_log, "g", &(emb_group_settings){.streams = streams, .stream_count = 1}));
    emb_worker *worker;
    emb_job *jobs[4];
    size_t count;
    OK(emb_worker_open(the_log, "g", &worker));
    for (uint32_t attempt = 1; attempt <= 2; attempt++) {
        emb_delivery got;
        OK(emb_worker_next(worker, -1, jobs, 4, &count));
        OK(emb_job_record(jobs[0], &got));
        REQUIRE(count == 1 && emb_job_attempt(jobs[0]) == attempt);
        REQUIRE(equals(got.values[0], "job") && equals(got.attributes[0].record_key, "k"));
        OK(emb_worker_extend(worker, jobs[0]));
        OK(attempt == 1 ? emb_worker_reject(worker, jobs[0], 0, "no")
                        : emb_worker_acknowledge(worker, jobs[0]));
        emb_job_free(jobs[0]);
    }
    OK(emb_worker_flush(worker, -1));
    REQUIRE(emb_worker_next(worker, 20, jobs, 4, &count) == EMB_AGAIN);
    OK(emb_worker_close(worker));
    OK(emb_log_delete_group(the_log, "g"));
    REQUIRE(emb_worker_open(the_log, "g", &worker) == EMB_UNKNOWN_GROUP);
}

// The child allocates, so it must not find AddressSanitizer's allocator locked by another thread.
static void child_cannot_use_or_end_its_parents_publisher(void) {
#ifndef __SANITIZE_ADDRESS__
    pid_t child = fork();
    if (child == 0) {
        bool is_refused = emb_publisher_send(publisher, "a", 1) == EMB_INVALID;
        _exit(is_refused && emb_publisher_close(publisher) == EMB_INVALID ? 0 : 1);
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
#endif
    emb_batch *batch = batch_of("a");
    emb_receipt receipt;
    OK(emb_publisher_append(publisher, batch, &receipt));
    REQUIRE(receipt.stream_seq == 1);
    emb_batch_free(batch);
}

// Each test has a stream with the test's name, and a publisher for that stream.
static void run(const char *name, void (*test)(void)) {
    OK(emb_log_create_stream(the_log, name, false, &stream));
    emb_publisher_options options = {"test", stream, .continues_after_refusal = true};
    OK(emb_publisher_open(the_log, &options, &publisher));
    test();
    OK(emb_publisher_close(publisher));
    emb_stream_free(stream);
}
#define RUN(test) run(#test, test)

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    OK(strcmp(argv[1], "attach") == 0 ? emb_log_attach(argv[2], &the_log)
                                      : emb_log_connect(argv[2], NULL, &the_log));
    RUN(attributes_nulls_and_empty_values_come_back);
    RUN(refusals_have_their_codes_and_numbers);
    RUN(bad_arguments_are_errors_of_the_calling_thread);
    RUN(only_a_committed_claim_is_sent);
    RUN(event_loop_misses_no_append_record_or_save);
    RUN(rejected_job_comes_again);
    RUN(child_cannot_use_or_end_its_parents_publisher);
    emb_log_free(the_log);
    return 0;
}
