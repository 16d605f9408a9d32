//! The source of a reader on the log's own host. A [`LogScan`] finds the items and never waits.
//! This file adds the waiting, follows the log through restarts, and builds each [`Item`].

use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy, process_actor};
use embarcadero_protocol::admin::AdminCall;
use embarcadero_protocol::{BatchPayload, Error, ErrorCode, Result, StreamSeq};
use embarcadero_shm::{MemberSlotState, Region};
use embarcadero_storage::history::inherited_entries::InheritedEntriesByIncarnation;
use embarcadero_storage::journal::{BackgroundReadOptions, ReadOnlyJournal};
use embarcadero_storage::local_log::offline::OfflineLog;
use embarcadero_storage::local_log::outage::ServerOutage;
use embarcadero_storage::local_log::server_monitor::{ServerChangeEvent, ServerLivenessWatcher};
use embarcadero_storage::local_log::{LocalLog, no_server};
use embarcadero_storage::read::frames::{self, FILL_BYTES, FillEnd, POOL_FILL_ENTRIES};
use embarcadero_storage::read::log_cursor::{LogCursor, ReaderRegionView};
use embarcadero_storage::read::{
    INITIAL_SYNC_WAIT, LogScan, ScanItem, ScanItemBody, SelectionChange,
};

use super::item::{Delivery, Event, Item};
use super::source::{NamedCursor, SaveCursorError, SourceOptions, is_fatal};
use crate::streams::{SelectedStreams, VersionedStreamId};

/// How often saving a cursor is retried while the region has a server that does not answer.
const SAVE_RETRIES: u32 = 2;

/// Gives a reader its items from the region and the journal on this host, and blocks for them.
pub struct LocalSource {
    pub scan: LogScan,
    idle: IdleStrategy,
    pub monitor: ServerLivenessWatcher,
    streams: SelectedStreams,
    pub is_reliable: bool,
    /// True if the last call found nothing, although the log has more entries.
    is_stuck: bool,
}

impl LocalSource {
    /// Returns the next item, for [`to_item`](Self::to_item). `None` means the end, or that
    /// `timeout` has passed.
    #[inline]
    pub fn next_within(&mut self, timeout: Duration) -> Result<Option<ScanItem>> {
        let found = match self.follow_restart().and_then(|()| self.scan.next_item()) {
            Ok(None) if !self.scan.is_at_end() => self.wait_for_item(timeout),
            found => found,
        };
        self.is_stuck = matches!(found, Ok(None)) && self.is_behind();
        if found.as_ref().is_err_and(is_fatal) {
            self.scan.unpin();
        }
        found
    }

    /// Encodes the items that can be read now as frames. This may wait for the disk or the server,
    /// but never for records. If there are none, it checks the server.
    pub fn fill(&mut self, out: &mut Vec<u8>) -> Result<FillEnd> {
        self.follow_restart()?;
        self.scan.set_budget(POOL_FILL_ENTRIES, true);
        let end = frames::fill(&mut self.scan, out, FILL_BYTES, |_| true)?;
        self.is_stuck = end == FillEnd::CaughtUp && out.is_empty() && self.is_behind();
        if end != FillEnd::CaughtUp || !out.is_empty() {
            return Ok(end);
        }
        let Err(error) = self.check_server() else {
            return Ok(end);
        };
        if error.code() == ErrorCode::NoServer {
            // The entries that the server committed before it went away can still be read.
            self.scan.unpin();
            let end = frames::fill(&mut self.scan, out, FILL_BYTES, |_| true)?;
            if !out.is_empty() {
                return Ok(end);
            }
        }
        Err(error)
    }

    /// Adds a stream to a reader of several, or removes it. Returns the change that the scan has
    /// had.
    pub fn select(
        &mut self,
        stream: VersionedStreamId,
        is_selected: bool,
    ) -> Result<SelectionChange> {
        let inherited = self.history();
        self.streams.select(stream, is_selected, &inherited)?;
        let change = if is_selected {
            SelectionChange::Add(vec![stream.id])
        } else {
            SelectionChange::Remove(vec![stream.id])
        };
        self.scan.change_selection(&change);
        Ok(change)
    }

    /// Blocks until the reader's start is known.
    pub fn wait_for_start(&mut self) -> Result<()> {
        // Give the entries that are ordered now a moment to become durable, so that the reader gets
        // the records that were acknowledged as ordered just before it was opened.
        let region = self.scan.cursor.region();
        let ordered = region.map_or(0, |region| region.slot.committed());
        let since = Instant::now();
        loop {
            let waits_for_disk = since.elapsed() <= INITIAL_SYNC_WAIT && self.monitor.is_served();
            let try_start = || {
                if waits_for_disk && self.scan.cursor.refresh() < ordered {
                    return None;
                }
                match self.scan.find_start() {
                    Ok(true) => Some(Ok(())),
                    Ok(false) => None,
                    Err(error) => Some(Err(error)),
                }
            };
            let handle = self.monitor.wait_handle();
            if let Some(result) = handle.wait(&mut self.idle, HEALTH_CHECK_INTERVAL, try_start) {
                return result;
            }
            self.check_server()?;
        }
    }

