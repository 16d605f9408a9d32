//! The oracle records every committed entry and every outcome that a publisher was told, and checks
//! the guarantees (G1 to G10) against them. It reads the region after each step of a server, and
//! shares no logic with the server.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use embarcadero::{Ack, GlobalSeq, Order, Outcome, SessionId};
use embarcadero_protocol::{
    BatchHeader, BatchPayload, Entry, EntryWords, LogAge, LogTimestamp, Refusal, SessionEndCause,
};
use embarcadero_shm::{MemberSlotView, Region};
use embarcadero_storage::read::GoiCursor;

use crate::streams::StreamOracle;

/// Identifies a batch. The batch's records are derived from the label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchLabel {
    pub publisher: usize,
    pub batch: u64,
    /// The batch's position in its client's input, across all of the client's publishers. Zero if
    /// the client does not resume.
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
        let [publisher, batch, line] = [(); 3].map(|()| numbers.next().unwrap());
        Self {
            publisher: publisher as usize,
            batch,
            line,
        }
    }
}

/// The records of a batch with this key, whoever sends it. With `is_odd` they differ, so that the
/// key is reused.
pub fn keyed_records(key: u8, is_odd: bool) -> Vec<Vec<u8>> {
    (0..=key % 3)
        .map(|index| format!("key {key} {index} {is_odd}").into_bytes())
        .collect()
}

/// The options that a publisher was opened with.
#[derive(Clone, Copy)]
pub struct PublisherSpec {
    pub client: usize,
    pub order: Order,
    pub stops: bool,
    pub ack: Ack,
    pub longest: usize,
}

/// What the oracle knows of one publisher, from its start to its death.
pub struct PublisherHistory {
    pub spec: PublisherSpec,
    /// The outcomes that the publisher has reported, in the order of its batches.
    pub outcomes: Vec<Outcome>,
    /// For each batch that the log has committed or refused, its entry.
    entries: BTreeMap<u64, u64>,
    /// The batches whose entries were lost with a region.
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

    /// The number of records, if the entry commits a batch or deduplicates one.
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
    /// The entry of each record, across all streams.
    pub records: Vec<u64>,
    /// The highest entry that was ever published as `durable_seq`, or was read as durable.
    pub durable: u64,
    /// For each new region, the last entry that it inherited.
    pub cuts: Vec<u64>,
    pub has_expired_any: bool,
    pub publishers: Vec<PublisherHistory>,
    /// For each session, its publisher and the first batch sent in it.
    pub sessions: HashMap<SessionId, (usize, u64)>,
    lines: HashMap<usize, u64>,
    /// For each member slot, the last entry that the oracle has checked there.
    checked: Vec<u64>,
}

impl LogOracle {
    pub fn new(key_ttl: Duration) -> Self {
        Self {
            log: Vec::new(),
            streams: StreamOracle::new(key_ttl),
            records: Vec::new(),
            durable: 0,
            cuts: Vec::new(),
            has_expired_any: false,
            publishers: Vec::new(),
            sessions: HashMap::new(),
            lines: HashMap::new(),
            checked: Vec::new(),
        }
    }

    pub fn add_publisher(&mut self, spec: PublisherSpec) -> usize {
        self.publishers.push(PublisherHistory {
            spec,
            outcomes: Vec::new(),
            entries: BTreeMap::new(),
            rewound: Vec::new(),
        });
        self.publishers.len() - 1
    }

    pub fn end(&self) -> u64 {
        self.log.len() as u64
    }

    /// Checks and records the entries that the region has committed since the last call.
    pub fn observe(&mut self, region: &Region) {
        let slots = region.geometry().member_slots.into();
        self.checked.resize(slots, 0);
        let slots: Vec<_> = (0..slots)
            .map(|it| region.member_slot(it))
            .filter(|it| it.term() > 0 || !region.geometry().is_committee)
            .collect();
        assert!(
            slots.iter().any(|slot| slot.committed() >= self.end()),
            "G6: committed entries are gone, and their region is not"
        );
        for slot in &slots {
            self.durable = self.durable.max(slot.durable());
            self.compare(slot);
            self.extend(region, slot);
        }
    }

    /// Checks that a slot agrees with the known log. A deposed member may still commit, and a
    /// member that takes over commits the same entries again.
    fn compare(&mut self, slot: &MemberSlotView) {
        let goi = slot.goi();
        let mut words = [[0; 8]];
        let from = std::mem::replace(&mut self.checked[slot.index()], slot.committed());
        for position in from.max(goi.oldest())..slot.committed().min(self.end()) {
            goi.copy(position, &mut words).unwrap();
            let known = self.log[position as usize].words;
            assert_eq!(
                words[0],
                known,
                "G1: two member slots differ in entry {}",
                position + 1
            );
        }
    }

    /// The log's age at its next entry. A timestamp goes back only where the log records a step.
    fn age_at(&self, entry: &Entry, time: LogTimestamp) -> LogAge {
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

    fn extend(&mut self, region: &Region, slot: &MemberSlotView) {
        if slot.committed() <= self.end() {
            return;
        }
        let mut cursor = GoiCursor::new(slot, GlobalSeq(self.end()));
        while let Some((entry, time)) = cursor
            .advance(slot.committed())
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
            if let Some(label) = label {
                self.check_batch_order(label);
            }
        }
    }

