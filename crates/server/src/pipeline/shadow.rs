//! Shadow mode: checks the running sequencer against the reference model.
//!
//! A [`ShardModel`] gets a copy of each shard's inputs, and the log is compared with the entries
//! that the model expects. The entries of different shards interleave freely, so the comparison is
//! made session by session.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use embarcadero_protocol::{
    ClockReading, Counter, CounterValues, Entry, Error, GlobalSeq, LaneHeaderPosition,
    LogTimeAndAge, LogTimestamp, MonotonicTime, Result, SessionId, ShardTime,
};
use embarcadero_sequencer::{
    EntrySeqAndAge, SequencerLimits, SequencerState, ShardInput, ShardModel, StreamRulesModel,
};
use embarcadero_shm::{
    AgentCounterWriter, LaneReader, MemberSlotView, ReaderPin, Region, SequencerRegionHandles,
};
use embarcadero_storage::read::GoiCursor;

use super::Agent;
use super::lane_payloads::LanePayloadReader;

/// The most entries that are checked in one step.
const ENTRIES_PER_STEP: u64 = 1024;
/// An expected entry counts as missing after this many rounds. A round is a second in which no
/// reader or journal held the log back.
const ROUNDS_UNTIL_MISSING: u64 = 3;
/// Every difference is counted, but only this many are logged.
const MAX_LOGGED_DIFFERENCES: u64 = 20;

/// A copy of one input of a running shard.
pub struct ShadowShardInput {
    pub shard: usize,
    pub input: ShardInput,
    pub now: ShardTime,
    /// The session id that the shard gave to its latest open.
    pub granted: Option<SessionId>,
    /// False once the shard has run out of room for ranges. The model has no such limit, so it can
    /// no longer predict the shard.
    pub is_exact: bool,
}

/// An entry that a model has produced and that has not appeared in the log yet.
struct ShadowExpectedEntry {
    entry: Entry,
    /// The round in which the model produced the entry.
    round: u64,
}

/// The positions of one lane's headers that have an entry: all below `next`, and those in `ahead`.
struct ShadowAnsweredHeaders {
    next: u32,
    ahead: HashSet<u32>,
}

impl ShadowAnsweredHeaders {
    /// The headers that were answered before this term.
    fn at_start(lane: &mut LaneReader) -> Self {
        let end = lane.position() as u32;
        let unanswered = lane.unanswered();
        let next = unanswered.front().map_or(end, |header| header.position);
        let mut ahead: HashSet<_> = (0..end.wrapping_sub(next))
            .map(|offset| next.wrapping_add(offset))
            .collect();
        for header in unanswered.iter() {
            ahead.remove(&header.position);
        }
        Self { next, ahead }
    }
}

/// The agent that compares the log with the reference model, and counts the differences.
pub struct ShadowChecker {
    inputs: Receiver<ShadowShardInput>,
    shard_models: Vec<ShardModel>,
    rules_model: StreamRulesModel,
    /// The entries so far of an atomic batch whose last entry is still to come.
    earlier_parts: Vec<Entry>,
    clock: LogTimeAndAge,
    payloads: LanePayloadReader,
    /// False once the models can no longer predict the sequencer, which ends the checking.
    is_exact: bool,
    expected: HashMap<SessionId, VecDeque<ShadowExpectedEntry>>,
    lanes: Vec<ShadowAnsweredHeaders>,
    lane_slots: usize,
    round: u64,
    round_began: MonotonicTime,
    slot: MemberSlotView,
    cursor: GoiCursor,
    /// Keeps entries and payloads in the region until they have been checked.
    pin: ReaderPin,
    counters: CounterValues,
    counter_block: AgentCounterWriter,
}

