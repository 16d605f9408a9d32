"""Uses the Kafka listener at the address in the first argument through confluent-kafka."""

import sys
import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic, ResourceType

BASE: dict[str, Any] = {"bootstrap.servers": sys.argv[1]}
admin = AdminClient(BASE)


def new_consumer(group: str, settings: dict[str, Any] | None = None) -> Consumer:
    return Consumer(
        {**BASE, "group.id": group, "auto.offset.reset": "earliest", **(settings or {})}
    )


def poll_until(consumers: list[Consumer], holds: Callable[[], bool]) -> None:
    while not holds():
        for consumer in consumers:
            consumer.poll(0.02)


def take(consumer: Consumer, count: int) -> list[Message]:
    messages: list[Message] = []
    while len(messages) < count:
        messages += consumer.consume(count - len(messages), 0.1)
    assert not any(message.error() for message in messages)
    return messages


def error_of(action: Callable[[], object]) -> KafkaError:
    try:
        action()
    except KafkaException as exception:
        error: KafkaError = exception.args[0]
        return error
    raise AssertionError("the call has succeeded")


def manage_topics() -> None:
    admin.create_topics([NewTopic("t", 2, config={"retention.bytes": "999999"})])["t"].result()
    again = admin.create_topics([NewTopic("t", 2)])["t"]
    assert error_of(again.result).code() == KafkaError.TOPIC_ALREADY_EXISTS
    unknown = admin.create_topics([NewTopic("u", 1, config={"segment.bytes": "1"})])["u"]
    assert "segment.bytes" in error_of(unknown.result).str()
    admin.create_partitions([NewPartitions("t", 4)])["t"].result()
    assert len(admin.list_topics().topics["t"].partitions) == 4
    (described,) = admin.describe_configs([ConfigResource(ResourceType.TOPIC, "t")]).values()
    assert described.result()["retention.bytes"].value == "999999"


def produce_and_consume() -> None:
    headers: list[tuple[str, str | bytes | None]] = [("a", b"1"), ("a", None)]
    for index, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        producer = Producer({**BASE, "compression.type": codec, "enable.idempotence": index > 2})
        for number in range(100 * index, 100 * index + 100):
            value = None if number % 7 == 0 else b"x" * number
            producer.produce("t", value, str(number), 1, timestamp=1 + number, headers=headers)
        assert producer.flush() == 0

    consumer = new_consumer("g")
    consumer.subscribe(["t"])
    for number, message in enumerate(take(consumer, 500)):
        assert (message.offset(), message.key()) == (number, str(number).encode())
        assert message.value() == (None if number % 7 == 0 else b"x" * number)
        assert (message.timestamp()[1], message.headers()) == (1 + number, headers)
    assert consumer.get_watermark_offsets(TopicPartition("t", 1)) == (0, 500)
    assert consumer.offsets_for_times([TopicPartition("t", 1, 251)])[0].offset == 250
    consumer.close()

    consumer = new_consumer("g")
    committed = consumer.committed([TopicPartition("t", 0), TopicPartition("t", 1)])
    assert committed[0].offset < 0 and committed[1].offset == 500
    consumer.close()


def rebalance(strategy: str) -> None:
    settings = {"partition.assignment.strategy": strategy, "heartbeat.interval.ms": 100}
    revoked: list[TopicPartition] = []
    first, second = new_consumer(strategy, settings), new_consumer(strategy, settings)
    first.subscribe(["t"], on_revoke=lambda _, partitions: revoked.extend(partitions))
    poll_until([first], lambda: len(first.assignment()) == 4)
    second.subscribe(["t"])
    poll_until([first, second], lambda: len(first.assignment()) == len(second.assignment()) == 2)
    assert len(revoked) == (4 if strategy == "range" else 2)
    second.close()
    poll_until([first], lambda: len(first.assignment()) == 4)
    first.close()


def restart_static_member() -> None:
    def start(instance: str) -> Consumer:
        return new_consumer("static", {"group.instance.id": instance, "heartbeat.interval.ms": 100})

    revoked: list[TopicPartition] = []
    first, second = start("first"), start("second")
    first.subscribe(["t"], on_revoke=lambda _, partitions: revoked.extend(partitions))
    second.subscribe(["t"])
    poll_until([first, second], lambda: len(first.assignment()) == len(second.assignment()) == 2)
    revoked.clear()
    second.close()
    second = start("second")
    second.subscribe(["t"])
    poll_until([first, second], lambda: len(second.assignment()) == 2)
    assert not revoked
    description = admin.describe_consumer_groups(["static"])["static"].result()
    assert sorted(it.group_instance_id for it in description.members) == ["first", "second"]
    first.close()
    second.close()


def ask_for_what_is_not_supported() -> None:
    producer = Producer({**BASE, "transactional.id": "x"})
    error = error_of(lambda: producer.init_transactions(60))
    assert error.fatal() and "does not support" in error.str(), error

    errors: list[KafkaError] = []
    consumer = new_consumer("new", {"group.protocol": "consumer", "error_cb": errors.append})
    consumer.subscribe(["t"])
    deadline = time.monotonic() + 60
    while not errors and time.monotonic() < deadline:
        try:
            message = consumer.poll(0.1)
            if message is not None and (polled := message.error()):
                errors.append(polled)
        except KafkaException as exception:
            errors.append(exception.args[0])
    assert "version not supported" in errors[0].str(), errors


def delete() -> None:
    (trimmed,) = admin.delete_records([TopicPartition("t", 1, 10)]).values()
    assert trimmed.result().low_watermark == 10
    assert "g" in [group.group_id for group in admin.list_consumer_groups().result().valid]
    admin.delete_consumer_groups(["g"])["g"].result()
    admin.delete_topics(["t"])["t"].result()
    assert list(admin.list_topics().topics) == ["default"]


manage_topics()
produce_and_consume()
rebalance("range")
rebalance("cooperative-sticky")
restart_static_member()
ask_for_what_is_not_supported()
delete()
