//! A connection that copies the log as it is stored, for a member that is behind or a follower. A helper
//! reads for it, and TCP is its flow control.

use std::task::Waker;

use embarcadero_io::BlockingTask;
use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{
    Entry, Error, ErrorCode, LogTime, MetadataRecord, Result, StreamChangeKind, crc32c,
};
use embarcadero_storage::journal::TimelineIndex;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::read::log_cursor::{LogCursor, LogCursorError};
use embarcadero_storage::replication::{SnapshotChunk, SnapshotSender};

use super::berth::Berth;
use super::budget::BudgetPermit;
use super::connection::Next;
use super::gate::{not_public, require_public};
use super::hub::BrokerContext;
use super::outage;

/// About the most bytes in a frame, and that a connection is given at once.
pub const FRAME: usize = 128 << 10;
const HELPING: usize = 1 << 20;

/// What is asked for.
#[derive(Clone, Copy)]
pub struct Order {
    /// The last entry that the peer has, its timestamp, and the incarnation that wrote it. That is
    /// zero if the peer does not know it.
    pub after: u64,
    pub time: LogTime,
    pub incarnation: u64,
    pub durable: bool,
    /// Whether it would start over from a snapshot, if retention has removed what it lacks.
    pub may_seed: bool,
    /// The peer is anonymous, so the copy must end before the first token or private stream.
    pub is_public_only: bool,
}

enum Stage {
    Checking,
    Entries,
    Seeding(Box<SnapshotSender>),
    Done,
}

/// The part that a helper can borrow.
struct Copier {
    order: Order,
    log: LocalLog,
    feed: LogCursor,
    stage: Stage,
}

/// A copier with a helper, which gives it back with the frames that it has made.
type Errand = BlockingTask<(Box<Copier>, Result<Vec<u8>>)>;

pub struct Copying {
    here: Option<Box<Copier>>,
    away: Option<Errand>,
    _descriptor: BudgetPermit,
}

fn diverged(after: u64, why: &str) -> Error {
    Error::new(
        ErrorCode::Rewound,
        format!("the copy ends with entry {after}, {why}"),
    )
}

/// Whether a log is still without tokens and private streams after the entry that a feed has just loaded.
fn is_public(entry: &Entry, feed: &LogCursor) -> bool {
    match entry {
        Entry::StreamChanged(change) => change.kind == StreamChangeKind::CreatePublic,
        Entry::Metadata { .. } => {
            MetadataRecord::decode(feed.payload()).is_some_and(|it| !it.concerns_token())
        }
        Entry::Hole { .. } => false,
        _ => true,
    }
}

impl Copier {
    fn has_more(&mut self) -> bool {
        match self.stage {
            Stage::Checking => self.feed.refresh() >= self.order.after,
            Stage::Entries => self.feed.refresh() > self.feed.position(),
            Stage::Seeding(_) => true,
            Stage::Done => false,
        }
    }

    fn fill(&mut self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        while out.len() < HELPING && self.has_more() {
            let filled = match &mut self.stage {
                Stage::Checking => self.check(),
                Stage::Seeding(seed) => {
                    match seed.next_chunk()? {
                        SnapshotChunk::File {
                            name,
                            offset,
                            bytes,
                        } => BrokerFrame::File {
                            name,
                            offset,
                            crc: crc32c(bytes),
                            bytes: TrailingBytes(bytes),
                        }
                        .encode(&mut out),
                        SnapshotChunk::End {
                            first_segment,
                            has_streams,
                        } => {
                            BrokerFrame::Seeded {
                                first: first_segment,
                                has_streams,
                            }
                            .encode(&mut out);
                            self.stage = Stage::Done;
                        }
                    }
                    continue;
                }
                Stage::Entries | Stage::Done => self.add_entries(&mut out),
            };
            match filled {
                Err(error) if error.code() == ErrorCode::Trimmed && self.order.may_seed => {
                    let seed = SnapshotSender::new(self.feed.journal()?, self.feed.stored())?
                        .ok_or_else(|| {
                            outage("it has no snapshot to start a copy from just now")
                        })?;
                    self.require_rights()?;
                    self.stage = Stage::Seeding(Box::new(seed));
                }
                // What it has got goes first, and the error comes again.
                Err(_) if !out.is_empty() => break,
                filled => filled?,
            }
        }
        Ok(out)
    }

    /// Refuses a copy that is not the start of this log.
    ///
    /// Only one incarnation writes a given history's entry, and its number is random. So two journals whose entry
    /// `after` is by the same incarnation agree up to there, even if retention has removed that entry.
    fn check(&mut self) -> Result<()> {
        self.require_rights()?;
        let Order {
            after,
            time,
            incarnation,
            ..
        } = self.order;
        if after > 0 {
            let another = || diverged(after, "and the log has another in its place");
            let incarnations = Some(incarnation)
                .filter(|&it| it != 0)
                .zip(self.incarnation_of(after)?);
            if incarnations.is_some_and(|(theirs, ours)| theirs != ours) {
                return Err(another());
            }
            // The entry itself shows a hole, and is all there is to compare if an incarnation is no longer known.
            self.feed.go_to(after - 1);
            match self.next() {
                Ok((_, its)) if its == time && self.feed.position() == after => {}
                Ok(_) => return Err(another()),
                Err(error) if error.code() == ErrorCode::Trimmed && incarnations.is_some() => {
                    self.feed.go_to(after)
                }
                Err(error) => return Err(error),
            }
        }
        self.stage = Stage::Entries;
        Ok(())
    }

