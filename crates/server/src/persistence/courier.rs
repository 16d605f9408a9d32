//! The courier fetches entries from another journal, through a broker. It never blocks.

use std::sync::Arc;
use std::time::Duration;

use embarcadero_client::remote::{Change, Fleet, Remote, Spread};
use embarcadero_io::net::Vigil;
use embarcadero_protocol::wire::{FromBroker, Rest, ToBroker};
use embarcadero_protocol::{Entry, Error, ErrorCode, Identity, Result, Tick, Words, crc32c};
use embarcadero_storage::journal::{Disk, Point};

use super::{SourcePolicy, graft};
use crate::{is_start_over, start_over};

/// How long it pauses after a failure that may pass.
const RETRY: Duration = Duration::from_millis(200);
/// It says that no broker serves it after this long, and then at most this often.
const COMPLAIN: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));

/// Entries, and their payloads end to end.
type Parcel<'a> = (Vec<Words>, &'a [u8]);

pub struct Courier {
    remote: Remote,
    identity: Identity,
    disk: Arc<dyn Disk>,
    /// A member takes all that is ordered, gives up a journal that retention has overtaken, and never gives up.
    is_member: bool,
    /// Whether it has said that it would start over from a snapshot.
    may_seed: bool,
    fleet: Option<Fleet>,
    /// A follower's, while it serves.
    source_policy: Option<SourcePolicy>,
    resumes_at: Tick,
    complains_at: Option<Tick>,
}

/// Checks all that the journal and its readers will rely on, in entries that are to follow `end`.
fn unpack(mut end: Point, count: u32, crc: u32, bytes: &[u8]) -> Option<Parcel<'_>> {
    let (table, payloads) = bytes.split_at_checked(count as usize * size_of::<Words>())?;
    let words = |bytes: &[u8]| std::array::from_fn(|i| u64::from_le_bytes(bytes.as_chunks().0[i]));
    let (entries, mut rest): (Vec<Words>, _) = (
        table.chunks(size_of::<Words>()).map(words).collect(),
        payloads,
    );
    let is_sound = |entry: &Words| {
        let Some(next) = end.checked_after(entry) else {
            return false;
        };
        end = next;
        Entry::decode(*entry).is_some()
            && Entry::payload(entry).is_none_or(|(_, payload)| {
                rest.split_off(..payload.len as usize)
                    .is_some_and(|bytes| payload.matches(bytes))
            })
    };
    (crc32c(table) == crc && entries.iter().all(is_sound)).then_some((entries, payloads))
}

fn garbled() -> Error {
    Error::new(
        ErrorCode::Corrupt,
        "what it has sent is damaged, or is not what was asked for",
    )
}

impl Courier {
    pub fn new(remote: Remote, identity: Identity, disk: Arc<dyn Disk>, is_member: bool) -> Self {
        let (may_seed, fleet, resumes_at, complains_at) = Default::default();
        Self {
            remote,
            identity,
            disk,
            is_member,
            may_seed,
            fleet,
            source_policy: None,
            resumes_at,
            complains_at,
        }
    }

    /// Has it ask for a new start whenever the follower's need for tokens changes.
    pub fn watching(self, source_policy: SourcePolicy) -> Self {
        Self {
            source_policy: Some(source_policy),
            ..self
        }
    }

    /// What to wait on, while it is at work.
    pub fn vigil(&self) -> Option<Vigil> {
        self.fleet.as_ref().map(Fleet::vigil)
    }

    /// Whether it is a follower's, and reaches no broker.
    pub fn is_cut_off(&self) -> bool {
        !self.is_member && self.fleet.as_ref().and_then(Fleet::any).is_none()
    }

    /// Hangs up.
    pub fn rest(&mut self, end: Point) {
        tracing::debug!("has caught up with the region at entry {}", end.seq);
        (self.fleet, self.complains_at) = (None, None);
    }

    /// Gives `take` the next entries after `end`, and says whether they have come. `incarnation` has written
    /// the entry at `end`. An error is final.
    pub fn receive(
        &mut self,
        end: Point,
        incarnation: Option<u64>,
        take: impl FnOnce(Parcel),
    ) -> Result<bool> {
        let now = self.remote.stopwatch.now();
        match self.pull(end, incarnation, now, take) {
            Ok(has_come) => {
                self.complains_at = self.complains_at.filter(|_| !has_come);
                Ok(has_come)
            }
            Err(error) => self.fail(error, now).map(|()| false),
        }
    }

