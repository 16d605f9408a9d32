//! [`Stream`], a program's handle on a named stream.

use std::collections::BTreeMap;

use embarcadero_protocol::admin::{AdminCall, StreamListing};
use embarcadero_protocol::{
    Error, ErrorCode, GlobalSeq, Result, StreamId, StreamSeq, StreamSettings,
};
use embarcadero_storage::history::inherited_entries::InheritedEntriesByIncarnation;

/// A named part of the log, which numbers its records 1, 2, 3.
///
/// A `Stream` is a handle to pass to a [`Batch`](crate::Batch::set_stream), a
/// [publisher](crate::PublisherBuilder::stream) or a [reader](crate::ReaderBuilder::stream). The
/// handle stays valid through restarts and takeovers, and never refers to another stream. If the
/// stream has been deleted, or the log may have lost it in a repair, a restore or a follower's
/// promotion, using the handle fails with [`ErrorCode::UnknownStream`], and
/// [`Log::stream`](crate::Log::stream) returns a new handle.
///
/// ```
/// use embarcadero::{Batch, ErrorCode, Visibility};
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// let account = log.create_stream("account/alice", Visibility::Public)?;
/// let mut publisher = log.publisher().stop_on_refusal(false).open()?;
///
/// let mut batch = Batch::new();
/// batch.set_stream(&account);
/// batch.set_key("deposit 1");
/// batch.set_expect(0); // only if the stream is empty
/// batch.push(b"+100");
/// assert_eq!(publisher.append(&batch)?.stream_seq.0, 1);
/// assert!(publisher.append(&batch)?.deduplicated); // a retry gets the first result
///
/// batch.set_key("deposit 2");
/// assert_eq!(publisher.append(&batch).unwrap_err().code(), ErrorCode::SequenceMismatch);
/// assert_eq!(log.reader().stream(&account).open()?.count(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Stream {
    /// The stream's name.
    pub name: String,
    /// True if only the stream's members may write and read it.
    pub private: bool,
    /// The stream's last record at the time of the lookup, or zero. That record may not be durable
    /// yet.
    pub last_seq: StreamSeq,
    /// The stream's own settings at the time of the lookup.
    #[serde(skip)]
    pub settings: StreamSettings,
    #[serde(skip)]
    pub(crate) address: VersionedStreamId,
}

impl Stream {
    /// Returns a handle for each row of `listing`.
    pub(crate) fn from_listing(listing: StreamListing) -> Vec<Self> {
        let handles = listing.streams.into_iter().map(|row| Self {
            name: row.name,
            private: row.private,
            last_seq: row.last_seq,
            settings: row.settings,
            address: VersionedStreamId {
                log: listing.log,
                id: row.id,
                created: row.created,
                incarnation: listing.incarnation,
            },
        });
        handles.collect()
    }

    /// The number by which `repair` and `verify` name the stream.
    #[doc(hidden)]
    pub fn id(&self) -> u32 {
        self.address.id.0
    }

    /// Returns the id of the log that the stream is in. A log keeps its id for life, and its
    /// backups and followers share the id. Store it with any state that was built from the stream,
    /// to notice later if that state is used with another log.
    pub fn log_id(&self) -> u128 {
        self.address.log
    }
}

/// A stream, and what the journal has of it. [`Log::stream_usage`](crate::Log::stream_usage)
/// returns these.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StreamUsage {
    /// The stream.
    pub stream: Stream,
    /// The lowest record at which a reader can start. Trims and retention have removed those
    /// before.
    pub first_seq: StreamSeq,
    /// The bytes of the stream's batches, with removed records that the cleaner has yet to reach.
    pub bytes: u64,
}

/// Gathers the pages of a listing of all streams.
pub(crate) struct StreamPages {
    with_usage: bool,
    /// Has an element for each slot so far, which is the next page's first.
    rows: Vec<StreamUsage>,
}

impl StreamPages {
    pub fn new(with_usage: bool) -> Self {
        Self {
            with_usage,
            rows: Vec::new(),
        }
    }

    pub fn next_call(&self) -> AdminCall {
        AdminCall::Streams {
            from: StreamId(self.rows.len() as u32),
            count: StreamListing::PAGE_ROWS,
            actor: None,
            erased_from: None,
            with_usage: self.with_usage,
        }
    }

