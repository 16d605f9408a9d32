//! The library's one error type: what failed, why, and what to do.

use std::fmt;
use std::path::Path;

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
    /// The stream has the batch's key already, with other records or another expectation.
    IdempotencyKeyReused = "IDEMPOTENCY_KEY_REUSED",
    /// The stream does not end with the record that the batch expected, but with [`Error::number`].
    SequenceMismatch = "SEQUENCE_MISMATCH",
    /// There is no such client.
    UnknownClient = "UNKNOWN_CLIENT",
    /// A batch's number was outside its session's window.
    SequenceGap = "SEQUENCE_GAP",
    /// The session has ended before its publisher closed it. [`Error::number`] is its last batch.
    SessionInvalidated = "SESSION_INVALIDATED",
    /// The client's name has been opened again, or deleted.
    Fenced = "FENCED",
    /// Order 4 batches were declared lost. [`Error::number`] is how many. The session goes on.
    Lost = "LOST",
    /// The client lost too many batches, and must wait.
    Banned = "BANNED",
    /// A record or a batch is over the limit, which is [`Error::number`].
    TooLarge = "TOO_LARGE",
    /// There is no room for another session, stream, member, key, cursor, token, reliable reader or connection.
    TableFull = "TABLE_FULL",
    /// Every lane has an owner.
    NoFreeLane = "NO_FREE_LANE",
    /// Publishers have overwritten what the reader had yet to read.
    Lagged = "LAGGED",
    /// The records asked for are no longer kept. [`Error::number`] is the first that is.
    Trimmed = "TRIMMED",
    /// A batch's bytes are damaged. [`Error::number`] is its `global_seq`. The reader can go on.
    Corrupt = "CORRUPT",
    /// Entries that the reader has returned were only ordered, and were lost with the region.
    /// [`Error::number`] is the last `global_seq` that still stands, if that is known.
    Rewound = "REWOUND",
    /// A stored file is damaged or missing. [`Error::number`] is the offset in it, if there is one.
    Damaged = "DAMAGED",
    /// The disk, or the user's quota on it, is full.
    DiskFull = "DISK_FULL",
    /// There is no such cursor.
    UnknownCursor = "UNKNOWN_CURSOR",
    /// There is no such token.
    UnknownToken = "UNKNOWN_TOKEN",
    /// A broker needs a token, or does not know this one, or this one does not allow the call.
    Unauthenticated = "UNAUTHENTICATED",
    /// Nobody can say whether some batches were committed.
    OutcomeUnknown = "OUTCOME_UNKNOWN",
    /// A setting or an argument is not valid.
    Invalid = "INVALID",
    /// The host could not do what was asked of it.
    System = "SYSTEM",
}

/// A failure. It displays as what failed and why.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Details {
    code: ErrorCode,
    message: String,
    help: Option<String>,
    number: Option<u64>,
}

impl Error {
    /// Its kind.
    pub fn code(&self) -> ErrorCode {
        self.0.code
    }

    /// What the user can do next.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The number that goes with some [codes](ErrorCode).
    pub fn number(&self) -> Option<u64> {
        self.0.number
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

    /// What a broker has sent. One with a code from a later release is shown as it came.
    #[doc(hidden)]
    pub fn from_json(json: &[u8]) -> Self {
        let unknown = |_| Self::new(ErrorCode::System, String::from_utf8_lossy(json));
        serde_json::from_slice(json).unwrap_or_else(unknown).tamed()
    }

    /// Escapes the control characters in text that has come from the network.
    #[doc(hidden)]
    pub fn tamed(mut self) -> Self {
        let tame = |c: char| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        };
        for text in std::iter::once(&mut self.0.message).chain(&mut self.0.help) {
            *text = text.chars().map(tame).collect();
        }
        self
    }

    #[cold]
    #[doc(hidden)]
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            code,
            message: message.into(),
            help: None,
            number: None,
        }))
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::Invalid, message)
    }

    /// A forked child has used a handle of its parent's.
    #[doc(hidden)]
    pub fn inherited(cause: impl fmt::Display) -> Self {
        Self::invalid(cause.to_string()).with_help("open another in the child")
    }

    /// For `map_err`: the host failed to do `action`.
    #[doc(hidden)]
    pub fn system<E: fmt::Display>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::new(ErrorCode::System, format!("cannot {action}: {cause}"))
    }

    /// For `map_err`: the host failed to do `action` to a file.
    #[doc(hidden)]
    pub fn file<E: fmt::Display>(action: &str, path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::system(&format!("{action} {path:?}"))(cause)
    }

    #[doc(hidden)]
    pub fn with_help(mut self, help: impl Into<String>) -> Self {
        self.0.help = Some(help.into());
        self
    }

    #[doc(hidden)]
    pub fn with_number(mut self, number: u64) -> Self {
        self.0.number = Some(number);
        self
    }

    /// The error that this one leads to.
    #[doc(hidden)]
    pub fn recoded(mut self, code: ErrorCode, consequence: impl fmt::Display) -> Self {
        self.0.code = code;
        self.and_so(consequence)
    }

    /// Says what it left behind.
    #[doc(hidden)]
    pub fn and_so(mut self, result: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {result}", self.0.message);
        self
    }

    /// Says where it happened.
    #[doc(hidden)]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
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

impl std::error::Error for Error {}
