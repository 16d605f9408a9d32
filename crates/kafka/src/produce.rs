//! The request `Produce`, and its response.

use std::ops::Range;
use std::time::Duration;

use embarcadero_protocol::{ProducerRefusal, Refusal, Result, Verdict};

use crate::api::{Request, RequestHeader};
use crate::record_batch::has_producer;
use crate::{KafkaError, PartitionItem};

/// The offset of a batch's first record, or why the batch has not been appended.
pub type ProduceOutcome = Result<u64, BatchRefusal>;

#[derive(Debug, PartialEq, Eq)]
pub struct BatchRefusal {
    pub code: KafkaError,
    /// The indexes of the first records that lack the key which a compacted topic needs.
    pub records_without_key: Vec<i32>,
}

impl From<KafkaError> for BatchRefusal {
    fn from(code: KafkaError) -> Self {
        Self {
            code,
            records_without_key: Vec::new(),
        }
    }
}

/// Stands in for a timeout that a request leaves out.
const USUAL_TIMEOUT: Duration = Duration::from_secs(30);
const NO_KEY: &str = "a record of a compacted topic needs a key";

impl BatchRefusal {
    /// What the code alone does not say.
    fn message(&self) -> Option<&'static str> {
        Some(match self.code {
            _ if !self.records_without_key.is_empty() => NO_KEY,
            KafkaError::MessageTooLarge => {
                "the batch is over batch.max_size when decompressed, or a record's key or headers are over their limits"
            }
            KafkaError::InvalidTimestamp => "a timestamp must be in the years 1970 to 2553",
            KafkaError::InvalidRecord => "the batch is malformed, or a header's name is not UTF-8",
            KafkaError::TransactionalIdAuthorizationFailed => {
                "Embarcadero does not support Kafka's transactions"
            }
            KafkaError::KafkaStorageError => {
                "the log has no room for another idempotent producer; raise sessions.max"
            }
            _ => return None,
        })
    }
}

pub struct ProduceRequest {
    pub header: RequestHeader,
    /// False for `acks=0`.
    pub wants_response: bool,
    /// True if every batch has a producer's id, so that the log drops a second copy.
    pub is_idempotent: bool,
    /// The client waits about this long for the response.
    pub timeout: Duration,
    /// Set if no batch of the request may be appended.
    pub refusal: Option<KafkaError>,
    /// Where each partition's batch lies in the request's frame.
    pub batches: Vec<PartitionItem<Range<usize>>>,
}

impl ProduceRequest {
    pub fn decode(
        Request {
            header, mut body, ..
        }: Request,
    ) -> Result<Self> {
        let mut refusal = None;
        if header.version >= 3 && body.nullable_string()?.is_some() {
            refusal = Some(KafkaError::TransactionalIdAuthorizationFailed);
        }
        let acks = body.i16()?;
        if !(-1..=1).contains(&acks) {
            refusal = Some(KafkaError::InvalidRequiredAcks);
        }
        let timeout = match body.i32()? {
            ..=0 => USUAL_TIMEOUT,
            millis => Duration::from_millis(millis as u64),
        };
        let mut is_idempotent = true;
        let batches = body.partitions(|body| {
            let batch = body.bytes()?;
            is_idempotent &= has_producer(batch);
            Ok(body.position() - batch.len()..body.position())
        })?;
        Ok(Self {
            header,
            wants_response: acks != 0,
            is_idempotent,
            timeout,
            refusal,
            batches,
        })
    }
}

/// The outcome of a batch with this verdict. `None` means that the verdict is about the broker's
/// session, and not about the batch.
pub fn outcome_of(verdict: Verdict) -> Option<ProduceOutcome> {
    let refusal = match verdict {
        Verdict::Committed(first) => return Some(Ok(first.0 - 1)),
        Verdict::Refused(refusal, _) => refusal,
        _ => return None,
    };
    let code = match refusal {
        Refusal::UnknownStream => KafkaError::UnknownTopicOrPartition,
        Refusal::NotAMember => KafkaError::TopicAuthorizationFailed,
        Refusal::Producer(ProducerRefusal::Duplicate(first)) => return Some(Ok(first.0 - 1)),
        Refusal::Producer(ProducerRefusal::OutOfOrder) => KafkaError::OutOfOrderSequenceNumber,
        Refusal::Producer(ProducerRefusal::OldEpoch) => KafkaError::InvalidProducerEpoch,
        Refusal::Producer(ProducerRefusal::Forgotten) => KafkaError::UnknownProducerId,
        Refusal::Producer(ProducerRefusal::NoRoom) => KafkaError::KafkaStorageError,
        _ => return None,
    };
    Some(Err(code.into()))
}

/// `throttle` is how long the client should wait before its next request.
pub fn respond(
    header: RequestHeader,
    outcomes: &[PartitionItem<ProduceOutcome>],
    throttle: Duration,
    out: &mut Vec<u8>,
) {
    header.respond(out, |out| {
        out.partitions(outcomes, |out, outcome| {
            let refusal = outcome.as_ref().err();
            out.error(refusal.map(|it| it.code));
            out.i64(outcome.as_ref().map_or(-1, |offset| offset.cast_signed()));
            if header.version >= 2 {
                // The time of the append, which a topic with its producers' timestamps leaves out.
                out.i64(-1);
            }
            if header.version >= 5 {
                // A lower bound of the first offset. Java's producer retries for ever after -1.
                out.i64(0);
            }
            if header.version >= 8 {
                let indexes = refusal.map_or(&[][..], |it| &it.records_without_key);
                out.array(indexes, |out, &index| {
                    out.i32(index);
                    out.nullable_string(None);
                });
                out.nullable_string(refusal.and_then(BatchRefusal::message));
            }
        });
        if header.version >= 1 {
            out.i32(throttle.as_millis().try_into().unwrap_or(i32::MAX));
        }
    });
}
