"""The class Log."""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any

from . import _native
from ._native import Cursor, Group, Stream
from ._publisher import Publisher
from ._reader import Reader
from ._waiting import blocking, finish
from ._worker import Worker


class Log:
    """A log. `Log.attach` and `Log.connect` return one.

    Threads, tasks and forked children can share a Log. Unpickling one attaches or connects again, so
    `multiprocessing` can pass it on; the pickle has its token. A child process must open its own
    publishers, readers and workers.
    """

    def __init__(self, native: _native.Log, reopen: Callable[[], "Log"]) -> None:
        self._native = native
        self._reopen = reopen

    def __reduce__(self) -> tuple[Callable[[], "Log"], tuple[()]]:
        return self._reopen, ()

    @staticmethod
    async def attach_async(dir: str | os.PathLike[str]) -> "Log":
        """Attaches to the log in a data directory on this host, through shared memory."""
        native = await finish(_native.Log.attach(dir))
        return Log(native, functools.partial(Log.attach, os.path.abspath(dir)))

    attach = staticmethod(blocking(attach_async))

    @staticmethod
    async def connect_async(
        brokers: str,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = 30,
    ) -> "Log":
        """Connects to a log's brokers, given as HOST:PORT with commas between them.

        `token` is a token's secret. `tls_ca` is a PEM file with the only certificates to trust, and
        turns TLS on. Without TLS, the token goes to another host only if `insecure` is set.
        `timeout` is how long connecting and managing wait for a sign of life.
        """
        options: dict[str, Any] = {
            "token": token,
            "tls_ca": None if tls_ca is None else os.path.abspath(tls_ca),
            "insecure": insecure,
            "timeout": timeout,
        }
        native = await finish(_native.Log.connect(brokers, options))
        return Log(native, functools.partial(Log.connect, brokers, **options))

    connect = staticmethod(blocking(connect_async))

    async def publisher_async(
        self,
        *,
        client: str | None = None,
        stream: str | Stream | None = None,
        stop_on_refusal: bool = True,
        wait_for_disk: bool = True,
        timeout: float = 30,
    ) -> Publisher:
        """Opens a publisher for `stream`, or for the stream "default".

        Opening a `client` name ends that name's earlier session. A batch that is refused ends the
        session, so that no later one is committed, unless `stop_on_refusal` is False. Without
        `wait_for_disk`, a record is acknowledged once it is ordered. `timeout` is how long to wait
        for a server that is gone.
        """
        options = {
            "client": client,
            "stream": stream,
            "stop_on_refusal": stop_on_refusal,
            "wait_for_disk": wait_for_disk,
            "timeout": timeout,
        }
        return Publisher(await finish(self._native.publisher(options)))

    publisher = blocking(publisher_async)

    async def reader_async(
        self,
        *,
        stream: str | Stream | None = None,
        streams: Sequence[str | Stream] | None = None,
        prefix: str | None = None,
        all: bool = False,
        start: int | None = None,
        last: int | None = None,
        since: datetime | None = None,
        end: int | None = None,
        until: datetime | None = None,
        reverse: bool = False,
        cursor: str | None = None,
        follow: bool = False,
        wait_for_disk: bool = True,
        reliable: bool = False,
        timeout: float = 30,
    ) -> Reader:
        """Opens a reader, by default of the stream "default" from its first record to its end.

        `streams`, `prefix` and `all` read several streams, in the order of the log. The reader
        begins at the position `start`, `last` records before the end, or at the time `since`, unless
        its `cursor` has been saved. It ends with the position `end` or at the time `until`. With
        `follow`, it waits for new records. Without `wait_for_disk`, it also reads what is ordered
        but not yet on disk. Publishers wait for a `reliable` reader rather than overwrite its
        records. `timeout` is how long to wait for a server that is gone.
        """
        options = {
            "stream": stream,
            "streams": streams,
            "prefix": prefix,
            "all": all,
            "start": start,
            "last": last,
            "since": since,
            "end": end,
            "until": until,
            "reverse": reverse,
            "cursor": cursor,
            "follow": follow,
            "wait_for_disk": wait_for_disk,
            "reliable": reliable,
            "timeout": timeout,
        }
        return Reader(await finish(self._native.reader(options)))

    reader = blocking(reader_async)

    async def worker_async(self, group: str) -> Worker:
        """Joins a group."""
        return Worker(await finish(self._native.worker(group)))

    worker = blocking(worker_async)

    async def stream_async(self, name: str) -> Stream:
        """Looks a stream up."""
        return await finish(self._native.stream(name))

    stream = blocking(stream_async)

    async def streams_async(self) -> list[Stream]:
        """Lists the streams, oldest first."""
        return await finish(self._native.streams())

    streams = blocking(streams_async)

    async def create_stream_async(
        self,
        name: str,
        *,
        private: bool = False,
        retain_age: float | None = None,
        retain_size: int | None = None,
        compact: bool = False,
        tombstone_delay: float | None = None,
        key_ttl: float | None = None,
    ) -> Stream:
        """Creates a stream, unless it exists. Only its members can use a `private` one. The other
        options are described in `Stream`."""
        options = {
            "retain_age": retain_age,
            "retain_size": retain_size,
            "compact": compact,
            "tombstone_delay": tombstone_delay,
            "key_ttl": key_ttl,
        }
        return await finish(self._native.create_stream(name, private, options))

    create_stream = blocking(create_stream_async)

    async def configure_stream_async(
        self,
        name: str,
        *,
        retain_age: float | None = None,
        retain_size: int | None = None,
        compact: bool = False,
        tombstone_delay: float | None = None,
        key_ttl: float | None = None,
    ) -> Stream:
        """Replaces all of a stream's settings. Those that are not given return to their defaults."""
        options = {
            "retain_age": retain_age,
            "retain_size": retain_size,
            "compact": compact,
            "tombstone_delay": tombstone_delay,
            "key_ttl": key_ttl,
        }
        return await finish(self._native.configure_stream(name, options))

    configure_stream = blocking(configure_stream_async)

    async def delete_stream_async(self, name: str) -> None:
        """Deletes a stream with its records, members and cursors."""
        await finish(self._native.delete_stream(name))

    delete_stream = blocking(delete_stream_async)

    async def trim_stream_async(self, name: str, before: int) -> None:
        """Removes a stream's records whose numbers are below `before`."""
        await finish(self._native.trim_stream(name, before))

    trim_stream = blocking(trim_stream_async)

    async def erase_records_async(self, stream: str, records: Iterable[int]) -> None:
        """Removes single records by their numbers. The other records keep theirs."""
        await finish(self._native.erase_records(stream, list(records)))

    erase_records = blocking(erase_records_async)

    async def grant_async(self, stream: str, actor: str, *, read_only: bool = False) -> None:
        """Makes an actor, such as "client:TOKEN", a member of a stream."""
        await finish(self._native.grant(stream, actor, read_only))

    grant = blocking(grant_async)

    async def revoke_async(self, stream: str, actor: str) -> None:
        """Ends an actor's membership of a stream."""
        await finish(self._native.revoke(stream, actor))

    revoke = blocking(revoke_async)

    async def members_async(self, stream: str) -> list[str]:
        """Lists a stream's members."""
        return await finish(self._native.members(stream))

    members = blocking(members_async)

    async def cursors_async(self) -> list[Cursor]:
        """Lists the cursors."""
        return await finish(self._native.cursors())

    cursors = blocking(cursors_async)

    async def delete_cursor_async(self, name: str) -> None:
        """Deletes one of the caller's cursors."""
        await finish(self._native.delete_cursor(name))

    delete_cursor = blocking(delete_cursor_async)

    async def create_group_async(
        self,
        name: str,
        *,
        streams: Sequence[str] = (),
        prefix: str | None = None,
        ack_wait: float = 30,
        max_attempts: int = 5,
        dead_letter: str | None = None,
        start: int | None = None,
    ) -> None:
        """Creates a group of `streams` and of those with `prefix`, unless it exists.

        A lease lasts for `ack_wait`. After `max_attempts` failures, a record goes to the stream
        `dead_letter`; without one, it is retried for ever. `start` is a stream_seq in a group of one
        stream, and otherwise a global_seq.
        """
        options = {
            "streams": streams,
            "prefix": prefix,
            "ack_wait": ack_wait,
            "max_attempts": max_attempts,
            "dead_letter": dead_letter,
            "start": start,
        }
        await finish(self._native.create_group(name, options))

    create_group = blocking(create_group_async)

    async def group_async(self, name: str) -> Group:
        """Describes a group."""
        return await finish(self._native.group(name))

    group = blocking(group_async)

    async def groups_async(self) -> list[Group]:
        """Describes every group."""
        return await finish(self._native.groups())

    groups = blocking(groups_async)

    async def delete_group_async(self, name: str) -> None:
        """Deletes a group, and leaves its streams as they are."""
        await finish(self._native.delete_group(name))

    delete_group = blocking(delete_group_async)
