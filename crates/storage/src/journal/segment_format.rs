//! The byte layout of a segment. All but the payloads is in little-endian 64-bit words.
//!
//! ```text
//! segment  = segment header, frame…
//! frame    = frame header, entry…, payload…
//!          | frame header, mark
//! ```
//!
//! Every byte is under exactly one CRC32C: a header's own, the frame's for its entries or its
//! mark, or the publisher's for a payload.

use embarcadero_protocol::{Entry, EntryWords, LogTimestamp, crc32c};
use serde::{Deserialize, Serialize};

use super::DiskFile;

/// The format version of segments, and of the entries and payloads in them.
pub const VERSION: u64 = 1;
/// The version of a segment that the cleaner has written.
pub const CLEANED_VERSION: u64 = 2;
const MAGIC: u64 = u64::from_le_bytes(*b"EMBRCSEG");
const SUFFIX: &str = ".segment";

pub const ENTRY_LEN: usize = size_of::<EntryWords>();

/// The file name of the segment with this number.
pub fn segment_name(number: u64) -> String {
    format!("{number:012}{SUFFIX}")
}

/// The inverse of [`segment_name`].
pub fn segment_number(name: &str) -> Option<u64> {
    name.strip_suffix(SUFFIX)?
        .parse()
        .ok()
        .filter(|&number| segment_name(number) == name)
}

/// A position between two entries, given as the totals of all entries before it. Each total grows
/// along the log, so a binary search can use any of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    /// The last entry's `global_seq`.
    pub seq: u64,
    /// The records so far, in all streams.
    pub records: u64,
    /// The last entry's time.
    pub time: LogTimestamp,
}

impl LogPosition {
    /// No log counts this far, so sums of numbers below this limit cannot overflow.
    pub(super) const LIMIT: u64 = 1 << 56;

    pub(super) fn is_in_range(&self) -> bool {
        self.seq.max(self.records) < Self::LIMIT
    }

    /// The position after an entry from an untrusted source, or `None` if no log can have that
    /// entry here.
    #[inline]
    pub fn checked_after(mut self, entry: &EntryWords) -> Option<Self> {
        if !Entry::has_valid_numbers(entry) {
            return None;
        }
        self.advance(entry);
        self.is_in_range().then_some(self)
    }

    /// Moves past an entry.
    #[inline]
    pub fn advance(&mut self, entry: &EntryWords) {
        let (entries, records) = Entry::extent(entry);
        *self = Self {
            seq: self.seq + entries,
            records: self.records + records,
            time: LogTimestamp(entry[7]),
        };
    }
}

/// Decodes the first `N` little-endian words.
#[inline]
pub fn read_words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let words = &bytes.as_chunks().0[..N];
    std::array::from_fn(|i| u64::from_le_bytes(words[i]))
}

#[inline]
pub fn write_words(words: &[u64], into: &mut [u8]) {
    let (chunks, _) = into.as_chunks_mut();
    for (chunk, word) in chunks.iter_mut().zip(words) {
        *chunk = word.to_le_bytes();
    }
}

/// Encodes a header, and ends it with the CRC32C of its other bytes.
fn encode_with_checksum<const LEN: usize>(words: &[u64]) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    write_words(words, &mut bytes);
    let crc = crc32c(&bytes[..LEN - 4]);
    bytes[LEN - 4..].copy_from_slice(&crc.to_le_bytes());
    bytes
}

/// The inverse of [`encode_with_checksum`]. Returns `None` if the checksum does not match.
fn decode_checked<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    let (body, crc) = bytes.get(..N * 8)?.split_last_chunk()?;
    (crc32c(body) == u32::from_le_bytes(*crc)).then(|| read_words(bytes))
}

/// The header at the start of a segment's file.
#[derive(Clone, Copy, Debug)]
pub struct SegmentHeader {
    /// The log's id.
    pub log_id: u128,
    /// Segments are numbered consecutively from 1.
    pub number: u64,
    /// The same as `number`, or the last of the segments that the cleaner has merged into this one.
    pub last_number: u64,
    /// Zero unless the cleaner has written the segment. Each rewrite in a journal has a higher one.
    pub generation: u32,
    /// The first word of each frame in the segment. The marker is random, so that no publisher can
    /// forge a frame inside a payload.
    pub marker: u64,
    /// The position before the segment's first entry.
    pub start: LogPosition,
}

impl SegmentHeader {
    /// The header's length in bytes, which is also the offset of the first frame.
    pub const LEN: u64 = 80;

    /// The header of a new segment, with a random marker.
    #[cfg(feature = "write")]
    pub fn new(
        log_id: u128,
        number: u64,
        start: LogPosition,
    ) -> embarcadero_protocol::Result<Self> {
        let failed = embarcadero_protocol::Error::system("choose a segment's marker");
        // With its top bit set, a marker has one length in every file, and a simulation replays
        // exactly.
        let marker = getrandom::u64().map_err(failed)? | 1 << 63;
        Ok(Self {
            log_id,
            number,
            last_number: number,
            generation: 0,
            marker,
            start,
        })
    }

