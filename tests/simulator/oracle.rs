//! What is true, as seen from outside: every entry that was committed, and every promise that was made.
//! It reads the region after each step of the server, and shares no logic with it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use embarcadero::{Ack, GlobalSeq, Order, Outcome, SessionId};
use embarcadero_protocol::{
    BatchHeader, BatchPayload, Entry, EntryWords, LogAge, LogTime, Refusal, SessionEndCause,
};
use embarcadero_shm::{MemberSlotView, Region};
use embarcadero_storage::read::GoiCursor;

use crate::streams::StreamOracle;

/// Names a batch, and determines its records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchLabel {
    pub publisher: usize,
    pub batch: u64,
    /// Its place in its client's input, through all of that client's runs. Zero if it has none.
    pub line: u64,
}

impl BatchLabel {
    pub fn records(self, longest: usize) -> Vec<Vec<u8>> {
        let mut random = fastrand::Rng::with_seed((self.publisher as u64) << 32 | self.batch);
        let record = |index| {
            format!(
                "{} {} {} {index} {}",
                self.publisher,
                self.batch,
                self.line,
                ".".repeat(random.usize(..longest))
            )
        };
        (0..=self.batch % 3)
            .map(record)
            .map(String::into_bytes)
            .collect()
    }

    fn of(record: &[u8]) -> Self {
        let mut numbers = str::from_utf8(record)
            .unwrap()
            .split(' ')
            .map(|it| it.parse::<u64>().unwrap());
        let [run, batch, line] = [(); 3].map(|()| numbers.next().unwrap());
        Self {
            publisher: run as usize,
            batch,
            line,
        }
    }
}

/// What a keyed batch has, whoever sends it. Now and then that is something else.
pub fn keyed_records(key: u8, is_odd: bool) -> Vec<Vec<u8>> {
    (0..=key % 3)
        .map(|index| format!("key {key} {index} {is_odd}").into_bytes())
        .collect()
}

/// What a publisher has asked for.
#[derive(Clone, Copy)]
pub struct PublisherSpec {
    pub client: usize,
    pub order: Order,
    pub stops: bool,
    pub ack: Ack,
    pub longest: usize,
}

/// One publisher, from its start to its death.
pub struct PublisherHistory {
    pub spec: PublisherSpec,
    /// What it has been told of its batches, in order.
    pub outcomes: Vec<Outcome>,
    /// Those that have had their turn in the log, with their entries.
    entries: BTreeMap<u64, u64>,
    /// Those that had, until a region was lost.
    rewound: Vec<u64>,
}

pub struct ObservedEntry {
    pub words: EntryWords,
    pub payload: Vec<u8>,
    label: Option<BatchLabel>,
    age: LogAge,
}

impl ObservedEntry {
    pub fn entry(&self) -> Entry {
        Entry::decode(self.words).unwrap().0
    }

    /// The records of a batch that is committed or repeats one.
    fn records(&self) -> Option<u64> {
        match self.entry() {
            Entry::Committed { batch, .. }
            | Entry::Refused {
                batch,
                refusal: Refusal::Repeat(_),
            } => Some(batch.records().into()),
            _ => None,
        }
    }
}

pub struct LogOracle {
    pub log: Vec<ObservedEntry>,
    pub streams: StreamOracle,
    /// Each record's entry, in all streams.
    pub records: Vec<u64>,
    /// The highest `durable_seq` that was ever published, or entry that was read as durable.
    pub durable: u64,
    /// Where the log was cut each time that a region was lost.
    pub cuts: Vec<u64>,
    pub has_expired_any: bool,
    pub publishers: Vec<PublisherHistory>,
    /// Each session's run, and its first batch there.
    pub sessions: HashMap<SessionId, (usize, u64)>,
    lines: HashMap<usize, u64>,
    /// For each seat of the region, the last entry there that it has looked at.
    checked: Vec<u64>,
}

impl LogOracle {
    pub fn new(key_ttl: Duration) -> Self {
        let (log, records, durable, cuts, has_expired_any, runs, sessions, lines) =
            Default::default();
        Self {
            log,
            streams: StreamOracle::new(key_ttl),
            records,
            durable,
            cuts,
            has_expired_any,
            publishers: runs,
            sessions,
            lines,
            checked: Vec::new(),
        }
    }

    pub fn add_publisher(&mut self, terms: PublisherSpec) -> usize {
        let (outcomes, turns, rewound) = Default::default();
        self.publishers.push(PublisherHistory {
            spec: terms,
            outcomes,
            entries: turns,
            rewound,
        });
        self.publishers.len() - 1
    }

    pub fn end(&self) -> u64 {
        self.log.len() as u64
    }

    /// Takes in what the region has committed since the last look.
    pub fn observe(&mut self, region: &Region) {
        let seats = region.geometry().member_slots.into();
        self.checked.resize(seats, 0);
        let seats: Vec<_> = (0..seats)
            .map(|it| region.member_slot(it))
            .filter(|it| it.term() > 0 || !region.geometry().is_committee)
            .collect();
        assert!(
            seats.iter().any(|seat| seat.committed() >= self.end()),
            "G6: committed entries are gone, and their region is not"
        );
        for seat in &seats {
            self.durable = self.durable.max(seat.durable());
            self.compare(seat);
            self.extend(region, seat);
        }
    }