    fn label_of(&self, batch: &BatchHeader) -> BatchLabel {
        let (publisher, first) = self.sessions[&batch.session()];
        BatchLabel {
            publisher,
            batch: first + batch.client_seq().0 - 1,
            line: 0,
        }
    }

    fn commit(&mut self, batch: &BatchHeader, payload: &[u8]) -> BatchLabel {
        let contents = BatchPayload::parse(batch.flags(), payload).unwrap();
        let records: Vec<_> = contents.records.collect();
        let entry = self.end() + 1;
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

    /// Checks the order and uniqueness of the batch in the log's last entry.
    fn check_batch_order(&mut self, label: BatchLabel) {
        let entry = self.end();
        let publisher = &mut self.publishers[label.publisher];
        let is_committed = |entry: u64| self.log[entry as usize - 1].records().is_some();
        // A refusal that its publisher never heard of is void once its session has expired.
        let session = |entry: u64| self.log[entry as usize - 1].entry().session();
        while let Some(batch_entry) = publisher.entries.last_entry()
            && !(is_committed(*batch_entry.get())
                || session(*batch_entry.get()) == session(entry)
                || *batch_entry.key() as usize <= publisher.outcomes.len())
        {
            batch_entry.remove();
        }
        let (before, previous_entry) = publisher
            .entries
            .last_key_value()
            .map_or((0, None), |(&batch, &entry)| (batch, Some(entry)));
        assert!(
            publisher.entries.insert(label.batch, entry).is_none(),
            "G5: {label:?} is in the log twice"
        );
        match publisher.spec.order {
            Order::Gapped => assert!(label.batch > before, "G3: {label:?} follows batch {before}"),
            Order::Strict => assert_eq!(label.batch, before + 1, "G4: {label:?} is not the next"),
            _ => {}
        }
        let outcome = publisher.outcomes.get(label.batch as usize - 1);
        if is_committed(entry) {
            assert!(
                !publisher.spec.stops || previous_entry.is_none_or(is_committed),
                "G4: {label:?} is committed after a refusal"
            );
            assert!(
                matches!(outcome, None | Some(Outcome::Unknown)),
                "G7: {label:?} is committed after {outcome:?}"
            );
        }
    }

    /// Records that a new region has inherited the entries up to `base`, and checks what was lost.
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
            let publisher = &mut self.publishers[label.publisher];
            let is_acknowledged = matches!(
                publisher.outcomes.get(label.batch as usize - 1),
                Some(Outcome::Committed { .. } | Outcome::Refused)
            );
            assert!(
                !(is_acknowledged && publisher.spec.ack == Ack::Durable),
                "G6: {label:?} was acknowledged as durable, and is gone"
            );
            publisher.entries.remove(&label.batch);
            publisher.rewound.push(label.batch);
            if label.line > 0 {
                self.lines.insert(publisher.spec.client, label.line - 1);
            }
        }
        self.records
            .truncate(self.records.partition_point(|&entry| entry <= base));
        self.streams.cut(base);
        self.cuts.push(base);
        self.checked.clear();
        self.durable = base;
    }

    /// Checks the outcome that a publisher reports for its next batch.
    pub fn report(&mut self, publisher: usize, batch: u64, outcome: Outcome, may_be_unknown: bool) {
        let PublisherHistory {
            spec: PublisherSpec {
                order, stops, ack, ..
            },
            outcomes,
            entries,
            rewound,
        } = &mut self.publishers[publisher];
        outcomes.push(outcome);
        assert_eq!(
            batch,
            outcomes.len() as u64,
            "G7: each batch has one outcome"
        );
        let batch_entry = entries
            .get(&batch)
            .map(|&seq| (GlobalSeq(seq), self.log[seq as usize - 1].entry()));
        let is_covered =
            *ack != Ack::Durable || batch_entry.is_none_or(|(seq, _)| seq.0 <= self.durable);
        let is_true = match (outcome, batch_entry) {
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
            "G7: batch {batch} of publisher {publisher} is reported {outcome:?}, and its entry is {batch_entry:?}"
        );
    }

    /// The number of a publisher's records that the log has committed or deduplicated.
    pub fn records_of(&self, publisher: usize) -> u64 {
        self.publishers[publisher]
            .entries
            .values()
            .filter_map(|&entry| self.log[entry as usize - 1].records())
            .sum()
    }

    /// True if a publisher has been told of a commit or a refusal that is no longer in the log.
    pub fn has_lost_acknowledged(&self, publisher: usize) -> bool {
        let PublisherHistory {
            outcomes, entries, ..
        } = &self.publishers[publisher];
        outcomes.iter().zip(1..).any(|(it, batch)| {
            matches!(it, Outcome::Committed { .. } | Outcome::Refused)
                && !entries.contains_key(&batch)
        })
    }
}
