"""The class Publisher."""

from collections.abc import Iterable
from datetime import datetime
from typing import Self
from uuid import UUID

from . import _native
from ._native import Batch, Receipt
from ._types import Bytes, Headers
from ._waiting import blocking, close_on_finalize, finish


class Publisher:
    """Sends records in one session, and keeps them in the order sent. `Log.publisher` opens one.

    Threads and tasks can share a publisher. Leaving a `with` or an `async with` block closes it.
    """

    def __init__(self, native: _native.Publisher) -> None:
        self._native = native
        close_on_finalize(self, native.close)

    def send(
        self,
        data: Bytes | None,
        *,
        record_key: Bytes | None = None,
        headers: Headers | None = None,
        timestamp: datetime | None = None,
    ) -> None:
        """Sends a record, where None is a null value. This waits only for room, and `flush` waits
        for the acknowledgement."""
        if waiting := self._native.send(data, record_key, headers, timestamp):
            waiting.wait(None)

    async def send_async(
        self,
        data: Bytes | None,
        *,
        record_key: Bytes | None = None,
        headers: Headers | None = None,
        timestamp: datetime | None = None,
    ) -> None:
        """Like `send`. If it is cancelled, the record has not been sent."""
        if waiting := self._native.send(data, record_key, headers, timestamp):
            await finish(waiting)

    async def send_batch_async(self, records: Batch | Iterable[Bytes | None]) -> None:
        """Sends records that are committed together or not at all. This waits only for room."""
        batch = records if isinstance(records, Batch) else Batch(records)
        await finish(self._native.send_batch(batch))

    send_batch = blocking(send_batch_async)

    async def append_async(
        self,
        records: Batch | Iterable[Bytes | None],
        *,
        key: str | UUID | None = None,
        expect: int | None = None,
    ) -> Receipt:
        """Sends a batch, waits for its acknowledgement, and returns where it is.

        `key` and `expect` are those of `Batch`. If the call is interrupted or cancelled, the batch
        may or may not be appended, and a key makes it safe to repeat.
        """
        if not isinstance(records, Batch):
            records = Batch(records, key=key, expect=expect)
        elif key is not None or expect is not None:
            raise TypeError("a Batch takes its key and expectation when it is made")
        return await finish(self._native.append(records))

    append = blocking(append_async)

    async def flush_async(self) -> None:
        """Waits until all that has been sent is acknowledged. Raises an error if a batch has been
        refused since the last flush, whichever thread has sent it; `append` raises only its own."""
        await finish(self._native.flush())

    flush = blocking(flush_async)

    async def close_async(self) -> None:
        """Flushes, and ends the session. If this is interrupted, the next call goes on."""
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
