//! Builds, in memory, the frames that one group commit writes and syncs together.

use embarcadero_io::PageAlignedBuffer;
use embarcadero_protocol::{Entry, EntryWords, crc32c};

use super::LogPosition;
use super::segment_format::{ENTRY_LEN, SegmentFrameHeader, write_words};

/// A reader loads a whole frame to get at one entry, so a frame ends once it has this many bytes.
const FRAME_SIZE: usize = 128 << 10;
/// A group counts as bulk from this size on, if it also averages `BULK_BYTES_PER_ENTRY`.
const BULK_SIZE: usize = 256 << 10;
const BULK_BYTES_PER_ENTRY: u64 = 1024;
/// A group counts as small under this size. Its sync takes as long as that of one record.
const SMALL_SIZE: usize = 16 << 10;

/// What the caller of [`GroupCommitBuffer::push_frame`] did with the space for an entry's payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PayloadCopyResult {
    /// The payload was copied into the space.
    Intact,
    /// The payload is lost, and the entry is stored without it.
    Void,
    /// The payload must be fetched from another journal, so the frame ends before this entry.
    Missing,
}

#[inline]
fn payload_len(entry: &EntryWords) -> usize {
    Entry::payload(entry).map_or(0, |(_, payload)| payload.len as usize)
}

/// The frames of one group commit. Their headers are written last, by [`seal`](Self::seal), once
/// the group's segment and offset are known.
#[derive(Default)]
pub struct GroupCommitBuffer {
    buffer: PageAlignedBuffer,
    /// The offset in `buffer` of the first frame.
    base: usize,
    len: usize,
    /// The number of zeros that are written after the last frame.
    padding: usize,
    /// The frames' headers, with offsets relative to `base`.
    frames: Vec<SegmentFrameHeader>,
    end: LogPosition,
}

impl GroupCommitBuffer {
    /// The alignment that `O_DIRECT` needs. Once a bulk group is sealed, each byte whose file
    /// offset is a multiple of this has such an address in memory too.
    pub const PAGE: usize = 4096;

    /// Empties the group, for the entries after `start`, which will probably be written at
    /// `offset`.
    pub fn reset(&mut self, start: LogPosition, offset: u64) {
        self.frames.clear();
        self.reserve(0);
        self.base = Self::base_for(offset);
        self.len = 0;
        self.padding = 0;
        self.end = start;
    }

    fn base_for(offset: u64) -> usize {
        offset as usize % Self::PAGE
    }

    fn reserve(&mut self, len: usize) {
        self.buffer.grow(Self::PAGE + len);
    }

    /// Whether the group is large and nearly all payloads, which the server will not read again.
    pub fn is_bulk(&self) -> bool {
        self.len >= BULK_SIZE
            && self.len as u64 >= BULK_BYTES_PER_ENTRY * (self.end.seq - self.frames[0].start.seq)
    }

    /// The position after the group's last entry.
    pub fn end(&self) -> LogPosition {
        self.end
    }

    pub(super) fn is_small(&self) -> bool {
        self.len < SMALL_SIZE
    }

    /// The length of the frames in bytes, without the padding.
    pub(super) fn size(&self) -> u64 {
        self.len as u64
    }

