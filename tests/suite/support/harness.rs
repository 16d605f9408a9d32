//! The whole sequencer, on real shared memory, stepped epoch by epoch on a virtual clock.
//!
//! Timers are the dedicated profile's: Order 4 holds for 3 epochs, and Order 5 waits for 30.

use std::collections::HashSet;
use std::time::Duration;

use embarcadero::{ClientSeq, GlobalSeq, Log, Order, SessionId, SteppedSequencer};
use embarcadero_protocol::{
    ClockReading, Counter, Entry, LogTimestamp, MonotonicTime, OutgoingLaneHeader, Refusal,
    SessionNotice, Verdict,
};
use embarcadero_shm::MemberSlotView;
use embarcadero_storage::read::GoiCursor;
use tempfile::TempDir;

use super::lane::ScriptedLane;

/// The virtual clock starts ahead of the real clock, so that an administrative call is due at once.
const START: MonotonicTime = MonotonicTime(3_600_000_000_000);

pub struct SequencerHarness {
    pub log: Log,
    pub lanes: [ScriptedLane; 2],
    sequencer: SteppedSequencer,
    epoch: u32,
    /// Time that has passed in addition to the epochs.
    skipped: Duration,
    cursor: GoiCursor,
    slot: MemberSlotView,
    entries: Vec<(u32, Entry)>,
    notices: Vec<(u32, SessionNotice)>,
    _dir: TempDir,
}

/// Runs a case on a fused sequencer and on a sharded one, each beside the plain model.
pub fn on_both_topologies(changes: &[&str], case: impl Fn(&mut SequencerHarness)) {
    for topology in [
        &["sequencer.topology=fused"][..],
        &["sequencer.shards=3", "sequencer.collectors=2"],
    ] {
        println!("with {topology:?}");
        let mut harness =
            SequencerHarness::new(&[topology, &["sequencer.shadow=true"], changes].concat());
        case(&mut harness);
        harness.check();
    }
}

impl SequencerHarness {
    pub fn new(changes: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let settings =
            super::settings(&[&["profile=dedicated", super::NO_JOURNAL], changes].concat());
        let sequencer = SteppedSequencer::start(&dir, &settings).unwrap();
        let log = sequencer.log();
        Self {
            lanes: [ScriptedLane::new(&log), ScriptedLane::new(&log)],
            slot: log.region().unwrap().active_slot(),
            cursor: GoiCursor::new(&log.region().unwrap().active_slot(), GlobalSeq(0)),
            log,
            sequencer,
            epoch: 0,
            skipped: Duration::ZERO,
            entries: Vec::new(),
            notices: Vec::new(),
            _dir: dir,
        }
    }

    /// Steps the sequencer once, and returns true if it did any work.
    pub fn step(&mut self) -> bool {
        let tick = START + MonotonicTime::EPOCH * self.epoch + self.skipped;
        self.sequencer.step_at(ClockReading {
            monotonic: tick,
            wall: LogTimestamp(tick.0),
        })
    }

    /// Lets the sequencer do all that it can in this epoch.
    pub fn settle(&mut self) {
        // A step in which only time moves between stages does not count as work.
        while (0..3).fold(false, |worked, _| self.step() | worked) {
            while let Some((entry, _)) = self.cursor.advance(self.slot.committed()).unwrap() {
                self.entries.push((self.epoch, entry));
            }
        }
        let notices = self.slot.notices();
        for position in self.notices.len() as u64..notices.head() {
            let mut words = [[0; 8]];
            notices.copy(position, &mut words).unwrap();
            self.notices
                .push((self.epoch, SessionNotice::decode(words[0]).unwrap()));
        }
    }

    /// Runs every epoch before `epoch`, and stops at the start of that epoch.
    pub fn until(&mut self, epoch: u32) {
        while self.epoch < epoch {
            self.settle();
            self.epoch += 1;
        }
    }

    /// Lets epochs pass in which the sequencer does not run.
    pub fn pause(&mut self, epochs: u32) {
        self.epoch += epochs;
    }

    /// Moves the clocks on, and runs the next epoch.
    pub fn age(&mut self, time: Duration) {
        self.settle();
        self.skipped += time;
        self.epoch += 1;
        self.settle();
    }

    pub fn try_open(&mut self, name: Option<&str>, order: Order, window: u16) -> Verdict {
        let position = self.lanes[0].try_open(name, order, window).unwrap();
        self.settle();
        self.lanes[0].verdict(position).unwrap()
    }

    pub fn open_as(&mut self, name: Option<&str>, order: Order, window: u16) -> SessionId {
        match self.try_open(name, order, window) {
            Verdict::Opened(session) => session,
            verdict => panic!("the open is answered {verdict:?}"),
        }
    }

    pub fn open(&mut self, order: Order) -> SessionId {
        self.open_as(None, order, 10_000)
    }

    pub fn send(&mut self, session: SessionId, numbers: impl IntoIterator<Item = u64>) {
        for number in numbers {
            while self.lanes[0].try_send(session, number).is_none() {
                assert!(self.step(), "the lane is blocked");
            }
        }
    }

    /// Plays arrivals such as `e0:{2,4} e1:{1}`, and stays in the epoch of the last arrival.
    pub fn play(&mut self, session: SessionId, arrivals: &str) {
        for arrival in arrivals.split(' ') {
            let (epoch, numbers) = arrival[1..].split_once(':').unwrap();
            self.until(epoch.parse().unwrap());
            self.send(
                session,
                numbers
                    .trim_matches(['{', '}'])
                    .split(',')
                    .map(|it| it.parse().unwrap()),
            );
        }
    }

