//! What the sources of a reader's items have in common.

use std::task::{Poll, Waker};
use std::time::Duration;

use embarcadero_protocol::admin::{CursorMove, CursorSelector, no_journal};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{Error, Result, StreamSeq};
use embarcadero_storage::history::inherited_entries::InheritedEntriesByIncarnation;
use embarcadero_storage::read::ReadQuery;

use super::item::Item;
use crate::streams::{SelectedStreams, VersionedStreamId};

/// A source that never blocks, and wakes its reader when it can go on. A pending operation may be
/// given up at any time. Any error that [`is_fatal`] ends the source.
pub trait PolledSource: Send + Sync {
    /// Ready once the reader's start is known.
    fn poll_start(&mut self, waker: &Waker) -> Poll<Result<()>>;

    /// Moves to the next [`item`](Self::item). Gives false at the end.
    fn poll_advance(&mut self, waker: &Waker) -> Poll<Result<bool>>;

    fn item(&self) -> Item<'_>;

    /// Says that the reader no longer waits for its last poll.
    fn stop_waiting(&mut self) {}

    fn is_at_end(&self) -> bool;

    /// Returns the last record that the source has returned or skipped, once it has reached the
    /// start.
    fn last_passed(&self) -> Option<StreamSeq>;

    /// Call this only when the last poll was ready and has not failed.
    fn history(&self) -> SourceHistory;

    /// Begins to add a stream to a reader of several, or to remove it.
    fn select(&mut self, stream: VersionedStreamId, is_selected: bool) -> Result<()>;

    /// Ready once every change of the selection is in force.
    fn poll_selected(&mut self, waker: &Waker) -> Poll<Result<()>>;

    /// Begins to move a cursor. The previous save must have ended.
    fn begin_save(&mut self, cursor: &NamedCursor, position: StreamSeq);

    /// Ready once the save is durable, or has failed.
    fn poll_save(&mut self, waker: &Waker) -> Poll<Result<(), SaveCursorError>>;
}

/// Which log a source's items so far are from.
pub struct SourceHistory {
    pub inherited: InheritedEntriesByIncarnation,
    /// The last entry that the items, or the search for the start, have relied on.
    pub depends_on: u64,
}

/// The options that a source is created with.
#[derive(Clone)]
pub struct SourceOptions {
    pub query: ReadQuery,
    /// The handles behind the query's scope, to check in each incarnation of the log.
    pub streams: SelectedStreams,
    /// True if the source must refuse a log that has no journal.
    pub needs_journal: bool,
    /// See [`ReaderBuilder::in_place`](super::ReaderBuilder::in_place).
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    pub in_place: bool,
    /// How long to wait for a sign of life from the server.
    pub timeout: Duration,
    /// True if the source continues a reader that has reached the server before. It then waits for
    /// brokers that are gone, where a new reader would fail at once.
    #[cfg_attr(not(feature = "tcp"), expect(dead_code))]
    pub is_continuation: bool,
    /// If set, the source also joins each batch's records, with this byte after each.
    pub line_end: Option<u8>,
}

impl SourceOptions {
    /// Fails if the reader needs a journal, and the log has none.
    pub fn check_journal(&self, has_journal: bool) -> Result<()> {
        if self.needs_journal && !has_journal {
            return Err(no_journal("nothing becomes durable"));
        }
        Ok(())
    }

    pub fn lines(&self) -> Option<DelimitedRecords> {
        self.line_end.map(DelimitedRecords::new)
    }
}

/// A reader's position that the server stores under a name.
#[derive(Clone)]
pub struct NamedCursor {
    pub name: String,
    pub selector: CursorSelector,
    /// The position that the server is known to have. `None` if the cursor does not exist yet.
    pub saved: Option<StreamSeq>,
}

impl NamedCursor {
    /// Returns the move of the cursor to a record which was read in `incarnation`.
    pub fn move_to(&self, position: StreamSeq, incarnation: u64) -> CursorMove {
        CursorMove {
            name: self.name.clone(),
            of: self.selector.clone(),
            position: position.0,
            seen_in: Some(incarnation),
        }
    }
}

/// Why a cursor was not saved.
pub enum SaveCursorError {
    /// The call failed, and the reader can continue.
    Refused(Error),
    /// The source failed while it waited for a server, which ends the reader.
    Fatal(Error),
}

/// True if a reader cannot continue after `error`.
pub fn is_fatal(error: &Error) -> bool {
    !error.reader_continues()
}