    /// True if the segment may lack entries that a replay or another journal would need.
    #[inline]
    pub fn is_cleaned(&self) -> bool {
        self.generation > 0
    }

    /// The low 24 bits of the generation, which are all that an index row has room for.
    #[inline]
    pub fn indexed_generation(&self) -> u32 {
        self.generation & 0xFF_FFFF
    }

    /// The header of a segment's file, if that is intact.
    pub fn read(file: &dyn DiskFile) -> Option<Self> {
        let mut bytes = [0; Self::LEN as usize];
        file.read(0, &mut bytes).ok()?;
        Self::decode(&bytes).map(|(header, _version)| header)
    }

    /// The header's bytes, including their checksum.
    pub fn encode(&self) -> [u8; Self::LEN as usize] {
        let Self {
            log_id,
            number,
            last_number,
            generation,
            marker,
            start: LogPosition { seq, records, time },
        } = *self;
        let version = if self.is_cleaned() {
            CLEANED_VERSION
        } else {
            VERSION
        };
        encode_with_checksum(&[
            MAGIC,
            u64::from(generation) << 32 | version,
            log_id as u64,
            (log_id >> 64) as u64,
            number,
            marker,
            seq,
            records,
            time.0,
            last_number - number,
        ])
    }

    /// Returns the header and the segment's format version, or `None` if the bytes are damaged.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, u64)> {
        let [
            MAGIC,
            version,
            low,
            high,
            number,
            marker,
            seq,
            records,
            time,
            merged,
        ] = decode_checked(bytes)?
        else {
            return None;
        };
        let log_id = u128::from(high) << 64 | u128::from(low);
        let time = LogTimestamp(time);
        let start = LogPosition { seq, records, time };
        // In an unknown version, these words may mean something else.
        let generation = (version >> 32) as u32;
        let version = version & u64::from(u32::MAX);
        if version <= CLEANED_VERSION && !(start.is_in_range() && number < LogPosition::LIMIT) {
            return None;
        }
        Some((
            Self {
                log_id,
                number,
                last_number: number.saturating_add(merged & u64::from(u32::MAX)),
                generation,
                marker,
                start,
            },
            version,
        ))
    }
}

/// The header of a frame, which precedes the frame's entries and their payloads.
#[derive(Clone, Copy, Debug)]
pub struct SegmentFrameHeader {
    /// The frame's offset in its file. A copy of the header at any other offset is not a frame.
    pub offset: u64,
    /// The position before the frame's first entry.
    pub start: LogPosition,
    /// Every entry up to this one was on disk before the frame was written.
    pub synced: u64,
    /// The number of entries, which is zero in a mark.
    pub entries: u32,
    pub payload_bytes: u32,
    /// The CRC32C of the entries without their payloads, or of the mark.
    pub entries_crc: u32,
}

impl SegmentFrameHeader {
    /// The header's length in bytes.
    pub const LEN: usize = 64;
    /// The most bytes that a mark can have.
    pub const MAX_MARK_LEN: u64 = 8 << 10;

    /// The header's bytes, for a segment with this marker.
    pub fn encode(&self, marker: u64) -> [u8; Self::LEN] {
        let Self {
            offset,
            start: LogPosition { seq, records, time },
            synced,
            ..
        } = *self;
        let sizes = u64::from(self.payload_bytes) << 32 | u64::from(self.entries);
        encode_with_checksum(&[
            marker,
            offset,
            seq,
            records,
            time.0,
            synced,
            sizes,
            self.entries_crc.into(),
        ])
    }

    /// Returns `None` unless the bytes are an intact header for this segment and this offset.
    pub fn decode(bytes: &[u8], marker: u64, offset: u64) -> Option<Self> {
        let [
            stored_marker,
            stored_offset,
            seq,
            records,
            time,
            synced,
            sizes,
            crcs,
        ] = decode_checked(bytes)?;
        let start = LogPosition {
            seq,
            records,
            time: LogTimestamp(time),
        };
        let has_contents = sizes as u32 > 0 || (1..=Self::MAX_MARK_LEN).contains(&(sizes >> 32));
        let is_in_range = has_contents && start.is_in_range() && synced < LogPosition::LIMIT;
        (stored_marker == marker && stored_offset == offset && is_in_range).then_some(Self {
            offset,
            start,
            synced,
            entries: sizes as u32,
            payload_bytes: (sizes >> 32) as u32,
            entries_crc: crcs as u32,
        })
    }

    /// The file offsets of the frame's entries.
    pub fn entries_range(&self) -> std::ops::Range<u64> {
        let start = self.offset + Self::LEN as u64;
        start..start + u64::from(self.entries) * ENTRY_LEN as u64
    }

    /// The file offsets of the frame's payloads, or of its mark.
    pub fn payload_range(&self) -> std::ops::Range<u64> {
        self.entries_range().end..self.end()
    }

    pub fn is_mark(&self) -> bool {
        self.entries == 0
    }

    /// The file offset at which the frame ends and the next one begins.
    pub fn end(&self) -> u64 {
        self.entries_range().end + u64::from(self.payload_bytes)
    }
}