    /// Moves `cursor` to the record `position`, and blocks until that is durable.
    pub fn save_cursor(
        &mut self,
        cursor: &NamedCursor,
        position: StreamSeq,
    ) -> Result<(), SaveCursorError> {
        let mut retries_left = SAVE_RETRIES;
        loop {
            let call =
                AdminCall::SetCursor(cursor.move_to(position, self.monitor.identity().incarnation));
            // The cursor is saved in the log, so the reader must not hold the log back meanwhile.
            self.scan.set_relaxed(true);
            let reply = self.monitor.log().call(&call);
            self.scan.set_relaxed(false);
            let Err(error) = reply else {
                return Ok(());
            };
            if error.code() != ErrorCode::NoServer {
                return Err(SaveCursorError::Refused(error));
            }
            // The region may have a server because the one that has just died has a successor.
            if self.monitor.is_served() {
                if retries_left == 0 {
                    return Err(SaveCursorError::Refused(error));
                }
                retries_left -= 1;
            }
            std::thread::sleep(HEALTH_CHECK_INTERVAL);
            self.check_server().map_err(SaveCursorError::Fatal)?;
        }
    }

    pub fn new(log: &LocalLog, options: SourceOptions) -> Result<Self> {
        let log = log.with_timeout(options.timeout);
        let mut source = match log.find_current_region(options.timeout)? {
            Some(region) => Self::in_region(&log, &region, &options)?,
            None => Self::without_region(&log, &options)?,
        };
        source.scan.journal_timeout = options.timeout;
        source.scan.reads_in_place = options.in_place;
        if IdleStrategy::has_other_core() {
            let line_end = options.line_end;
            source.scan.cursor.background_read = Some(BackgroundReadOptions { line_end });
        }
        source.scan.lines = options.lines();
        let streams = options.streams.handles.keys().copied().collect();
        source.scan.change_selection(&SelectionChange::Add(streams));
        for prefix in &options.streams.prefixes {
            source
                .scan
                .change_selection(&SelectionChange::AddPrefix(prefix.clone()));
        }
        source.check_streams()?;
        Ok(source)
    }

    fn in_region(log: &LocalLog, region: &Region, options: &SourceOptions) -> Result<Self> {
        let policy = region.policy();
        options.check_journal(policy.has_journal)?;
        let mut query = options.query;
        // A log without a journal ends with its server. Nothing can be overwritten then, and no
        // sequencer would put a pin in force.
        if !policy.has_journal && ServerOutage::require_none(region).is_err() {
            query.reliable = false;
        }
        Ok(Self {
            monitor: ServerLivenessWatcher::new(log, region, options.timeout),
            scan: LogScan::in_region(log, region, query, Some(process_actor()))?,
            idle: IdleStrategy::new(policy.spin_only),
            streams: options.streams.clone(),
            is_reliable: query.reliable,
            is_stuck: false,
        })
    }

    /// Returns a source that reads the journal of a log whose server is not running.
    fn without_region(log: &LocalLog, options: &SourceOptions) -> Result<Self> {
        let query = options.query;
        let journal =
            ReadOnlyJournal::open(&log.disk)?.ok_or_else(|| no_server(log.disk.location()))?;
        let offline = OfflineLog::inspect(&journal, &log.known_history)?;
        if query.durable && offline.durable.is_none() {
            let message = "this member's journal is of an earlier release, and does not say which \
                           entries were durable";
            return Err(Error::invalid(message)
                .with_help("start the committee, or read at the level ordered"));
        }
        let durable = offline.durable.unwrap_or(0);
        let mut cursor = LogCursor::new(Some(log.disk.clone()), durable, query.durable);
        cursor.knows_durable = offline.durable.is_some();
        if !query.durable {
            cursor.extend_to(offline.end);
        }
        Ok(Self {
            scan: LogScan::new(cursor, log, offline.identity, query, Some(process_actor())),
            idle: IdleStrategy::new(false),
            monitor: ServerLivenessWatcher::without_region(log, offline.identity, options.timeout),
            streams: options.streams.clone(),
            is_reliable: query.reliable,
            is_stuck: false,
        })
    }

