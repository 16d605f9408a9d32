"""Uses the Kafka listener at the address in the first argument through kafka-python."""

import sys

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.admin import NewTopic

ADDRESS = sys.argv[1]

admin = KafkaAdminClient(bootstrap_servers=ADDRESS)
admin.create_topics([NewTopic("t", 3, 1)])
assert "t" in admin.list_topics()

producer = KafkaProducer(bootstrap_servers=ADDRESS)
sent = [
    producer.send("t", b"%d" % number, b"key", [("h", b"v")], timestamp_ms=1000 + number)
    for number in range(300)
]
assert [future.get().offset for future in sent] == list(range(300))
partition = TopicPartition("t", sent[0].get().partition)
producer.close()

consumer = KafkaConsumer("t", bootstrap_servers=ADDRESS, group_id="g", auto_offset_reset="earliest")
for number, record in zip(range(300), consumer, strict=False):
    assert (record.offset, record.key, record.value) == (number, b"key", b"%d" % number)
    assert (record.timestamp, record.headers) == (1000 + number, [("h", b"v")])
assert consumer.offsets_for_times({partition: 1100})[partition].offset == 100
assert consumer.end_offsets([partition]) == {partition: 300}
consumer.close()

consumer = KafkaConsumer(bootstrap_servers=ADDRESS, group_id="g")
assert consumer.committed(partition) == 300
consumer.close()

# The stream has had three records, of which the last two are erased.
erased = TopicPartition("erased", 0)
consumer = KafkaConsumer(bootstrap_servers=ADDRESS, auto_offset_reset="earliest")
consumer.assign([erased])
values = []
while consumer.position(erased) < 3:
    values += [record.value for record in consumer.poll(100).get(erased, [])]
assert values == [b"a"]
consumer.close()

admin.delete_topics(["t"])
assert "t" not in admin.list_topics()
admin.close()
