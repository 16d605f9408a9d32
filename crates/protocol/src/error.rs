//! The library's one error type. An error says what failed, why, and what to do.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

/// A result with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! error_codes {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The kind of an [`Error`]. It displays as the code that the command line prints.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum ErrorCode {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl ErrorCode {
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
        }

        impl fmt::Display for ErrorCode {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }
    };
}

error_codes! {
    /// No sequencer serves the log, or it has stopped answering, or no broker can be reached.
    NoServer = "NO_SERVER",
    /// There is no such stream.
    UnknownStream = "UNKNOWN_STREAM",
    /// The stream is private, and the actor is not among its members.
    NotAMember = "NOT_A_MEMBER",
    /// The stream already has the batch's key, from a batch with other records or another expected
    /// record number.
    IdempotencyKeyReused = "IDEMPOTENCY_KEY_REUSED",
    /// The stream does not end with the record that the batch expected. [`Error::number`] is the
    /// stream's last record.
    SequenceMismatch = "SEQUENCE_MISMATCH",
    /// There is no such client.
    UnknownClient = "UNKNOWN_CLIENT",
    /// A batch's number was outside its session's window.
    SequenceGap = "SEQUENCE_GAP",
    /// The session ended before its publisher closed it. [`Error::number`] is its last batch.
    SessionInvalidated = "SESSION_INVALIDATED",
    /// The same client has opened a new session, or an operator has deleted the client.
    Fenced = "FENCED",
    /// Order 4 batches were declared lost. [`Error::number`] is their count. The session continues.
    Lost = "LOST",
    /// The client lost too many batches, and cannot open a session until the ban ends.
    Banned = "BANNED",
    /// A record or a batch is over the limit, which is [`Error::number`].
    TooLarge = "TOO_LARGE",
    /// There is no room for another session, stream, member, key, cursor, group, token, reliable
    /// reader or connection.
    TableFull = "TABLE_FULL",
    /// Every lane has an owner.
    NoFreeLane = "NO_FREE_LANE",
    /// Publishers have overwritten entries that the reader had not read yet.
    Lagged = "LAGGED",
    /// The requested records are no longer kept. [`Error::number`] is the first record that is
    /// kept. A reader of several streams may be able to [continue](Error::reader_continues).
    Trimmed = "TRIMMED",
    /// A batch's bytes are damaged. [`Error::number`] is its `global_seq`. The reader can continue.
    Corrupt = "CORRUPT",
    /// The reader has returned entries that were ordered but not durable, and they were lost with
    /// the region. [`Error::number`] is the last `global_seq` that survived, if it is known.
    Rewound = "REWOUND",
    /// A stored file is damaged or missing. [`Error::number`] is the offset of the damage, if
    /// known.
    Damaged = "DAMAGED",
    /// The disk is full, or the user's quota on it is used up.
    DiskFull = "DISK_FULL",
    /// There is no such cursor.
    UnknownCursor = "UNKNOWN_CURSOR",
    /// There is no such group.
    UnknownGroup = "UNKNOWN_GROUP",
    /// A worker no longer holds a record that it has acknowledged, so the record is delivered
    /// again.
    LeaseLost = "LEASE_LOST",
    /// There is no such token.
    UnknownToken = "UNKNOWN_TOKEN",
    /// The broker requires a token, or does not know the token, or the token does not allow the
    /// call.
    Unauthenticated = "UNAUTHENTICATED",
    /// It cannot be determined whether some batches were committed.
    OutcomeUnknown = "OUTCOME_UNKNOWN",
    /// A setting or an argument is not valid.
    Invalid = "INVALID",
    /// The operating system could not perform an operation.
    System = "SYSTEM",
}

/// An error of this library. Its `Display` form says what failed and why.
///
/// If the failure began in this process with another error, such as a [`std::io::Error`], that is
/// the [`source`](std::error::Error::source).
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Error(Box<ErrorDetails>);

/// The contents of an [`Error`], boxed so that a `Result` stays small.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct ErrorDetails {
    code: ErrorCode,
    message: String,
    help: Option<String>,
    number: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    continues: bool,
    /// Nothing changes the source, so a panic cannot leave it broken.
    #[serde(skip)]
    source: Option<ErrorSource>,
}

