"""Publishing, reading, streams and groups, in the blocking forms."""

import math
import pickle
import uuid
from datetime import UTC, datetime
from typing import Any

import pytest
from conftest import Server

from embarcadero import Batch, Log, _native, errors


def values(log: Log, **options: Any) -> list[bytes | None]:
    return [record.data for record in log.reader(**options)]


def test_records_come_back_with_their_attributes(log: Log) -> None:
    when = datetime(2030, 1, 2, 3, 4, 5, 6, UTC)
    with log.publisher(client="c") as publisher:
        publisher.send(b"")
        publisher.send(None, record_key=b"k", headers=[("a", b"1"), ("a", None)], timestamp=when)
        publisher.send(memoryview(b"abcd")[::2], headers={"é": bytearray(b"2")})
    empty, null, last = log.reader()
    assert (empty.data, empty.record_key, empty.headers, empty.timestamp) == (b"", None, [], None)
    assert (null.data, null.record_key, null.timestamp) == (None, b"k", when)
    assert null.headers == [("a", b"1"), ("a", None)]
    assert (last.data, last.headers) == (b"ac", [("é", b"2")])
    assert (last.stream, last.stream_seq, last.position, last.client) == ("default", 3, 3, "c")
    assert values(log, since=last.time)[-1] == b"ac"


def test_more_than_the_window_arrives_in_order_through_a_kill(log: Log, server: Server) -> None:
    records = [b"%d" % number + bytes(1000) for number in range(40_000)]
    with log.publisher() as publisher:
        for number, record in enumerate(records):
            publisher.send(record)
            if number == 20_000:
                server.process.kill()
                server.process.wait()
                server.start()
    assert values(log) == records


def test_batches_are_sent_and_read_whole(log: Log) -> None:
    with log.publisher() as publisher:
        publisher.send_batch([b"a", b"b", b"c"])
        publisher.send_batch(Batch([b"d"]))
    reader = log.reader()
    assert next(reader).data == b"a"
    batches = [[record.data for record in reader.read_batch()] for _ in range(3)]
    assert batches == [[b"b", b"c"], [b"d"], []] and reader.finished
    following = log.reader(start=5, follow=True)
    assert following.read_batch(timeout=0.01) == [] and not following.finished


def test_keys_and_expectations(log: Log) -> None:
    key = uuid.uuid4()
    with log.publisher(stop_on_refusal=False) as publisher:
        assert not publisher.append([b"a"], key=key, expect=0).deduplicated
        again = publisher.append([b"a"], key=str(key), expect=0)
        assert (again.stream_seq, again.deduplicated) == (1, True)
        with pytest.raises(errors.IdempotencyKeyReusedError):
            publisher.append([b"b"], key=key)
        with pytest.raises(errors.SequenceMismatchError) as raised:
            publisher.append([b"b"], expect=0)
        assert pickle.loads(pickle.dumps(raised.value)).number == 1
        publisher.send_batch(Batch([b"b"], expect=7))
        with pytest.raises(errors.SequenceMismatchError):
            publisher.flush()
        publisher.flush()
    assert values(log) == [b"a"]


def test_readers_select_streams_ranges_and_cursors(log: Log) -> None:
    one, two = log.create_stream("room/1"), log.create_stream("room/2")
    with log.publisher(stream="room/1") as publisher:
        publisher.send(b"a")
        publisher.append(Batch.atomic([Batch([b"b"], stream=two), Batch([b"c"], stream=one)]))
    assert values(log, prefix="room/") == values(log, all=True) == [b"a", b"b", b"c"]
    assert values(log, streams=[one, "room/2"], last=2) == [b"b", b"c"]
    assert values(log, streams=[]) == []
    assert values(log, stream=one, reverse=True) == [b"c", b"a"]
    assert values(log, stream=one, end=1) == [b"a"]
    with log.reader(stream=one, cursor="c") as reader:
        reader.save_cursor(next(reader).position)
    assert values(log, stream=one, cursor="c") == [b"c"]
    assert [(it.name, it.stream, it.lag) for it in log.cursors()] == [("c", "room/1", 1)]
    log.delete_cursor("c")
    assert log.cursors() == []


def test_streams_are_managed(server: Server) -> None:
    log = Log.attach(server.dir)
    log.create_stream("s", retain_age=math.inf, compact=True)
    assert log.create_stream("s").retain_age == math.inf
    assert not log.configure_stream("s", key_ttl=90).compact
    with log.publisher(stream="s") as publisher:
        publisher.send_batch([b"a", b"b", b"c"])
    log.trim_stream("s", 2)
    log.erase_records("s", range(3, 4))
    assert values(log, stream="s") == [b"b"]
    with pytest.raises(errors.TrimmedError):
        values(log, stream="s", start=1)
    log.delete_stream("s")
    log.create_stream("secret", private=True)
    log.grant("secret", "client:a", read_only=True)
    assert log.members("secret") == ["client:a"]
    log.revoke("secret", "client:a")
    assert [(it.name, it.private) for it in log.streams()] == [("default", False), ("secret", True)]
    with pytest.raises(errors.UnauthenticatedError):
        Log.connect(server.address, token="wrong")


def test_worker_retries_dead_letters_and_acknowledges_atomically(log: Log) -> None:
    out = log.create_stream("out")
    log.create_stream("dead")
    log.create_group("g", streams=["default"], max_attempts=2, dead_letter="dead")
    with log.publisher() as publisher, log.worker("g") as worker:
        publisher.send(b"bad")
        for attempt, job in zip([1, 2], worker, strict=False):
            assert (job.record.data, job.attempt) == (b"bad", attempt)
            worker.reject(job, delay=0, reason="no")
        publisher.send_batch([b"a", b"b"])
        first, second = next(worker), next(worker)
        worker.extend(first)
        worker.acknowledge(first)
        publisher.append(Batch.atomic([Batch([b"B"], stream=out), second.acknowledgement()]))
        worker.flush()
        assert worker.next_jobs(5, timeout=0.01) == []
    assert next(log.reader(stream="dead", follow=True)).data == b"bad"
    assert [it.name for it in log.groups()] == [log.group("g").name]
    log.delete_group("g")
    with pytest.raises(errors.UnknownGroupError):
        log.worker("g")


def test_bad_arguments_send_nothing(log: Log) -> None:
    text: Any = "text"
    one_record: Any = b"one"
    with log.publisher() as publisher:
        with pytest.raises(TypeError, match="bytes-like"):
            publisher.send(text)
        with pytest.raises(TypeError, match="not one record"):
            publisher.append(one_record)
        with pytest.raises(errors.TooLargeError):
            publisher.send(bytes(50 << 20))
    with pytest.raises(errors.InvalidError, match="closed"):
        publisher.send(b"late")
    with pytest.raises(errors.InvalidError, match="at most one"):
        log.reader(start=1, last=1)
    with pytest.raises(ValueError, match="argument start"):
        log.reader(start=-1)
    with pytest.raises(errors.UnknownStreamError):
        log.publisher(stream="absent")
    assert values(log) == []


def test_each_error_code_has_its_exception() -> None:
    assert [kind.code for kind in errors.Error.__subclasses__()] == _native.error_codes()