    /// A member that has been deposed may still commit, and one that takes over commits the same again.
    fn compare(&mut self, seat: &MemberSlotView) {
        let goi = seat.goi();
        let mut words = [[0; 8]];
        let from = std::mem::replace(&mut self.checked[seat.index()], seat.committed());
        for position in from.max(goi.oldest())..seat.committed().min(self.end()) {
            goi.copy(position, &mut words).unwrap();
            let known = self.log[position as usize].words;
            assert_eq!(
                words[0],
                known,
                "G1: two seats differ in entry {}",
                position + 1
            );
        }
    }

    /// The log's age at its next entry. A timestamp goes back only where the log records a step.
    fn age_at(&self, entry: &Entry, time: LogTime) -> LogAge {
        let Some(last) = self.log.last() else {
            return LogAge(0);
        };
        let reached = match *entry {
            Entry::IncarnationBegan { .. } => return last.age,
            Entry::Clock { before, .. } => before,
            _ => time,
        };
        LogAge(
            last.age.0
                + reached
                    .0
                    .checked_sub(last.words[7])
                    .expect("a timestamp has gone back"),
        )
    }

    /// The running time that the log has counted.
    pub fn age(&self) -> LogAge {
        self.log.last().map_or(LogAge(0), |last| last.age)
    }

    fn extend(&mut self, region: &Region, seat: &MemberSlotView) {
        if seat.committed() <= self.end() {
            return;
        }
        let mut cursor = GoiCursor::new(seat, GlobalSeq(self.end()));
        while let Some((entry, time)) = cursor
            .advance(seat.committed())
            .expect("G1: an entry was overwritten at once")
        {
            self.has_expired_any |= matches!(
                entry,
                Entry::Ended {
                    cause: SessionEndCause::Expired,
                    ..
                }
            );
            let words = entry.encode(time);
            let mut payload = Vec::new();
            let place = match entry {
                Entry::Refused {
                    refusal: Refusal::Repeat(_),
                    ..
                } => None,
                Entry::Refused { batch, .. } => Some((batch.source().lane, batch.payload())),
                _ => Entry::payload(&words),
            };
            if let Some((lane, place)) = place {
                payload.resize(place.len as usize, 0);
                region
                    .lane(lane)
                    .copy(place.offset, &mut payload)
                    .expect("G10: a payload was overwritten before its commit");
            }
            let age = self.age_at(&entry, time);
            self.streams.observe(&entry, self.end() + 1, age, &payload);
            let label = match entry {
                Entry::Committed { batch, .. } => Some(self.commit(&batch, &payload)),
                Entry::Refused { batch, .. } => Some(self.label_of(&batch)),
                _ => None,
            };
            payload.truncate(Entry::payload(&words).map_or(0, |(_, place)| place.len as usize));
            self.log.push(ObservedEntry {
                words,
                payload,
                label,
                age,
            });
            label.inspect(|&label| self.check_batch_order(label));
        }
    }

    fn label_of(&self, batch: &BatchHeader) -> BatchLabel {
        let (run, first) = self.sessions[&batch.session()];
        BatchLabel {
            publisher: run,
            batch: first + batch.client_seq().0 - 1,
            line: 0,
        }
    }

    fn commit(&mut self, batch: &BatchHeader, payload: &[u8]) -> BatchLabel {
        let (records, entry): (Vec<_>, _) = (
            BatchPayload::parse(batch.flags(), payload)
                .unwrap()
                .records
                .collect(),
            self.end() + 1,
        );
        self.records.extend(records.iter().map(|_| entry));
        if batch.has_any_flag(BatchHeader::KEY) {
            return self.label_of(batch);
        }
        let label = BatchLabel::of(records[0]);
        let PublisherSpec {
            client, longest, ..
        } = self.publishers[label.publisher].spec;
        assert_eq!(
            records,
            label.records(longest),
            "G10: the log has what was sent"
        );
        if label.line > 0 {
            let line = self.lines.insert(client, label.line).unwrap_or(0);
            assert_eq!(
                label.line,
                line + 1,
                "G5: a client that resumes has each line once"
            );
        }
        label
    }

