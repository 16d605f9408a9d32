//! The forms that a batch takes inside the publisher: borrowed on its way in, retained until it has
//! an outcome, and described by a header for each copy that is sent.

use std::ops::Range;

use embarcadero_protocol::{BatchHeader, ClientSeq, SessionId, StreamId};

use crate::batch::{Batch, BatchOptions};
use crate::outbox::BatchId;
use crate::streams::VersionedStreamId;

/// The records of a new batch, borrowed from the caller or from the accumulator.
#[derive(Clone, Copy)]
pub struct BatchRef<'a> {
    /// `None` stands for the publisher's own stream.
    pub stream: Option<StreamId>,
    pub records: u32,
    /// The end of the framed records, which the transport copies as it computes the checksum. Any
    /// earlier bytes of the records have been written into the reserved room already.
    pub bytes_to_copy: &'a [u8],
}

/// The layout of a batch's payload: the client's identity, the checkpoint, the framed records, and
/// then the append conditions.
#[derive(Clone, Copy, Default)]
pub struct PayloadLayout {
    /// Zero over TCP, where the broker adds the identity.
    identity_len: u8,
    /// Flags for the checkpoint, key, expected sequence number and attributes.
    pub flags: u8,
    pub records_len: u32,
}

impl PayloadLayout {
    #[inline]
    pub fn new(identity_len: usize, records_len: usize, options: &BatchOptions) -> Self {
        Self {
            identity_len: identity_len as u8,
            flags: options.flags(),
            records_len: records_len as u32,
        }
    }

    /// The position of the framed records in the payload.
    #[inline]
    pub fn records(self) -> Range<usize> {
        let start = usize::from(self.identity_len) + BatchOptions::len_before_records(self.flags);
        start..start + self.records_len as usize
    }
}

/// Where the payload of a retained batch is.
#[derive(Clone)]
pub enum RetainedPayloadLocation {
    /// In the transport's reserved room, between `seal` and the first `send`.
    Reserved,
    /// At `offset` in the transport's lane with the index `lane`.
    #[cfg_attr(not(feature = "shm"), expect(dead_code))]
    InLane {
        lane: usize,
        offset: u64,
    },
    Owned(Vec<u8>),
}

/// A batch that the publisher keeps until it has an outcome, to send it again or hand it back.
#[derive(Clone)]
pub struct RetainedBatch {
    /// `None` stands for the publisher's own stream.
    pub stream: Option<StreamId>,
    pub records: u32,
    pub layout: PayloadLayout,
    pub payload_len: u32,
    pub payload: RetainedPayloadLocation,
    pub crc: u32,
    pub copies_sent: u32,
}

/// The streams that a batch goes to.
#[derive(Clone, Copy)]
pub enum BatchStreams {
    OwnStream,
    Stream(StreamId),
    SeveralStreams,
}

impl RetainedBatch {
    #[inline]
    pub fn streams(&self) -> BatchStreams {
        if self.layout.flags & BatchHeader::ATOMIC != 0 {
            return BatchStreams::SeveralStreams;
        }
        self.stream
            .map_or(BatchStreams::OwnStream, BatchStreams::Stream)
    }

    /// Describes a batch whose payload has just been completed in the reserved room.
    #[inline]
    pub fn sealed(batch: BatchRef, layout: PayloadLayout, payload_len: usize, crc: u32) -> Self {
        Self {
            stream: batch.stream,
            records: batch.records,
            layout,
            payload_len: payload_len as u32,
            payload: RetainedPayloadLocation::Reserved,
            crc,
            copies_sent: 0,
        }
    }

    /// The payload, which must have been copied out of the transport's memory.
    pub fn owned_payload(&self) -> &[u8] {
        match &self.payload {
            RetainedPayloadLocation::Owned(payload) => payload,
            _ => unreachable!("the payload has not been copied out of the transport"),
        }
    }

    /// Rebuilds the [`Batch`] that the program sent. The payload must have been copied out. The
    /// batch's stream is no newer than `newest_stream`, so it is valid wherever that stream is.
    pub fn to_batch(&self, newest_stream: Option<VersionedStreamId>) -> Batch {
        let layout = self.layout;
        let after_identity = &self.owned_payload()[layout.identity_len.into()..];
        let (options, framed) =
            BatchOptions::read(layout.flags, layout.records_len as usize, after_identity);
        let mut batch = Batch::from_framed(framed.to_vec(), self.records);
        batch.options = options;
        if let (Some(id), Some(newest)) = (self.stream, newest_stream) {
            batch.stream = Some(VersionedStreamId { id, ..newest });
            if options.is_atomic {
                batch.restore_parts(newest);
            }
        }
        batch
    }
}

/// The header fields of one copy of a batch that depend on the session.
#[derive(Clone, Copy)]
pub struct OutgoingHeader {
    pub batch: BatchId,
    pub session: SessionId,
    pub client_seq: ClientSeq,
    pub stream: StreamId,
    pub flags: u8,
    /// True if this copy is of no use on a connection that carries an unanswered copy already.
    #[cfg_attr(
        not(feature = "tcp"),
        expect(dead_code, reason = "only brokers are routes")
    )]
    pub needs_other_route: bool,
}
