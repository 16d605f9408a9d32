//! What a publisher tells its program when a batch is not committed.

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{Error, ErrorCode, Refusal, SessionEndCause};

use crate::outbox::BatchId;

pub fn unknown_batches(count: u64) -> String {
    format!("{count} batches may or may not have been committed")
}

pub fn unknown(count: u64) -> Error {
    Error::new(ErrorCode::OutcomeUnknown, unknown_batches(count))
}

pub fn lost(count: u64) -> Error {
    Error::new(
        ErrorCode::Lost,
        format!("{count} batches were declared lost"),
    )
    .with_number(count)
}

/// Why a session has ended, after its batch `last`. It `is_broken` if it has lost outcomes.
pub fn ending(cause: Refusal, BatchId(last): BatchId, is_broken: bool) -> Error {
    let error = if is_broken {
        Error::new(
            ErrorCode::SessionInvalidated,
            "batches that were acknowledged as ordered have been lost with the region",
        )
        .with_help(
            "go on after the last batch committed, in a new session; `durable` prevents this",
        )
    } else {
        refusal(cause)
    };
    let error = if cause.is_from_stream_rules() && !is_broken {
        error.with_consequence("the session stops at a refusal")
    } else {
        error
    };
    let number = error.number().unwrap_or(last);
    match last {
        0 => error,
        _ => error.with_consequence(format_args!("the last batch committed is {last}")),
    }
    .with_number(number)
}

pub fn refusal(refusal: Refusal) -> Error {
    let (why, help) = match refusal {
        Refusal::Mismatch(last) => {
            let why = match last.0 {
                0 => "the stream is empty (its last number is 0), which is not what was expected"
                    .into(),
                _ => format!("the stream ends with record {last}, which is not what was expected"),
            };
            return Error::new(refusal.code(), why)
                .with_help("read what is new, and expect that number")
                .with_number(last.0);
        }
        Refusal::UnknownStream => ("a batch was for a stream that does not exist", None),
        Refusal::NotAMember => (
            "the stream is private, and this actor is not a member",
            Some(StreamListing::MEMBERS_HELP),
        ),
        Refusal::KeyReused => (
            "the stream has this key already, for other records or another expectation",
            Some("a retry must be the same in every byte; give anything new a key of its own"),
        ),
        Refusal::KeysFull => (
            "the server has no room for another idempotency key",
            Some("wait for keys to expire, or raise keys.max or lower keys.ttl"),
        ),
        Refusal::AfterRefusal | Refusal::Repeat(_) => ("an earlier batch was refused", None),
        Refusal::SequenceGap => ("a batch was outside the window", None),
        Refusal::TableFull => (
            "the server has no room for another session",
            Some("raise sessions.max, or forget old clients with `embarcadero client delete`"),
        ),
        Refusal::Malformed => ("the server could not read the session's terms", None),
        Refusal::Ended(SessionEndCause::Fenced) => (
            "another publisher has opened this client's name",
            Some("give each publisher that runs at once a name of its own"),
        ),
        Refusal::Ended(SessionEndCause::Deleted) => ("this client has been deleted", None),
        Refusal::Ended(SessionEndCause::Banned) => (
            "this client has lost too many batches",
            Some("wait for order4.ban to pass, or lift the ban with `embarcadero client delete`"),
        ),
        Refusal::Ended(SessionEndCause::Invalidated) => (
            "a batch stayed missing",
            Some("send what was not committed in a new session"),
        ),
        Refusal::UnknownSession | Refusal::Ended(_) => ("the server has ended the session", None),
    };
    help.into_iter()
        .fold(Error::new(refusal.code(), why), Error::with_help)
}
