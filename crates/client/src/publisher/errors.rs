//! The errors that a publisher gives its program when a batch is not committed.

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{Error, ErrorCode, Refusal, SessionEndCause};

use crate::outbox::{BatchId, Outcome};

/// The advice that goes with [`ErrorCode::TooLarge`].
pub const TOO_LARGE_HELP: &str =
    "split it, or raise batch.max_size, which region.size limits to a quarter of a lane";

/// An error that ends a publisher.
pub struct PublisherFailure {
    /// The outcome of the batches that are in flight.
    pub outcome: Outcome,
    pub error: Error,
}

impl PublisherFailure {
    pub fn new(outcome: Outcome, error: Error) -> Self {
        Self { outcome, error }
    }
}

/// `what` is "batch" or "record".
pub fn too_large(what: &str, size: usize, limit: u32) -> Error {
    Error::new(
        ErrorCode::TooLarge,
        format!("a {what} of {size} bytes is over the limit of {limit}"),
    )
    .with_help(TOO_LARGE_HELP)
    .with_number(limit.into())
}

/// For a log that cannot say which of the acknowledged entries it still has.
pub fn history_unknown() -> Error {
    Error::new(
        ErrorCode::SessionInvalidated,
        "the log has been repaired, replaced by a copy, or restarted too often, and may lack \
         batches that it has acknowledged",
    )
}

pub fn rewound_before_session() -> Error {
    Error::new(
        ErrorCode::SessionInvalidated,
        "the log has been rewound to before this session opened",
    )
}

pub fn no_acknowledgements() -> Error {
    Error::invalid("Order 0 has no acknowledgements")
}

pub fn unknown_outcomes_text(count: u64) -> String {
    format!("{count} batches may or may not have been committed")
}

pub fn unknown_outcomes(count: u64) -> Error {
    Error::new(ErrorCode::OutcomeUnknown, unknown_outcomes_text(count))
}

pub fn lost(count: u64) -> Error {
    Error::new(
        ErrorCode::Lost,
        format!("{count} batches were declared lost"),
    )
    .with_number(count)
}

/// Explains why a session has ended, and how far it got.
pub fn session_ended(cause: Refusal, last_committed: BatchId, has_lost_outcomes: bool) -> Error {
    let mut error = if has_lost_outcomes {
        Error::new(
            ErrorCode::SessionInvalidated,
            "batches that were acknowledged as ordered have been lost with the region",
        )
        .with_help(
            "go on after the last batch committed, in a new session; `durable` prevents this",
        )
    } else if cause.is_from_stream_rules() {
        refused(cause).with_consequence("the session stops at a refusal")
    } else {
        refused(cause)
    };
    let BatchId(last) = last_committed;
    let number = error.number().unwrap_or(last);
    if last > 0 {
        error = error.with_consequence(format_args!("the last batch committed is {last}"));
    }
    error.with_number(number)
}

/// Explains a refusal.
pub fn refused(refusal: Refusal) -> Error {
    let error = |why: &str| Error::new(refusal.code(), why);
    match refusal {
        Refusal::Mismatch(last) => {
            let found = match last.0 {
                0 => "the stream is empty (its last number is 0)".into(),
                _ => format!("the stream ends with record {last}"),
            };
            error(&format!("{found}, which is not what was expected"))
                .with_help("read the new records, and expect the number of the last")
                .with_number(last.0)
        }
        Refusal::PartMismatch { part, last } => refused(Refusal::Mismatch(last))
            .with_context(format_args!("part {}", u32::from(part) + 1)),
        Refusal::UnknownStream => {
            error("a batch was for a stream that does not exist, or has been deleted")
        }
        Refusal::NotAMember => {
            error("this actor is not a member of the stream, or is a read-only one")
                .with_help(StreamListing::MEMBERS_HELP)
        }
        Refusal::KeyReused => {
            error("the stream has this key already, for other records or another expectation")
                .with_help("a retry must be the same in every byte; give a new batch a new key")
        }
        Refusal::KeysFull => error("the server has no room for another idempotency key").with_help(
            "the server's disk is full or damaged; or, with the journal off, raise keys.max or \
                 lower keys.ttl",
        ),
        Refusal::LeaseLost => error("the batch acknowledges a record whose lease has gone")
            .with_help("nothing was appended, and the record is delivered again unless it is done"),
        Refusal::KeyUnreadable => error("the server cannot read a file that may have this key")
            .with_help("see the server's log, and run `embarcadero verify`"),
        Refusal::Producer(_) => error("the batch is not the next of its Kafka producer"),
        Refusal::AfterRefusal | Refusal::Repeat(_) => error("an earlier batch was refused"),
        Refusal::SequenceGap => error("a batch was outside the session's window"),
        Refusal::TableFull => error("the server has no room for another session").with_help(
            "raise sessions.max, or forget old clients with `embarcadero client delete`",
        ),
        Refusal::Malformed => error("the server could not read the session's terms"),
        Refusal::Ended(SessionEndCause::Fenced) => {
            error("another publisher has opened this client's name")
                .with_help("give publishers that run at the same time different names")
        }
        Refusal::Ended(SessionEndCause::Deleted) => error("this client has been deleted"),
        Refusal::Ended(SessionEndCause::Banned) => error("this client has lost too many batches")
            .with_help(
                "wait for order4.ban to pass, or lift the ban with `embarcadero client delete`",
            ),
        Refusal::Ended(SessionEndCause::Invalidated) => error("a batch stayed missing")
            .with_help("send the uncommitted batches in a new session"),
        Refusal::UnknownSession | Refusal::Ended(_) => error("the server has ended the session"),
    }
}
