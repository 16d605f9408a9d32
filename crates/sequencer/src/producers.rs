//! What each idempotent Kafka producer has last appended to each stream.
//!
//! A row is dropped only to make room, once it has been idle for longer than a producer retries.
//! The table allocates for a new row, and at most once a minute for a row that is in use.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use embarcadero_protocol::tenant::tenant_share;
use embarcadero_protocol::{LogAge, ProducerRefusal, ProducerSequence, StreamId, StreamSeq};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use crate::streams::StreamTable;

/// A Kafka producer has at most this many batches in flight for one partition.
const REMEMBERED_BATCHES: usize = 5;
/// The precision of a row's time of last use.
const USE_PRECISION: Duration = Duration::from_secs(60);
/// Clients give a batch up after 2 to 5 minutes by default.
const MIN_IDLE_TIME: Duration = Duration::from_secs(15 * 60);

/// A hash of a producer's id, its actor and its stream's name. So no actor reaches another's rows,
/// and a producer goes on in a stream that has been deleted and created again.
type RowKey = u128;
type ActorHash = u64;

/// A batch of an idempotent producer.
pub(crate) struct ProducerBatch {
    key: RowKey,
    actor: ActorHash,
    is_tenant: bool,
    stream: StreamId,
    sequence: ProducerSequence,
    records: u32,
}

