"""An idempotent producer and a group of three consumers, while the test kills servers.

For each line of input, the script prints one byte once a record that it has sent since then has been
consumed from every partition. When the input ends, it checks all that has happened. A record's value
is its number within its partition, so it must equal the record's offset.
"""

import sys
import threading
import time
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

PARTITIONS = 6
# The clients would otherwise wait up to 10 s before they try a restarted server again.
BASE: dict[str, Any] = {"bootstrap.servers": sys.argv[1], "reconnect.backoff.max.ms": 200}

sent = [0] * PARTITIONS
consumed = [0] * PARTITIONS
problems: list[str] = []
stops_producing = threading.Event()
stops_consuming = threading.Event()


def on_delivery(error: KafkaError | None, message: Message) -> None:
    if error or int(message.value() or b"") != message.offset():
        problems.append(f"{message.value()!r} was delivered at {message.offset()}: {error}")


def produce() -> None:
    producer = Producer({**BASE, "enable.idempotence": True})
    while not stops_producing.is_set():
        for partition in range(PARTITIONS):
            producer.produce("t", str(sent[partition]), None, partition, on_delivery=on_delivery)
            sent[partition] += 1
        producer.poll(0)
        time.sleep(0.002)
    producer.flush()


def consume() -> None:
    consumer = Consumer({**BASE, "group.id": "g", "auto.offset.reset": "earliest"})
    consumer.subscribe(["t"])
    while not stops_consuming.is_set():
        for message in consumer.consume(1000, 0.02):
            partition, offset = message.partition() or 0, message.offset() or 0
            # After a rebalance, a consumer may repeat what had not been committed.
            if (
                message.error()
                or int(message.value() or b"") != offset
                or offset > consumed[partition]
            ):
                problems.append(f"{message.value()!r} was read at {offset}: {message.error()}")
            consumed[partition] = max(consumed[partition], offset + 1)
    consumer.close()


def wait_until_consumed(counts: list[int]) -> None:
    while any(have < count for have, count in zip(consumed, counts, strict=True)):
        assert not problems, problems
        time.sleep(0.01)


admin = AdminClient(BASE)
admin.create_topics([NewTopic("t", PARTITIONS, 3)])["t"].result()
producing = threading.Thread(target=produce, daemon=True)
consuming = [threading.Thread(target=consume, daemon=True) for _ in range(3)]
for thread in [producing, *consuming]:
    thread.start()

for _ in sys.stdin:
    wait_until_consumed([count + 1 for count in sent])
    print(".", end="", flush=True)

stops_producing.set()
producing.join()
wait_until_consumed(sent)
stops_consuming.set()
for thread in consuming:
    thread.join()
assert not problems, problems

checker = Consumer({**BASE, "group.id": "g"})
partitions = [TopicPartition("t", partition) for partition in range(PARTITIONS)]
assert [checker.get_watermark_offsets(it) for it in partitions] == [(0, count) for count in sent]
assert [it.offset for it in checker.committed(partitions)] == sent
checker.close()
