//! A subscriber, which runs one production reader after another from random starts.

use std::time::Duration;

use embarcadero::unstable::protocol::Words;
use embarcadero::{Error, ErrorCode, Item, Level, Log, Reader};
use embarcadero_shm::crash;
use fastrand::Rng;

use crate::Tally;
use crate::oracle::Oracle;

pub struct Subscriber {
    log: Log,
    is_remote: bool,
    level: Level,
    pub is_reliable: bool,
    running: Option<Running>,
}

struct Running {
    reader: Reader,
    /// The record that must come next, if that is known.
    next: Option<u64>,
    /// The last entry that it has returned, or that its start was counted back from.
    reached: u64,
    /// The last entry that it has returned, as the log then had it.
    last: Option<(u64, Option<Words>)>,
    /// Whether it has found nothing since then.
    has_waited: bool,
    /// The regions that had been replaced when it began.
    cuts: usize,
}

impl Subscriber {
    pub fn new((log, is_remote): (Log, bool), random: &mut Rng) -> Self {
        let level = random.choice([Level::Ordered, Level::Durable]).unwrap();
        Self { log, is_remote, level, is_reliable: random.u8(..4) == 0, running: None }
    }

    pub fn start(&mut self, oracle: &Oracle, has_retention: bool, random: &mut Rng) {
        let mut builder = self.log.reader().level(self.level).follow().timeout(Duration::MAX);
        if self.is_reliable {
            builder = builder.reliable();
        }
        let records = oracle.records.len() as u64;
        let (record, entry) = (random.u64(1..=records + 1), random.u64(1..=oracle.durable + 1));
        let (builder, next) = match random.u8(..4) {
            0 => (builder, (!has_retention).then_some(1)),
            1 => (builder.from(record), Some(record)),
            2 => (
                builder.from_entry(entry),
                Some(oracle.records.partition_point(|&it| it < entry) as u64 + 1),
            ),
            _ => (builder.last(random.u64(..50)), None),
        };
        let reached = match next {
            // Its broker counts back from a later end.
            None if self.is_remote => u64::MAX,
            None => oracle.end(),
            Some(_) => 0,
        };
        self.running = match builder.start() {
            Err(error) if error.code() == ErrorCode::Trimmed && has_retention => None,
            Err(error) if error.code() == ErrorCode::NoServer && self.is_remote => None,
            reader => Some(Running {
                reader: reader.unwrap(),
                next,
                reached,
                last: None,
                has_waited: false,
                cuts: oracle.cuts.len(),
            }),
        };
    }

    pub fn step(
        &mut self,
        oracle: &mut Oracle,
        has_retention: bool,
        random: &mut Rng,
        tally: &mut Tally,
    ) {
        let Some(Running { reader, next, reached, last, has_waited, cuts }) = &mut self.running
        else {
            return;
        };
        let cannot_start = |error: &Error| {
            error.code() == ErrorCode::NoServer
                || error.code() == ErrorCode::Trimmed && has_retention
        };
        for _ in 0..random.usize(1..40) {
            // What it reads from a region that has been replaced may be gone, and then it must hear so.
            let cut =
                oracle.cuts[*cuts..].iter().copied().min().filter(|_| self.level == Level::Ordered);
            let batch = match reader.next_item_within(Duration::ZERO) {
                Ok(Some(Item::Batch(batch))) => batch,
                Ok(_) => return *has_waited = true,
                // What a local reader is told as it starts.
                Err(error) if self.is_remote && last.is_none() && cannot_start(&error) => {
                    return self.running = None;
                }
                Err(error) => {
                    let has_cause = match error.code() {
                        ErrorCode::Rewound => error
                            .number()
                            .is_some_and(|it| it < *reached && cut.is_some_and(|cut| cut <= it)),
                        ErrorCode::Trimmed => {
                            has_retention
                                && next.is_none_or(|next| {
                                    error.number() >= Some(next) || cut.is_some()
                                })
                        }
                        _ => false,
                    };
                    assert!(
                        has_cause,
                        "G10: a reader at record {next:?} has failed for no reason: {error}"
                    );
                    tally.count(if error.code() == ErrorCode::Rewound {
                        "readers rewound"
                    } else {
                        "readers trimmed"
                    });
                    self.running = None;
                    return;
                }
            };
            tally.add("batches read through brokers", self.is_remote.into());
            let (entry, first, records) =
                (batch.global_seq.0, batch.stream_seq.0, batch.records().collect::<Vec<_>>());
            assert_eq!(
                next.replace(first + records.len() as u64).unwrap_or(first),
                first,
                "G1: a reader has no hole and no repeat"
            );
            let label = oracle.log.get(entry as usize - 1).and_then(|it| it.label);
            let expected =
                label.map(|it| it.records(oracle.runs[it.run].longest)).unwrap_or_default();
            let is_in_log = oracle.records.get(first as usize - 1) == Some(&entry)
                && expected.iter().rev().take(records.len()).eq(records.iter().rev());
            let is_of_lost_region = cut.is_some_and(|cut| entry > cut) && !is_in_log;
            assert!(
                is_in_log || is_of_lost_region,
                "G1: entry {entry} of a reader is not the log's"
            );
            if self.level == Level::Durable {
                oracle.durable = oracle.durable.max(entry);
            }
            let still_stands = |(entry, words): &(u64, Option<Words>)| {
                oracle.log.get(*entry as usize - 1).map(|it| it.words) == *words && words.is_some()
            };
            // Until it has waited it is in the same region, whose entries may match the next one's by chance.
            assert!(
                !std::mem::take(has_waited) || !is_in_log || last.as_ref().is_none_or(still_stands),
                "G10: a reader goes on to entry {entry} after {last:?}, which is gone"
            );
            *last = Some((entry, is_in_log.then(|| oracle.log[entry as usize - 1].words)));
            *reached = (*reached).max(entry);
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_at_end(&self, oracle: &Oracle) -> bool {
        self.running
            .as_ref()
            .is_some_and(|it| it.next.is_none_or(|next| next > oracle.records.len() as u64))
    }

    pub fn kill(&mut self) {
        crash::bury(self.running.take());
    }
}
