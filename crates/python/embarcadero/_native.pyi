import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from types import GenericAlias
from typing import Any, Generic, Self, TypeVar, final
from uuid import UUID

from ._types import Bytes, Headers

__all__ = [
    "Batch",
    "Cursor",
    "Group",
    "Job",
    "Log",
    "Notifier",
    "Operation",
    "Publisher",
    "Reader",
    "Receipt",
    "Record",
    "Stream",
    "Worker",
    "error_codes",
]

_T = TypeVar("_T")

@final
class Record:
    """A record that has been read."""

    @property
    def data(self) -> bytes | None:
        """The value, or None if it is null."""
    @property
    def record_key(self) -> bytes | None:
        """The record key, if the record has one."""
    @property
    def headers(self) -> list[tuple[str, bytes | None]]:
        """The headers, as pairs of a name and a value, in the order sent."""
    @property
    def timestamp(self) -> datetime | None:
        """The producer's own time, if it has given one."""
    @property
    def time(self) -> datetime:
        """When the record was ordered, by the server's clock."""
    @property
    def stream(self) -> str:
        """The name of the record's stream."""
    @property
    def stream_seq(self) -> int:
        """The record's number in its stream, from 1."""
    @property
    def global_seq(self) -> int:
        """The entry of the record's batch in the log, whose order is the same for all streams."""
    @property
    def position(self) -> int:
        """The number to save a cursor at. In a reader of one stream, it is stream_seq."""
    @property
    def client(self) -> str | None:
        """The name of the client that has sent the record, if the client has one."""
    @property
    def actor(self) -> str:
        """Who the client acted for."""

@final
class Stream:
    """A stream, as it was when it was looked up."""

    @property
    def name(self) -> str:
        """The stream's name."""
    @property
    def private(self) -> bool:
        """True if only the stream's members can use it."""
    @property
    def last_seq(self) -> int:
        """The number of the last record, or 0."""
    @property
    def retain_age(self) -> float | None:
        """The seconds for which records are kept, if the stream has its own setting."""
    @property
    def retain_size(self) -> int | None:
        """The bytes that are kept, if the stream has its own setting."""
    @property
    def compact(self) -> bool:
        """True if a record is removed once a later one has the same record key."""
    @property
    def tombstone_delay(self) -> float | None:
        """The seconds for which compaction keeps a null value, if the stream has its own setting."""
    @property
    def key_ttl(self) -> float | None:
        """The seconds for which an idempotency key lives, if the stream has its own setting."""

@final
class Receipt:
    """Where an appended batch is in the log."""

    @property
    def global_seq(self) -> int:
        """The batch's entry in the log."""
    @property
    def stream_seq(self) -> int:
        """The number of the batch's first record in its stream."""
    @property
    def deduplicated(self) -> bool:
        """True if nothing was appended, and these are the numbers of an earlier batch with the key."""

@final
class Cursor:
    """A saved position of a reader."""

    @property
    def name(self) -> str:
        """The cursor's name."""
    @property
    def stream(self) -> str | None:
        """The name of its stream, or None if it is for several."""
    @property
    def position(self) -> int:
        """The position of the last record that is done."""
    @property
    def lag(self) -> int:
        """The number of records after that."""

@final
class Group:
    """A group, and how far its workers have come."""

    @property
    def name(self) -> str:
        """The group's name."""
    @property
    def lag(self) -> int:
        """The number of records that are neither acknowledged nor dead-lettered."""
    @property
    def leases(self) -> int:
        """The number of records that workers hold."""
    @property
    def workers(self) -> int:
        """The number of workers."""
    @property
    def failing(self) -> int:
        """The number of unacknowledged records that have failed at least once."""

@final
class Job:
    """A record that is leased to a worker."""

    @property
    def record(self) -> Record:
        """The record."""
    @property
    def attempt(self) -> int:
        """One more than the number of times that the record has failed."""
    def acknowledgement(self) -> Batch:
        """Returns a part for `Batch.atomic` that acknowledges the record."""

