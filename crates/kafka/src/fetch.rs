//! The request `Fetch`, and its response.

use std::time::Duration;

use embarcadero_protocol::Result;

use crate::api::{Request, RequestHeader};
use crate::record_batch::RecordBatch;
use crate::wire::remove_repeats;
use crate::{KafkaError, PartitionItem};

pub struct FetchRequest {
    header: RequestHeader,
    pub max_wait: Duration,
    pub min_bytes: usize,
    pub max_bytes: usize,
    /// The listener opens no fetch sessions, so every request must list all of its partitions.
    pub is_incremental: bool,
    pub partitions: Vec<PartitionItem<FetchPosition>>,
}

#[derive(Clone, Copy)]
pub struct FetchPosition {
    pub offset: i64,
    pub max_bytes: usize,
}

/// What a response has for a partition without an error.
pub struct FetchedPartition {
    /// No offset below this one can be read.
    pub start_offset: u64,
    /// The offset after the last durable record.
    pub high_watermark: u64,
    pub batches: Vec<RecordBatch>,
}

pub type FetchOutcome = Result<FetchedPartition, KafkaError>;

fn at_least_zero(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}

impl FetchRequest {
    pub fn decode(
        Request {
            header, mut body, ..
        }: Request,
    ) -> Result<Self> {
        let version = header.version;
        let _replica = body.i32()?;
        let max_wait = Duration::from_millis(at_least_zero(body.i32()?) as u64);
        let min_bytes = at_least_zero(body.i32()?);
        let max_bytes = at_least_zero(body.i32()?);
        // Without transactions, both levels of isolation read the same.
        let _isolation = body.i8()?;
        let mut is_incremental = false;
        if version >= 7 {
            let _session = body.i32()?;
            // The epochs 0 and -1 begin and end a session, and come with all partitions.
            is_incremental = body.i32()? > 0;
        }
        let mut partitions = body.partitions(|body| {
            if version >= 9 {
                let _leader_epoch = body.i32()?;
            }
            let offset = body.i64()?;
            if version >= 12 {
                let _last_fetched_epoch = body.i32()?;
            }
            if version >= 5 {
                let _start_offset = body.i64()?;
            }
            Ok(FetchPosition {
                offset,
                max_bytes: at_least_zero(body.i32()?),
            })
        })?;
        if version >= 7 {
            let _forgotten = body.nullable_partition_numbers()?;
        }
        if version >= 11 {
            let _rack = body.string()?;
        }
        remove_repeats(&mut partitions);
        if is_incremental {
            partitions.clear();
        }
        Ok(Self {
            header,
            max_wait,
            min_bytes,
            max_bytes,
            is_incremental,
            partitions,
        })
    }

    pub fn respond(&self, outcomes: &[PartitionItem<FetchOutcome>], out: &mut Vec<u8>) {
        let version = self.header.version;
        self.header.respond(out, |out| {
            out.throttle_time();
            if version >= 7 {
                out.error(
                    self.is_incremental
                        .then_some(KafkaError::FetchSessionIdNotFound),
                );
                out.i32(0);
            }
            out.partitions(outcomes, |out, outcome| {
                out.error(outcome.as_ref().err().copied());
                let fetched = outcome.as_ref().ok();
                let high_watermark = fetched.map_or(-1, |it| it.high_watermark.cast_signed());
                out.i64(high_watermark);
                // The last stable offset.
                out.i64(high_watermark);
                if version >= 5 {
                    out.i64(fetched.map_or(-1, |it| it.start_offset.cast_signed()));
                }
                // No aborted transactions.
                out.len(0);
                if version >= 11 {
                    // No other replica to read from.
                    out.i32(-1);
                }
                let batches = fetched.map_or(&[][..], |it| &it.batches);
                out.len(batches.iter().map(|batch| batch.bytes.len()).sum());
                for batch in batches {
                    out.buffer.extend_from_slice(&batch.bytes);
                }
            });
        });
    }
}
