//! The request `Produce`, and its response.

use std::ops::Range;

use embarcadero_protocol::{ProducerRefusal, Refusal, Result, Verdict};

use crate::api::{Request, RequestHeader};
use crate::{KafkaError, PartitionItem};

/// The offset of a batch's first record, or why the batch has not been appended.
pub type ProduceOutcome = Result<u64, KafkaError>;

pub struct ProduceRequest {
    pub header: RequestHeader,
    /// False for `acks=0`.
    pub wants_response: bool,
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
        // A batch cannot be withdrawn, so only the client's own timeout ends its wait.
        let _timeout = body.i32()?;
        let batches = body.partitions(|body| {
            let len = body.bytes()?.len();
            Ok(body.position() - len..body.position())
        })?;
        Ok(Self {
            header,
            wants_response: acks != 0,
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
    Some(match refusal {
        Refusal::UnknownStream => Err(KafkaError::UnknownTopicOrPartition),
        Refusal::NotAMember => Err(KafkaError::TopicAuthorizationFailed),
        Refusal::Producer(ProducerRefusal::Duplicate(first)) => Ok(first.0 - 1),
        Refusal::Producer(ProducerRefusal::OutOfOrder) => Err(KafkaError::OutOfOrderSequenceNumber),
        Refusal::Producer(ProducerRefusal::OldEpoch) => Err(KafkaError::InvalidProducerEpoch),
        Refusal::Producer(ProducerRefusal::Forgotten) => Err(KafkaError::UnknownProducerId),
        Refusal::Producer(ProducerRefusal::NoRoom) => Err(KafkaError::KafkaStorageError),
        _ => return None,
    })
}

pub fn respond(
    header: RequestHeader,
    outcomes: &[PartitionItem<ProduceOutcome>],
    out: &mut Vec<u8>,
) {
    header.respond(out, |out| {
        out.partitions(outcomes, |out, outcome| {
            out.error(outcome.err());
            out.i64(outcome.map_or(-1, u64::cast_signed));
            if header.version >= 2 {
                // The time of the append, which a topic with its producers' timestamps leaves out.
                out.i64(-1);
            }
            if header.version >= 5 {
                // A lower bound of the first offset. Java's producer retries for ever after -1.
                out.i64(0);
            }
        });
        if header.version >= 1 {
            out.throttle_time();
        }
    });
}
