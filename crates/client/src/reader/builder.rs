//! [`ReaderBuilder`]: the options of a reader, and opening it.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::time::{Duration, SystemTime};

use embarcadero_io::DEFAULT_TIMEOUT;
use embarcadero_protocol::admin::{AdminCall, CursorInfo, CursorSelector};
use embarcadero_protocol::wire::{self, NO_END, ReadBound, ReadStart};
use embarcadero_protocol::{Error, ErrorCode, GlobalSeq, Result, StreamId, StreamScope, StreamSeq};
use embarcadero_shm::fork::ForkGeneration;
use embarcadero_storage::read::ReadQuery;

use super::item::RecordCopier;
#[cfg(feature = "shm")]
use super::local_source::LocalSource;
#[cfg(feature = "shm")]
use super::polled_local_source::PolledLocalSource;
#[cfg(feature = "tcp")]
use super::remote_source::RemoteSource;
use super::reverse_source::ReverseSource;
use super::source::{NamedCursor, PolledSource, SourceOptions};
use super::{Reader, SelectedNames, Source, block_on};
#[cfg(feature = "shm")]
use crate::local_io::LocalIo;
use crate::log::{Log, LogBackend, local_caller};
#[cfg(feature = "tcp")]
use crate::remote::SharedConnection;
use crate::streams::{SelectedStreams, Stream};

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
    /// The handles that were passed to [`stream`](Self::stream) and [`streams`](Self::streams).
    streams: Vec<Stream>,
    prefixes: Vec<String>,
    start: ReadStart,
    bound: ReadBound,
    reverse: bool,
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
            streams: Vec::new(),
            prefixes: Vec::new(),
            start: ReadStart::FirstKept,
            bound: ReadBound::None,
            reverse: false,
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
    /// Reads `stream`. The time that takes depends on the stream's own records, and not on the rest
    /// of the log. A second call with another stream makes a reader of [both](Self::streams).
    ///
    /// If the reader's only stream is private and its actor is not a member, the reader fails with
    /// [`ErrorCode::NotAMember`]: when it opens, or when it reaches the entry that revokes the
    /// actor's grant.
    pub fn stream(self, stream: &Stream) -> Self {
        let scope = StreamScope::Stream(stream.address.id);
        let has_others = matches!(self.scope, StreamScope::Several(_))
            || (!self.streams.is_empty() && self.scope != scope);
        if has_others {
            return self.streams([stream]);
        }
        Self {
            streams: vec![stream.clone()],
            ..self.with_scope(scope)
        }
    }

    /// Reads these streams too, all in the order of the log. There can be any number, and the
    /// reader can [add](Reader::add_stream) and [remove](Reader::remove_stream) streams later.
    ///
    /// As with [`all`](Self::all), the reader counts the [positions](crate::Record::position) of
    /// all of the log's records, and leaves out each record that its actor may not read.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// let symbols = log.create_streams(["ACME", "INIT", "XYZ"], embarcadero::Visibility::Public)?;
    /// for symbol in &symbols {
    ///     log.publisher().stream(symbol).open()?.send(b"trade")?;
    /// }
    /// assert_eq!(log.reader().streams(&symbols[..2]).open()?.count(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn streams<'a>(mut self, streams: impl IntoIterator<Item = &'a Stream>) -> Self {
        self.streams.extend(streams.into_iter().cloned());
        self.scope = StreamScope::Several(0);
        self
    }

    /// Also reads the streams whose names begin with `prefix`, including those that are created
    /// later. This makes a reader of [several](Self::streams), which can have up to 64 prefixes.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefixes.push(prefix.into());
        self.streams([])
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
            streams: Vec::new(),
            prefixes: Vec::new(),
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
    /// With [`to`](Self::to), [`to_entry`](Self::to_entry) or [`until`](Self::until), the records
    /// are counted back from there.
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

    /// Ends with the record that has this [position](crate::Record::position), which in a reader of
    /// one stream is its `stream_seq`. Only a reader that [follows](Self::follow) waits for it.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// # let mut publisher = log.publisher().open()?;
    /// # for _ in 0..200 { publisher.send(b"hello")?; }
    /// # publisher.flush()?;
    /// // The 50 messages before number 120, newest first.
    /// let reader = log.reader().to(119).last(50).reverse().open()?;
    /// let page = reader.collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!((page[0].stream_seq.0, page[49].stream_seq.0), (119, 70));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to(self, position: u64) -> Self {
        Self {
            bound: ReadBound::Record(StreamSeq(position)),
            ..self
        }
    }

    /// Ends with the entry that has this `global_seq`.
    pub fn to_entry(self, global_seq: u64) -> Self {
        Self {
            bound: ReadBound::Entry(GlobalSeq(global_seq)),
            ..self
        }
    }

    /// Ends with the last record that was ordered at this time or earlier.
    pub fn until(self, time: SystemTime) -> Self {
        Self {
            bound: ReadBound::Until(time.into()),
            ..self
        }
    }

    /// Returns the same records newest first, each as a batch of its own. Such a reader cannot
    /// follow the log, be reliable, return events or have a cursor.
    pub fn reverse(self) -> Self {
        Self {
            reverse: true,
            ..self
        }
    }

    /// Starts after the record that the cursor `name` was last [moved](Reader::save_cursor) to. Any
    /// other start applies only if the cursor does not exist yet. Each stream has its own cursors,
    /// and so does each set of prefixes. All lists of streams share theirs, so that a list can
    /// change. Cursors need a server with a journal.
    ///
    /// A cursor belongs to the actor of the reader's token. Readers without a token share their
    /// cursors, except those of [all](Self::all) streams or [several](Self::streams).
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

    /// Also returns gaps, invalidations, bans and removals, from [`Reader::next_item`].
    pub fn events(self) -> Self {
        Self {
            events: true,
            ..self
        }
    }

    /// Sets how long to wait for a server or brokers that are gone or show no sign of life. The
    /// default is 30 seconds. The time between two polls counts as at most 200 ms.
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
        match self.open_as_given() {
            Err(error) if error.code() == ErrorCode::UnknownStream => {
                let found = self
                    .streams
                    .iter()
                    .map_while(|it| self.log.stream(&it.name).ok())
                    .collect();
                self.with_fresh_streams(found).ok_or(error)?.open_as_given()
            }
            opened => opened,
        }
    }

    /// Like [`open`](Self::open), but does not block. Works on any executor, and is safe to cancel.
    pub async fn open_async(self) -> Result<Reader> {
        match self.open_as_given_async().await {
            Err(error) if error.code() == ErrorCode::UnknownStream => {
                let mut found = Vec::new();
                for stream in &self.streams {
                    found.extend(self.log.stream_async(&stream.name).await.ok());
                }
                self.with_fresh_streams(found)
                    .ok_or(error)?
                    .open_as_given_async()
                    .await
            }
            opened => opened,
        }
    }

    /// Takes the streams as they have been looked up again by name, since a follower or a backup
    /// can have a stream without knowing the incarnation in which its handle was looked up. Returns
    /// `None` unless each name still has the same stream id and creation entry.
    fn with_fresh_streams(self, found: Vec<Stream>) -> Option<Self> {
        let identity = |it: &Stream| (it.address, it.address.created);
        let is_same = !found.is_empty()
            && found
                .iter()
                .map(identity)
                .eq(self.streams.iter().map(identity));
        is_same.then_some(Self {
            streams: found,
            ..self
        })
    }

    fn open_as_given(&self) -> Result<Reader> {
        let cursor = self.load_cursor()?;
        let mut source = self.new_source(cursor.as_ref())?;
        match &mut source {
            #[cfg(feature = "shm")]
            Source::Blocking { source, .. } => source.wait_for_start()?,
            Source::Polled(source) => block_on(|waker| source.poll_start(waker))?,
        }
        Ok(self.reader(source, cursor))
    }

    async fn open_as_given_async(&self) -> Result<Reader> {
        let mut cursor = self.named_cursor()?;
        if let Some(cursor) = &mut cursor {
            cursor.saved = saved_position(self.log.call_async(lookup_call(cursor)).await?);
        }
        let mut source = self.new_polled_source(self.options(cursor.as_ref()))?;
        poll_fn(|context| source.poll_start(context.waker())).await?;
        Ok(self.reader(Source::Polled(source), cursor))
    }

    /// Like [`open`](Self::open), but does not wait for the sequencer to register a reliable
    /// reader, nor for newly ordered records to reach the disk.
    ///
    /// Use this on the thread that steps the sequencer, and only for the stream `default`: a reader
    /// of any other stream asks the sequencer about that stream.
    pub fn start(self) -> Result<Reader> {
        let cursor = self.load_cursor()?;
        #[cfg_attr(not(feature = "shm"), expect(unused_mut))]
        let mut source = self.new_source(cursor.as_ref())?;
        #[cfg(feature = "shm")]
        if let Source::Blocking { source, .. } = &mut source {
            source.scan.find_start()?;
        }
        Ok(self.reader(source, cursor))
    }

    fn reader(&self, source: Source, cursor: Option<NamedCursor>) -> Reader {
        let selected = || {
            let mut selected = SelectedNames {
                names: HashMap::new(),
                prefixes: self.prefixes.clone(),
                has_removed: false,
            };
            for stream in &self.streams {
                selected.add(stream);
            }
            selected
        };
        Reader {
            source: Some(source),
            cursor,
            pending_save: None,
            selected: matches!(self.scope, StreamScope::Several(_)).then(selected),
            last_position: self.bound.last_position(),
            records: VecDeque::new(),
            copier: RecordCopier::default(),
            has_failed: false,
            owner: ForkGeneration::current(),
        }
    }

    /// Refuses options that do not go together.
    fn check(&self) -> Result<()> {
        if self.reverse && (self.follow || self.reliable || self.events || self.cursor.is_some()) {
            return Err(Error::invalid(
                "a reverse reader cannot follow the log, be reliable, return events or have a cursor",
            ));
        }
        if self.prefixes.len() > wire::MAX_PREFIXES {
            let why = format!("a reader can have {} prefixes at most", wire::MAX_PREFIXES);
            return Err(Error::invalid(why));
        }
        if let Some(prefix) = self
            .prefixes
            .iter()
            .find(|it| it.len() > StreamId::MAX_NAME)
        {
            return Err(Error::invalid(format!(
                "a prefix has {} bytes at most, as a stream's name does, and this one has {}",
                StreamId::MAX_NAME,
                prefix.len()
            )));
        }
        Ok(())
    }

    /// Checks the options, and returns the reader's cursor without its position.
    fn named_cursor(&self) -> Result<Option<NamedCursor>> {
        self.check()?;
        let Some(name) = &self.cursor else {
            return Ok(None);
        };
        let caller = local_caller();
        let is_of_several = matches!(self.scope, StreamScope::Several(_));
        let only_stream = self.streams.first().filter(|_| !is_of_several);
        let selector = CursorSelector {
            stream: only_stream.map(|stream| stream.name.clone()),
            all: self.scope == StreamScope::All,
            prefixes: is_of_several.then(|| self.prefixes.clone()),
            actor: Some(caller.actor.clone()),
            owner: None,
            caller: Some(caller),
        };
        Ok(Some(NamedCursor {
            name: name.clone(),
            selector,
            saved: None,
        }))
    }

    /// Asks the server where the reader's named cursor is, if the reader has one.
    fn load_cursor(&self) -> Result<Option<NamedCursor>> {
        let mut cursor = self.named_cursor()?;
        if let Some(cursor) = &mut cursor {
            cursor.saved = saved_position(self.log.call_for(&lookup_call(cursor))?);
        }
        Ok(cursor)
    }

    fn options(&self, cursor: Option<&NamedCursor>) -> SourceOptions {
        let start = match cursor.and_then(|cursor| cursor.saved) {
            Some(position) => ReadStart::Record(StreamSeq(position.0 + 1)),
            None => self.start,
        };
        let handles = self.streams.iter().map(|it| (it.address.id, it.address));
        SourceOptions {
            query: ReadQuery {
                scope: self.scope,
                start,
                end: if self.follow { NO_END } else { 0 },
                bound: self.bound,
                durable: self.level != Some(Level::Ordered),
                reliable: self.reliable,
                events: self.events,
                reports_trims: start.is_fixed() && !self.reverse,
            },
            streams: SelectedStreams {
                handles: handles.collect(),
                prefixes: self.prefixes.clone(),
            },
            needs_journal: self.level == Some(Level::Durable),
            in_place: self.in_place,
            timeout: self.timeout,
            is_continuation: false,
            line_end: self.line_end.filter(|_| !self.reverse),
        }
    }

    /// Returns the source that suits blocking calls best.
    fn new_source(&self, cursor: Option<&NamedCursor>) -> Result<Source> {
        let options = self.options(cursor);
        match &self.log.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, io) if !self.reverse => Ok(Source::Blocking {
                source: Box::new(LocalSource::new(local, options)?),
                found: None,
                io: io.clone(),
            }),
            _ => self.new_polled_source(options).map(Source::Polled),
        }
    }

    fn new_polled_source(&self, options: SourceOptions) -> Result<Box<dyn PolledSource>> {
        if !self.reverse {
            return forward_source(&self.log, options);
        }
        let log = self.log.clone();
        let query = options.query;
        let open = move |query, is_continuation| {
            forward_source(
                &log,
                SourceOptions {
                    query,
                    is_continuation,
                    ..options.clone()
                },
            )
        };
        Ok(Box::new(ReverseSource::new(Box::new(open), query)?))
    }
}

fn forward_source(log: &Log, options: SourceOptions) -> Result<Box<dyn PolledSource>> {
    match &log.0 {
        #[cfg(feature = "shm")]
        LogBackend::Local(local, io) => {
            let io = io.get_or_start(|| LocalIo::start(local))?;
            Ok(Box::new(PolledLocalSource::open(io, local, options)))
        }
        #[cfg(feature = "tcp")]
        LogBackend::Remote(remote, connection) => {
            options.check_journal(remote.policy().has_journal)?;
            let connection = connection.get_or_start(|| SharedConnection::start(remote))?;
            Ok(Box::new(RemoteSource::new(connection, options)))
        }
    }
}

fn lookup_call(cursor: &NamedCursor) -> AdminCall {
    AdminCall::Cursor {
        name: cursor.name.clone(),
        of: cursor.selector.clone(),
    }
}

fn saved_position(found: Vec<CursorInfo>) -> Option<StreamSeq> {
    found.last().map(|cursor| cursor.position)
}