    /// Adds a page. After the last, this returns all the streams, oldest first.
    pub fn add(&mut self, page: StreamListing) -> Option<Vec<StreamUsage>> {
        let usage: Vec<_> = page
            .streams
            .iter()
            .map(|row| (row.first_seq, row.bytes))
            .collect();
        let is_last = usage.len() < StreamListing::PAGE_ROWS as usize;
        for (stream, (first_seq, bytes)) in Stream::from_listing(page).into_iter().zip(usage) {
            self.rows.push(StreamUsage {
                stream,
                first_seq,
                bytes,
            });
        }
        if !is_last {
            return None;
        }
        // A vacant slot has an empty row, and so has a stream that a broker hides.
        self.rows.retain(|row| !row.stream.name.is_empty());
        self.rows.sort_by_key(|row| row.stream.address.created);
        Some(std::mem::take(&mut self.rows))
    }
}

/// A stream's id, with the facts needed to check that the id still means the same stream. An id is
/// valid only in a log that has the entry that created the stream.
#[derive(Clone, Copy, Debug)]
pub struct VersionedStreamId {
    pub log: u128,
    pub id: StreamId,
    /// The entry that created the stream, or a later one.
    pub created: GlobalSeq,
    /// The incarnation in which the entry `created` was seen.
    pub incarnation: u64,
}

/// Two addresses of one stream are equal, even if they were looked up at different times.
impl PartialEq for VersionedStreamId {
    fn eq(&self, other: &Self) -> bool {
        self.log == other.log && self.id == other.id
    }
}

impl Eq for VersionedStreamId {}

impl VersionedStreamId {
    /// True if the id is known to mean the same stream in the given incarnation.
    #[inline]
    fn is_in(&self, inherited: &InheritedEntriesByIncarnation) -> bool {
        self.log == inherited.identity.log
            && (inherited.has_entry(self.created, self.incarnation) || self.id == StreamId::DEFAULT)
    }

    /// True if this stream was created after `other`, a stream of the same log. The default stream
    /// is older than any other.
    #[inline]
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.created, self.id.0) > (other.created, other.id.0)
    }

    /// Fails unless the id is known to mean the same stream in the given incarnation.
    #[inline]
    pub fn require_in(&self, inherited: &InheritedEntriesByIncarnation) -> Result<()> {
        if self.is_in(inherited) {
            Ok(())
        } else {
            Err(self.mismatch_error(inherited.identity.log))
        }
    }

    #[cold]
    fn mismatch_error(&self, log: u128) -> Error {
        if self.log != log {
            return Error::invalid("the stream was looked up in another log").with_help(
                "with the journal off, each start of the server begins a new log, without streams",
            );
        }
        let message = "the log has been repaired, replaced by a copy, or restarted too often since \
                       the stream was looked up, so its number may be another stream's";
        Error::new(ErrorCode::UnknownStream, message)
            .with_help("look the stream up again by its name")
    }
}

/// The streams that a reader has named, and its prefixes.
#[derive(Clone, Debug, Default)]
pub struct SelectedStreams {
    pub handles: BTreeMap<StreamId, VersionedStreamId>,
    pub prefixes: Vec<String>,
}

impl SelectedStreams {
    /// Fails unless every id is known to mean the same stream in the given incarnation.
    #[cfg(feature = "shm")]
    pub fn require_in(&self, inherited: &InheritedEntriesByIncarnation) -> Result<()> {
        for stream in self.handles.values() {
            stream.require_in(inherited)?;
        }
        Ok(())
    }

    /// Adds or removes a stream, for a reader that is in the given incarnation. A handle from a
    /// later incarnation is checked once the reader has got there.
    pub fn select(
        &mut self,
        stream: VersionedStreamId,
        is_selected: bool,
        inherited: &InheritedEntriesByIncarnation,
    ) -> Result<()> {
        let current = inherited.identity;
        if current.incarnation != 0
            && (stream.log != current.log || stream.incarnation <= current.incarnation)
        {
            stream.require_in(inherited)?;
        }
        if is_selected {
            self.handles.insert(stream.id, stream);
        } else {
            self.handles.remove(&stream.id);
        }
        Ok(())
    }
}

/// Who may use a stream. A stream's visibility never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// Any client of the log.
    Public,
    /// Only the actors that have been [granted](crate::Log::grant) the stream. Even its creator
    /// needs a grant.
    Private,
}
