"""The forms for asyncio."""

import asyncio

import pytest

from embarcadero import Log, errors


def test_thousands_of_appends_are_in_flight_in_order_beside_a_reader(log: Log) -> None:
    async def read(count: int) -> list[bytes | None]:
        found = []
        async with await log.reader_async(follow=True, end=count) as reader:
            async for record in reader:
                found.append(record.data)
        return found

    async def main() -> None:
        records = [b"%d" % number for number in range(3000)]
        reading = asyncio.create_task(read(len(records)))
        async with await log.publisher_async() as publisher:
            receipts = await asyncio.gather(*(publisher.append_async([it]) for it in records))
        assert [it.stream_seq for it in receipts] == list(range(1, 3001))
        assert await reading == records

    asyncio.run(main())


def test_cancelled_read_misses_nothing_and_a_close_ends_a_read(log: Log) -> None:
    async def main() -> None:
        reader = await log.reader_async(follow=True)
        async with await log.publisher_async() as publisher:
            for number in range(1, 50):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(reader), 0.001)
                await publisher.send_async(b"a")
                assert (await anext(reader)).stream_seq == number
        waiting = asyncio.create_task(reader.read_batch_async())
        await asyncio.sleep(0)
        with pytest.raises(errors.InvalidError, match="another thread or task"):
            await anext(reader)
        reader.close()
        assert await waiting == []

    asyncio.run(main())


def test_job_is_acknowledged_while_another_task_waits_for_the_next(log: Log) -> None:
    async def main() -> None:
        await log.create_group_async("g", streams=["default"])
        async with await log.publisher_async() as publisher:
            await publisher.send_async(b"job")
        async with await log.worker_async("g") as worker:
            job = await anext(worker)
            waiting = asyncio.create_task(worker.next_jobs_async(1))
            await asyncio.sleep(0)
            worker.acknowledge(job)
            await worker.flush_async()
            assert (await log.group_async("g")).lag == 0
        assert await waiting == []

    asyncio.run(main())


def test_sends_that_wait_for_room_keep_the_order_of_their_calls(log: Log) -> None:
    records = [b"%d" % number + bytes(100_000 * (number % 2)) for number in range(600)]

    async def main() -> None:
        async with await log.publisher_async() as publisher:
            await asyncio.gather(*(publisher.send_async(it) for it in records))

    asyncio.run(main())
    assert [record.data for record in log.reader()] == records


def test_blocking_send_does_not_wait_for_the_tasks_of_its_own_thread(log: Log) -> None:
    async def main() -> None:
        async with await log.publisher_async() as publisher:
            sends = asyncio.gather(*(publisher.send_async(bytes(100_000)) for _ in range(400)))
            await asyncio.sleep(0)
            publisher.send(b"blocking")
            await sends

    asyncio.run(main())
    assert log.stream("default").last_seq == 401
