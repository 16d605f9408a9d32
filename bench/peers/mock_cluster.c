/* Runs librdkafka's mock cluster, with one broker and one topic, until a signal ends the process.
 * The program prints the broker's address.
 * Usage: mock-cluster TOPIC PARTITIONS */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "rdkafka.h"
#include "rdkafka_mock.h"

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: mock-cluster TOPIC PARTITIONS\n", stderr);
        return 2;
    }
    char error[256];
    rd_kafka_t *handle = rd_kafka_new(RD_KAFKA_PRODUCER, NULL, error, sizeof error);
    if (!handle) {
        fprintf(stderr, "error: %s\n", error);
        return 1;
    }
    rd_kafka_mock_cluster_t *cluster = rd_kafka_mock_cluster_new(handle, 1);
    if (!cluster || rd_kafka_mock_topic_create(cluster, argv[1], atoi(argv[2]), 1)) {
        fputs("error: cannot start the mock cluster\n", stderr);
        return 1;
    }
    puts(rd_kafka_mock_cluster_bootstraps(cluster));
    fflush(stdout);
    pause();
    return 0;
}
