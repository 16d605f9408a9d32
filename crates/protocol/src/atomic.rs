//! *Atomic* batches, whose parts go to several streams and are appended together or not at all.
//!
//! The batch has one header, with the flag [`BatchHeader::ATOMIC`], and so one `client_seq` and one
//! verdict. In the place of records its payload has the parts, end to end. Each part is a
//! [`AtomicPartHeader`] and then the whole payload of an ordinary batch, without a key.
//!
//! The GOI writer makes one entry of each part, which points into that payload. Every entry but the
//! last keeps the flag, so that no frame, group or watermark ends among them. The last entry names
//! the header, and its payload takes in the batch's key.
//!
//! The first part may instead acknowledge records of groups. It has no stream and no records, and
//! its body is their leases.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::group::Lease;
use crate::{BatchHeader, BatchPayload, ClientIdentity, StreamId, crc32c};

/// The most parts of one batch.
pub const MAX_PARTS: usize = 256;
/// The flags that a part can have, and that an atomic batch as a whole cannot.
pub const PART_FLAGS: u8 = BatchHeader::CHECKPOINT | BatchHeader::EXPECT | BatchHeader::ATTRIBUTES;

/// The fields before a part's payload, little-endian and in this order.
#[derive(Clone, Copy, Default)]
pub struct AtomicPartHeader {
    pub stream: StreamId,
    pub records: u32,
    /// The length and the CRC32C of the part's payload.
    pub len: u32,
    pub crc: u32,
    pub flags: u8,
}

impl AtomicPartHeader {
    pub const LEN: usize = 17;
    /// The header of the part that has leases, without its length and checksum.
    pub const ACKNOWLEDGEMENTS: Self = Self {
        stream: StreamId(u32::MAX),
        records: 0,
        len: 0,
        crc: 0,
        flags: 0,
    };

    pub fn has_leases(&self) -> bool {
        self.records == 0
    }

    /// Returns `None` if no correct publisher could have written the bytes.
    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let number = |at: usize| u32::from_le_bytes(bytes.as_chunks().0[at]);
        let header = Self {
            stream: StreamId(number(0)),
            records: number(1),
            len: number(2),
            crc: number(3),
            flags: bytes[Self::LEN - 1],
        };
        let is_valid = if header.has_leases() {
            header.stream == Self::ACKNOWLEDGEMENTS.stream && header.flags == 0
        } else {
            header.flags & !PART_FLAGS == 0 && header.records <= header.len
        };
        is_valid.then_some(header)
    }
}

/// The leases in the payload of the part that has any. Returns `None` if the payload is malformed.
pub fn leases_in(payload: &[u8]) -> Option<impl Iterator<Item = Lease>> {
    let (_, _, body) = ClientIdentity::split(payload)?;
    Lease::decode_all(body).filter(|leases| (1..=Lease::MAX_IN_BATCH).contains(&leases.len()))
}

/// One part of an atomic batch.
pub struct AtomicPart<'a> {
    pub header: AtomicPartHeader,
    pub payload: &'a [u8],
}

impl<'a> AtomicPart<'a> {
    /// The payload after the client's identity.
    pub fn body(&self) -> &'a [u8] {
        ClientIdentity::split(self.payload).map_or(&[], |(_, _, body)| body)
    }
}

/// Appends a part whose payload is `identity` and then `body`. This sets the length and the
/// checksum of `header`.
pub fn append_part(parts: &mut Vec<u8>, header: AtomicPartHeader, identity: &[u8], body: &[u8]) {
    let len = (identity.len() + body.len()) as u32;
    let crc = crate::crc32c_append(crc32c(identity), body);
    for number in [header.stream.0, header.records, len, crc] {
        parts.extend_from_slice(&number.to_le_bytes());
    }
    parts.push(header.flags);
    parts.extend_from_slice(identity);
    parts.extend_from_slice(body);
}

/// Iterates over the parts of an atomic batch, up to the first that is malformed.
#[derive(Clone)]
pub struct AtomicParts<'a>(pub &'a [u8]);

impl<'a> Iterator for AtomicParts<'a> {
    type Item = AtomicPart<'a>;

    fn next(&mut self) -> Option<AtomicPart<'a>> {
        let (header, rest) = self.0.split_first_chunk()?;
        let header = AtomicPartHeader::decode(header)?;
        let (payload, rest) = rest.split_at_checked(header.len as usize)?;
        self.0 = rest;
        Some(AtomicPart { header, payload })
    }
}

impl AtomicParts<'_> {
    /// The same parts, from the client with this identity.
    pub fn with_identity(self, identity: &[u8]) -> Vec<u8> {
        let mut parts = Vec::with_capacity(self.0.len());
        for part in self {
            append_part(&mut parts, part.header, identity, part.body());
        }
        parts
    }

    /// True if the bytes are 2 to [`MAX_PARTS`] intact parts from this identity, each for another
    /// stream, with `records` records in all.
    pub fn are_valid(mut self, identity: &[u8], records: u32) -> bool {
        let mut streams = BTreeSet::new();
        let mut total = 0;
        for AtomicPart { header, payload } in self.by_ref().take(MAX_PARTS) {
            let has_its_records = if header.has_leases() {
                streams.is_empty() && leases_in(payload).is_some()
            } else {
                BatchPayload::parse(header.flags, payload).is_some_and(|parsed| {
                    parsed.has_valid_attributes() && parsed.records.has_exactly(header.records)
                })
            };
            let is_intact = payload.starts_with(identity) && crc32c(payload) == header.crc;
            if !(has_its_records && is_intact && streams.insert(header.stream)) {
                return false;
            }
            total += u64::from(header.records);
        }
        streams.len() >= 2 && total == u64::from(records) && self.0.is_empty()
    }

    /// Hashes the parts' streams, records and expectations. A retry may come from another client,
    /// with other checkpoints and leases.
    pub(crate) fn content_hash(self) -> u64 {
        let mut hash = 0;
        for part in self.filter(|part| !part.header.has_leases()) {
            let AtomicPartHeader { stream, flags, .. } = part.header;
            let mut contents = part.body();
            if flags & BatchHeader::CHECKPOINT != 0 {
                contents = contents
                    .get(size_of::<crate::Checkpoint>()..)
                    .unwrap_or_default();
            }
            let place = u64::from(flags & !BatchHeader::CHECKPOINT) << 32 | u64::from(stream.0);
            hash = xxh3_64_with_seed(contents, xxh3_64_with_seed(&place.to_le_bytes(), hash));
        }
        hash
    }
}
