//! The condition that an idempotent Kafka producer puts on a batch: the batch must be the next of
//! that producer's batches for its stream.

use serde::{Deserialize, Serialize};

use crate::{AppendConditions, BatchHeader, Key, StreamSeq};

/// A batch's place among the batches of its producer.
///
/// A payload stores it in the place of an idempotency key, after an expectation that no stream can
/// meet. So the batch needs no flag of its own, and no earlier log has such a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSequence {
    pub producer: u64,
    /// A producer that raises its epoch begins again at the sequence number 0.
    pub epoch: u16,
    /// The sequence number of the batch's first record.
    pub first: u32,
}

impl ProducerSequence {
    /// The flags of a batch that has this condition.
    pub const FLAGS: u8 = BatchHeader::CONDITION_FLAGS;
    /// The expectation which says that a batch's key is a `ProducerSequence`.
    pub(crate) const MARKER: StreamSeq = StreamSeq(0xEB70_726F_6475_6365);

    /// The sequence number that follows `records` records from `first`. Numbers have 31 bits.
    pub fn after(first: u32, records: u32) -> u32 {
        first.wrapping_add(records) & i32::MAX as u32
    }

    /// The last bytes of the batch's payload.
    pub fn encode(self) -> [u8; AppendConditions::MAX_LEN] {
        let packed =
            u128::from(self.producer) << 64 | u128::from(self.epoch) << 32 | u128::from(self.first);
        let mut bytes = [0; _];
        bytes[..8].copy_from_slice(&Self::MARKER.0.to_le_bytes());
        bytes[8..24].copy_from_slice(&Key::from(packed).0);
        bytes
    }

    pub(crate) fn from_key(key: Key) -> Self {
        let packed = u128::from_be_bytes(key.0);
        Self {
            producer: (packed >> 64) as u64,
            epoch: (packed >> 32) as u16,
            first: packed as u32,
        }
    }
}

/// Why a batch with a [`ProducerSequence`] has not been appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProducerRefusal {
    /// The stream has the batch already, from this record on.
    Duplicate(StreamSeq),
    /// The batch does not follow the producer's last one.
    OutOfOrder,
    /// The producer has appended with a higher epoch.
    OldEpoch,
    /// The batch is not its producer's first, and the log may have forgotten the producer.
    Forgotten,
    /// The log has no room for another producer.
    NoRoom,
}
