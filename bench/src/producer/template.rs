//! What a batch holds, and where it goes. Both follow from its session and its number.

use embarcadero::{ClientSeq, SessionId};
use embarcadero_protocol::{AppendConditions, BatchHeader, ClientIdentity, StreamId, records};

use crate::workload::Workload;

/// A payload of one record, which ends with its batch's stamp. The stamp is also the batch's key,
/// if it has a key.
pub struct PayloadTemplate {
    pub flags: u8,
    bytes: Vec<u8>,
    /// Where the framed record lies.
    framed: std::ops::Range<usize>,
    streams: u32,
}

#[inline]
fn stamp(session: SessionId, client_seq: ClientSeq) -> [u8; 16] {
    (u128::from(session.0) << 64 | u128::from(client_seq.0)).to_le_bytes()
}

impl PayloadTemplate {
    pub fn new(workload: &Workload, origin: &ClientIdentity) -> Self {
        let flags = u8::from(workload.keys) * BatchHeader::KEY;
        let mut bytes = Vec::new();
        if workload.batch_size.0 > 0 {
            bytes.extend(origin.as_bytes());
            records::append(&mut bytes, &vec![b'x'; workload.batch_size.0 as usize]);
        }
        let framed = origin.as_bytes().len()..bytes.len();
        bytes.resize(bytes.len() + AppendConditions::encoded_len(flags), 0);
        Self {
            flags,
            bytes,
            framed,
            streams: workload.streams,
        }
    }

    /// The payload's length, or zero if there are only headers.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn stream(&self, session: SessionId, client_seq: ClientSeq) -> StreamId {
        let mix = |it: u64| (it ^ it >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let share = (mix(mix(session.0) ^ client_seq.0) >> 32) * u64::from(self.streams);
        StreamId((share >> 32) as u32 + u32::from(self.streams > 0))
    }

    #[inline]
    pub fn fill(&self, session: SessionId, client_seq: ClientSeq, payload: &mut [u8]) {
        let stamp = stamp(session, client_seq);
        let end = self.framed.end;
        payload.copy_from_slice(&self.bytes);
        payload[end - stamp.len()..end].copy_from_slice(&stamp);
        if let Some(key) = payload[end..].first_chunk_mut() {
            *key = stamp;
            AppendConditions::write_fingerprint(self.flags, &mut payload[self.framed.start..]);
        }
    }

    /// True if a batch is in the right stream, and `payload` is its payload.
    #[inline]
    pub fn is_of(&self, batch: &BatchHeader, payload: &[u8]) -> bool {
        let session = batch.session();
        let client_seq = batch.client_seq();
        batch.stream() == self.stream(session, client_seq)
            && payload[..self.framed.end].ends_with(&stamp(session, client_seq))
    }
}