impl ShadowChecker {
    /// Creates a checker that starts after the last committed entry, from the `state` with which
    /// the sequencer starts. It takes one of the counter blocks in `handles`.
    pub fn new(
        inputs: Receiver<ShadowShardInput>,
        limits: SequencerLimits,
        state: &SequencerState,
        region: &Region,
        handles: &mut SequencerRegionHandles,
    ) -> Result<Self> {
        let Some(mut pin) = region.claim_pin()? else {
            return Err(Error::invalid(
                "shadow mode needs a reliable reader's slot, and none is free",
            )
            .with_help("stop a reliable reader, or turn shadow mode off"));
        };
        let slot = handles.slot.clone();
        pin.advance(slot.committed());
        let saved = state.save();
        let shards = state.shards.len();
        let mut shard_models = Vec::new();
        for shard in 0..shards {
            let mut model = ShardModel::new(limits);
            model.restore(&saved, shard, shards);
            shard_models.push(model);
        }
        Ok(Self {
            inputs,
            shard_models,
            earlier_parts: Vec::new(),
            rules_model: StreamRulesModel::new(limits, &state.rules),
            clock: state.clock,
            payloads: LanePayloadReader(region.lane_ids().map(|lane| region.lane(lane)).collect()),
            is_exact: true,
            expected: HashMap::new(),
            lanes: handles
                .lanes
                .iter_mut()
                .map(ShadowAnsweredHeaders::at_start)
                .collect(),
            lane_slots: limits.lane_slots as usize,
            round: 0,
            round_began: MonotonicTime(0),
            cursor: GoiCursor::new(&slot, GlobalSeq(slot.committed())),
            slot,
            pin,
            counters: CounterValues::default(),
            counter_block: handles.counters.remove(0),
        })
    }

    /// Gives the waiting inputs to the models, and queues the entries that the models expect.
    fn run_models(&mut self) {
        while let Ok(observed) = self.inputs.try_recv() {
            if !self.is_exact {
                continue;
            }
            let model = &mut self.shard_models[observed.shard];
            for entry in model.handle(&observed.input, observed.now, observed.granted) {
                let queue = self.expected.entry(entry.session()).or_default();
                queue.push_back(ShadowExpectedEntry {
                    entry,
                    round: self.round,
                });
            }
            if !observed.is_exact {
                self.stop_checking();
            }
        }
    }

    fn stop_checking(&mut self) {
        tracing::warn!(
            "shadow mode has stopped: the sequencer ran out of room for state that the model still remembers; restart the server to resume checking"
        );
        self.is_exact = false;
        self.expected.clear();
    }

    /// Compares an entry of the log with its session's next expected entry. The error describes the
    /// difference.
    fn check_entry(&mut self, entry: Entry, stamp: EntrySeqAndAge) -> Result<(), String> {
        if Entry::is_continued(&entry.encode(LogTimestamp(0))) {
            self.earlier_parts.push(entry);
            return Ok(());
        }
        let header_check = match entry.verdict() {
            Some((source, _)) => self.check_answered_once(source),
            None => Ok(()),
        };
        self.rules_model.logged_refusal = match entry {
            Entry::Refused { refusal, .. } => Some(refusal),
            _ => None,
        };
        let queue = self.expected.entry(entry.session()).or_default();
        let expected = queue.pop_front().map(|expected| {
            self.rules_model
                .decide_entry(expected.entry, stamp, &self.payloads)
        });
        if queue.is_empty() {
            self.expected.remove(&entry.session());
        }
        if !self.rules_model.is_exact() {
            self.stop_checking();
        }
        let parts = std::mem::take(&mut self.earlier_parts);
        let expected_parts = self.rules_model.take_earlier_parts();
        if parts != expected_parts {
            return Err(format!(
                "the log has the parts {parts:?}, but the model expects {expected_parts:?}"
            ));
        }
        if expected != Some(entry) {
            return Err(format!(
                "the log has {entry:?}, but the model expects {expected:?}"
            ));
        }
        header_check
    }

    /// Records that a header has an entry, and checks that every header gets exactly one.
    fn check_answered_once(&mut self, source: LaneHeaderPosition) -> Result<(), String> {
        let ShadowAnsweredHeaders { next, ahead } = &mut self.lanes[source.lane.index()];
        let is_behind = (source.position.wrapping_sub(*next) as i32) < 0;
        if is_behind || !ahead.insert(source.position) {
            return Err(format!("the log already has an entry for {source:?}"));
        }
        let mut result = Ok(());
        // A whole lane of later headers has entries, so the slot of `next` has been reused.
        if ahead.len() >= self.lane_slots && !ahead.contains(next) {
            result = Err(format!(
                "header {next} of lane {} has no entry",
                source.lane
            ));
            *next = next.wrapping_add(1);
        }
        while ahead.remove(next) {
            *next = next.wrapping_add(1);
        }
        result
    }

    /// Starts a new round if one is due, and reports the expected entries that are overdue.
    fn report_missing_entries(&mut self, now: MonotonicTime) {
        let is_held_back = self.slot.released() < self.cursor.position().0;
        if now.since(self.round_began) < Duration::from_secs(1) || is_held_back {
            return;
        }
        self.round += 1;
        self.round_began = now;
        let overdue: Vec<_> = self
            .expected
            .extract_if(|_, queue| queue[0].round + ROUNDS_UNTIL_MISSING < self.round)
            .collect();
        for (_, queue) in overdue {
            self.report_difference(format!(
                "the model expects {:?}, which is missing from the log",
                queue[0].entry
            ));
        }
    }