/// The error that has caused an [`Error`].
#[derive(Debug)]
struct ErrorSource(AssertUnwindSafe<Arc<dyn std::error::Error + Send + Sync>>);

impl Clone for ErrorSource {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(Arc::clone(&self.0)))
    }
}

/// Any error, or a text that stands for one.
pub type BoxedError = Box<dyn std::error::Error + Send + Sync>;

impl Error {
    /// The kind of error.
    pub fn code(&self) -> ErrorCode {
        self.0.code
    }

    /// What the user can do next.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The number that comes with some [codes](ErrorCode).
    pub fn number(&self) -> Option<u64> {
        self.0.number
    }

    /// True if a reader that has returned this error goes on with the records after those that it
    /// could not give. That holds for [`ErrorCode::Corrupt`], and for [`ErrorCode::Trimmed`] if
    /// only one of the reader's several streams has lost records.
    pub fn reader_continues(&self) -> bool {
        self.0.continues || self.code() == ErrorCode::Corrupt
    }

    #[doc(hidden)]
    pub fn with_reader_continuing(mut self) -> Self {
        self.0.continues = true;
        self
    }

    /// What failed and why, without the code.
    #[doc(hidden)]
    pub fn message(&self) -> &str {
        &self.0.message
    }

    #[doc(hidden)]
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("an error is plain data")
    }

    /// Decodes an error that a broker sent. If decoding fails, for example on a code from a later
    /// release, the JSON itself becomes the message.
    #[doc(hidden)]
    pub fn from_json(json: &[u8]) -> Self {
        let unknown = |_| Self::new(ErrorCode::System, String::from_utf8_lossy(json));
        serde_json::from_slice(json)
            .unwrap_or_else(unknown)
            .escape_control_chars()
    }

    /// Escapes the control characters in an error whose text came from the network.
    #[doc(hidden)]
    pub fn escape_control_chars(mut self) -> Self {
        let escape = |c: char| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        };
        for text in std::iter::once(&mut self.0.message).chain(&mut self.0.help) {
            *text = text.chars().map(escape).collect();
        }
        self
    }

    #[cold]
    #[doc(hidden)]
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails {
            code,
            message: message.into(),
            help: None,
            number: None,
            continues: false,
            source: None,
        }))
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    /// The error after which a caller may try again, at the same server or at another.
    #[doc(hidden)]
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorCode::NoServer, message.to_string())
    }

    /// The error for a forked child that has used one of its parent's handles.
    #[doc(hidden)]
    pub fn inherited(cause: impl fmt::Display) -> Self {
        Self::invalid(cause.to_string()).with_help("open another in the child")
    }

    /// For `map_err`: the operating system failed to perform `action`.
    #[doc(hidden)]
    pub fn system<E: Into<BoxedError>>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| {
            let cause = cause.into();
            Self::new(ErrorCode::System, format!("cannot {action}: {cause}")).with_source(cause)
        }
    }

    /// For `map_err`: the operating system failed to perform `action` on the file at `path`.
    #[doc(hidden)]
    pub fn file<E: Into<BoxedError>>(action: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::system(&format!("{action} {path:?}"))(cause)
    }

    #[doc(hidden)]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    #[doc(hidden)]
    pub fn with_source(mut self, source: impl Into<BoxedError>) -> Self {
        self.0.source = Some(ErrorSource(AssertUnwindSafe(source.into().into())));
        self
    }

    #[doc(hidden)]
    pub fn with_number(mut self, number: u64) -> Self {
        self.0.number = Some(number);
        self
    }

    /// Changes the code to that of the failure that this error causes, and appends the consequence.
    #[doc(hidden)]
    pub fn escalate(mut self, code: ErrorCode, consequence: impl fmt::Display) -> Self {
        self.0.code = code;
        self.with_consequence(consequence)
    }

    /// Appends the state in which the failure left things to the message.
    #[doc(hidden)]
    pub fn with_consequence(mut self, consequence: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {consequence}", self.0.message);
        self
    }

    /// Prefixes the message with the place where the failure happened.
    #[doc(hidden)]
    pub fn with_context(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code() {
            ErrorCode::Invalid | ErrorCode::System => f.write_str(&self.0.message),
            code => write!(f, "{code}: {}", self.0.message),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let ErrorSource(AssertUnwindSafe(source)) = self.0.source.as_ref()?;
        Some(&**source)
    }
}
