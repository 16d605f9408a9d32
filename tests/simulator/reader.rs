//! A simulated subscriber, which runs one production reader after another from random starts.

use std::time::Duration;

use embarcadero::{Error, ErrorCode, Item, Level, Log, Reader, Stream};
use embarcadero_protocol::{BatchPayload, Entry, EntryWords, StreamId, StreamScope};
use embarcadero_shm::crash;
use embarcadero_storage::journal::JournalManifest;
use fastrand::Rng;

use crate::EventCounts;
use crate::oracle::LogOracle;
use crate::selection::ExpectedSelection;

pub struct SimulatedSubscriber {
    log: Log,
    is_remote: bool,
    level: Level,
    pub is_reliable: bool,
    running: Option<RunningReader>,
}

struct RunningReader {
    /// The reader began in the journal of a member that was not running.
    is_at_stopped_member: bool,
    reader: Reader,
    /// A reader of several streams counts the positions of all.
    scope: StreamScope,
    selection: Option<ExpectedSelection>,
    /// The last durable entry when the reader began, from which on it goes by the actor's rights.
    /// At a stopped member, this is the last entry that the member knows to be durable.
    began: u64,
    /// The record that must come next, if that is known.
    next: Option<u64>,
    /// The reader's start, if that was given as an entry.
    from_entry: Option<u64>,
    /// The last entry that the reader has returned, or that its start was counted back from.
    reached: u64,
    /// The last entry that the reader has returned, with its words as the log then had them.
    last: Option<(u64, Option<EntryWords>)>,
    /// True if the reader has found nothing to read since it returned `last`.
    has_waited: bool,
    /// The number of regions that had been replaced when the reader began.
    cuts: usize,
}

/// The entry of each record in a scope.
fn records_in(scope: StreamScope, oracle: &LogOracle) -> &[u64] {
    match scope {
        StreamScope::Stream(stream) => &oracle.streams.streams[stream.index()].records,
        StreamScope::All | StreamScope::Several(_) => &oracle.records,
    }
}

/// True if a reader that `began` at this entry may leave out the record at this position of all
/// streams.
fn may_be_left_out(
    position: u64,
    selection: Option<&ExpectedSelection>,
    actor: &str,
    began: u64,
    oracle: &LogOracle,
) -> bool {
    let entry = oracle.records[position as usize - 1];
    let (batch, _) = Entry::decode_committed(&oracle.log[entry as usize - 1].words).unwrap();
    let stream = &oracle.streams.streams[batch.stream().index()];
    selection.is_some_and(|selection| !selection.requires(&stream.name, entry))
        || stream.has_been(false, actor, began.max(entry))
}

