//! A reader's source on the log's own host: it waits, around a [`LogScan`] that does not.

use std::time::{Duration, Instant};

use embarcadero_io::{HEALTH_CHECK_INTERVAL, IdleStrategy};
use embarcadero_protocol::records::DelimitedRecords;
use embarcadero_protocol::{ClientPolicy, Error, ErrorCode, Result, StreamSeq};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Journal;
use embarcadero_storage::local_log::server_monitor::{ServerEvent, ServerMonitor, ServerOutage};
use embarcadero_storage::local_log::{LocalLog, no_server};
use embarcadero_storage::read::INITIAL_SYNC_WAIT;
use embarcadero_storage::read::log_cursor::{LogCursor, RegionView};
use embarcadero_storage::read::offline::OfflineLog;
use embarcadero_storage::read::{LogScan, ReadQuery, ScanItem};

use super::view::view;
use super::{Item, NamedCursor, ReaderSource};
use crate::streams::StreamAddress;

pub struct LocalSource {
    walk: LogScan,
    idler: IdleStrategy,
    watch: ServerMonitor,
    stream: Option<StreamAddress>,
}

impl LocalSource {
    /// With `needs_journal`, it refuses a log that has none.
    pub fn new(
        log: &LocalLog,
        query: ReadQuery,
        stream: Option<StreamAddress>,
        needs_journal: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let log = &log.with_timeout(timeout);
        let mut nearby = match log.find_region()? {
            Some(region) => Self::in_region(log, &region, query, needs_journal, timeout),
            None => Self::at_rest(log, query, timeout),
        }?;
        nearby.walk.journal_timeout = timeout;
        nearby.stream = stream;
        nearby.check_stream()?;
        Ok(nearby)
    }

    /// Fails unless the stream's number means the same stream in the incarnation that is being read.
    fn check_stream(&self) -> Result<()> {
        let Some(stream) = &self.stream else {
            return Ok(());
        };
        stream.require_in(
            &self
                .watch
                .log()
                .known_history
                .inherited_by(self.watch.identity()),
        )
    }

    fn at_rest(log: &LocalLog, query: ReadQuery, timeout: Duration) -> Result<Self> {
        let journal = Journal::open(&log.disk)?.ok_or_else(|| no_server(log.disk.location()))?;
        let OfflineLog {
            identity,
            end,
            durable,
        } = log.at_rest(&journal)?;
        if query.durable && durable.is_none() {
            let why = "this member's journal is of an earlier release, and does not say which entries were durable";
            return Err(
                Error::invalid(why).with_help("start the committee, or read at the level ordered")
            );
        }
        let mut feed = LogCursor::new(Some(log.disk.clone()), durable.unwrap_or(0), query.durable);
        if !query.durable {
            feed.extend_to(end);
        }
        let walk = LogScan::new(feed, log, identity, query, embarcadero_io::process_actor());
        Ok(Self {
            walk,
            idler: IdleStrategy::new(false),
            watch: ServerMonitor::without_region(log, identity, timeout),
            stream: None,
        })
    }

    fn in_region(
        log: &LocalLog,
        region: &Region,
        mut query: ReadQuery,
        needs_journal: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let ClientPolicy {
            has_journal: journal,
            spin_only,
            ..
        } = region.policy();
        if needs_journal && !journal {
            return Err(super::nothing_durable());
        }
        // With no server and none to come, nothing moves, and there is nobody to ask.
        query.reliable &= journal || ServerOutage::require_none(region).is_ok();
        let watch = ServerMonitor::new(log, region, timeout);
        Ok(Self {
            walk: LogScan::in_region(log, region, query, embarcadero_io::process_actor())?,
            idler: IdleStrategy::new(spin_only),
            watch,
            stream: None,
        })
    }

