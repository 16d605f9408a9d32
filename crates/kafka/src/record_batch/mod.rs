//! Kafka's record batches of version 2. [`BatchConverter`] turns one into the log's records, and
//! [`RecordBatchBuilder`] makes one of them.
//!
//! | bytes | contents |
//! | --- | --- |
//! | 8, 4 | the first offset, and the length of the rest |
//! | 4, 1, 4 | the leader's epoch, the version, and the CRC32C of the rest |
//! | 2, 4 | the attributes, and the last offset as a difference from the first |
//! | 8, 8 | the timestamp that the records' differences refer to, and the latest one |
//! | 8, 2, 4 | the producer's id and epoch, and the first record's sequence number |
//! | 4, the rest | the number of records, and the records, which may be compressed |

mod builder;
mod converter;

pub use builder::{RecordBatch, RecordBatchBuilder, timestamp_millis};
pub(crate) use converter::has_producer;
pub use converter::{BatchConverter, ConvertedBatch};

const VERSION: u8 = 2;
const LENGTH_END: usize = 12;
const VERSION_OFFSET: usize = 16;
/// The checksum covers the bytes from here on.
const ATTRIBUTES_OFFSET: usize = 21;
const HEADER_BYTES: usize = 61;
