//! What is true, as seen from outside: every entry that was committed, and every promise that was made.
//! It reads the region after each step of the server, and shares no logic with it.

use std::collections::{BTreeMap, HashMap};

use embarcadero::unstable::GoiCursor;
use embarcadero::unstable::protocol::{Contents, EndCause, Entry, Words};
use embarcadero::{Ack, GlobalSeq, Order, Outcome};
use embarcadero_shm::Region;

/// Names a batch, and determines its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub run: usize,
    pub batch: u64,
    /// Its place in its client's input, through all of that client's runs. Zero if it has none.
    pub line: u64,
}

impl Label {
    pub fn records(self, longest: usize) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed((self.run as u64) << 32 | self.batch);
        let record = |index| {
            format!(
                "{} {} {} {index} {}",
                self.run,
                self.batch,
                self.line,
                ".".repeat(random.usize(..longest))
            )
        };
        (0..=self.batch % 3).map(record).map(String::into_bytes).collect()
    }

    fn of(record: &[u8]) -> Self {
        let mut numbers =
            str::from_utf8(record).unwrap().split(' ').map(|it| it.parse::<u64>().unwrap());
        let [run, batch, line] = [(); 3].map(|()| numbers.next().unwrap());
        Self { run: run as usize, batch, line }
    }
}

/// One publisher, from its start to its death.
pub struct Run {
    pub client: usize,
    pub order: Order,
    pub ack: Ack,
    pub longest: usize,
    /// What it has been told of its batches, in order.
    pub outcomes: Vec<Outcome>,
    /// Those that are in the log, with their entries.
    committed: BTreeMap<u64, u64>,
    /// Those that were, until a region was lost.
    rewound: Vec<u64>,
}

pub struct Committed {
    pub words: Words,
    pub payload: Vec<u8>,
    pub label: Option<Label>,
}

#[derive(Default)]
pub struct Oracle {
    pub log: Vec<Committed>,
    /// Each record's entry.
    pub records: Vec<u64>,
    /// The highest `durable_seq` that was ever published, or entry that was read as durable.
    pub durable: u64,
    /// Where the log was cut each time that a region was lost.
    pub cuts: Vec<u64>,
    pub has_expired_any: bool,
    pub runs: Vec<Run>,
    lines: HashMap<usize, u64>,
}

impl Oracle {
    pub fn begin_run(&mut self, client: usize, order: Order, ack: Ack, longest: usize) -> usize {
        let (outcomes, committed, rewound) = Default::default();
        self.runs.push(Run { client, order, ack, longest, outcomes, committed, rewound });
        self.runs.len() - 1
    }

    pub fn end(&self) -> u64 {
        self.log.len() as u64
    }

    /// Takes in what the region has committed since the last look.
    pub fn observe(&mut self, region: &Region) {
        let seat = region.seat();
        assert!(
            seat.committed() >= self.end(),
            "G6: committed entries are gone, and their region is not"
        );
        self.durable = self.durable.max(seat.durable());
        if seat.committed() == self.end() {
            return;
        }
        let mut cursor = GoiCursor::new(&seat, GlobalSeq(self.end()));
        while let Some((entry, time)) =
            cursor.advance(seat.committed()).expect("G1: an entry was overwritten at once")
        {
            self.has_expired_any |= matches!(entry, Entry::Ended { cause: EndCause::Expired, .. });
            let (words, mut payload) = (entry.encode(time), Vec::new());
            if let Some((lane, place)) = Entry::payload(&words) {
                payload.resize(place.len as usize, 0);
                region
                    .lane(lane)
                    .copy(place.at, &mut payload)
                    .expect("G10: a payload was overwritten before its commit");
            }
            let label = Entry::committed(&words).map(|(batch, first)| {
                assert_eq!(
                    first.0,
                    self.records.len() as u64 + 1,
                    "G1: records are numbered without holes"
                );
                self.commit(Contents::parse(&batch, &payload).unwrap().records.collect())
            });
            self.log.push(Committed { words, payload, label });
        }
    }