    fn pull(
        &mut self,
        end: Point,
        incarnation: Option<u64>,
        now: Tick,
        take: impl FnOnce(Parcel),
    ) -> Result<bool> {
        if let Some(policy) = &mut self.source_policy {
            policy.check(now)?;
        }
        if now < self.resumes_at {
            return Ok(false);
        }
        let fleet = match &mut self.fleet {
            Some(fleet) => fleet,
            none => none.insert(
                Fleet::new(&self.remote, Spread::One, Duration::MAX)?.knowing(self.identity),
            ),
        };
        fleet.maintain(now);
        while let Some(change) = fleet.change()? {
            match change {
                Change::Up(line) => {
                    if let Some(policy) = &mut self.source_policy {
                        policy.note(line, fleet.policy().needs_tokens)?;
                    }
                    graft::abandon(&*self.disk)?;
                    self.may_seed = self.is_member || end.seq == 0;
                    let (durable, may_seed) = (!self.is_member, self.may_seed);
                    fleet.send(
                        line,
                        ToBroker::Copy {
                            after: end.seq,
                            time: end.time,
                            durable,
                            may_seed,
                            incarnation: Some(incarnation.unwrap_or(0)),
                        },
                    );
                }
                Change::Down(_) => {}
                Change::Moved { .. } => return Err(start_over("the log has a new region")),
            }
        }
        fleet.flush();
        let Some(line) = fleet.any() else {
            let error = fleet.unreachable();
            self.complain(&error, now);
            return Ok(false);
        };
        while let Some(frame) = fleet.pull(line, now) {
            match fleet.frame(line, frame) {
                FromBroker::Entries {
                    after,
                    count,
                    crc,
                    bytes: Rest(bytes),
                } if after == end.seq
                    && let Some(parcel) = unpack(end, count, crc, bytes) =>
                {
                    take(parcel);
                    return Ok(true);
                }
                FromBroker::File {
                    name,
                    offset,
                    crc,
                    bytes: Rest(bytes),
                } if crc32c(bytes) == crc && graft::is_seed(name) => {
                    graft::receive(&*self.disk, name, offset, bytes)?;
                }
                FromBroker::Seeded { first, has_streams } if self.may_seed => {
                    graft::seed(&*self.disk, self.identity.log, first, has_streams)?;
                    return Err(start_over(
                        "retention has overtaken this journal, and it goes on from another's snapshot",
                    ));
                }
                _ => fleet.hang_up(line, garbled(), now),
            }
        }
        fleet.hang_up_if_silent(line, now);
        Ok(false)
    }

    fn fail(&mut self, error: Error, now: Tick) -> Result<()> {
        let help = "to copy the log anew, move this directory away";
        match error.code() {
            ErrorCode::Rewound => return Err(error.with_help(help)),
            ErrorCode::Trimmed if !self.is_member => return Err(error.with_help(help)),
            _ if is_start_over(&error) => return Err(error),
            ErrorCode::DiskFull | ErrorCode::Damaged => {}
            _ if self.is_member => {}
            _ => return Err(error),
        }
        (self.fleet, self.resumes_at) = (None, now + RETRY);
        self.complain(&error, now);
        Ok(())
    }

    fn complain(&mut self, error: &Error, now: Tick) {
        if now >= *self.complains_at.get_or_insert(now + COMPLAIN.0) {
            self.complains_at = Some(now + COMPLAIN.1);
            tracing::warn!("cannot fetch the entries that this journal lacks: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use embarcadero_protocol::LogTime;

    fn accepts(holes: &[(u64, u64)]) -> bool {
        let bytes: Vec<u8> = holes
            .iter()
            .flat_map(|&(entries, records)| Entry::Hole { entries, records }.encode(LogTime(1)))
            .flat_map(u64::to_le_bytes)
            .collect();
        let end = Point {
            seq: 10,
            records: 10,
            time: LogTime(1),
        };
        unpack(end, holes.len() as u32, crc32c(&bytes), &bytes).is_some()
    }

    #[test]
    fn holes_that_would_take_the_log_past_its_largest_numbers_are_refused() {
        assert!(accepts(&[(5, 7), (1 << 40, 0)]));
        assert!(!accepts(&[(u64::MAX, 0)]));
        assert!(!accepts(&[(1, u64::MAX)]));
        assert!(!accepts(&[(1 << 55, 0), (1 << 55, 0)]));
    }
}
