#!/usr/bin/env python3
"""A client of Embarcadero's brokers, written from docs/protocol.md with the standard library.

    seq 1000 | client.py publish --brokers host:7400,host:7401 --client counter
    client.py read --brokers host:7400,host:7401 --from 990 --follow
    echo hello | client.py publish --brokers host:7400 --stream lobby
    client.py status --brokers [::1]:7400 --tls-ca ca.pem

The token, if one is needed, is in EMBARCADERO_TOKEN. It publishes in Order 5 and asks for
`durable` throughout, so its answer to a dead broker or a restarted server is to connect again.
"""

from __future__ import annotations

import argparse
import ipaddress
import json
import os
import signal
import socket
import ssl
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

HELLO, OPEN, JOIN, BATCH, CLOSE, READ, CALL = 1, 2, 3, 4, 6, 7, 9
WELCOME, ERROR, PULSE, SESSION, VERDICT = 128, 129, 130, 131, 132
RECORDS, POSITION, SKIPPED, END, REPLY = 136, 138, 139, 140, 141
COMMITTED, OPENED, DUPLICATE, PENDING, RETURNED, NOTED, TAKEN = 1, 2, 3, 4, 5, 8, 9
STREAM_REFUSALS = {32: "no such stream", 33: "an earlier batch was refused", 38: "not a member"}
ENDED = 64  # Verdicts from here up say why a session has ended.
ENDINGS = ("closed", "abandoned", "expired", "fenced", "deleted", "invalidated", "banned")
TRANSIENT = ("NO_SERVER", "NO_FREE_LANE", "TABLE_FULL", "CORRUPT")
OLDEST, STREAM_SEQ, GLOBAL_SEQ = 0, 1, 2  # Kinds of `start`.
FOREVER = 2**64 - 1

WINDOW = 8  # Batches in flight.
CHUNK = 64 * 1024  # The usual size of a batch.
SILENCE = 2.0  # Seconds after which a broker counts as frozen.
PATIENCE = 30.0  # Seconds without progress after which the client gives up.


class Failure(Exception):
    """Trying again would not help."""


def crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes, seed: int = 0) -> int:
    crc = seed ^ 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[crc & 0xFF ^ byte]
    return crc ^ 0xFFFFFFFF


def text(value: str) -> bytes:
    data = value.encode()
    return struct.pack("<H", len(data)) + data


def pack_record(record: bytes) -> bytes:
    prefix, length = bytearray(), len(record)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + record


