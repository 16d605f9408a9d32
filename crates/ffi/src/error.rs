//! Statuses, the details of a thread's last error, and the guard that every function runs in.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use embarcadero_protocol::{Error, ErrorCode, Result};

/// The result of a call. The numbers never change, and those from 10 are errors.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum emb_status {
    /// The call has succeeded.
    EMB_OK = 0,
    /// The call's timeout has passed. The call can be repeated.
    EMB_AGAIN = 1,
    /// The reader has no more records.
    EMB_END = 2,
    /// No server or broker can be reached.
    EMB_NO_SERVER = 10,
    /// There is no such stream.
    EMB_UNKNOWN_STREAM = 11,
    /// The actor is not a member of the private stream.
    EMB_NOT_A_MEMBER = 12,
    /// The stream has the key from a different batch.
    EMB_IDEMPOTENCY_KEY_REUSED = 13,
    /// The stream does not end with the expected record.
    EMB_SEQUENCE_MISMATCH = 14,
    /// There is no such client.
    EMB_UNKNOWN_CLIENT = 15,
    /// A batch was outside its session's window.
    EMB_SEQUENCE_GAP = 16,
    /// The session has ended.
    EMB_SESSION_INVALIDATED = 17,
    /// The same client has opened a newer session.
    EMB_FENCED = 18,
    /// Batches have been declared lost.
    EMB_LOST = 19,
    /// The client is banned for losing batches.
    EMB_BANNED = 20,
    /// A record or a batch is over the limit.
    EMB_TOO_LARGE = 21,
    /// One of the server's tables is full.
    EMB_TABLE_FULL = 22,
    /// Every lane has an owner.
    EMB_NO_FREE_LANE = 23,
    /// Records were overwritten before the reader got them.
    EMB_LAGGED = 24,
    /// The requested records are no longer kept.
    EMB_TRIMMED = 25,
    /// A batch is damaged.
    EMB_CORRUPT = 26,
    /// Records that the reader has returned were not durable, and are lost.
    EMB_REWOUND = 27,
    /// A stored file is damaged or missing.
    EMB_DAMAGED = 28,
    /// The disk is full.
    EMB_DISK_FULL = 29,
    /// There is no such cursor.
    EMB_UNKNOWN_CURSOR = 30,
    /// There is no such group.
    EMB_UNKNOWN_GROUP = 31,
    /// The worker no longer holds the record.
    EMB_LEASE_LOST = 32,
    /// There is no such token.
    EMB_UNKNOWN_TOKEN = 33,
    /// The token is missing or unknown, or does not allow the call.
    EMB_UNAUTHENTICATED = 34,
    /// It is not known whether the batches were committed.
    EMB_OUTCOME_UNKNOWN = 35,
    /// An argument is not valid.
    EMB_INVALID = 36,
    /// The operating system has failed.
    EMB_SYSTEM = 37,
    /// The library has a bug. Free the handle that the call was given.
    EMB_INTERNAL = 99,
}

impl From<ErrorCode> for emb_status {
    fn from(code: ErrorCode) -> Self {
        match code {
            ErrorCode::NoServer => Self::EMB_NO_SERVER,
            ErrorCode::UnknownStream => Self::EMB_UNKNOWN_STREAM,
            ErrorCode::NotAMember => Self::EMB_NOT_A_MEMBER,
            ErrorCode::IdempotencyKeyReused => Self::EMB_IDEMPOTENCY_KEY_REUSED,
            ErrorCode::SequenceMismatch => Self::EMB_SEQUENCE_MISMATCH,
            ErrorCode::UnknownClient => Self::EMB_UNKNOWN_CLIENT,
            ErrorCode::SequenceGap => Self::EMB_SEQUENCE_GAP,
            ErrorCode::SessionInvalidated => Self::EMB_SESSION_INVALIDATED,
            ErrorCode::Fenced => Self::EMB_FENCED,
            ErrorCode::Lost => Self::EMB_LOST,
            ErrorCode::Banned => Self::EMB_BANNED,
            ErrorCode::TooLarge => Self::EMB_TOO_LARGE,
            ErrorCode::TableFull => Self::EMB_TABLE_FULL,
            ErrorCode::NoFreeLane => Self::EMB_NO_FREE_LANE,
            ErrorCode::Lagged => Self::EMB_LAGGED,
            ErrorCode::Trimmed => Self::EMB_TRIMMED,
            ErrorCode::Corrupt => Self::EMB_CORRUPT,
            ErrorCode::Rewound => Self::EMB_REWOUND,
            ErrorCode::Damaged => Self::EMB_DAMAGED,
            ErrorCode::DiskFull => Self::EMB_DISK_FULL,
            ErrorCode::UnknownCursor => Self::EMB_UNKNOWN_CURSOR,
            ErrorCode::UnknownGroup => Self::EMB_UNKNOWN_GROUP,
            ErrorCode::LeaseLost => Self::EMB_LEASE_LOST,
            ErrorCode::UnknownToken => Self::EMB_UNKNOWN_TOKEN,
            ErrorCode::Unauthenticated => Self::EMB_UNAUTHENTICATED,
            ErrorCode::OutcomeUnknown => Self::EMB_OUTCOME_UNKNOWN,
            ErrorCode::Invalid => Self::EMB_INVALID,
            _ => Self::EMB_SYSTEM,
        }
    }
}