impl ProducerBatch {
    pub fn new(
        sequence: ProducerSequence,
        records: u32,
        actor: &str,
        stream: StreamId,
        streams: &StreamTable,
    ) -> Self {
        let seed = xxh3_64_with_seed(actor.as_bytes(), sequence.producer);
        Self {
            key: xxh3_128_with_seed(streams.name(stream).as_bytes(), seed),
            actor: xxh3_64(actor.as_bytes()),
            is_tenant: streams.tenants().contains_key(actor),
            stream,
            sequence,
            records,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct AppendedBatch {
    sequence: u32,
    records: u32,
    first: StreamSeq,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ProducerRow {
    actor: ActorHash,
    used_at: LogAge,
    stream: StreamId,
    epoch: u16,
    /// The epoch's last batches, newest first. An unused place has no records.
    batches: [AppendedBatch; REMEMBERED_BATCHES],
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProducerTable {
    rows: BTreeMap<RowKey, ProducerRow>,
    /// Each actor's rows, by their times of last use.
    by_actor: BTreeMap<ActorHash, BTreeSet<(LogAge, RowKey)>>,
    by_use: BTreeSet<(LogAge, RowKey)>,
    has_dropped_rows: bool,
}

impl ProducerTable {
    /// Fails unless the batch is its producer's next, and there is room to remember it.
    pub fn check(
        &self,
        batch: &ProducerBatch,
        capacity: usize,
        now: LogAge,
    ) -> Result<(), ProducerRefusal> {
        let ProducerSequence { epoch, first, .. } = batch.sequence;
        let Some(row) = self.rows.get(&batch.key) else {
            // An unknown producer must begin at sequence 0. Kafka's broker accepts any number here,
            // which reorders the records if the batch with sequence 0 arrives late.
            if first != 0 && self.has_dropped_rows {
                return Err(ProducerRefusal::Forgotten);
            }
            if first != 0 {
                return Err(ProducerRefusal::OutOfOrder);
            }
            return match self.row_to_drop(batch, capacity) {
                Some((used_at, _)) if now.since(used_at) < MIN_IDLE_TIME => {
                    Err(ProducerRefusal::NoRoom)
                }
                _ => Ok(()),
            };
        };
        if epoch < row.epoch {
            return Err(ProducerRefusal::OldEpoch);
        }
        let mut expected = 0;
        if epoch == row.epoch {
            let is_same = |it: &&AppendedBatch| it.sequence == first && it.records == batch.records;
            // A stream that has been created again has none of the earlier batches. Some producers
            // go on counting in it, and others begin at 0.
            let is_new_stream = row.stream != batch.stream;
            match row.batches.iter().find(is_same) {
                _ if is_new_stream && first == 0 => return Ok(()),
                Some(_) if is_new_stream => return Err(ProducerRefusal::Forgotten),
                Some(earlier) => return Err(ProducerRefusal::Duplicate(earlier.first)),
                None => {}
            }
            expected = ProducerSequence::after(row.batches[0].sequence, row.batches[0].records);
        }
        if first != expected {
            return Err(ProducerRefusal::OutOfOrder);
        }
        Ok(())
    }

    /// The row that must go before the batch's producer gets a new one, with its time of last use.
    fn row_to_drop(&self, batch: &ProducerBatch, capacity: usize) -> Option<(LogAge, RowKey)> {
        let used = self.rows.len();
        let own = self.by_actor.get(&batch.actor).filter(|_| batch.is_tenant);
        let own_count = own.map_or(0, BTreeSet::len);
        if own_count >= tenant_share(capacity, 0) {
            return own?.first().copied();
        }
        // A tenant leaves as many rows free as it has, but may take over a row that is idle.
        let is_full = used + own_count >= capacity;
        self.by_use.first().copied().filter(|_| is_full)
    }

    /// Remembers a batch whose first record has got the number `first`.
    pub fn record(
        &mut self,
        batch: &ProducerBatch,
        first: StreamSeq,
        capacity: usize,
        now: LogAge,
    ) {
        let is_fresh = |row: &ProducerRow| now.since(row.used_at) < USE_PRECISION;
        if !self.rows.get(&batch.key).is_some_and(is_fresh) {
            let row = self.remove(batch.key).unwrap_or_else(|| {
                if let Some((_, key)) = self.row_to_drop(batch, capacity) {
                    self.remove(key);
                    self.has_dropped_rows = true;
                }
                ProducerRow {
                    actor: batch.actor,
                    used_at: now,
                    stream: batch.stream,
                    epoch: batch.sequence.epoch,
                    batches: Default::default(),
                }
            });
            self.insert(
                batch.key,
                ProducerRow {
                    used_at: now,
                    ..row
                },
            );
        }
        let row = self.rows.get_mut(&batch.key).expect("the row is there now");
        if row.epoch != batch.sequence.epoch || row.stream != batch.stream {
            row.stream = batch.stream;
            row.epoch = batch.sequence.epoch;
            row.batches = Default::default();
        }
        row.batches.rotate_right(1);
        row.batches[0] = AppendedBatch {
            sequence: batch.sequence.first,
            records: batch.records,
            first,
        };
    }

    fn insert(&mut self, key: RowKey, row: ProducerRow) {
        let place = (row.used_at, key);
        self.by_use.insert(place);
        self.by_actor.entry(row.actor).or_default().insert(place);
        self.rows.insert(key, row);
    }

    fn remove(&mut self, key: RowKey) -> Option<ProducerRow> {
        let row = self.rows.remove(&key)?;
        let place = (row.used_at, key);
        self.by_use.remove(&place);
        let own = self.by_actor.entry(row.actor).or_default();
        own.remove(&place);
        if own.is_empty() {
            self.by_actor.remove(&row.actor);
        }
        Some(row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 8;

    fn batch(producer: u64, epoch: u16, first: u32, records: u32) -> ProducerBatch {
        let sequence = ProducerSequence {
            producer,
            epoch,
            first,
        };
        let streams = StreamTable::with_default_stream(0);
        ProducerBatch::new(sequence, records, "client:a", StreamId::DEFAULT, &streams)
    }

    fn of_tenant(producer: u64) -> ProducerBatch {
        ProducerBatch {
            actor: 7,
            is_tenant: true,
            ..batch(producer, 0, 0, 1)
        }
    }

    /// The batch's first record gets the number 100 plus its sequence number.
    fn append(
        table: &mut ProducerTable,
        batch: ProducerBatch,
        minutes: u64,
    ) -> Result<(), ProducerRefusal> {
        let now = LogAge(minutes * 60_000_000_000);
        table.check(&batch, CAPACITY, now)?;
        let first = StreamSeq(100 + u64::from(batch.sequence.first));
        table.record(&batch, first, CAPACITY, now);
        Ok(())
    }

    #[test]
    fn only_the_next_batch_is_appended_and_a_recent_one_gets_its_first_number() {
        let table = &mut ProducerTable::default();
        assert_eq!(
            append(table, batch(1, 0, 2, 2), 0),
            Err(ProducerRefusal::OutOfOrder)
        );
        for index in 0..6 {
            append(table, batch(1, 0, 2 * index, 2), index.into()).unwrap();
        }
        let duplicate = ProducerRefusal::Duplicate(StreamSeq(102));
        assert_eq!(append(table, batch(1, 0, 2, 2), 9), Err(duplicate));
        for other in [
            batch(1, 0, 0, 2),
            batch(1, 0, 10, 3),
            batch(1, 0, 13, 1),
            batch(1, 1, 12, 1),
        ] {
            assert_eq!(append(table, other, 9), Err(ProducerRefusal::OutOfOrder));
        }
        append(table, batch(1, 1, 0, 1), 9).unwrap();
        assert_eq!(
            append(table, batch(1, 0, 12, 1), 9),
            Err(ProducerRefusal::OldEpoch)
        );
    }

    #[test]
    fn stream_that_is_created_again_has_no_duplicates_of_the_old_ones_batches() {
        for first in [0, 2] {
            let table = &mut ProducerTable::default();
            append(table, batch(1, 0, 0, 1), 0).unwrap();
            append(table, batch(1, 0, 1, 1), 0).unwrap();
            let in_new_stream = |first| ProducerBatch {
                stream: StreamId(9),
                ..batch(1, 0, first, 1)
            };
            assert_eq!(
                append(table, in_new_stream(1), 0),
                Err(ProducerRefusal::Forgotten)
            );
            append(table, in_new_stream(first), 0).unwrap();
            append(table, in_new_stream(first + 1), 0).unwrap();
            assert!(append(table, in_new_stream(first), 0).is_err());
        }
    }

    #[test]
    fn many_tenants_together_leave_room_for_another_producer() {
        let table = &mut ProducerTable::default();
        for producer in 0..CAPACITY as u64 {
            let actor = producer / 2;
            let _ = append(
                table,
                ProducerBatch {
                    actor,
                    ..of_tenant(producer)
                },
                0,
            );
        }
        append(table, batch(99, 0, 0, 1), 0).unwrap();
    }

    #[test]
    fn sequence_numbers_wrap_at_31_bits() {
        let table = &mut ProducerTable::default();
        append(table, batch(1, 0, 0, i32::MAX as u32), 0).unwrap();
        append(table, batch(1, 0, i32::MAX as u32, 3), 0).unwrap();
        append(table, batch(1, 0, 2, 1), 0).unwrap();
    }

    #[test]
    fn full_table_drops_only_a_row_that_has_long_been_idle() {
        let table = &mut ProducerTable::default();
        for producer in 0..CAPACITY as u64 {
            append(table, batch(producer, 0, 0, 1), producer).unwrap();
        }
        assert_eq!(
            append(table, batch(9, 0, 0, 1), 14),
            Err(ProducerRefusal::NoRoom)
        );
        append(table, batch(0, 0, 1, 1), 14).unwrap();
        append(table, batch(9, 0, 0, 1), 16).unwrap();
        append(table, batch(0, 0, 2, 1), 16).unwrap();
        assert_eq!(
            append(table, batch(1, 0, 1, 1), 16),
            Err(ProducerRefusal::Forgotten)
        );
    }

    #[test]
    fn tenant_at_its_share_replaces_only_its_own_rows() {
        let table = &mut ProducerTable::default();
        append(table, batch(0, 0, 0, 1), 0).unwrap();
        append(table, of_tenant(1), 20).unwrap();
        append(table, of_tenant(2), 20).unwrap();
        assert_eq!(
            append(table, of_tenant(3), 20),
            Err(ProducerRefusal::NoRoom)
        );
        append(table, of_tenant(3), 40).unwrap();
        assert_eq!(table.rows.len(), 3);
        append(table, batch(0, 0, 1, 1), 40).unwrap();
    }
}
