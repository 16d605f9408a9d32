"""Threads, signals, forks and exits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import Server

from embarcadero import Log, Publisher, errors


def test_waiting_reader_lets_other_threads_run_and_threads_share_a_publisher(log: Log) -> None:
    def send(name: int) -> None:
        for number in range(200):
            publisher.send(bytes([name, number]))
            if number % 50 == 0:
                publisher.flush()

    with ThreadPoolExecutor(5) as pool, log.publisher() as publisher:
        reading = pool.submit(lambda: [it.data or b"" for it in log.reader(follow=True, end=800)])
        list(pool.map(send, range(4)))
        found = sorted(reading.result(), key=lambda data: data[0])
    assert found == [bytes([name, number]) for name in range(4) for number in range(200)]


def assert_is_interrupted(call: Callable[[], object]) -> None:
    timer = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()


def test_ctrl_c_interrupts_each_wait_and_the_handles_go_on(log: Log, server: Server) -> None:
    # A shell starts a background job with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log.create_group("g", streams=["default"])
    reader, worker, publisher = log.reader(follow=True), log.worker("g"), log.publisher()
    flooding = log.publisher(stream=log.create_stream("flood"))

    def flood() -> None:
        while True:
            flooding.send(bytes(10_000))

    server.process.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)
    assert_is_interrupted(lambda: next(reader))
    assert_is_interrupted(lambda: next(worker))
    assert_is_interrupted(lambda: publisher.append([b"a"], key="k"))
    assert_is_interrupted(publisher.flush)
    assert_is_interrupted(flood)
    assert_is_interrupted(flooding.close)
    assert_is_interrupted(flooding.close)
    assert worker.next_jobs(1, timeout=0.01) == []
    assert_is_interrupted(lambda: log.create_stream("s"))
    assert_is_interrupted(lambda: Log.connect(server.address))
    server.process.send_signal(signal.SIGCONT)

    assert publisher.append([b"a"], key="k").stream_seq == 1
    assert next(reader).data == next(worker).record.data == b"a"


def publish_in_child(log: Log) -> int:
    with log.publisher() as publisher:
        number = publisher.append([b"child"]).stream_seq
    assert next(log.reader(start=number)).data == b"child"
    return number


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pool_of_processes_uses_a_log(log: Log, method: str) -> None:
    reader = log.reader(follow=True, end=4)
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert sorted(pool.map(publish_in_child, [log] * 4)) == [1, 2, 3, 4]
    assert len(list(reader)) == 4


def test_forked_child_uses_the_log_but_not_its_parents_handles(log: Log) -> None:
    def child() -> None:
        calls: list[Callable[[], object]] = [lambda: publisher.send(b"x"), lambda: next(reader)]
        for call in [*calls, publisher.flush, publisher.close]:
            with pytest.raises(errors.InvalidError, match="fork"):
                call()
        publish_in_child(log)

    with log.publisher() as publisher, log.reader(follow=True) as reader:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        publisher.send(b"parent")
        assert [next(reader).data, next(reader).data] == [b"child", b"parent"]


def test_program_that_forgets_to_close_loses_nothing(server: Server) -> None:
    program = """if True:
        import sys, embarcadero
        publisher = embarcadero.Log.connect(sys.argv[1]).publisher()
        for _ in range(100_000):
            publisher.send(b"a")
    """
    subprocess.run([sys.executable, "-c", program, server.address], check=True)
    assert Log.attach(server.dir).stream("default").last_seq == 100_000


def test_child_that_forgets_to_close_loses_nothing(log: Log) -> None:
    kept: list[Publisher] = []

    def send() -> None:
        for _ in range(1000):
            kept[0].send(b"a")

    def child() -> None:
        kept.append(log.publisher())
        threading.Timer(0.1, send).start()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert log.stream("default").last_seq == 1000
