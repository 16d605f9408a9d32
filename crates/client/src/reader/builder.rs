//! [`ReaderBuilder`]: the options of a reader, and opening it.

use std::time::{Duration, SystemTime};

use embarcadero_io::{BlockingPool, DEFAULT_TIMEOUT};
use embarcadero_protocol::wire::ReadStart;
use embarcadero_protocol::{ErrorCode, GlobalSeq, ReadScope, Result, StreamSeq};

use super::Reader;
use crate::streams::StreamAddress;
use crate::{Log, Stream};

/// How far a reader reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Every ordered record. If the region is lost, the latest records may be lost with it, and the
    /// reader then gets [`ErrorCode::Rewound`](crate::ErrorCode::Rewound).
    Ordered,
    /// Every record that is on disk. A server without a journal refuses this level.
    Durable,
}

/// The options of a [`Reader`], from [`Log::reader`]. By default a reader reads the stream
/// `default`, from the first record that is still kept to the current end of the log.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder {
    pub(super) log: Log,
    pub(super) scope: ReadScope,
    /// The handle that was passed to [`stream`](Self::stream).
    pub(super) stream: Option<(String, StreamAddress)>,
    pub(super) start: ReadStart,
    pub(super) cursor: Option<String>,
    pub(super) level: Option<Level>,
    pub(super) follow: bool,
    pub(super) reliable: bool,
    pub(super) events: bool,
    pub(super) timeout: Duration,
    pub(super) line_end: Option<u8>,
}

impl ReaderBuilder {
    pub(crate) fn new(log: &Log) -> Self {
        let log = log.clone();
        let start = ReadStart::FirstKept;
        let timeout = DEFAULT_TIMEOUT;
        Self {
            log,
            scope: ReadScope::DEFAULT,
            stream: None,
            start,
            cursor: None,
            level: None,
            follow: false,
            reliable: false,
            events: false,
            timeout,
            line_end: None,
        }
    }

    /// Reads only `stream`. The time that takes depends on the stream's own records, and not on the
    /// rest of the log.
    ///
    /// If the stream is private and the reader's actor is not a member, the reader fails with
    /// [`ErrorCode::NotAMember`](crate::ErrorCode::NotAMember): when it opens, or when it reaches
    /// the entry that revokes the actor's grant.
    pub fn stream(self, stream: &Stream) -> Self {
        Self {
            stream: Some((stream.name.clone(), stream.address)),
            ..self.with_scope(ReadScope::Stream(stream.address.id))
        }
    }

    /// Reads every stream that the actor may read, in the order of the log. [`from`](Self::from)
    /// and a cursor then count [positions](crate::Record::position), and [`last`](Self::last)
    /// counts the records that the actor may read.
    pub fn all(self) -> Self {
        self.with_scope(ReadScope::All)
    }

    pub(crate) fn with_scope(self, scope: ReadScope) -> Self {
        Self {
            scope,
            stream: None,
            ..self
        }
    }

    /// Starts at the record with this `stream_seq`.
    pub fn from(self, stream_seq: u64) -> Self {
        Self {
            start: ReadStart::Record(StreamSeq(stream_seq.max(1))),
            ..self
        }
    }

    /// Starts at the entry with this `global_seq`.
    pub fn from_entry(self, global_seq: u64) -> Self {
        Self {
            start: ReadStart::Entry(GlobalSeq(global_seq.max(1))),
            ..self
        }
    }

    /// Starts this many records before the end, or at the first kept record if there are fewer.
    pub fn last(self, records: u64) -> Self {
        Self {
            start: ReadStart::Last(records),
            ..self
        }
    }

    /// Starts at the first record that was ordered at this time or later.
    pub fn since(self, time: SystemTime) -> Self {
        Self {
            start: ReadStart::Since(time.into()),
            ..self
        }
    }

    /// Starts after the record that the cursor `name` was last [moved](Reader::save_cursor) to. Any
    /// other start applies only if the cursor does not exist yet. Each stream has its own cursors.
    /// Cursors need a server with a journal.
    ///
    /// A cursor belongs to the actor of the reader's token. Readers without a token share their
    /// cursors, except those of [all](Self::all) streams.
    pub fn cursor(self, name: impl Into<String>) -> Self {
        Self {
            cursor: Some(name.into()),
            ..self
        }
    }

    /// Sets how far to read. The default is [`Level::Durable`], unless the server has no journal.
    pub fn level(self, level: Level) -> Self {
        Self {
            level: Some(level),
            ..self
        }
    }

    /// Waits for new records at the end of the log.
    pub fn follow(self) -> Self {
        Self {
            follow: true,
            ..self
        }
    }

    /// Makes publishers wait rather than overwrite records that this reader has yet to read, and
    /// keeps retention from removing those records.
    ///
    /// The hold lasts while the reader's process lives, even if the process is paused. A log has
    /// room for 16 reliable readers. Over TCP the reader's broker keeps the hold, so the hold lapses
    /// while the reader moves to another broker.
    pub fn reliable(self) -> Self {
        Self {
            reliable: true,
            ..self
        }
    }

    /// Also returns gaps, invalidations and bans, from [`Reader::next_item`].
    pub fn events(self) -> Self {
        Self {
            events: true,
            ..self
        }
    }

    /// Sets how long to wait for a server or brokers that are gone or show no sign of life. The
    /// default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Also returns each batch's records as one text, with `end` after each record.
    #[doc(hidden)]
    pub fn join_lines(self, end: u8) -> Self {
        Self {
            line_end: Some(end),
            ..self
        }
    }

    /// Opens the reader, and blocks until its start is found. A reliable reader misses no record
    /// from then on.
    pub fn open(self) -> Result<Reader> {
        match self.clone().open_as_given() {
            Err(error) if error.code() == ErrorCode::UnknownStream => {
                self.looked_up_again().ok_or(error)?.open_as_given()
            }
            opened => opened,
        }
    }

    /// Looks the stream up again by name, since a follower or a backup can have a stream without
    /// knowing the incarnation in which the handle was looked up. Returns `None` unless the name
    /// still has the same stream id and creation entry.
    fn looked_up_again(self) -> Option<Self> {
        let (name, given) = self.stream.as_ref()?;
        let found = self.log.stream(name).ok()?;
        let is_same = found.address == *given && found.address.created == given.created;
        is_same.then(|| self.stream(&found))
    }

    fn open_as_given(self) -> Result<Reader> {
        let mut reader = Reader::new(self)?;
        reader.source().await_place()?;
        Ok(reader)
    }

    /// Like [`open`](Self::open), but does not block. Works on any executor.
    pub async fn open_async(self) -> Result<Reader> {
        BlockingPool::once(|| self.open()).await
    }

    /// Like [`open`](Self::open), but does not wait for the sequencer to register a reliable reader,
    /// nor for newly ordered records to reach the disk.
    ///
    /// Use this on the thread that steps the sequencer, and only for the stream `default`: a reader
    /// of any other stream asks the sequencer about that stream.
    pub fn start(self) -> Result<Reader> {
        let mut reader = Reader::new(self)?;
        reader.source().begin()?;
        Ok(reader)
    }
}
