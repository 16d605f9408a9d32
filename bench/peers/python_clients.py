"""Both sides of the row `python`: writes durable records with one call each, and then reads and
compares them with one call each. Prints the seconds that each half has taken.

Usage: python_clients.py embarcadero|kafka HOST:PORT COUNT SIZE
"""

import os
import sys
import time

from confluent_kafka import Consumer, Producer, TopicPartition
from embarcadero import Log

TOPIC = "default"


def with_embarcadero(address: str, records: list[bytes]) -> tuple[float, float]:
    log = Log.connect(address)
    with log.publisher() as publisher:
        began = time.monotonic()
        for data in records:
            publisher.send(data)
        publisher.flush()
        writing = time.monotonic() - began

    reader = log.reader()
    began = time.monotonic()
    for data, record in zip(records, reader, strict=True):
        assert record.data == data
    return writing, time.monotonic() - began


def with_kafka(address: str, records: list[bytes]) -> tuple[float, float]:
    producer = Producer({"bootstrap.servers": address, "acks": "all"})
    producer.list_topics(TOPIC)
    began = time.monotonic()
    for data in records:
        while True:
            try:
                producer.produce(TOPIC, data)
                break
            except BufferError:
                producer.poll(0.001)
    producer.flush()
    writing = time.monotonic() - began

    # By default, the client sleeps for a second whenever it has fetched 100,000 records ahead.
    consumer = Consumer(
        {"bootstrap.servers": address, "group.id": "g", "fetch.queue.backoff.ms": 1}
    )
    consumer.assign([TopicPartition(TOPIC, 0, 0)])
    # The clock starts at the first record, once the consumer has found its broker.
    message = consumer.poll(30)
    assert message is not None and message.value() == records[0]
    rest = records[1:]
    began = time.monotonic()
    for data in rest:
        message = consumer.poll(30)
        assert message is not None and message.value() == data
    return writing, time.monotonic() - began


def main(client: str, address: str, count: str, size: str) -> None:
    body = os.urandom(int(size) - 8)
    records = [number.to_bytes(8, "little") + body for number in range(int(count))]
    run = with_embarcadero if client == "embarcadero" else with_kafka
    print(*run(address, records))


main(*sys.argv[1:])