impl SimulatedSubscriber {
    fn actor<'a>(&self, oracle: &'a LogOracle) -> &'a str {
        oracle
            .streams
            .actors
            .iter()
            .find(|actor| actor.starts_with("system:") == self.is_remote)
            .map_or("", String::as_str)
    }

    /// The last entry that the manifest of the reader's own directory calls durable.
    fn stored_durable(&self) -> u64 {
        let manifest = JournalManifest::read(&*self.log.local().unwrap().disk);
        let manifest = manifest.ok().flatten();
        manifest.map_or(0, |it| {
            it.committee_durable.unwrap_or(0).min(it.durable.seq)
        })
    }

    pub fn new((log, is_remote): (Log, bool), random: &mut Rng) -> Self {
        let level = random.choice([Level::Ordered, Level::Durable]).unwrap();
        Self {
            log,
            is_remote,
            level,
            is_reliable: random.u8(..4) == 0,
            running: None,
        }
    }

    pub fn start(
        &mut self,
        streams: &[Stream],
        is_at_stopped_member: bool,
        oracle: &LogOracle,
        has_retention: bool,
        random: &mut Rng,
    ) {
        // A member that does not run may not know of the latest streams.
        let streams = if is_at_stopped_member { &[] } else { streams };
        // Such a member's journal may also have ordered entries that the log has lost already.
        let level = if is_at_stopped_member {
            Level::Durable
        } else {
            self.level
        };
        let mut builder = self
            .log
            .reader()
            .level(level)
            .follow()
            .timeout(Duration::MAX);
        if self.is_reliable {
            builder = builder.reliable();
        }
        let mut selection = None;
        let (builder, scope) = match random.choice(streams.iter().zip(0..u32::MAX)) {
            _ if random.u8(..4) == 0 => (builder.all(), StreamScope::All),
            Some(_) if random.bool() => {
                let (builder, chosen) = ExpectedSelection::choose(builder, streams, random);
                selection = Some(chosen);
                (builder, StreamScope::All)
            }
            Some((stream, id)) => (builder.stream(stream), StreamScope::Stream(StreamId(id))),
            None => (builder, StreamScope::DEFAULT),
        };
        let records = records_in(scope, oracle);
        let record = random.u64(1..=records.len() as u64 + 1);
        let entry = random.u64(1..=oracle.durable + 1);
        let mut from_entry = None;
        let (builder, next) = match random.u8(..4) {
            0 => (builder, (!has_retention).then_some(1)),
            1 => (builder.from(record), Some(record)),
            2 => (
                builder.from_entry(*from_entry.insert(entry)),
                Some(records.partition_point(|&it| it < entry) as u64 + 1),
            ),
            _ => (builder.last(random.u64(..50)), None),
        };
        let reached = match next {
            // The reader's positions also count the entries that it leaves out.
            _ if selection.is_some() => u64::MAX,
            // A remote reader's broker counts back from a later end.
            None if self.is_remote => u64::MAX,
            None => oracle.end(),
            Some(_) => 0,
        };
        self.running = match builder.start() {
            Err(error) if error.code() == ErrorCode::Trimmed && has_retention => None,
            Err(error) if error.code() == ErrorCode::NoServer && self.is_remote => None,
            // The member's disk has been wiped.
            Err(error) if error.code() == ErrorCode::NoServer && is_at_stopped_member => None,
            Err(error) if error.code() == ErrorCode::NotAMember => None,
            Err(error) if is_failed_sync(&error) => None,
            reader => Some(RunningReader {
                scope,
                selection,
                is_at_stopped_member,
                began: if is_at_stopped_member && !self.is_remote {
                    self.stored_durable().min(oracle.durable)
                } else {
                    oracle.durable
                },
                reader: reader.unwrap(),
                next,
                from_entry,
                reached,
                last: None,
                has_waited: false,
                cuts: oracle.cuts.len(),
            }),
        };
    }

    /// Adds a stream to a reader of several, or removes one.
    pub fn change_streams(
        &mut self,
        streams: &[Stream],
        oracle: &LogOracle,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        if let Some(running) = &mut self.running
            && let Some(selection) = &mut running.selection
            && let Some(stream) = random.choice(streams)
        {
            match selection.toggle(&mut running.reader, stream, self.is_remote, oracle) {
                Ok(()) => events.count("streams added to or removed from readers"),
                // The reader has failed, which its next step checks.
                Err(error) => assert!(self.is_remote, "{error}"),
            }
        }
    }

    pub fn step(
        &mut self,
        oracle: &mut LogOracle,
        has_retention: bool,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        let actor = &self.actor(oracle).to_owned();
        let Some(RunningReader {
            reader,
            scope,
            selection,
            is_at_stopped_member,
            began,
            next,
            from_entry,
            reached,
            last,
            has_waited,
            cuts,
        }) = &mut self.running
        else {
            return;
        };
        let cannot_start = |error: &Error| {
            error.code() == ErrorCode::NoServer
                || error.code() == ErrorCode::Trimmed && has_retention
        };
        for _ in 0..random.usize(1..40) {
            // Entries read from a replaced region may be gone, and the reader must then report
            // that.
            let cut = oracle.cuts[*cuts..]
                .iter()
                .copied()
                .min()
                .filter(|_| self.level == Level::Ordered);
            let batch = match reader.next_item_within(Duration::ZERO) {
                Ok(Some(Item::Batch(batch))) => batch,
                Ok(_) => {
                    *has_waited = true;
                    return;
                }
                // A remote reader gets here the errors that a local reader gets from `start`.
                Err(error) if self.is_remote && last.is_none() && cannot_start(&error) => {
                    self.running = None;
                    return;
                }
                Err(error) if is_failed_sync(&error) => {
                    self.running = None;
                    return;
                }
                Err(error) => {
                    let has_cause = match error.code() {
                        // The last cold start that the reader's member took part in may have been
                        // abandoned.
                        ErrorCode::Rewound
                            if *is_at_stopped_member && error.number() == Some(0) =>
                        {
                            true
                        }
                        ErrorCode::Rewound => error
                            .number()
                            .is_some_and(|it| it < *reached && cut.is_some_and(|cut| cut <= it)),
                        // The reader had to wait for its member's journal to find its start, so the
                        // error names an entry.
                        ErrorCode::Trimmed
                            if last.is_none()
                                && from_entry.is_some()
                                && error.to_string().contains("first entry") =>
                        {
                            has_retention && error.number() > *from_entry
                        }
                        ErrorCode::Trimmed => {
                            has_retention
                                && next.is_none_or(|next| {
                                    error.number() >= Some(next) || cut.is_some()
                                })
                        }
                        ErrorCode::NotAMember => match *scope {
                            StreamScope::Stream(stream) => {
                                oracle.cuts.len() > *cuts
                                    || oracle.streams.streams[stream.index()]
                                        .has_been(false, actor, *began)
                            }
                            StreamScope::All | StreamScope::Several(_) => false,
                        },
                        _ => false,
                    };
                    assert!(
                        has_cause,
                        "G10: a reader at record {next:?} has failed for no reason: {error}"
                    );
                    events.count(match error.code() {
                        ErrorCode::Rewound => "readers rewound",
                        ErrorCode::Trimmed => "readers trimmed",
                        _ => "readers turned away",
                    });
                    self.running = None;
                    return;
                }
            };
            events.add("batches read through brokers", self.is_remote.into());
            events.add(
                "batches read from all streams",
                (*scope == StreamScope::All).into(),
            );
            events.add(
                "batches read from a private stream",
                (batch.stream == "private").into(),
            );
            events.add(
                "private batches read by readers of several streams",
                (selection.is_some() && batch.stream == "private").into(),
            );
            let entry = batch.global_seq.0;
            let first = batch.position.0;
            let records = batch.records().collect::<Vec<_>>();
            let mut skipped = next.replace(first + records.len() as u64).unwrap_or(first)..first;
            let is_steady = oracle.cuts.len() == *cuts;
            let is_next = skipped.start == first
                || *scope == StreamScope::All
                    && !skipped.is_empty()
                    && (!is_steady
                        || skipped.all(|it| {
                            may_be_left_out(it, selection.as_ref(), actor, *began, oracle)
                        }));
            assert!(
                is_next,
                "G1: a reader of {scope:?} (remote: {}) has come to {first}, in entry {entry}, after {last:?} and {skipped:?}",
                self.is_remote
            );
            if let Some(selection) = selection {
                selection.observe(batch.stream, entry);
            }
            let is_in_log = oracle.log.get(entry as usize - 1).is_some_and(|logged| {
                let Some((logged_batch, _)) = Entry::decode_committed(&logged.words) else {
                    return false;
                };
                let stream = &oracle.streams.streams[logged_batch.stream().index()];
                assert!(
                    !is_steady || stream.has_been(true, actor, entry.max(*began)),
                    "entry {entry} is read by one who is no member"
                );
                let expected: Vec<_> = BatchPayload::parse(logged_batch.flags(), &logged.payload)
                    .unwrap()
                    .records
                    .collect();
                let numbers = [
                    (records_in(*scope, oracle), first),
                    (&stream.records, batch.stream_seq.0),
                ];
                let ends_here = |(entries, first): (&[u64], u64)| {
                    entries.partition_point(|&it| it <= entry) == first as usize - 1 + records.len()
                };
                scope.includes(logged_batch.stream())
                    && stream.name == batch.stream
                    && expected.ends_with(&records)
                    && numbers.into_iter().all(ends_here)
            });
            let is_of_lost_region = cut.is_some_and(|cut| entry > cut) && !is_in_log;
            assert!(
                is_in_log || is_of_lost_region,
                "G1: entry {entry} of a reader at {:?} (remote: {}), which began after {cuts} cuts, is not the log's",
                self.level,
                self.is_remote
            );
            if self.level == Level::Durable {
                oracle.durable = oracle.durable.max(entry);
            }
            let still_stands = |(entry, words): &(u64, Option<EntryWords>)| {
                oracle.log.get(*entry as usize - 1).map(|it| it.words) == *words && words.is_some()
            };
            // Until the reader has waited it is in the same region, whose entries may match the
            // next region's by chance.
            assert!(
                !std::mem::take(has_waited) || !is_in_log || last.as_ref().is_none_or(still_stands),
                "G10: a reader goes on to entry {entry} after {last:?}, which is gone"
            );
            *last = Some((
                entry,
                is_in_log.then(|| oracle.log[entry as usize - 1].words),
            ));
            *reached = (*reached).max(entry);
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_at_end(&self, oracle: &LogOracle) -> bool {
        self.running.as_ref().is_some_and(
            |&RunningReader {
                 scope,
                 ref selection,
                 next,
                 began,
                 cuts,
                 ..
             }| {
                let is_excused = |it| {
                    scope == StreamScope::All
                        && (oracle.cuts.len() > cuts
                            || may_be_left_out(
                                it,
                                selection.as_ref(),
                                self.actor(oracle),
                                began,
                                oracle,
                            ))
                };
                next.is_none_or(|next| {
                    (next..=records_in(scope, oracle).len() as u64).all(is_excused)
                })
            },
        )
    }

    pub fn kill(&mut self) {
        crash::drop_as_killed(self.running.take());
    }
}

/// A reader with no server syncs the journal's tail.
fn is_failed_sync(error: &Error) -> bool {
    error.to_string().ends_with("injected")
}