def unpack_records(payload: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(payload):
        length, shift, more = 0, 0, True
        while more:
            length |= (payload[at] & 0x7F) << shift
            more, shift, at = payload[at] > 0x7F, shift + 7, at + 1
        yield payload[at : at + length]
        at += length


def describe(error: dict[str, Any]) -> str:
    return f"{error['code']}: {error['message']}"


def refusal(code: int) -> str:
    return (STREAM_REFUSALS | dict(enumerate(ENDINGS, ENDED))).get(code, f"verdict {code}")


def is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def connect_to_loopback(broker: tuple[str, int]) -> socket.socket:
    """Connect only to those of a broker's addresses that a token may be sent to in clear."""
    error: Exception = Failure(
        f"not sending the token in clear to {broker[0]}, which is not a loopback address: "
        "use --tls-ca, or on a network that you trust --insecure"
    )
    for *_, address in socket.getaddrinfo(*broker, type=socket.SOCK_STREAM):
        if is_loopback(host := str(address[0])):
            try:
                return socket.create_connection((host, broker[1]), SILENCE)
            except OSError as refusal:
                error = refusal
    raise error


@dataclass
class Log:
    """How to reach a log, and what its brokers' `Welcome` has said."""

    brokers: list[tuple[str, int]]
    tls: ssl.SSLContext | None
    token: str
    insecure: bool = False  # Whether the token may go to another host without TLS.
    id: bytes = b""
    max_record: int = 0
    max_window: int = 0


class Link:
    """A connection that moves to the next broker when its own fails, which is any OSError."""

    def __init__(self, log: Log, turn: int = 0) -> None:
        self.log, self.turn = log, turn
        self.socket: socket.socket | None = None
        self.joined = False
        self.deadline = 0.0
        self.incarnation = 0
        self.survivor = FOREVER  # The last entry that outlived a restart just before this socket.
        self.rests_on = 0  # The last entry that this link's answers have relied on.

    def run(self, action: Callable[[Link], T]) -> T:
        """Do `action` through one broker after another, until it gets to its end."""
        self.deadline = time.monotonic() + PATIENCE
        errors: dict[tuple[str, int], str] = {}
        while True:
            broker = self.log.brokers[self.turn % len(self.log.brokers)]
            try:
                if self.socket is None:
                    self.connect(broker)
                return action(self)
            except OSError as error:
                errors[broker] = f"{broker[0]} port {broker[1]}: {error}"
            if self.socket is not None:
                self.socket.close()
            self.socket, self.joined, self.turn = None, False, self.turn + 1
            if errors.keys() == set(self.log.brokers):
                # Wait only for a log that has been seen: otherwise the address is likely wrong.
                if not self.log.id or time.monotonic() > self.deadline:
                    raise Failure("no broker is serving: " + "; ".join(errors.values()))
                time.sleep(0.1)

    def connect(self, broker: tuple[str, int]) -> None:
        log = self.log
        if log.token and not log.tls and not log.insecure:
            self.socket = connect_to_loopback(broker)
        else:
            self.socket = socket.create_connection(broker, SILENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if log.tls:
            self.socket = log.tls.wrap_socket(self.socket, server_hostname=broker[0])
        self.send(HELLO, struct.pack("<4sHQ", b"EMBR", 1, self.incarnation) + text(log.token))
        log_id, incarnation, survivor, max_record, max_window = self.expect(WELCOME, "<2x16sQQ2xIH")
        if log.id and log.id != log_id:
            raise Failure("a broker serves a different log from the one that this run began with")
        log.id, log.max_record, log.max_window = log_id, max_record, max_window
        self.survivor = survivor if 0 < self.incarnation < incarnation else FOREVER
        self.incarnation = incarnation
        if self.rests_on > self.survivor:  # Even durable entries go if a backup is restored.
            raise Failure(f"REWOUND: the entries after {survivor} are no longer in the log")

    def send(self, kind: int, fields: bytes = b"") -> None:
        assert self.socket
        frame = struct.pack("<IB", 1 + len(fields), kind) + fields
        for at in range(0, len(frame), CHUNK):  # The timeout is for each piece.
            self.socket.sendall(frame[at : at + CHUNK])

    def take(self, size: int) -> bytes:
        assert self.socket
        data = bytearray()
        while len(data) < size:
            if not (piece := self.socket.recv(min(size - len(data), CHUNK))):
                raise ConnectionError("the broker closed the connection")
            data += piece
        return bytes(data)

    def receive(self, *kinds: int) -> tuple[int, bytes]:
        """Return the next frame of one of these kinds, and skip the others."""
        heartbeat = b""
        while True:
            length, kind = struct.unpack("<IB", self.take(5))
            if not self.incarnation and length.to_bytes(4, "little").startswith(
                b"\x15\x03"
            ):  # A TLS alert.
                raise OSError("it speaks only TLS: use --tls-ca")
            fields = self.take(length - 1)
            if kind == ERROR:
                error = json.loads(fields)
                raise (OSError if error["code"] in TRANSIENT else Failure)(describe(error))
            if kind == PULSE:
                if heartbeat and heartbeat != fields[:8]:
                    self.deadline = time.monotonic() + PATIENCE
                elif time.monotonic() > self.deadline:
                    raise TimeoutError("the sequencer shows no sign of life")
                heartbeat = fields[:8]
            if kind in kinds:
                return kind, fields

    def expect(self, kind: int, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.receive(kind)[1])

    def call(self, call: str, **fields: Any) -> Any:
        """Return what is in the reply's one field."""
        self.send(CALL, json.dumps({"call": call, **fields}).encode())
        reply = json.loads(self.receive(REPLY)[1])
        if "error" in reply:
            raise Failure(describe(reply["error"]))
        return next(iter(reply.values()))


def find_stream(link: Link, name: str) -> int:
    if name == "default":
        return 0
    return int(link.run(lambda link: link.call("stream", name=name))["streams"][0]["id"])


def batches(max_record: int) -> Iterator[list[bytes]]:
    """Cut standard input into batches of packed records. A slow pipe's lines leave at once."""
    tail = b""
    while chunk := os.read(0, min(CHUNK, max_record // 2)):
        *lines, tail = (tail + chunk).split(b"\n")
        if max(map(len, [*lines, tail])) > max_record:
            raise Failure(f"a line has more than {max_record} bytes")
        records = [pack_record(line) for line in lines]
        if sum(map(len, records)) > max_record:  # Only the first can be longer than a chunk.
            yield [records.pop(0)]
        if records:
            yield records
    if tail:
        yield [pack_record(tail)]


class Session:
    """An Order 5 session, whose methods take the link to use."""

    def __init__(self, link: Link, client: str, stream: int) -> None:
        self.stream = stream
        self.client, self.window = text(client), min(WINDOW, link.log.max_window)
        window_bytes = min(self.window * (link.log.max_record + 5), 2**32 - 1)
        code, self.id = TAKEN, 0
        while code == TAKEN:  # The number is then the session to replace.
            fields = struct.pack("<B?HIQ?20x", 5, True, self.window, window_bytes, self.id, False)
            link.send(OPEN, fields + self.client)
            _, code, self.id, _, self.seed = link.expect(SESSION, "<QBQQI")
        if code != OPENED:
            raise Failure(f"the session was refused ({refusal(code)})")
        link.joined = True

    def ask(self, link: Link, kind: int, fields: bytes = b"") -> tuple[int, int]:
        """Send a frame of this session, and return its verdict's code and number."""
        if not link.joined:
            link.send(JOIN, struct.pack("<Q??", self.id, True, False) + self.client)
            _, code = link.expect(SESSION, "<QB")
            if code != NOTED and code < ENDED:  # One that has ended still gives outcomes.
                raise Failure(f"the session cannot be joined ({refusal(code)})")
            link.joined = True
        link.send(kind, fields)
        link.rests_on, code, number = link.expect(VERDICT, "<QBQ")
        return code, number

    def commit(self, link: Link, seq: int, records: list[bytes]) -> int:
        """Send a batch until it is in the log, and return how many records it has."""
        payload = b"".join(records)
        crc, flags = crc32c(payload, self.seed), 1

        def send(link: Link) -> tuple[int, int]:
            nonlocal flags
            header = struct.pack("<QBIII", seq, flags, self.stream, len(records), crc)
            flags |= 2  # Any later copy is a resend.
            return self.ask(link, BATCH, header + payload)

        while (verdict := link.run(send))[0] in (PENDING, RETURNED):
            time.sleep(0.05)  # It waits for an earlier batch, which another link is sending.
        code, last = verdict
        if code in (COMMITTED, DUPLICATE) or (code >= ENDED and seq <= last):
            return len(records)
        raise Failure(f"batch {seq} was refused ({refusal(code)})")


def publish(log: Log, client: str, name: str) -> None:
    """Stripe batches over a link for each place in the window, with one batch on each link.

    A link keeps its batch until it has a verdict, so no `Retry` notice needs an answer.
    """
    first = Link(log)
    stream = find_stream(first, name)
    session = first.run(lambda link: Session(link, client, stream))
    links = [first] + [Link(log, first.turn + n) for n in range(1, session.window)]
    flight: deque[Future[int]] = deque()
    committed = 0
    try:
        with ThreadPoolExecutor(len(links)) as pool:
            try:
                for n, records in enumerate(batches(log.max_record)):
                    while flight and (len(flight) == len(links) or flight[0].done()):
                        committed += flight[0].result()
                        flight.popleft()
                    link = links[n % len(links)]
                    flight.append(pool.submit(session.commit, link, n + 1, records))
            finally:
                for batch in flight:
                    committed += batch.result()
    except Failure as failure:
        raise Failure(f"{failure}; {committed} records are known to be committed") from None
    with suppress(Failure):  # Every record is in the log, whatever becomes of this.
        first.run(lambda link: session.ask(link, CLOSE))
    print(json.dumps({"records": committed}))


def read(log: Log, name: str, first: int | None, follow: bool) -> None:
    """Print records. `start` and `end` always say how to go on through another broker."""
    start = (OLDEST, 0) if first is None else (STREAM_SEQ, first)
    end = FOREVER if follow else 0
    complete = True
    reader = Link(log)
    stream = find_stream(reader, name)

    def go_on(link: Link) -> None:
        nonlocal start, end, complete
        if start[0] == GLOBAL_SEQ:
            start = GLOBAL_SEQ, min(start[1], link.survivor + 1)
        if not follow:
            end = min(end, link.survivor)
        link.send(READ, struct.pack("<IBQQ???", stream, *start, end, True, False, False))
        while True:
            kind, fields = link.receive(RECORDS, POSITION, SKIPPED, END)
            if kind == END:
                return
            if kind == POSITION:
                start_kind, number, end, rests_on = struct.unpack_from("<BQQQ", fields)
                start, link.rests_on = (start_kind, number), max(link.rests_on, rests_on)
                if end == 0:  # The log is empty.
                    return
            elif kind == SKIPPED:
                print(f"client.py: {describe(json.loads(fields))}", file=sys.stderr)
                complete = False
            else:
                entry, records = parse_records(fields)
                emit(b"".join(record + b"\n" for record in records))
                start, link.rests_on = (GLOBAL_SEQ, entry + 1), entry
                link.deadline = time.monotonic() + PATIENCE

    reader.run(go_on)
    if not complete:
        raise Failure("some records were left out")


def parse_records(fields: bytes) -> tuple[int, list[bytes]]:
    header = struct.Struct("<Q32xIBI8xH")
    entry, skip, flags, crc, stream_length = header.unpack_from(fields)
    payload = fields[header.size + stream_length :]
    if crc32c(payload) != crc:
        raise OSError(f"entry {entry} fails its CRC")  # Another broker may deliver it intact.
    start = 2 + payload[0] + payload[1] + 16 * bool(flags & 4)
    end = len(payload) - 24 * bool(flags & 8) - 8 * bool(flags & 16)
    return entry, list(unpack_records(payload[start:end]))[skip:]


def emit(data: bytes) -> None:
    """Write to standard output, whose failure must not be taken for a broker's."""
    try:
        while data:
            data = data[os.write(1, data) :]
    except BrokenPipeError:
        sys.exit(0)
    except OSError as error:
        raise Failure(f"cannot write: {error}") from None


def status(link: Link) -> None:
    emit(json.dumps(link.call("status")).encode() + b"\n")


def addresses(value: str) -> list[tuple[str, int]]:
    parts = [address.rpartition(":") for address in value.split(",")]
    if not all(host and port.isdecimal() and int(port) < 2**16 for host, _, port in parts):
        raise argparse.ArgumentTypeError("expected HOST:PORT or [IPV6]:PORT, with commas between")
    return [(host.strip("[]"), int(port)) for host, _, port in parts]


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--brokers", required=True, type=addresses, metavar="HOST:PORT,...")
    common.add_argument("--tls-ca", metavar="FILE", help="use TLS, and trust this PEM file")
    common.add_argument(
        "--insecure", action="store_true", help="send the token to another host without TLS"
    )
    parser = argparse.ArgumentParser(
        description="A client of Embarcadero's brokers.",
        epilog="The token, if one is needed, is in EMBARCADERO_TOKEN.",
    )
    add = parser.add_subparsers(dest="command", required=True).add_parser
    publisher = add("publish", parents=[common], help="publish each line of standard input")
    publisher.add_argument("--client", default="", metavar="NAME", help="its lasting name")
    reader = add("read", parents=[common], help="print records, one on each line")
    reader.add_argument("--from", dest="first", type=int, metavar="N", help="a stream_seq")
    reader.add_argument("--follow", action="store_true", help="wait for more at the end")
    for command in publisher, reader:
        command.add_argument("--stream", default="default", metavar="S", help="its name")
    add("status", parents=[common], help="print the log's state as JSON")
    args = parser.parse_args()
    if args.command == "read" and not 0 <= (args.first or 0) <= FOREVER:
        parser.error("--from is out of range")

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C does not wait for the threads.
    try:
        tls = ssl.create_default_context(cafile=args.tls_ca) if args.tls_ca else None
    except OSError as error:
        sys.exit(f"client.py: {args.tls_ca}: {error}")
    log = Log(args.brokers, tls, os.environ.get("EMBARCADERO_TOKEN", "").strip(), args.insecure)
    try:
        if args.command == "publish":
            publish(log, args.client, args.stream)
        elif args.command == "read":
            read(log, args.stream, args.first, args.follow)
        else:
            Link(log).run(status)
    except (Failure, OSError, UnicodeError) as error:
        sys.exit(f"client.py: {error}")


if __name__ == "__main__":
    main()