    /// The last entry is this batch's.
    fn check_batch_order(&mut self, label: BatchLabel) {
        let entry = self.end();
        let run = &mut self.publishers[label.publisher];
        let is_in = |entry: u64| self.log[entry as usize - 1].records().is_some();
        // A refusal that its publisher never heard of is void once its session has expired.
        let session = |entry: u64| self.log[entry as usize - 1].entry().session();
        while let Some(turn) = run.entries.last_entry()
            && !(is_in(*turn.get())
                || session(*turn.get()) == session(entry)
                || *turn.key() as usize <= run.outcomes.len())
        {
            turn.remove();
        }
        let (before, its_entry) = run
            .entries
            .last_key_value()
            .map_or((0, None), |(&batch, &entry)| (batch, Some(entry)));
        assert!(
            run.entries.insert(label.batch, entry).is_none(),
            "G5: {label:?} is in the log twice"
        );
        match run.spec.order {
            Order::Gapped => assert!(label.batch > before, "G3: {label:?} follows batch {before}"),
            Order::Strict => assert_eq!(label.batch, before + 1, "G4: {label:?} is not the next"),
            _ => {}
        }
        let outcome = run.outcomes.get(label.batch as usize - 1);
        if is_in(entry) {
            assert!(
                !run.spec.stops || its_entry.is_none_or(is_in),
                "G4: {label:?} is committed after a refusal"
            );
            assert!(
                matches!(outcome, None | Some(Outcome::Unknown)),
                "G7: {label:?} is committed after {outcome:?}"
            );
        }
    }

    /// A new region has taken over the entries up to `base`.
    pub fn cut(&mut self, base: u64, was_region_lost: bool) {
        assert!(
            base <= self.end(),
            "G1: the journal has entries that were never committed"
        );
        assert!(
            base >= self.durable,
            "G6: the log goes on from {base}, and {} was durable",
            self.durable
        );
        assert!(
            was_region_lost || base == self.end(),
            "G6: ordered entries are gone, and their region was not lost"
        );
        for label in self
            .log
            .drain(base as usize..)
            .rev()
            .filter_map(|it| it.label)
        {
            let run = &mut self.publishers[label.publisher];
            let is_acknowledged = matches!(
                run.outcomes.get(label.batch as usize - 1),
                Some(Outcome::Committed { .. } | Outcome::Refused)
            );
            assert!(
                !(is_acknowledged && run.spec.ack == Ack::Durable),
                "G6: {label:?} was acknowledged as durable, and is gone"
            );
            run.entries.remove(&label.batch);
            run.rewound.push(label.batch);
            if label.line > 0 {
                self.lines.insert(run.spec.client, label.line - 1);
            }
        }
        self.records
            .truncate(self.records.partition_point(|&entry| entry <= base));
        self.streams.cut(base);
        self.cuts.push(base);
        self.checked.clear();
        self.durable = base;
    }

    /// A publisher reports the outcome of its next batch.
    pub fn report(&mut self, run: usize, batch: u64, outcome: Outcome, may_be_unknown: bool) {
        let PublisherHistory {
            spec: PublisherSpec {
                order, stops, ack, ..
            },
            outcomes,
            entries: turns,
            rewound,
        } = &mut self.publishers[run];
        outcomes.push(outcome);
        assert_eq!(
            batch,
            outcomes.len() as u64,
            "G7: each batch has one outcome"
        );
        let turn = turns
            .get(&batch)
            .map(|&seq| (GlobalSeq(seq), self.log[seq as usize - 1].entry()));
        let is_covered = *ack != Ack::Durable || turn.is_none_or(|(seq, _)| seq.0 <= self.durable);
        let is_true = match (outcome, turn) {
            (
                Outcome::Committed {
                    at, deduplicated, ..
                },
                Some((seq, Entry::Committed { first, .. })),
            ) => at.is_none_or(|at| at == (seq, first)) && !deduplicated && is_covered,
            (
                Outcome::Committed {
                    at, deduplicated, ..
                },
                Some((
                    _,
                    Entry::Refused {
                        refusal: Refusal::Repeat(it),
                        ..
                    },
                )),
            ) => {
                at.is_none_or(|at| at == (it.entry, it.first))
                    && deduplicated == at.is_some()
                    && is_covered
            }
            (Outcome::Invalidated, Some((_, Entry::Refused { refusal, .. }))) => {
                *stops && !matches!(refusal, Refusal::Repeat(_))
            }
            (Outcome::Refused, Some((_, Entry::Refused { refusal, .. }))) => {
                !matches!(refusal, Refusal::AfterRefusal | Refusal::Repeat(_)) && is_covered
            }
            (Outcome::Committed { .. } | Outcome::Refused, None) => {
                *ack != Ack::Durable && rewound.contains(&batch)
            }
            (Outcome::Lost, None) => *order != Order::Strict,
            (Outcome::Invalidated, None) => true,
            (Outcome::Unknown, _) => may_be_unknown || *order == Order::AtMostOnce,
            _ => false,
        };
        assert!(
            is_true,
            "G7: batch {batch} of run {run} is reported {outcome:?}, and its entry is {turn:?}"
        );
    }

    /// The records that a run has in the log, or has repeated.
    pub fn records_of(&self, run: usize) -> u64 {
        self.publishers[run]
            .entries
            .values()
            .filter_map(|&entry| self.log[entry as usize - 1].records())
            .sum()
    }

    /// Whether a run has been told of a commit or a refusal that is no longer in the log.
    pub fn has_lost_acknowledged(&self, run: usize) -> bool {
        let PublisherHistory {
            outcomes,
            entries: turns,
            ..
        } = &self.publishers[run];
        outcomes.iter().zip(1..).any(|(it, batch)| {
            matches!(it, Outcome::Committed { .. } | Outcome::Refused)
                && !turns.contains_key(&batch)
        })
    }
}
