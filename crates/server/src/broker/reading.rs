//! A connection that reads. It is given more only once its socket has taken what it had, so TCP is its
//! flow control. While it is behind, a helper reads for it, since that may wait for the disk.

use std::task::Waker;
use std::time::Duration;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{BatchHeader, Counter, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::ReaderLease;
use embarcadero_storage::read::{
    ClientNameAccess, INITIAL_SYNC_WAIT, LogScan, ReadQuery, ScanItem, ScanItemBody,
};

use super::berth::Berth;
use super::budget::{BudgetPermit, ResourceBudget};
use super::connection::Next;
use super::hub::BrokerContext;
use super::{LARGE, outage};

/// About the most bytes that a reader is given at once.
const HELPING: usize = 128 << 10;

/// About the most entries that are looked through for that: by the broker's own thread, and by a helper.
const RATIONS: [u64; 2] = [1 << 13, 1 << 20];

/// How long a reader waits for the journal of a member that is behind, before it is sent to another broker.
const JOURNAL_PATIENCE: Duration = Duration::from_secs(2);

/// The shortest lease on a reliable reader's hold. It is many ticks long, however low `broker.timeout` is.
const MIN_LEASE: Duration = Duration::from_secs(1);

/// Why a helping has ended.
enum Pause {
    /// There is more, for a helper.
    Full,
    CaughtUp,
    /// The next batch has this many bytes, and the budget for large frames has no room for them.
    Starved(usize),
    Ended,
}

/// The part of a reader that a helper can borrow.
struct Feeder {
    walk: LogScan,
    is_placed: bool,
    /// For a large batch among what it was last given.
    grant: Option<BudgetPermit>,
}

enum Whereabouts {
    Here(Box<Feeder>),
    Away(BlockingTask<(Box<Feeder>, Vec<u8>, Result<Pause>)>),
    Gone,
}

pub struct Reading {
    feeder: Whereabouts,
    pause: Pause,
    /// The start is sought once this entry can be read, or at this time. The reader then has what was
    /// acknowledged as ordered just before it came.
    due: (u64, MonotonicTime),
    is_relaxed: bool,
    /// Ends a reliable reader's hold if the broker freezes.
    lease: Option<ReaderLease>,
    /// For the journal's file.
    _descriptor: BudgetPermit,
}

impl Feeder {
    fn position(&self) -> BrokerFrame<'static> {
        let ((restart, end), next_record) = (
            self.walk.resume_point(),
            self.walk.last_passed().map_or(0, |it| it.0 + 1),
        );
        BrokerFrame::Position {
            restart,
            end,
            rests_on: self.walk.depends_on(),
            next_record,
        }
    }

    fn fill(
        &mut self,
        out: &mut Vec<u8>,
        large: &ResourceBudget,
        may_block: bool,
    ) -> Result<Pause> {
        self.walk
            .set_budget(RATIONS[usize::from(may_block)], may_block);
        if !self.is_placed {
            if !self.walk.find_start()? {
                return Ok(Pause::CaughtUp);
            }
            self.is_placed = true;
            self.position().encode(out);
        }
        while out.len() < HELPING {
            let mut wanted = None;
            // The frame and the walk's own copy.
            let fits = |len| {
                wanted = Some(2 * len).filter(|_| len > LARGE);
                self.grant = wanted.and_then(|wanted| large.try_acquire(wanted));
                wanted.is_some() == self.grant.is_some()
            };
            match (self.walk.next_item_if(fits), wanted) {
                (Ok(Some(found)), _) => self.encode(found, out),
                (Ok(None), Some(wanted)) => return Ok(Pause::Starved(wanted)),
                (Ok(None), None) if self.walk.is_out_of_budget() => break,
                (Ok(None), None) if !self.walk.is_at_end() => return Ok(Pause::CaughtUp),
                (Ok(None), None) => {
                    for frame in [self.position(), BrokerFrame::End {}].into_iter() {
                        frame.encode(out);
                    }
                    return Ok(Pause::Ended);
                }
                (Err(error), _) if error.code() == ErrorCode::Corrupt => {
                    BrokerFrame::Skipped {
                        json: TrailingBytes(&error.to_json()),
                    }
                    .encode(out);
                    self.position().encode(out);
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(Pause::Full)
    }

    fn encode(
        &self,
        ScanItem {
            global_seq: entry,
            time,
            body: what,
        }: ScanItem,
        out: &mut Vec<u8>,
    ) {
        match what {
            ScanItemBody::Batch {
                batch,
                first,
                position,
                skip,
            } => BrokerFrame::Records {
                entry,
                time,
                first,
                session: batch.session(),
                client_seq: batch.client_seq(),
                skip: skip as u32,
                flags: batch.flags() & (BatchHeader::CHECKPOINT | BatchHeader::CONDITION_FLAGS),
                position,
                crc: batch.payload().crc,
                stream: self.walk.stream_name(&batch),
                payload: TrailingBytes(self.walk.cursor.payload()),
            },
            ScanItemBody::Event(session, kind) => {
                let ((kind, first, last), client) = (
                    kind.encode(),
                    self.walk.client_name(session).unwrap_or_default(),
                );
                BrokerFrame::Event {
                    entry,
                    time,
                    session,
                    kind,
                    first,
                    last,
                    client,
                }
            }
        }
        .encode(out);
    }
}

impl Reading {
    pub fn begin(
        query: ReadQuery,
        actor: &str,
        berth: &Berth,
        commons: &BrokerContext,
    ) -> Result<Self> {
        let descriptor = commons.spare_descriptor()?;
        let mut walk = LogScan::in_region(&commons.log, &berth.region, query, actor.into())?;
        walk.journal_timeout = JOURNAL_PATIENCE;
        // A follower has no sequencer to count its streams.
        let may_have_streams =
            berth.policy.is_follower || berth.seat.total_counters()[Counter::Streams] > 0;
        walk.name_access = if may_have_streams {
            ClientNameAccess::Own
        } else {
            ClientNameAccess::UntilStreams
        };
        let lease = walk.lease(MIN_LEASE.max(commons.limits.timeout.saturating_mul(2)));
        let feeder = Feeder {
            walk,
            is_placed: false,
            grant: None,
        };
        Ok(Self {
            feeder: Whereabouts::Here(Box::new(feeder)),
            pause: Pause::Full,
            due: (berth.seat.committed(), commons.now + INITIAL_SYNC_WAIT),
            is_relaxed: false,
            lease,
            _descriptor: descriptor,
        })
    }

    pub fn is_over(&self) -> bool {
        matches!(self.feeder, Whereabouts::Gone)
    }

    /// Keeps a reliable reader's hold in force. Fails if the hold has ended, so that the reader connects again
    /// and gets a new one.
    pub fn renew_lease(&mut self) -> Result<()> {
        if self.is_over() || self.lease.as_mut().is_none_or(ReaderLease::renew) {
            return Ok(());
        }
        Err(outage(
            "the reader's hold has ended while the broker was frozen",
        ))
    }

    pub fn holds_grant(&self) -> bool {
        matches!(&self.feeder, Whereabouts::Here(feeder) if feeder.grant.is_some())
    }

    pub fn relax(&mut self, is_relaxed: bool) {
        self.is_relaxed = is_relaxed;
        if let Whereabouts::Here(feeder) = &mut self.feeder {
            feeder.walk.set_relaxed(is_relaxed);
        }
    }

    /// Where it has got to, if that can be told now.
    pub fn position(&self) -> Option<BrokerFrame<'static>> {
        let Whereabouts::Here(feeder) = &self.feeder else {
            return None;
        };
        feeder.is_placed.then(|| feeder.position())
    }

    /// Gives the channel its next helping, if it has taken the last.
    pub fn serve(
        &mut self,
        channel: &mut FramedSocket,
        commons: &BrokerContext,
        waker: &Waker,
    ) -> Result<Next> {
        if let Whereabouts::Away(task) = &mut self.feeder {
            let Some((feeder, mut frames, pause)) = task.try_take(waker) else {
                return Ok(Next::Event);
            };
            match channel.unsent_bytes() {
                0 => std::mem::swap(channel.write_buffer(), &mut frames),
                _ => channel.write_buffer().append(&mut frames),
            }
            self.feeder = Whereabouts::Here(feeder);
            // The log may have moved since the helper looked, and that news has gone by.
            return self.paused(pause?).map(|next| {
                if next == Next::Log && self.position().is_some() {
                    Next::Again
                } else {
                    next
                }
            });
        }
        let Whereabouts::Here(feeder) = &mut self.feeder else {
            return Ok(Next::Event);
        };
        if channel.unsent_bytes() > 0 {
            // By the time there is room, the next entry may be only in the journal.
            self.pause = Pause::Full;
            return Ok(Next::Room);
        }
        feeder.grant = None;
        if !feeder.is_placed
            && feeder.walk.cursor.refresh() < self.due.0
            && commons.now < self.due.1
        {
            return Ok(Next::Log);
        }
        match self.pause {
            Pause::Starved(wanted) if !commons.outbound.has_room(wanted) => Ok(Next::Memory),
            Pause::CaughtUp if feeder.is_placed => {
                let pause = feeder.fill(channel.write_buffer(), &commons.outbound, false)?;
                self.paused(pause)
            }
            _ => {
                let Whereabouts::Here(mut feeder) =
                    std::mem::replace(&mut self.feeder, Whereabouts::Gone)
                else {
                    unreachable!()
                };
                let large = commons.outbound.clone();
                let mut frames = std::mem::take(channel.write_buffer());
                self.feeder = Whereabouts::Away(commons.reads.run(move || {
                    let pause = feeder.fill(&mut frames, &large, true);
                    (feeder, frames, pause)
                }));
                self.serve(channel, commons, waker)
            }
        }
    }

    fn paused(&mut self, pause: Pause) -> Result<Next> {
        if let Whereabouts::Here(feeder) = &mut self.feeder {
            feeder.walk.cursor.release_buffers(LARGE);
            if self.is_relaxed {
                feeder.walk.set_relaxed(true);
            }
        }
        self.pause = pause;
        Ok(match self.pause {
            Pause::Full => Next::Room,
            Pause::CaughtUp => Next::Log,
            Pause::Starved(_) => Next::Memory,
            Pause::Ended => {
                self.feeder = Whereabouts::Gone;
                Next::Event
            }
        })
    }
}