    /// The frames and their padding. The frames' headers are valid only once the group is sealed.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.base..][..self.len + self.padding]
    }

    /// Makes this many zeros follow the last frame.
    pub(super) fn pad(&mut self, padding: usize) {
        self.reserve(self.len + padding);
        self.buffer[self.base + self.len..][..padding].fill(0);
        self.padding = padding;
    }

    /// Adds a frame of at most about `room` bytes, and returns how many of the entries it took.
    /// That is at least one, unless the first payload is missing. `fill` is called with each entry
    /// and the space for its payload.
    ///
    /// The frame takes all the entries of an atomic batch, so that no torn write leaves a part.
    pub fn push_frame(
        &mut self,
        entries: &[EntryWords],
        room: usize,
        fill: impl FnMut(&EntryWords, &mut [u8]) -> PayloadCopyResult,
    ) -> usize {
        let mut count = 0;
        let mut size = 0;
        while count < entries.len()
            && (size < FRAME_SIZE.min(room).max(1) || Entry::is_continued(&entries[count - 1]))
        {
            size += ENTRY_LEN + payload_len(&entries[count]);
            count += 1;
        }
        self.push_frame_of_size(&entries[..count], size, fill)
    }

    /// Like [`push_frame`](Self::push_frame), with all of the entries, however large they are.
    pub fn push_whole_frame(
        &mut self,
        entries: &[EntryWords],
        fill: impl FnMut(&EntryWords, &mut [u8]) -> PayloadCopyResult,
    ) -> usize {
        let size = entries.iter().map(|it| ENTRY_LEN + payload_len(it)).sum();
        self.push_frame_of_size(entries, size, fill)
    }

    /// `size` is the bytes of the entries and their payloads.
    fn push_frame_of_size(
        &mut self,
        entries: &[EntryWords],
        size: usize,
        mut fill: impl FnMut(&EntryWords, &mut [u8]) -> PayloadCopyResult,
    ) -> usize {
        let count = entries.len();
        let start = self.end;
        let body = self.len + SegmentFrameHeader::LEN;
        self.reserve(body + size);
        let (table, payloads) = self.buffer[self.base + body..].split_at_mut(count * ENTRY_LEN);
        let mut payload_bytes = 0;
        let mut taken = 0;
        for (entry, slot) in entries.iter().zip(table.chunks_exact_mut(ENTRY_LEN)) {
            let mut stored = *entry;
            let len = payload_len(entry);
            match fill(entry, &mut payloads[payload_bytes..][..len]) {
                PayloadCopyResult::Intact => payload_bytes += len,
                PayloadCopyResult::Void => Entry::clear_payload(&mut stored),
                PayloadCopyResult::Missing => break,
            }
            write_words(&stored, slot);
            self.end.advance(entry);
            taken += 1;
        }
        if taken == 0 {
            return 0;
        }
        let frame = &mut self.buffer[self.base + body..];
        let table_len = taken * ENTRY_LEN;
        // The frame has fewer entries than there was room for, so its payloads move up.
        if taken < count {
            frame.copy_within(
                count * ENTRY_LEN..count * ENTRY_LEN + payload_bytes,
                table_len,
            );
        }
        self.frames.push(SegmentFrameHeader {
            offset: self.len as u64,
            start,
            synced: 0,
            entries: taken as u32,
            payload_bytes: payload_bytes as u32,
            entries_crc: crc32c(&frame[..table_len]),
        });
        self.len = body + table_len + payload_bytes;
        taken
    }

    /// Adds a frame that has a mark in place of entries.
    pub fn push_mark(&mut self, mark: &[u8]) {
        assert!((1..=SegmentFrameHeader::MAX_MARK_LEN).contains(&(mark.len() as u64)));
        let body = self.len + SegmentFrameHeader::LEN;
        self.reserve(body + mark.len());
        self.buffer[self.base + body..][..mark.len()].copy_from_slice(mark);
        self.frames.push(SegmentFrameHeader {
            offset: self.len as u64,
            start: self.end,
            synced: 0,
            entries: 0,
            payload_bytes: mark.len() as u32,
            entries_crc: crc32c(mark),
        });
        self.len = body + mark.len();
    }

    /// Writes the frames' headers, for `offset` in the segment that has this `marker`. The headers
    /// record that every entry before the group is on disk, so that must be true.
    pub fn seal(&mut self, marker: u64, offset: u64) {
        let base = Self::base_for(offset);
        if base != self.base && self.is_bulk() {
            self.buffer
                .copy_within(self.base..self.base + self.len, base);
            self.base = base;
        }
        for frame in &self.frames {
            let sealed = SegmentFrameHeader {
                offset: offset + frame.offset,
                synced: self.frames[0].start.seq,
                ..*frame
            };
            self.buffer[self.base + frame.offset as usize..][..SegmentFrameHeader::LEN]
                .copy_from_slice(&sealed.encode(marker));
        }
    }
}
