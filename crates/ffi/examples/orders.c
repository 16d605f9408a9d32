// Publishes orders in three ways, and reads them back through a cursor.
// Usage: orders DIR
#include <embarcadero.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static emb_status check(emb_status status) {
    if (status > EMB_END) {
        fprintf(stderr, "error: %s\n", emb_last_error()->message);
        exit(1);
    }
    return status;
}

static emb_bytes text(const char *string) { return (emb_bytes){string, strlen(string)}; }

static void publish(const emb_log *log, const emb_stream *orders) {
    emb_publisher *publisher;
    emb_publisher_options options = {.client = "gateway-1", .stream = orders};
    check(emb_publisher_open(log, &options, &publisher));

    // A plain record, which the publisher copies.
    check(emb_publisher_send(publisher, "buy 100 ACME", 12));

    // A record that is written straight into shared memory.
    void *bytes;
    check(emb_publisher_claim(publisher, 12, &bytes));
    memcpy(bytes, "sell 40 ACME", 12);
    check(emb_publisher_commit(publisher));

    // A record with a record key, in a batch whose idempotency key makes a retry safe.
    emb_batch *batch;
    check(emb_batch_new(&batch));
    emb_attributes attributes = {.record_key = text("GLOBEX")};
    check(emb_batch_push(batch, text("buy 7 GLOBEX"), &attributes));
    check(emb_batch_set_key(batch, "order 3"));
    for (int attempt = 0; attempt < 2; attempt++) {
        emb_receipt receipt;
        check(emb_publisher_append(publisher, batch, &receipt));
        printf("%s as #%" PRIu64 "\n", receipt.deduplicated ? "known" : "appended",
               receipt.stream_seq);
    }
    emb_batch_free(batch);
    check(emb_publisher_close(publisher));
}

static void print_new_orders(const emb_log *log, const emb_stream *orders) {
    emb_reader *reader;
    emb_reader_options options = {.streams = &orders, .stream_count = 1, .cursor = "printer"};
    check(emb_reader_open(log, &options, &reader));
    emb_delivery batch;
    while (check(emb_reader_next(reader, -1, &batch)) == EMB_OK) {
        for (size_t i = 0; i < batch.count; i++) {
            emb_bytes value = batch.values[i];
            printf("#%" PRIu64 " %.*s\n", batch.stream_seq + i, (int)value.len,
                   value.data ? (const char *)value.data : "");
        }
        check(emb_reader_save_cursor(reader, batch.position + batch.count - 1, -1));
    }
    emb_reader_free(reader);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("usage: orders DIR\n", stderr);
        return 2;
    }
    emb_log *log;
    emb_stream *orders;
    check(emb_log_attach(argv[1], &log));
    check(emb_log_create_stream(log, "orders", false, &orders));
    publish(log, orders);
    print_new_orders(log, orders);
    emb_stream_free(orders);
    emb_log_free(log);
    return 0;
}