@final
class Batch:
    """Records that are committed together or not at all."""

    def __new__(
        cls,
        records: Iterable[Bytes | None] | None = None,
        *,
        stream: Stream | None = None,
        key: str | UUID | None = None,
        expect: int | None = None,
    ) -> Self: ...
    def add(
        self,
        data: Bytes | None,
        *,
        record_key: Bytes | None = None,
        headers: Headers | None = None,
        timestamp: datetime | None = None,
    ) -> None:
        """Adds a copy of a record. None is a null value."""
    @staticmethod
    def atomic(parts: Sequence[Batch], *, key: str | UUID | None = None) -> Batch:
        """Joins batches for different streams into one that is committed whole or not at all."""
    def __len__(self) -> int: ...

# The package wraps all that follows.

def error_codes() -> list[str]: ...

@final
class Operation(Generic[_T]):
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    def wait(self, timeout: float | None) -> tuple[_T] | None: ...
    def poll(self, notifier: Notifier, ticket: int) -> tuple[_T] | None: ...
    def cancel(self) -> None: ...

@final
class Notifier:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take_tickets(self) -> list[int]: ...

@final
class Publisher:
    def send(
        self,
        data: Bytes | None,
        record_key: Bytes | None,
        headers: Headers | None,
        timestamp: datetime | None,
    ) -> Operation[None] | None: ...
    def send_batch(self, batch: Batch) -> Operation[None]: ...
    def append(self, batch: Batch) -> Operation[Receipt]: ...
    def flush(self) -> Operation[None]: ...
    def close(self) -> Operation[None]: ...

@final
class Reader:
    def try_next(self) -> Record | None: ...
    def next(self) -> Operation[Record | None]: ...
    def next_batch(self) -> Operation[list[Record]]: ...
    def save_cursor(self, position: int) -> Operation[None]: ...
    def is_finished(self) -> bool: ...
    def close(self) -> None: ...

@final
class Worker:
    def next_jobs(self, count: int, timeout: float | None) -> Operation[list[Job]]: ...
    def acknowledge(self, job: Job) -> None: ...
    def reject(self, job: Job, delay: float | None, reason: str) -> None: ...
    def extend(self, job: Job) -> None: ...
    def flush(self) -> Operation[None]: ...
    def close(self) -> Operation[None]: ...

@final
class Log:
    @staticmethod
    def attach(dir: str | os.PathLike[str]) -> Operation[Log]: ...
    @staticmethod
    def connect(brokers: str, options: Mapping[str, object]) -> Operation[Log]: ...
    def publisher(self, options: Mapping[str, object]) -> Operation[Publisher]: ...
    def reader(self, options: Mapping[str, object]) -> Operation[Reader]: ...
    def worker(self, group: str) -> Operation[Worker]: ...
    def stream(self, name: str) -> Operation[Stream]: ...
    def streams(self) -> Operation[list[Stream]]: ...
    def create_stream(
        self, name: str, private: bool, options: Mapping[str, object]
    ) -> Operation[Stream]: ...
    def configure_stream(self, name: str, options: Mapping[str, object]) -> Operation[Stream]: ...
    def delete_stream(self, name: str) -> Operation[None]: ...
    def trim_stream(self, name: str, before: int) -> Operation[None]: ...
    def erase_records(self, stream: str, records: list[int]) -> Operation[None]: ...
    def grant(self, stream: str, actor: str, read_only: bool) -> Operation[None]: ...
    def revoke(self, stream: str, actor: str) -> Operation[None]: ...
    def members(self, stream: str) -> Operation[list[str]]: ...
    def cursors(self) -> Operation[list[Cursor]]: ...
    def delete_cursor(self, name: str) -> Operation[None]: ...
    def create_group(self, name: str, options: Mapping[str, object]) -> Operation[None]: ...
    def group(self, name: str) -> Operation[Group]: ...
    def groups(self) -> Operation[list[Group]]: ...
    def delete_group(self, name: str) -> Operation[None]: ...
