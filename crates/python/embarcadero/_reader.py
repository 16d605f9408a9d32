"""The class Reader."""

import asyncio
from typing import Self

from . import _native
from ._native import Record
from ._waiting import blocking, finish, finish_within

_RECORDS_PER_TURN = 256
"""After this many records, `async for` lets the loop's other tasks run."""


class Reader:
    """Returns a log's records in order, to `for` or to `async for`. `Log.reader` opens one.

    One thread or task at a time can wait on a reader. A read that is interrupted or cancelled misses
    nothing. An error ends the reader, unless its `reader_continues` is set.
    """

    def __init__(self, native: _native.Reader) -> None:
        self._native = native
        self._records_in_turn = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record:
        record = self._native.try_next() or self._wait_for_record()
        if record is None:
            raise StopIteration
        return record

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        self._records_in_turn += 1
        if self._records_in_turn % _RECORDS_PER_TURN == 0:
            await asyncio.sleep(0)
        record = self._native.try_next() or await self._wait_for_record_async()
        if record is None:
            raise StopAsyncIteration
        return record

    async def _wait_for_record_async(self) -> Record | None:
        return None if self.finished else await finish(self._native.next())

    _wait_for_record = blocking(_wait_for_record_async)

    async def read_batch_async(self, timeout: float | None = None) -> list[Record]:
        """Returns the records of the next batch. The list is empty after `timeout`, and at the end;
        `finished` tells which."""
        result = None if self.finished else await finish_within(self._native.next_batch(), timeout)
        return result[0] if result else []

    read_batch = blocking(read_batch_async)

    async def save_cursor_async(self, position: int) -> None:
        """Moves the reader's cursor, durably, to the `position` of the last record that is done."""
        await finish(self._native.save_cursor(position))

    save_cursor = blocking(save_cursor_async)

    @property
    def finished(self) -> bool:
        """True if the reader has returned all that it ever will."""
        return self._native.is_finished()

    def close(self) -> None:
        """Ends the reader, and any read that another thread or task is waiting in."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
