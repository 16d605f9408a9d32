"""The class Worker."""

from typing import Self

from . import _native
from ._native import Job
from ._waiting import blocking, close_on_finalize, finish, finish_within

_TIME_TO_ASK = 0.1
"""How long after a timeout the server's answer is still waited for."""


class Worker:
    """One of the workers that share a group's records. `Log.worker` joins a group.

    `for` and `async for` lease one job at a time. A record is delivered again unless it is
    acknowledged within the group's `ack_wait`. Threads and tasks can share a worker. Leaving a
    `with` or an `async with` block closes it.
    """

    def __init__(self, native: _native.Worker) -> None:
        self._native = native
        close_on_finalize(self, native.close)

    async def next_jobs_async(self, count: int, timeout: float | None = None) -> list[Job]:
        """Leases up to `count` records. The list is empty after `timeout`, or if the worker is
        closed meanwhile. Records that come too late wait for the next call, while their leases
        run."""
        limit = None if timeout is None else timeout + _TIME_TO_ASK
        result = await finish_within(self._native.next_jobs(count, timeout), limit)
        return result[0] if result else []

    next_jobs = blocking(next_jobs_async)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Job:
        jobs = self.next_jobs(1)
        if not jobs:
            raise StopIteration
        return jobs[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        jobs = await self.next_jobs_async(1)
        if not jobs:
            raise StopAsyncIteration
        return jobs[0]

    def acknowledge(self, job: Job) -> None:
        """Says that the record is done. This never waits."""
        self._native.acknowledge(job)

    def reject(self, job: Job, *, delay: float | None = None, reason: str = "") -> None:
        """Counts a failure. The record is delivered again after `delay`, which by default grows
        with its failures. `reason` goes into any dead letter. This never waits."""
        self._native.reject(job, delay, reason)

    def extend(self, job: Job) -> None:
        """Starts the record's lease anew. This never waits."""
        self._native.extend(job)

    async def flush_async(self) -> None:
        """Waits until the acknowledgements are on disk. After LeaseLostError, some records are
        delivered again, and the worker can go on."""
        await finish(self._native.flush())

    flush = blocking(flush_async)

    async def close_async(self) -> None:
        """Flushes, and leaves the group. If this is interrupted, the next call goes on."""
        await finish(self._native.close())

    close = blocking(close_async)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()