    /// Builds the item that the program gets. The item borrows its bytes from the scan.
    #[inline]
    pub fn to_item(&self, item: ScanItem) -> Item<'_> {
        let global_seq = item.global_seq;
        let time = item.time.into();
        match item.body {
            ScanItemBody::Batch {
                batch,
                first,
                position,
                skip,
            } => {
                let mut payload = BatchPayload::parse(batch.flags(), self.scan.payload())
                    .expect("the scan has checked the payload");
                for _ in 0..skip {
                    payload.records.next();
                }
                Item::Batch(Delivery {
                    global_seq,
                    stream: self.scan.stream_name(&batch),
                    stream_seq: StreamSeq(first.0 + skip),
                    position: StreamSeq(position.0 + skip),
                    client: payload.client,
                    actor: payload.actor,
                    session: batch.session(),
                    client_seq: batch.client_seq(),
                    time,
                    records: payload.records,
                    has_attributes: payload.has_attributes,
                    key: payload.key,
                    lines: self
                        .scan
                        .lines
                        .as_ref()
                        .filter(|_| skip == 0 && !payload.has_attributes),
                })
            }
            ScanItemBody::Event(session, kind) => {
                let name = self.scan.event_name(session, kind);
                Item::Event(Event::new(global_seq, time, session, kind, name))
            }
        }
    }

    /// Waits up to `timeout` for the scan's next item, and checks the server between waits.
    fn wait_for_item(&mut self, timeout: Duration) -> Result<Option<ScanItem>> {
        let since = Instant::now();
        loop {
            let left = timeout.saturating_sub(since.elapsed());
            if !left.is_zero() {
                let handle = self.monitor.wait_handle();
                let poll = || self.scan.next_item().transpose();
                let found = handle.wait(&mut self.idle, left.min(HEALTH_CHECK_INTERVAL), poll);
                if let Some(found) = found {
                    return found.map(Some);
                }
            }
            if let Err(error) = self.check_server() {
                if error.code() != ErrorCode::NoServer {
                    return Err(error);
                }
                // The entries that the server committed before it went away can still be read.
                self.scan.unpin();
                let found = self.scan.next_item()?;
                if found.is_none() && !self.scan.is_at_end() {
                    return Err(error);
                }
                return Ok(found);
            }
            if left.is_zero() || self.scan.is_at_end() {
                return Ok(None);
            }
        }
    }

    #[inline]
    fn is_behind(&self) -> bool {
        self.scan.cursor.position() < self.scan.cursor.visible()
    }

    /// Moves a reader that is behind to the next server's region. Only that region shows the
    /// removals since the restart, which apply to the records that the reader has yet to read.
    #[inline]
    fn follow_restart(&mut self) -> Result<()> {
        let cursor = &mut self.scan.cursor;
        let is_behind =
            cursor.position() < cursor.visible() || cursor.position() < cursor.refresh();
        // A reader that is stuck checks the server as it waits, with its timeout running.
        if !is_behind || self.is_stuck || self.scan.is_at_end() {
            return Ok(());
        }
        // A stopped region may have the only copy on this host of the last entries.
        let cursor = &self.scan.cursor;
        let is_stopped = |it: &ReaderRegionView| it.slot.state() == MemberSlotState::Stopped;
        if cursor.stored() < cursor.visible() && cursor.region().is_some_and(is_stopped) {
            return Ok(());
        }
        match self.monitor.check(false) {
            // The reader meets a failure again once it has read all that it can.
            Some(ServerChangeEvent::Failed { error, .. })
                if error.code() == ErrorCode::NoServer =>
            {
                Ok(())
            }
            None => Ok(()),
            change => self.apply_server_change(change),
        }
    }

    /// Moves the scan to the next server's region if there is one. Fails if no server will come, or
    /// if the log has lost entries that the reader has returned.
    fn check_server(&mut self) -> Result<()> {
        let change = self.monitor.check(true);
        self.apply_server_change(change)
    }

    fn apply_server_change(&mut self, change: Option<ServerChangeEvent>) -> Result<()> {
        match change {
            None => Ok(()),
            Some(ServerChangeEvent::Failed { error, .. }) => Err(error),
            Some(ServerChangeEvent::RegionReplaced {
                next,
                mut survivor,
                is_exact,
            }) => {
                if let Some(region) = &next {
                    self.monitor.switch_region(region);
                }
                if !is_exact {
                    survivor = survivor.min(self.scan.cursor.durable());
                }
                self.scan.switch_region(next.as_ref(), survivor)?;
                if next.is_some() {
                    self.check_streams()?;
                }
                Ok(())
            }
        }
    }

    /// Fails unless the streams' ids mean the same streams in the incarnation that is being read.
    fn check_streams(&self) -> Result<()> {
        if self.streams.handles.is_empty() {
            return Ok(());
        }
        self.streams.require_in(&self.history())
    }

    /// The incarnation that is being read, and what it has inherited.
    pub fn history(&self) -> InheritedEntriesByIncarnation {
        let known = &self.monitor.log().known_history;
        known.inherited_by(self.monitor.identity())
    }
}