const MESSAGES: &[(emb_status, &CStr)] = &[
    (emb_status::EMB_OK, c"success"),
    (emb_status::EMB_AGAIN, c"the timeout has passed"),
    (emb_status::EMB_END, c"the reader has no more records"),
    (
        emb_status::EMB_NO_SERVER,
        c"no server or broker can be reached",
    ),
    (emb_status::EMB_UNKNOWN_STREAM, c"there is no such stream"),
    (
        emb_status::EMB_NOT_A_MEMBER,
        c"the actor is not a member of the private stream",
    ),
    (
        emb_status::EMB_IDEMPOTENCY_KEY_REUSED,
        c"the stream has the key from a different batch",
    ),
    (
        emb_status::EMB_SEQUENCE_MISMATCH,
        c"the stream does not end with the expected record",
    ),
    (emb_status::EMB_UNKNOWN_CLIENT, c"there is no such client"),
    (
        emb_status::EMB_SEQUENCE_GAP,
        c"a batch was outside its session's window",
    ),
    (
        emb_status::EMB_SESSION_INVALIDATED,
        c"the session has ended",
    ),
    (
        emb_status::EMB_FENCED,
        c"the same client has opened a newer session",
    ),
    (emb_status::EMB_LOST, c"batches have been declared lost"),
    (
        emb_status::EMB_BANNED,
        c"the client is banned for losing batches",
    ),
    (
        emb_status::EMB_TOO_LARGE,
        c"a record or a batch is over the limit",
    ),
    (
        emb_status::EMB_TABLE_FULL,
        c"one of the server's tables is full",
    ),
    (emb_status::EMB_NO_FREE_LANE, c"every lane has an owner"),
    (
        emb_status::EMB_LAGGED,
        c"records were overwritten before the reader got them",
    ),
    (
        emb_status::EMB_TRIMMED,
        c"the requested records are no longer kept",
    ),
    (emb_status::EMB_CORRUPT, c"a batch is damaged"),
    (
        emb_status::EMB_REWOUND,
        c"records that the reader has returned were not durable, and are lost",
    ),
    (
        emb_status::EMB_DAMAGED,
        c"a stored file is damaged or missing",
    ),
    (emb_status::EMB_DISK_FULL, c"the disk is full"),
    (emb_status::EMB_UNKNOWN_CURSOR, c"there is no such cursor"),
    (emb_status::EMB_UNKNOWN_GROUP, c"there is no such group"),
    (
        emb_status::EMB_LEASE_LOST,
        c"the worker no longer holds the record",
    ),
    (emb_status::EMB_UNKNOWN_TOKEN, c"there is no such token"),
    (
        emb_status::EMB_UNAUTHENTICATED,
        c"the token is missing or unknown, or does not allow the call",
    ),
    (
        emb_status::EMB_OUTCOME_UNKNOWN,
        c"it is not known whether the batches were committed",
    ),
    (emb_status::EMB_INVALID, c"an argument is not valid"),
    (emb_status::EMB_SYSTEM, c"the operating system has failed"),
    (emb_status::EMB_INTERNAL, c"the library has a bug"),
];

/// The details of an error.
#[repr(C)]
pub struct emb_error {
    /// The status that the call has returned.
    pub status: emb_status,
    /// What has failed, and why.
    pub message: *const c_char,
    /// What to do about it, or an empty string.
    pub help: *const c_char,
    /// The stream's last record for `EMB_SEQUENCE_MISMATCH`, the first record that is kept for
    /// `EMB_TRIMMED`, and the limit for `EMB_TOO_LARGE`. It is 0 if the error has no number.
    pub number: u64,
    /// True if a reader goes on after this error, with the records that it can still give.
    pub reader_continues: bool,
}

struct LastError {
    details: emb_error,
    /// The texts that `details` points to.
    _texts: [CString; 2],
}

thread_local! {
    static LAST_ERROR: RefCell<Option<LastError>> = const { RefCell::new(None) };
}

#[cold]
#[inline(never)]
fn record_error(status: emb_status, error: Error) -> emb_status {
    let to_c = |text: &str| CString::new(text.replace('\0', "\\0")).unwrap_or_default();
    let texts = [to_c(&error.to_string()), to_c(error.help().unwrap_or(""))];
    let details = emb_error {
        status,
        message: texts[0].as_ptr(),
        help: texts[1].as_ptr(),
        number: error.number().unwrap_or(0),
        reader_continues: error.reader_continues(),
    };
    let last = LastError {
        details,
        _texts: texts,
    };
    // A thread that is exiting has no storage, and gets only the status.
    let _ = LAST_ERROR.try_with(|slot| slot.replace(Some(last)));
    status
}

/// Runs the body of an exported function, and turns its error or its panic into a status.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<emb_status>) -> emb_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => record_error(error.code().into(), error),
        Err(_) => record_error(
            emb_status::EMB_INTERNAL,
            Error::invalid("the library has panicked, and has printed the cause to stderr"),
        ),
    }
}

/// Drops a handle without letting a panic escape.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
}

/// Returns the last error of the calling thread, or NULL if the thread has had none. The library
/// owns the result, which is valid until the thread's next error or its end.
#[unsafe(no_mangle)]
pub extern "C" fn emb_last_error() -> *const emb_error {
    let details = |slot: &RefCell<Option<LastError>>| match &*slot.borrow() {
        Some(last) => ptr::from_ref(&last.details),
        None => ptr::null(),
    };
    LAST_ERROR.try_with(details).unwrap_or(ptr::null())
}

/// Returns a static text that describes a status. Any thread may call this.
#[unsafe(no_mangle)]
pub extern "C" fn emb_status_message(status: c_int) -> *const c_char {
    let row = MESSAGES.iter().find(|(known, _)| *known as c_int == status);
    row.map_or(c"an unknown status", |(_, text)| text).as_ptr()
}
