//! [`ReaderBuilder`]: the options of a reader, and opening it.

use std::time::{Duration, SystemTime};

use embarcadero_io::{BlockingPool, DEFAULT_TIMEOUT};
use embarcadero_protocol::admin::{AdminCall, CursorSelector};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::wire::{NO_END, ReadStart};
use embarcadero_protocol::{ErrorCode, GlobalSeq, Result, StreamScope, StreamSeq};
use embarcadero_storage::read::ReadQuery;

#[cfg(feature = "shm")]
use super::local_source::LocalReaderSource;
#[cfg(feature = "tcp")]
use super::remote_source::RemoteReaderSource;
use super::{NamedCursor, Reader, ReaderSource, ReaderSourceOptions};
use crate::log::{Log, LogBackend, local_caller};
use crate::streams::Stream;

/// How far a reader reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Every ordered record. If the region is lost, the latest records may be lost with it, and the
    /// reader then gets [`ErrorCode::Rewound`].
    Ordered,
    /// Every record that is on disk. A server without a journal refuses this level.
    Durable,
}

/// The options of a [`Reader`], from [`Log::reader`]. By default a reader reads the stream
/// `default`, from the first record that is still kept to the current end of the log.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReaderBuilder {
    log: Log,
    scope: StreamScope,
    /// The handle that was passed to [`stream`](Self::stream).
    stream: Option<Stream>,
    start: ReadStart,
    cursor: Option<String>,
    level: Option<Level>,
    follow: bool,
    reliable: bool,
    in_place: bool,
    events: bool,
    timeout: Duration,
    line_end: Option<u8>,
}

impl Log {
    /// Returns a builder for a reader.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder {
            log: self.clone(),
            scope: StreamScope::DEFAULT,
            stream: None,
            start: ReadStart::FirstKept,
            cursor: None,
            level: None,
            follow: false,
            reliable: false,
            in_place: false,
            events: false,
            timeout: DEFAULT_TIMEOUT,
            line_end: None,
        }
    }
}

impl ReaderBuilder {
    /// Reads only `stream`. The time that takes depends on the stream's own records, and not on the
    /// rest of the log.
    ///
    /// If the stream is private and the reader's actor is not a member, the reader fails with
    /// [`ErrorCode::NotAMember`]: when it opens, or when it reaches
    /// the entry that revokes the actor's grant.
    pub fn stream(self, stream: &Stream) -> Self {
        Self {
            stream: Some(stream.clone()),
            ..self.with_scope(StreamScope::Stream(stream.address.id))
        }
    }

    /// Reads every stream that the actor may read, in the order of the log. [`from`](Self::from)
    /// and a cursor then count [positions](crate::Record::position), and [`last`](Self::last)
    /// counts the records that the actor may read.
    pub fn all(self) -> Self {
        self.with_scope(StreamScope::All)
    }

    pub(crate) fn with_scope(self, scope: StreamScope) -> Self {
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
    /// room for 16 reliable readers. Over TCP the reader's broker keeps the hold, so the hold
    /// lapses while the reader moves to another broker.
    pub fn reliable(self) -> Self {
        Self {
            reliable: true,
            ..self
        }
    }

    /// Makes the reader [reliable](Self::reliable), and lets [`Reader::next_item`] lend a batch of
    /// 2 KiB or more where it lies in shared memory, with no copy. The checksum is checked there.
    ///
    /// Such a batch is not private to the reader. The program must not use it in a forked child,
    /// and trusts the local publishers not to damage their lanes while it uses the batch.
    ///
    /// The reader still copies over TCP, from the journal, in a committee, in flush mode, on a CXL
    /// device, in async calls, until the sequencer has noticed the reader, and once the reader has
    /// [saved a cursor](Reader::save_cursor).
    ///
    /// # Panics
    /// Reading may panic if a publisher damages a batch just after its checksum has been checked.
    pub fn in_place(self) -> Self {
        Self {
            in_place: true,
            ..self.reliable()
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
                self.with_fresh_stream().ok_or(error)?.open_as_given()
            }
            opened => opened,
        }
    }

    /// Looks the stream up again by name, since a follower or a backup can have a stream without
    /// knowing the incarnation in which the handle was looked up. Returns `None` unless the name
    /// still has the same stream id and creation entry.
    fn with_fresh_stream(self) -> Option<Self> {
        let given = self.stream.as_ref()?;
        let found = self.log.stream(&given.name).ok()?;
        let is_same =
            found.address == given.address && found.address.created == given.address.created;
        is_same.then(|| self.stream(&found))
    }

    fn open_as_given(self) -> Result<Reader> {
        let cursor = self.load_cursor()?;
        let mut source = self.new_source(cursor.as_ref())?;
        source.wait_for_start()?;
        Ok(Reader::new(source, cursor))
    }

    /// Like [`open`](Self::open), but does not block. Works on any executor.
    pub async fn open_async(self) -> Result<Reader> {
        BlockingPool::once(|| self.open()).await
    }

    /// Like [`open`](Self::open), but does not wait for the sequencer to register a reliable
    /// reader, nor for newly ordered records to reach the disk.
    ///
    /// Use this on the thread that steps the sequencer, and only for the stream `default`: a reader
    /// of any other stream asks the sequencer about that stream.
    pub fn start(self) -> Result<Reader> {
        let cursor = self.load_cursor()?;
        let mut source = self.new_source(cursor.as_ref())?;
        source.look_for_start()?;
        Ok(Reader::new(source, cursor))
    }

    /// Asks the server where the reader's named cursor is, if the reader has one.
    fn load_cursor(&self) -> Result<Option<NamedCursor>> {
        let Some(name) = &self.cursor else {
            return Ok(None);
        };
        let caller = local_caller();
        let selector = CursorSelector {
            stream: self.stream.as_ref().map(|stream| stream.name.clone()),
            all: self.scope == StreamScope::All,
            actor: Some(caller.actor.clone()),
            owner: None,
            caller: Some(caller),
        };
        let found = self.log.query_cursors(&AdminCall::Cursor {
            name: name.clone(),
            of: selector.clone(),
        })?;
        Ok(Some(NamedCursor {
            name: name.clone(),
            selector,
            saved: found.last().map(|cursor| cursor.position),
        }))
    }

    fn new_source(&self, cursor: Option<&NamedCursor>) -> Result<Box<dyn ReaderSource>> {
        let start = match cursor.and_then(|cursor| cursor.saved) {
            Some(position) => ReadStart::Record(StreamSeq(position.0 + 1)),
            None => self.start,
        };
        let options = ReaderSourceOptions {
            query: ReadQuery {
                scope: self.scope,
                start,
                end: if self.follow { NO_END } else { 0 },
                durable: self.level != Some(Level::Ordered),
                reliable: self.reliable,
                events: self.events,
            },
            stream: self.stream.as_ref().map(|stream| stream.address),
            needs_journal: self.level == Some(Level::Durable),
            in_place: self.in_place,
            timeout: self.timeout,
            lines: self.line_end.map(DelimitedRecords::new),
        };
        match &self.log.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local) => Ok(Box::new(LocalReaderSource::new(local, options)?)),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => Ok(Box::new(RemoteReaderSource::new(remote, options)?)),
        }
    }
}
