//! The source of a reader on the log's own host. A [`LogScan`] finds the items and never waits.
//! This file adds the waiting, follows the log through restarts, and builds each [`Item`].

use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy, process_actor};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{BatchPayload, Error, ErrorCode, Result, StreamSeq};
use embarcadero_shm::Region;
use embarcadero_storage::journal::{BackgroundReadOptions, ReadOnlyJournal};
use embarcadero_storage::local_log::offline::OfflineLog;
use embarcadero_storage::local_log::outage::ServerOutage;
use embarcadero_storage::local_log::server_monitor::{ServerChangeEvent, ServerLivenessWatcher};
use embarcadero_storage::local_log::{LocalLog, no_server};
use embarcadero_storage::read::log_cursor::LogCursor;
use embarcadero_storage::read::{INITIAL_SYNC_WAIT, LogScan, ScanItem, ScanItemBody};

use super::item::{Delivery, Event, Item};
use super::{NamedCursor, ReaderSource, ReaderSourceOptions, SaveCursorError, is_fatal};
use crate::streams::VersionedStreamId;

/// How often saving a cursor is retried while the region has a server that does not answer.
const SAVE_RETRIES: u32 = 2;

/// Gives a reader its items from the region and the journal on this host.
pub struct LocalReaderSource {
    scan: LogScan,
    idle: IdleStrategy,
    monitor: ServerLivenessWatcher,
    stream: Option<VersionedStreamId>,
}

impl ReaderSource for LocalReaderSource {
    #[inline]
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let found = match self.scan.next_item() {
            Ok(None) if !self.scan.is_at_end() => self.wait_for_item(timeout),
            found => found,
        };
        match found {
            Ok(Some(item)) => Ok(Some(self.to_item(item))),
            Ok(None) => Ok(None),
            Err(error) => {
                if is_fatal(&error) {
                    self.scan.unpin();
                }
                Err(error)
            }
        }
    }

    fn look_for_start(&mut self) -> Result<()> {
        self.scan.find_start()?;
        Ok(())
    }

    fn wait_for_start(&mut self) -> Result<()> {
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

    fn is_at_end(&self) -> bool {
        self.scan.is_at_end()
    }

    fn last_passed(&self) -> Option<StreamSeq> {
        self.scan.last_passed()
    }

    fn save_cursor(
        &mut self,
        cursor: &NamedCursor,
        position: StreamSeq,
    ) -> Result<(), SaveCursorError> {
        let mut retries_left = SAVE_RETRIES;
        loop {
            let call = cursor.move_call(position, self.monitor.identity().incarnation);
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
}

impl LocalReaderSource {
    pub fn new(log: &LocalLog, options: ReaderSourceOptions) -> Result<Self> {
        let log = log.with_timeout(options.timeout);
        let mut source = match log.find_region()? {
            Some(region) => Self::in_region(&log, &region, &options)?,
            None => Self::without_region(&log, &options)?,
        };
        source.scan.journal_timeout = options.timeout;
        source.scan.reads_in_place = options.in_place;
        if IdleStrategy::has_other_core() {
            let line_end = options.lines.as_ref().map(DelimitedRecords::end);
            source.scan.cursor.background_read = Some(BackgroundReadOptions { line_end });
        }
        source.scan.lines = options.lines;
        source.check_stream()?;
        Ok(source)
    }

    fn in_region(log: &LocalLog, region: &Region, options: &ReaderSourceOptions) -> Result<Self> {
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
            scan: LogScan::in_region(log, region, query, process_actor())?,
            idle: IdleStrategy::new(policy.spin_only),
            stream: options.stream,
        })
    }

    /// Returns a source that reads the journal of a log whose server is not running.
    fn without_region(log: &LocalLog, options: &ReaderSourceOptions) -> Result<Self> {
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
        if !query.durable {
            cursor.extend_to(offline.end);
        }
        Ok(Self {
            scan: LogScan::new(cursor, log, offline.identity, query, process_actor()),
            idle: IdleStrategy::new(false),
            monitor: ServerLivenessWatcher::without_region(log, offline.identity, options.timeout),
            stream: options.stream,
        })
    }

    /// Builds the item that the program gets. The item borrows its bytes from the scan.
    #[inline]
    fn to_item(&self, item: ScanItem) -> Item<'_> {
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
                    key: payload.key,
                    lines: self.scan.lines.as_ref().filter(|_| skip == 0),
                })
            }
            ScanItemBody::Event(session, kind) => Item::Event(Event {
                global_seq,
                session,
                client: self.scan.client_name(session),
                time,
                kind,
            }),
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

    /// Moves the scan to the next server's region if there is one. Fails if no server will come, or
    /// if the log has lost entries that the reader has returned.
    fn check_server(&mut self) -> Result<()> {
        match self.monitor.check(true) {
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
                    self.check_stream()?;
                }
                Ok(())
            }
        }
    }

    /// Fails unless the stream's id means the same stream in the incarnation that is being read.
    fn check_stream(&self) -> Result<()> {
        let Some(stream) = &self.stream else {
            return Ok(());
        };
        let history = &self.monitor.log().known_history;
        stream.require_in(&history.inherited_by(self.monitor.identity()))
    }
}
