"""The exceptions. There is one class for each error code of the command line."""

from typing import ClassVar


class Error(Exception):
    """The base of all errors of the log."""

    code: ClassVar[str]
    """The code that the command line prints."""
    help: str | None = None
    """What to do about the error."""
    number: int | None = None
    """The number that comes with some errors."""
    reader_continues: bool = False
    """True if a reader goes on after this error, with the records that it can still give."""


class NoServerError(Error):
    """No server or broker can be reached."""

    code = "NO_SERVER"


class UnknownStreamError(Error):
    """There is no such stream."""

    code = "UNKNOWN_STREAM"


class NotAMemberError(Error):
    """The actor is not a member of the private stream."""

    code = "NOT_A_MEMBER"


class IdempotencyKeyReusedError(Error):
    """The stream has the key from a different batch."""

    code = "IDEMPOTENCY_KEY_REUSED"


class SequenceMismatchError(Error):
    """The stream does not end with the expected record. `number` is the stream's last record."""

    code = "SEQUENCE_MISMATCH"


class UnknownClientError(Error):
    """There is no such client."""

    code = "UNKNOWN_CLIENT"


class SequenceGapError(Error):
    """A batch was outside its session's window."""

    code = "SEQUENCE_GAP"


class SessionInvalidatedError(Error):
    """The session has ended."""

    code = "SESSION_INVALIDATED"


class FencedError(Error):
    """The same client has opened a newer session."""

    code = "FENCED"


class LostError(Error):
    """Batches have been declared lost."""

    code = "LOST"


class BannedError(Error):
    """The client is banned for losing batches."""

    code = "BANNED"


class TooLargeError(Error):
    """A record or a batch is over the limit. `number` is the limit."""

    code = "TOO_LARGE"


class TableFullError(Error):
    """One of the server's tables is full."""

    code = "TABLE_FULL"


class NoFreeLaneError(Error):
    """Every lane has an owner."""

    code = "NO_FREE_LANE"


class LaggedError(Error):
    """Records were overwritten before the reader got them."""

    code = "LAGGED"


class TrimmedError(Error):
    """The requested records are no longer kept. `number` is the first record that is kept."""

    code = "TRIMMED"


class CorruptError(Error):
    """A batch is damaged."""

    code = "CORRUPT"


class RewoundError(Error):
    """Records that the reader has returned were not durable, and are lost."""

    code = "REWOUND"


class DamagedError(Error):
    """A stored file is damaged or missing."""

    code = "DAMAGED"


class DiskFullError(Error):
    """The disk is full."""

    code = "DISK_FULL"


class UnknownCursorError(Error):
    """There is no such cursor."""

    code = "UNKNOWN_CURSOR"


class UnknownGroupError(Error):
    """There is no such group."""

    code = "UNKNOWN_GROUP"


class LeaseLostError(Error):
    """The worker no longer holds the record."""

    code = "LEASE_LOST"


class UnknownTokenError(Error):
    """There is no such token."""

    code = "UNKNOWN_TOKEN"


class UnauthenticatedError(Error):
    """The token is missing or unknown, or does not allow the call."""

    code = "UNAUTHENTICATED"


class OutcomeUnknownError(Error):
    """It is not known whether the batches were committed."""

    code = "OUTCOME_UNKNOWN"


class InvalidError(Error):
    """An argument is not valid."""

    code = "INVALID"


class OperatingSystemError(Error):
    """The operating system has failed."""

    code = "SYSTEM"


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def _from_native(
    code: str, message: str, help: str | None, number: int | None, reader_continues: bool
) -> Error:
    error = _CLASSES[code](message)
    error.help = help
    error.number = number
    error.reader_continues = reader_continues
    if help:
        error.add_note(f"help: {help}")
    return error
