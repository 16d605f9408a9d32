//! Shadow mode: the plain [`ShardModel`] is given what each shard was given, and the log is compared with
//! what it expects. Shards interleave freely, so entries are compared session by session.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use embarcadero_protocol::{
    ClockReading, Counter, CounterValues, Entry, GlobalSeq, HeaderId, LogClock, MonotonicTime,
    SessionId, ShardTime,
};
use embarcadero_sequencer::{
    EntryStamp, SequencerLimits, SequencerState, ShardInput, ShardModel, StreamRulesModel,
};
use embarcadero_shm::{CounterBlock, LaneReader, MemberSlotView, ReaderPin, Region};
use embarcadero_storage::read::GoiCursor;

use super::Agent;
use super::goi_writer::LanePayloads;

/// Entries checked in one step.
const DRAIN: usize = 1024;
/// An expected entry is missing after this many rounds, each a second in which nothing held it up.
const ROUNDS_OF_GRACE: u64 = 3;
/// Differences are all counted, but only the first few are logged.
const LOGGED: u64 = 20;

/// One input of a live shard.
pub struct ObservedShardInput {
    pub shard: usize,
    pub input: ShardInput,
    pub now: ShardTime,
    pub granted: Option<SessionId>,
    /// The shard has not run out of ranges, which the model knows nothing of.
    pub exact: bool,
}

/// The headers of one lane that have had their entries: all below `next`, and these.
#[derive(Clone, Default)]
struct AnsweredHeaders {
    next: u32,
    ahead: HashSet<u32>,
}

impl AnsweredHeaders {
    fn of(lane: &mut LaneReader) -> Self {
        let end = lane.position() as u32;
        let leftovers = lane.unanswered();
        let next = leftovers.front().map_or(end, |slot| slot.position);
        let mut ahead: HashSet<_> = (0..end.wrapping_sub(next))
            .map(|it| next.wrapping_add(it))
            .collect();
        for slot in leftovers.iter() {
            _ = ahead.remove(&slot.position)
        }
        Self { next, ahead }
    }
}

pub struct ShadowChecker {
    inputs: Receiver<ObservedShardInput>,
    models: Vec<ShardModel>,
    ledger: StreamRulesModel,
    clock: LogClock,
    payloads: LanePayloads,
    exact: bool,
    /// With the round in which each came to be expected.
    expected: HashMap<SessionId, VecDeque<(Entry, u64)>>,
    lanes: Vec<AnsweredHeaders>,
    lane_slots: usize,
    round: u64,
    round_began: MonotonicTime,
    seat: MemberSlotView,
    cursor: GoiCursor,
    pin: ReaderPin,
    counters: CounterValues,
    block: CounterBlock,
}

impl ShadowChecker {
    /// It begins where the seat's log ends, with the `state` that the sequencer begins with.
    pub fn new(
        inputs: Receiver<ObservedShardInput>,
        limits: SequencerLimits,
        state: &SequencerState,
        lanes: &mut [LaneReader],
        (region, seat): (&Region, MemberSlotView),
        mut pin: ReaderPin,
        block: CounterBlock,
    ) -> Self {
        let saved = state.save();
        let shards = state.shards.len();
        let mut models: Vec<_> = (0..shards).map(|_| ShardModel::new(limits)).collect();
        models
            .iter_mut()
            .enumerate()
            .for_each(|(shard, model)| model.restore(&saved, shard, shards));
        pin.advance(seat.committed());
        Self {
            inputs,
            models,
            exact: true,
            expected: HashMap::new(),
            lanes: lanes.iter_mut().map(AnsweredHeaders::of).collect(),
            lane_slots: limits.lane_slots as usize,
            ledger: StreamRulesModel::new(limits, &state.rules),
            clock: state.clock,
            payloads: LanePayloads(region.lane_ids().map(|lane| region.lane(lane)).collect()),
            round: 0,
            round_began: MonotonicTime(0),
            cursor: GoiCursor::new(&seat, GlobalSeq(seat.committed())),
            seat,
            pin,
            counters: CounterValues::default(),
            block,
        }
    }

    fn run_models(&mut self) {
        while let Ok(ObservedShardInput {
            shard,
            input,
            now,
            granted,
            exact,
        }) = self.inputs.try_recv()
        {
            if self.exact {
                for entry in self.models[shard].handle(&input, now, granted) {
                    self.expected
                        .entry(entry.session())
                        .or_default()
                        .push_back((entry, self.round));
                }
                self.stop_unless(exact);
            }
        }
    }

    fn stop_unless(&mut self, is_exact: bool) {
        if !is_exact {
            tracing::warn!(
                "shadow mode has stopped: the sequencer has had to forget what the model remembers"
            );
            self.exact = false;
            self.expected.clear();
        }
    }

    fn check(&mut self, entry: Entry, stamp: EntryStamp) -> Result<(), String> {
        let named = entry
            .verdict()
            .map_or(Ok(()), |(source, _)| self.name(source));
        let queue = self.expected.entry(entry.session()).or_default();
        let expected = queue
            .pop_front()
            .map(|(expected, _)| self.ledger.decide_entry(expected, stamp, &self.payloads));
        if queue.is_empty() {
            self.expected.remove(&entry.session());
        }
        self.stop_unless(self.ledger.is_exact());
        if expected != Some(entry) {
            return Err(format!(
                "it is {entry:?}, and the model expects {expected:?}"
            ));
        }
        named
    }