    fn report_difference(&mut self, difference: String) {
        // Once a later term has started, the checker's pin may be ignored and this term's sequencer
        // commits nothing, so a difference is not a fault.
        let has_later_term = self.slot.clone().follow();
        if has_later_term {
            return;
        }
        self.counters[Counter::ShadowDifferences] += 1;
        if self.counters[Counter::ShadowDifferences] <= MAX_LOGGED_DIFFERENCES {
            tracing::error!("shadow mode found a difference: {difference}");
        }
    }
}

impl Agent for ShadowChecker {
    fn step(&mut self, now: ClockReading) -> bool {
        let start = self.cursor.position();
        // A shard sends an input before the resulting entries are committed. So after this read,
        // `run_models` finds the inputs of all entries up to `committed`.
        let committed = self.slot.committed();
        self.run_models();
        let until = GlobalSeq(committed.min(start.0 + ENTRIES_PER_STEP));
        while self.cursor.position() < until
            && let Some((entry, time)) = self
                .cursor
                .advance(committed)
                .expect("the pin keeps these entries")
        {
            self.clock.apply(&entry, time);
            // The GOI writer makes clock entries by itself, so no model expects them.
            if !self.is_exact || matches!(entry, Entry::Clock { .. }) {
                continue;
            }
            let stamp = EntrySeqAndAge {
                seq: self.cursor.position(),
                age: self.clock.age,
            };
            match self.check_entry(entry, stamp) {
                Ok(()) => self.counters[Counter::ShadowChecked] += 1,
                Err(difference) => {
                    self.report_difference(format!("entry {}: {difference}", stamp.seq))
                }
            }
        }
        if until > start {
            self.pin.advance(until.0);
        } else {
            self.report_missing_entries(now.monotonic);
        }
        self.counter_block.publish_counters(&self.counters);
        until > start
    }
}

impl Drop for ShadowChecker {
    fn drop(&mut self) {
        while self.step(ClockReading::default()) {}
        let checked = self.counters[Counter::ShadowChecked];
        let differences = self.counters[Counter::ShadowDifferences];
        tracing::info!(
            "shadow mode: {checked} entries equal the model's; {differences} differences"
        );
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::{ClientSeq, IncomingLaneHeader, LaneId, RegionIdentity, Verdict};
    use embarcadero_shm::{Coherence, RegionGeometry};

    use super::*;
    use crate::Settings;

    /// Gives the model one close, and returns the number of differences that the checker finds in a
    /// log that answers the close with `verdicts`.
    fn differences(verdicts: &[Verdict]) -> u64 {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings::default()
            .with("region.path", dir.path().to_str().unwrap())
            .unwrap()
            .with("region.size", "8MiB")
            .unwrap()
            .resolve();
        let location = settings.placement().locations("region").remove(0).unwrap();
        let geometry = RegionGeometry::fit(location.size(), 1, None).unwrap();
        let identity = RegionIdentity {
            log: 1,
            incarnation: 1,
        };
        let region = Region::create(&location, geometry, Coherence::Coherent, identity).unwrap();
        let mut handles = region.claim_lone_slot(None).unwrap().sequencer;
        let limits = settings.limits(&geometry).unwrap();
        let state = SequencerState::restore(limits, 1, &Default::default());
        let (sender, inputs) = std::sync::mpsc::channel();
        let mut shadow = ShadowChecker::new(inputs, limits, &state, &region, &mut handles).unwrap();

        let source = LaneHeaderPosition {
            lane: LaneId(0),
            position: 0,
        };
        let session = SessionId(1 << 40);
        let close = ShadowShardInput {
            shard: 0,
            input: ShardInput::Header(IncomingLaneHeader::Close { source, session }, None),
            now: ShardTime::default(),
            granted: None,
            is_exact: true,
        };
        sender.send(close).unwrap();
        let mut now = ClockReading::default();
        for &verdict in verdicts {
            let entry = Entry::Answered {
                source,
                session,
                client_seq: ClientSeq(0),
                verdict,
            };
            handles.writer.append(entry.encode(now.wall));
        }
        handles.writer.commit();
        for _ in 0..10 {
            shadow.step(now);
            handles.writer.commit();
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
