//! A reader's source on the log's own host: it waits, around a [`Walk`] that does not.

use std::time::{Duration, Instant};

use embarcadero_io::{CHECK_EVERY, Idler};
use embarcadero_protocol::records::Lines;
use embarcadero_protocol::{Error, ErrorCode, Policy, Result, StreamSeq};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Journal;
use embarcadero_storage::local::watch::{News, Outage, Watch};
use embarcadero_storage::local::{Local, no_server};
use embarcadero_storage::read::SYNC_PATIENCE;
use embarcadero_storage::read::feed::{Feed, Live};
use embarcadero_storage::read::offline::StoredLog;
use embarcadero_storage::read::{Found, Query, Walk};

use super::view::view;
use super::{Cursor, Item, Source};
use crate::streams::Address;

pub struct Nearby {
    walk: Walk,
    idler: Idler,
    watch: Watch,
    stream: Option<Address>,
}

impl Nearby {
    /// With `needs_journal`, it refuses a log that has none.
    pub fn new(
        log: &Local,
        query: Query,
        stream: Option<Address>,
        needs_journal: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let log = &log.within(timeout);
        let mut nearby = match log.locate()? {
            Some(region) => Self::in_region(log, &region, query, needs_journal, timeout),
            None => Self::at_rest(log, query, timeout),
        }?;
        nearby.walk.patience = timeout;
        nearby.stream = stream;
        nearby.check_stream()?;
        Ok(nearby)
    }

    /// Fails unless the stream's number means the same stream in the incarnation that is being read.
    fn check_stream(&self) -> Result<()> {
        let Some(stream) = &self.stream else {
            return Ok(());
        };
        stream.require_in(&self.watch.log().lineage.ancestry_of(self.watch.identity()))
    }

    fn at_rest(log: &Local, query: Query, timeout: Duration) -> Result<Self> {
        let journal = Journal::open(&log.disk)?.ok_or_else(|| no_server(log.disk.location()))?;
        let StoredLog {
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
        let mut feed = Feed::new(Some(log.disk.clone()), durable.unwrap_or(0), query.durable);
        if !query.durable {
            feed.extend_to(end);
        }
        let walk = Walk::new(feed, log, identity, query, embarcadero_io::actor());
        Ok(Self {
            walk,
            idler: Idler::new(false),
            watch: Watch::without_region(log, identity, timeout),
            stream: None,
        })
    }

    fn in_region(
        log: &Local,
        region: &Region,
        mut query: Query,
        needs_journal: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let Policy {
            journal, spin_only, ..
        } = region.policy();
        if needs_journal && !journal {
            return Err(super::nothing_durable());
        }
        // With no server and none to come, nothing moves, and there is nobody to ask.
        query.reliable &= journal || Outage::require_none(region).is_ok();
        let watch = Watch::new(log, region, timeout);
        Ok(Self {
            walk: Walk::in_region(log, region, query, embarcadero_io::actor())?,
            idler: Idler::new(spin_only),
            watch,
            stream: None,
        })
    }

    /// Follows the log to its next server, or says why there will be none.
    fn check_health(&mut self) -> Result<()> {
        match self.watch.check(true) {
            None => Ok(()),
            Some(News::Moved {
                next,
                survivor,
                is_exact,
            }) => {
                next.iter().for_each(|region| self.watch.follow(region));
                let certain = if is_exact {
                    survivor
                } else {
                    survivor.min(self.walk.feed.durable())
                };
                self.walk.switch(next.as_ref(), certain)?;
                if next.is_some() {
                    self.check_stream()
                } else {
                    Ok(())
                }
            }
            Some(News::Failed { error, .. }) => Err(error),
        }
    }

    fn wait(&mut self, timeout: Duration) -> Result<Option<Found>> {
        let since = Instant::now();
        loop {
            let left = timeout.saturating_sub(since.elapsed()).min(CHECK_EVERY);
            let Self {
                idler, walk, watch, ..
            } = self;
            if !left.is_zero()
                && let Some(found) = watch.vigil().wait(idler, left, || walk.find().transpose())
            {
                return found.map(Some);
            }
            match self.check_health() {
                // What the server committed before it went is still there to be read.
                Err(error) if error.code() == ErrorCode::NoServer => {
                    self.walk.unpin();
                    let found = self.walk.find()?;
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

impl Source for Nearby {
    fn join_into(&mut self, lines: Lines) {
        self.walk.lines = Some(lines);
    }

    fn begin(&mut self) -> Result<()> {
        self.walk.place().map(drop)
    }

    fn await_place(&mut self) -> Result<()> {
        // So that it has what was acknowledged as ordered just before it was opened.
        let ordered = self
            .walk
            .feed
            .live()
            .map_or(0, |Live { seat, .. }| seat.committed());
        let since = Instant::now();
        loop {
            let Self {
                idler, walk, watch, ..
            } = self;
            let is_impatient = since.elapsed() > SYNC_PATIENCE || !watch.is_served();
            let placed = || match is_impatient || walk.feed.refresh() >= ordered {
                true => walk.place().map(|placed| placed.then_some(())).transpose(),
                false => None,
            };
            if let Some(placed) = watch.vigil().wait(idler, CHECK_EVERY, placed) {
                return placed;
            }
            self.check_health()?;
        }
    }

    #[inline]
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let found = match self.walk.find() {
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
        self.walk.passed()
    }

    fn save_cursor(&mut self, cursor: &Cursor, position: StreamSeq) -> Result<Result<()>> {
        let mut retries = 2;
        loop {
            let call = cursor.moving(position, self.watch.identity().incarnation);
            self.walk.relax(true);
            let reply = self.watch.log().call(&call);
            self.walk.relax(false);
            match reply {
                Err(error)
                    if error.code() == ErrorCode::NoServer
                        && (!self.watch.is_served() || retries > 0) =>
                {
                    // One that has just died may have a successor already.
                    retries = u32::saturating_sub(retries, self.watch.is_served().into());
                    std::thread::sleep(CHECK_EVERY);
                    self.check_health()?;
                }
                reply => return Ok(reply.map(drop)),
            }
        }
    }
}