    /// Every header gets one entry.
    fn name(&mut self, source: HeaderId) -> Result<(), String> {
        let AnsweredHeaders { next, ahead } = &mut self.lanes[source.lane.index()];
        if (source.position.wrapping_sub(*next) as i32) < 0 || !ahead.insert(source.position) {
            return Err(format!("it is the second entry for {source:?}"));
        }
        let skipped = ahead.len() >= self.lane_slots && !ahead.contains(next);
        let missing = *next;
        *next = next.wrapping_add(skipped.into());
        while ahead.remove(next) {
            *next = next.wrapping_add(1);
        }
        if skipped {
            Err(format!(
                "header {missing} of lane {} has no entry",
                source.lane
            ))
        } else {
            Ok(())
        }
    }

    fn look_for_missing(&mut self, now: MonotonicTime) {
        if now.since(self.round_began) < Duration::from_secs(1)
            || self.seat.released() < self.cursor.position().0
        {
            return;
        }
        self.round += 1;
        self.round_began = now;
        let overdue = self
            .expected
            .extract_if(|_, queue| queue[0].1 + ROUNDS_OF_GRACE < self.round);
        for (_, queue) in overdue.collect::<Vec<_>>() {
            self.report(format!(
                "the model expects {:?}, which has not come",
                queue[0].0
            ));
        }
    }

    fn report(&mut self, difference: String) {
        // Under a later term its pin may not count, and its own sequencer commits nothing.
        if self.seat.clone().follow() {
            return;
        }
        self.counters[Counter::ShadowDifferences] += 1;
        if self.counters[Counter::ShadowDifferences] <= LOGGED {
            tracing::error!("shadow mode found a difference: {difference}");
        }
    }
}

impl Agent for ShadowChecker {
    fn step(&mut self, now: ClockReading) -> bool {
        // The inputs behind these entries were sent before the entries were committed.
        let start = self.cursor.position();
        let committed = self.seat.committed();
        self.run_models();
        let until = GlobalSeq(committed.min(start.0 + DRAIN as u64));
        while self.cursor.position() < until
            && let Some((entry, time)) = self
                .cursor
                .advance(committed)
                .expect("the pin keeps these entries")
        {
            self.clock.apply(&entry, time);
            // The writer makes these entries by itself, so no model expects them.
            if matches!(entry, Entry::Clock { .. }) {
                continue;
            }
            let stamp = EntryStamp {
                seq: self.cursor.position(),
                age: self.clock.age,
            };
            match self.exact.then(|| self.check(entry, stamp)) {
                Some(Ok(())) => self.counters[Counter::ShadowChecked] += 1,
                Some(Err(why)) => self.report(format!("entry {}: {why}", self.cursor.position())),
                None => {}
            }
        }
        if until > start {
            self.pin.advance(until.0);
        } else {
            self.look_for_missing(now.monotonic);
        }
        self.block.publish_counters(&self.counters);
        until > start
    }
}

impl Drop for ShadowChecker {
    fn drop(&mut self) {
        while self.step(ClockReading::default()) {}
        let [checked, differences] =
            [Counter::ShadowChecked, Counter::ShadowDifferences].map(|it| self.counters[it]);
        tracing::info!(
            "shadow mode: {checked} entries equal the model's; {differences} differences"
        );
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::RegionIdentity;
    use embarcadero_shm::{Coherence, RegionGeometry};

    use super::*;
    use crate::Settings;
    use embarcadero_protocol::{ClientSeq, LaneHeader, LaneId, Verdict};

    /// The model hears of one close. Returns the differences that it finds in a log of `verdicts`.
    fn differences(verdicts: &[Verdict]) -> u64 {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings::default().with("region.path", dir.path().to_str().unwrap());
        let values = settings
            .unwrap()
            .with("region.size", "8MiB")
            .unwrap()
            .resolve();
        let site = values.placement().locations("region").remove(0).unwrap();
        let geometry = RegionGeometry::fit(site.size(), 1, None).unwrap();
        let identity = RegionIdentity {
            log: 1,
            incarnation: 1,
        };
        let region = Region::create(&site, geometry, Coherence::Coherent, identity).unwrap();
        let (mut seat, (sender, inputs)) = (
            region.claim_lone_slot(None).unwrap().sequencer,
            std::sync::mpsc::channel(),
        );
        let limits = values.limits(&geometry).unwrap();
        let pin = region.claim_pin().unwrap().unwrap();
        let state = SequencerState::restore(limits, 1, &Default::default());
        let mut shadow = ShadowChecker::new(
            inputs,
            limits,
            &state,
            &mut seat.lanes,
            (&region, region.active_slot()),
            pin,
            seat.counters.remove(0),
        );

        let source = HeaderId {
            lane: LaneId(0),
            position: 0,
        };
        let session = SessionId(1 << 40);
        let input = ShardInput::Header(LaneHeader::Close { source, session }, None);
        let mut now = ClockReading::default();
        sender
            .send(ObservedShardInput {
                shard: 0,
                input,
                now: ShardTime::default(),
                granted: None,
                exact: true,
            })
            .unwrap();
        for &verdict in verdicts {
            let entry = Entry::Answered {
                source,
                session,
                client_seq: ClientSeq(0),
                verdict,
            };
            seat.writer.append(entry.encode(now.wall));
        }
        seat.writer.commit();
        for _ in 0..10 {
            shadow.step(now);
            seat.writer.commit();
            now.monotonic = now.monotonic + Duration::from_secs(1);
        }
        shadow.counters[Counter::ShadowDifferences]
    }

    #[test]
    fn wrong_doubled_and_missing_entries_are_each_reported() {
        assert_eq!(differences(&[Verdict::Noted]), 0);
        assert_eq!(differences(&[Verdict::Lost]), 1);
        assert_eq!(differences(&[Verdict::Noted, Verdict::Noted]), 1);
        assert_eq!(differences(&[]), 1);
    }
}