    pub fn cannot_retry(&mut self, session: SessionId, number: u64) {
        let client_seq = ClientSeq(number);
        self.lanes[0]
            .write(&[], |_| OutgoingLaneHeader::CannotRetry {
                session,
                client_seq,
            })
            .unwrap();
    }

    /// Makes an administrative call, without letting any time pass.
    pub fn call<T: Send>(&mut self, call: impl FnOnce(&Log) -> T + Send) -> T {
        let log = self.log.clone();
        std::thread::scope(|scope| {
            let caller = scope.spawn(|| call(&log));
            while !caller.is_finished() {
                self.settle();
                std::thread::yield_now();
            }
            caller.join().unwrap()
        })
    }

    pub fn count(&mut self, counter: Counter) -> u64 {
        self.settle();
        self.slot.total_counters()[counter]
    }

    /// A session's entries so far, such as `e3: gap 1, 2; e4: 2 duplicate`.
    pub fn history(&mut self, session: SessionId) -> String {
        self.settle();
        let own = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.session() == session);
        by_epoch(own.filter_map(|&(epoch, entry)| Some((epoch, describe(entry)?))))
    }

    /// The session's history once every timer has expired.
    pub fn final_history(&mut self, session: SessionId) -> String {
        self.until(self.epoch + 100);
        self.history(session)
    }

    /// The ranges that a session has been asked for, such as `e1: 1-2, 4`.
    pub fn retry_requests(&mut self, wanted: SessionId) -> String {
        self.settle();
        by_epoch(
            self.notices
                .iter()
                .filter_map(|&(epoch, notice)| match notice {
                    SessionNotice::Retry {
                        session,
                        first,
                        last,
                    } if session == wanted => Some((epoch, range(first, last))),
                    _ => None,
                }),
        )
    }

    /// The numbers that a session has committed, in the order of the log.
    pub fn committed(&mut self, session: SessionId) -> Vec<u64> {
        self.settle();
        let number = |(_, entry): &(u32, Entry)| match entry {
            Entry::Committed { batch, .. } if batch.session() == session => {
                Some(batch.client_seq().0)
            }
            _ => None,
        };
        self.entries.iter().filter_map(number).collect()
    }

    /// Checks what holds in every case: the model agrees, no header has two entries, and each
    /// verdict matches its entry.
    fn check(&mut self) {
        assert_eq!(self.count(Counter::ShadowDifferences), 0);
        assert_eq!(
            self.count(Counter::ShadowChecked),
            self.entries.len() as u64
        );
        let mut named = HashSet::new();
        for (source, verdict) in self.entries.iter().filter_map(|(_, entry)| entry.verdict()) {
            assert!(
                named.insert((source.lane, source.position)),
                "{source:?} has two entries"
            );
            if let Some(broker) = self.lanes.iter_mut().find(|it| it.lane.id() == source.lane) {
                assert_eq!(
                    broker.verdict(source.position.into()),
                    Some(verdict.with_original(|| 0))
                );
            }
        }
    }
}

fn by_epoch(happenings: impl Iterator<Item = (u32, String)>) -> String {
    let happenings: Vec<_> = happenings.collect();
    let epochs = happenings.chunk_by(|a, b| a.0 == b.0).map(|chunk| {
        let texts: Vec<_> = chunk.iter().map(|(_, text)| text.as_str()).collect();
        format!("e{}: {}", chunk[0].0, texts.join(", "))
    });
    epochs.collect::<Vec<_>>().join("; ")
}

fn range(first: ClientSeq, last: ClientSeq) -> String {
    if first == last {
        first.to_string()
    } else {
        format!("{first}-{last}")
    }
}

fn describe(entry: Entry) -> Option<String> {
    let text = match entry {
        Entry::Removed { .. } | Entry::Expired { .. } => {
            unreachable!("only the cleaner writes these")
        }
        Entry::Opened { .. }
        | Entry::Resumed { .. }
        | Entry::Metadata { .. }
        | Entry::Acknowledged { .. }
        | Entry::StreamChanged(_)
        | Entry::IncarnationBegan { .. }
        | Entry::Clock { .. }
        | Entry::Hole { .. } => return None,
        Entry::Committed { batch, .. } => batch.client_seq().to_string(),
        Entry::Refused { batch, refusal } => format!("{} {refusal:?}", batch.client_seq()),
        Entry::Gap { first, last, .. } => format!("gap {}", range(first, last)),
        Entry::Ended { last, cause, .. } => format!("{cause:?} after {last}"),
        Entry::Answered {
            client_seq,
            verdict,
            ..
        } => match verdict {
            Verdict::Returned(_) => format!("{client_seq} returned"),
            Verdict::Refused(Refusal::Ended(cause), last) => {
                format!("{client_seq} refused as {cause:?} after {last}")
            }
            Verdict::Refused(why @ Refusal::SequenceGap, last) => {
                format!("{client_seq} {why:?} after {last}")
            }
            Verdict::Refused(why, _) => format!("{client_seq} {why:?}"),
            verdict => format!("{client_seq} {verdict:?}"),
        },
    };
    Some(text.to_lowercase())
}