    /// Follows the log to its next server, or says why there will be none.
    fn check_health(&mut self) -> Result<()> {
        match self.watch.check(true) {
            None => Ok(()),
            Some(ServerEvent::RegionReplaced {
                next,
                survivor,
                is_exact,
            }) => {
                for region in next.iter() {
                    self.watch.switch_region(region);
                }
                let certain = if is_exact {
                    survivor
                } else {
                    survivor.min(self.walk.cursor.durable())
                };
                self.walk.switch_region(next.as_ref(), certain)?;
                if next.is_some() {
                    self.check_stream()
                } else {
                    Ok(())
                }
            }
            Some(ServerEvent::Failed { error, .. }) => Err(error),
        }
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<ScanItem>> {
        let since = Instant::now();
        loop {
            let left = timeout
                .saturating_sub(since.elapsed())
                .min(HEALTH_CHECK_INTERVAL);
            let Self {
                idler, walk, watch, ..
            } = self;
            if !left.is_zero()
                && let Some(found) = watch
                    .wait_handle()
                    .wait(idler, left, || walk.next_item().transpose())
            {
                return found.map(Some);
            }
            match self.check_health() {
                // What the server committed before it went is still there to be read.
                Err(error) if error.code() == ErrorCode::NoServer => {
                    self.walk.unpin();
                    let found = self.walk.next_item()?;
                    return if found.is_some() || self.walk.is_at_end() {
                        Ok(found)
                    } else {
                        Err(error)
                    };
                }
                checked => checked?,
            }
            if left.is_zero() || self.walk.is_at_end() {
                return Ok(None);
            }
        }
    }
}

impl ReaderSource for LocalSource {
    fn join_into(&mut self, lines: DelimitedRecords) {
        self.walk.lines = Some(lines);
    }

    fn begin(&mut self) -> Result<()> {
        self.walk.place().map(drop)
    }

    fn await_place(&mut self) -> Result<()> {
        // So that it has what was acknowledged as ordered just before it was opened.
        let ordered = self
            .walk
            .cursor
            .region()
            .map_or(0, |RegionView { seat, .. }| seat.committed());
        let since = Instant::now();
        loop {
            let Self {
                idler, walk, watch, ..
            } = self;
            let is_impatient = since.elapsed() > INITIAL_SYNC_WAIT || !watch.is_served();
            let placed = || {
                if is_impatient || walk.cursor.refresh() >= ordered {
                    walk.place().map(|placed| placed.then_some(())).transpose()
                } else {
                    None
                }
            };
            if let Some(placed) = watch
                .wait_handle()
                .wait(idler, HEALTH_CHECK_INTERVAL, placed)
            {
                return placed;
            }
            self.check_health()?;
        }
    }

    #[inline]
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let found = match self.walk.next_item() {
            Ok(None) if !self.walk.is_at_end() => self.wait(timeout),
            found => found,
        };
        if found
            .as_ref()
            .is_err_and(|error| error.code() != ErrorCode::Corrupt)
        {
            self.walk.unpin();
        }
        Ok(found?.map(|found| view(&self.walk, found)))
    }

    fn is_at_end(&self) -> bool {
        self.walk.is_at_end()
    }

    fn passed(&self) -> Option<StreamSeq> {
        self.walk.last_passed()
    }

    fn save_cursor(&mut self, cursor: &NamedCursor, position: StreamSeq) -> Result<Result<()>> {
        let mut retries = 2;
        loop {
            let call = cursor.moving(position, self.watch.identity().incarnation);
            self.walk.set_relaxed(true);
            let reply = self.watch.log().call(&call);
            self.walk.set_relaxed(false);
            match reply {
                Err(error)
                    if error.code() == ErrorCode::NoServer
                        && (!self.watch.is_served() || retries > 0) =>
                {
                    // One that has just died may have a successor already.
                    retries = u32::saturating_sub(retries, self.watch.is_served().into());
                    std::thread::sleep(HEALTH_CHECK_INTERVAL);
                    self.check_health()?;
                }
                reply => return Ok(reply.map(drop)),
            }
        }
    }
}
