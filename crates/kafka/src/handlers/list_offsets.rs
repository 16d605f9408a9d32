//! `ListOffsets` and `OffsetForLeaderEpoch`: where partitions begin and end, and where a time lies.

use std::task::Poll;

use embarcadero_protocol::Result;

use super::topic_lookup::{FoundStream, find_partitions};
use super::{Answer, FoundRecord, RequestContext, WaitingKind, WaitingRequest, respond};
use crate::api::{Request, RequestHeader};
use crate::wire::remove_repeats;
use crate::{KafkaError, PartitionItem};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const NO_TIMESTAMP: i64 = -1;

/// `None` if no record is as late as the time that was asked for.
type OffsetOutcome = Result<Option<FoundRecord>, KafkaError>;

/// A `ListOffsets` request, with the outcomes of its first partitions.
pub struct PendingListOffsets {
    header: RequestHeader,
    timestamps: Vec<PartitionItem<i64>>,
    outcomes: Vec<PartitionItem<OffsetOutcome>>,
}

pub fn list(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let _replica = body.i32()?;
    if header.version >= 2 {
        let _isolation = body.i8()?;
    }
    let mut timestamps = body.partitions(|body| {
        if header.version >= 4 {
            let _leader_epoch = body.i32()?;
        }
        let timestamp = body.i64()?;
        if header.version == 0 {
            let _max_offsets = body.i32()?;
        }
        Ok(timestamp)
    })?;
    remove_repeats(&mut timestamps);
    PendingListOffsets {
        header,
        timestamps,
        outcomes: Vec::new(),
    }
    .resume(context)
}

impl PendingListOffsets {
    pub fn resume(mut self, context: &RequestContext) -> Result<Answer> {
        let rest = &self.timestamps[self.outcomes.len()..];
        for (item, stream) in rest.iter().zip(find_partitions(rest, context)?) {
            let outcome = match stream.and_then(|stream| find_offset(&stream, item.value, context))
            {
                Ok(Poll::Pending) => {
                    return Ok(Answer::Waiting(WaitingRequest(WaitingKind::Offsets(self))));
                }
                Ok(Poll::Ready(found)) => Ok(found),
                Err(error) => Err(error),
            };
            self.outcomes.push(item.with(outcome));
        }

        let version = self.header.version;
        Ok(respond(self.header, |out| {
            if version >= 2 {
                out.throttle_time();
            }
            out.partitions(&self.outcomes, |out, outcome| {
                out.error(outcome.err());
                let found = outcome.unwrap_or_default();
                if version == 0 {
                    return out.array(found.as_slice(), |out, it| out.i64(it.offset.cast_signed()));
                }
                out.i64(found.map_or(NO_TIMESTAMP, |it| it.timestamp));
                out.i64(found.map_or(-1, |it| it.offset.cast_signed()));
                if version >= 4 {
                    out.no_leader_epoch();
                }
            });
        }))
    }
}

fn find_offset(
    stream: &FoundStream,
    timestamp: i64,
    context: &RequestContext,
) -> Result<Poll<Option<FoundRecord>>, KafkaError> {
    let convert = |error| KafkaError::for_partition(&error);
    let end = || context.log.end_offset(stream).map_err(convert);
    let offset = match timestamp {
        0.. => {
            return context
                .log
                .find_record(&stream.row, timestamp)
                .map_err(convert);
        }
        LATEST => end()?,
        EARLIEST => {
            // The end is taken first, so that no record that arrives meanwhile lies before it.
            let end = end()?;
            match context.log.find_record(&stream.row, 0).map_err(convert)? {
                Poll::Ready(first) => first.map_or(end, |it| it.offset),
                Poll::Pending => return Ok(Poll::Pending),
            }
        }
        _ => return Err(KafkaError::UnsupportedVersion),
    };
    Ok(Poll::Ready(Some(FoundRecord {
        offset,
        timestamp: NO_TIMESTAMP,
    })))
}

/// Consumers read only durable records, which no failover takes back. So whichever epoch a client
/// names, that epoch reaches to the partition's end.
pub fn end_of_epoch(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    if header.version >= 3 {
        let _replica = body.i32()?;
    }
    let mut epochs = body.partitions(|body| {
        let _current_epoch = body.i32()?;
        body.i32()
    })?;
    remove_repeats(&mut epochs);

    let mut outcomes = Vec::new();
    for (item, stream) in epochs.iter().zip(find_partitions(&epochs, context)?) {
        let end = stream.and_then(|it| {
            context
                .log
                .end_offset(&it)
                .map_err(|error| KafkaError::for_partition(&error))
        });
        outcomes.push(item.with((item.value, end)));
    }
    Ok(respond(header, |out| {
        out.throttle_time();
        out.topics(&outcomes, |out, item| {
            let (epoch, end) = item.value;
            out.error(end.err());
            out.i32(item.partition);
            out.i32(if end.is_ok() { epoch } else { -1 });
            out.i64(end.map_or(-1, u64::cast_signed));
        });
    }))
}