    fn commit(&mut self, records: Vec<&[u8]>) -> Label {
        let (label, entry) = (Label::of(records[0]), self.end() + 1);
        let run = &mut self.runs[label.run];
        assert_eq!(records, label.records(run.longest), "G10: the log has what was sent");
        let before = run.committed.last_key_value().map_or(0, |(&batch, _)| batch);
        assert!(
            run.committed.insert(label.batch, entry).is_none(),
            "G5: {label:?} is in the log twice"
        );
        match run.order {
            Order::Gapped => assert!(label.batch > before, "G3: {label:?} follows batch {before}"),
            Order::Strict => assert_eq!(label.batch, before + 1, "G4: {label:?} is not the next"),
            _ => {}
        }
        let outcome = run.outcomes.get(label.batch as usize - 1);
        assert!(
            matches!(outcome, None | Some(Outcome::Unknown)),
            "G7: {label:?} is committed after {outcome:?}"
        );
        if label.line > 0 {
            let line = self.lines.insert(run.client, label.line).unwrap_or(0);
            assert_eq!(label.line, line + 1, "G5: a client that resumes has each line once");
        }
        self.records.extend(records.iter().map(|_| entry));
        label
    }

    /// A new region has taken over the entries up to `base`.
    pub fn cut(&mut self, base: u64, was_region_lost: bool) {
        assert!(base <= self.end(), "G1: the journal has entries that were never committed");
        assert!(
            base >= self.durable,
            "G6: the log goes on from {base}, and {} was durable",
            self.durable
        );
        assert!(
            was_region_lost || base == self.end(),
            "G6: ordered entries are gone, and their region was not lost"
        );
        for label in self.log.drain(base as usize..).rev().filter_map(|it| it.label) {
            let run = &mut self.runs[label.run];
            let is_acknowledged = matches!(
                run.outcomes.get(label.batch as usize - 1),
                Some(Outcome::Committed { .. })
            );
            assert!(
                !(is_acknowledged && run.ack == Ack::Durable),
                "G6: {label:?} was acknowledged as durable, and is gone"
            );
            run.committed.remove(&label.batch);
            run.rewound.push(label.batch);
            if label.line > 0 {
                self.lines.insert(run.client, label.line - 1);
            }
        }
        self.records.truncate(self.records.partition_point(|&entry| entry <= base));
        self.cuts.push(base);
        self.durable = base;
    }

    /// A publisher reports the outcome of its next batch.
    pub fn report(&mut self, run: usize, batch: u64, outcome: Outcome, may_be_unknown: bool) {
        let Run { order, ack, outcomes, committed, rewound, .. } = &mut self.runs[run];
        outcomes.push(outcome);
        assert_eq!(batch, outcomes.len() as u64, "G7: each batch has one outcome");
        let is_true = match (outcome, committed.get(&batch)) {
            (Outcome::Committed { at, .. }, Some(&entry)) => {
                at.is_none_or(|at| at.0.0 == entry && self.records[at.1.0 as usize - 1] == entry)
                    && (*ack != Ack::Durable || entry <= self.durable)
            }
            (Outcome::Committed { .. }, None) => *ack != Ack::Durable && rewound.contains(&batch),
            (Outcome::Lost, None) => *order != Order::Strict,
            (Outcome::Invalidated, None) => true,
            (Outcome::Unknown, _) => may_be_unknown || *order == Order::AtMostOnce,
            _ => false,
        };
        assert!(
            is_true,
            "G7: batch {batch} of run {run} is reported {outcome:?}, and its entry is {:?}",
            committed.get(&batch)
        );
    }

    /// The records that a run has in the log.
    pub fn records_of(&self, run: usize) -> u64 {
        self.runs[run].committed.keys().map(|batch| batch % 3 + 1).sum()
    }

    /// Whether a run has been told of a commit that is no longer in the log.
    pub fn has_misled(&self, run: usize) -> bool {
        let Run { outcomes, committed, .. } = &self.runs[run];
        outcomes.iter().zip(1..).any(|(it, batch)| {
            matches!(it, Outcome::Committed { .. }) && !committed.contains_key(&batch)
        })
    }
}