    /// The timeline's file covers only what the journal has.
    fn incarnation_of(&self, entry: u64) -> Result<Option<u64>> {
        let not_yet = || outage(format!("its journal lacks entry {entry} so far"));
        if self.feed.stored() < entry {
            return Err(not_yet());
        }
        Ok(TimelineIndex::read(&*self.log.disk)?
            .ok_or_else(not_yet)?
            .incarnation_of(entry))
    }

    /// Asks the server whether the peer may have the entries that are durable by now, and a
    /// snapshot of them. Later entries are checked one by one.
    fn require_rights(&self) -> Result<()> {
        if self.order.is_public_only {
            require_public(&self.log, "copying it")
        } else {
            Ok(())
        }
    }

    /// The next entry, which exists. Its payload is then in the feed.
    fn next(&mut self) -> Result<(Entry, LogTime)> {
        loop {
            let position = self.feed.position();
            let loaded = self.feed.advance().and_then(|next| {
                let payload = next.and_then(|(entry, time)| Entry::payload(&entry.encode(time)));
                payload
                    .map_or(Ok(()), |(lane, place)| self.feed.load_payload(lane, place))
                    .map(|()| next)
            });
            match loaded {
                Ok(Some((entry, _)))
                    if self.order.is_public_only && !is_public(&entry, &self.feed) =>
                {
                    self.feed.go_to(position);
                    return Err(not_public("copying it"));
                }
                Ok(Some(next)) => return Ok(next),
                Ok(None) => {
                    return Err(outage(format!("its journal lacks entry {}", position + 1)));
                }
                Err(LogCursorError::Journal(error)) => {
                    self.feed.go_to(position);
                    return Err(error);
                }
                Err(LogCursorError::Lapped | LogCursorError::BadChecksum) => {
                    self.feed.fall_back_to_journal(position)
                }
            }
        }
    }

    fn add_entries(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let after = self.feed.position();
        let mut bytes = Vec::new();
        let mut payloads = Vec::new();
        let mut count = 0;
        while bytes.len() + payloads.len() < FRAME && self.feed.position() < self.feed.visible() {
            let words = match self.next() {
                Ok((entry, time)) => entry.encode(time),
                Err(_) if count > 0 => break,
                Err(error) => return Err(error),
            };
            bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
            if Entry::payload(&words).is_some() {
                payloads.extend_from_slice(self.feed.payload());
            }
            count += 1;
        }
        let crc = crc32c(&bytes);
        bytes.append(&mut payloads);
        BrokerFrame::Entries {
            after,
            count,
            crc,
            bytes: TrailingBytes(&bytes),
        }
        .encode(out);
        Ok(())
    }
}

impl Copying {
    pub fn begin(order: Order, berth: &Berth, commons: &BrokerContext) -> Result<Self> {
        let committed = berth.region.active_slot().committed();
        if !berth.policy.has_journal {
            return Err(embarcadero_protocol::admin::no_journal(
                "it cannot be copied",
            ));
        } else if order.after > committed && (berth.policy.is_follower || !order.durable) {
            return Err(outage(format!(
                "it has only the entries up to {committed} so far"
            )));
        } else if order.after > committed {
            return Err(diverged(
                order.after,
                &format!("and the log with entry {committed}"),
            ));
        }
        let mut feed = LogCursor::new(Some(commons.log.disk.clone()), 0, order.durable);
        feed.switch_region(Some(&berth.region), u64::MAX);
        let here = Some(Box::new(Copier {
            order,
            log: commons.log.clone(),
            feed,
            stage: Stage::Checking,
        }));
        Ok(Self {
            here,
            away: None,
            _descriptor: commons.spare_descriptor()?,
        })
    }

    /// Gives the channel its next helping, if it has taken the last.
    pub fn serve(
        &mut self,
        channel: &mut FramedSocket,
        commons: &BrokerContext,
        waker: &Waker,
    ) -> Result<Next> {
        if let Some(task) = &mut self.away {
            let Some((copier, frames)) = task.try_take(waker) else {
                return Ok(Next::Event);
            };
            self.here = Some(copier);
            self.away = None;
            channel.write_buffer().append(&mut frames?);
        }
        if channel.unsent_bytes() > 0 {
            return Ok(Next::Room);
        }
        let Some(mut copier) = self.here.take_if(|it| it.has_more()) else {
            return Ok(Next::Log);
        };
        self.away = Some(commons.reads.run(move || {
            let frames = copier.fill();
            (copier, frames)
        }));
        Ok(Next::Again)
    }
}
