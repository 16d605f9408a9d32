//! Frames that are written and synced together.

use embarcadero_io::Pages;
use embarcadero_protocol::{Entry, Words, crc32c};

use super::Point;
use super::format::{ENTRY_LEN, FrameHeader, put_words};

/// A reader loads a whole frame to get at one entry, so a frame ends once it has this many bytes.
const FRAME_SIZE: usize = 128 << 10;
/// A group is bulky from this size on, if it has this many bytes for each entry.
const BULKY_SIZE: usize = 256 << 10;
const BULKY_ENTRY: u64 = 1024;
/// A group is small under this size. Syncing it takes as long as syncing one record does.
const SMALL_SIZE: usize = 16 << 10;

/// What has become of the space for an entry's payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Filled {
    /// It has the payload.
    Intact,
    /// The payload is lost, and the entry is stored without.
    Void,
    /// It must come from elsewhere, so the frame ends before this entry.
    Missing,
}

/// Frames in memory. They learn where they lie when they are sealed.
#[derive(Default)]
pub struct Group {
    buffer: Pages,
    /// Where in it the frames begin.
    base: usize,
    len: usize,
    /// The zeros that are written after them.
    padding: usize,
    /// With offsets from `base`.
    frames: Vec<FrameHeader>,
    end: Point,
}

impl Group {
    /// Once a bulky group is sealed, each multiple of this in its file is one in memory too.
    pub const PAGE: usize = 4096;

    /// Empties it, for the entries after `start`, which will probably be written at `offset`.
    pub fn begin(&mut self, start: Point, offset: u64) {
        self.frames.clear();
        self.reserve(0);
        (self.base, self.len, self.padding, self.end) = (Self::base_for(offset), 0, 0, start);
    }

    fn base_for(offset: u64) -> usize {
        offset as usize % Self::PAGE
    }

    fn reserve(&mut self, len: usize) {
        self.buffer.grow(Self::PAGE + len);
    }

    /// Whether it is large, and nearly all payloads, which the server will not read again.
    pub fn is_bulky(&self) -> bool {
        self.len >= BULKY_SIZE
            && self.len as u64 >= BULKY_ENTRY * (self.end.seq - self.frames[0].start.seq)
    }

    /// Where its last frame ends in the log.
    pub fn end(&self) -> Point {
        self.end
    }

    pub(super) fn is_small(&self) -> bool {
        self.len < SMALL_SIZE
    }

    /// The bytes of its frames.
    pub(super) fn size(&self) -> u64 {
        self.len as u64
    }

    /// Its frames, which are whole once it is sealed, and its padding.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.base..][..self.len + self.padding]
    }

    /// Has this many zeros follow its last frame.
    pub(super) fn pad(&mut self, padding: usize) {
        self.reserve(self.len + padding);
        self.buffer[self.base + self.len..][..padding].fill(0);
        self.padding = padding;
    }

    /// Adds a frame of about `room` bytes at most, with one entry at least unless that is missing. Returns how
    /// many it has. `fill` gets each entry, with space for its payload.
    pub fn push(
        &mut self,
        entries: &[Words],
        room: usize,
        mut fill: impl FnMut(&Words, &mut [u8]) -> Filled,
    ) -> usize {
        let payload_len = |entry| Entry::payload(entry).map_or(0, |it| it.1.len as usize);
        let (mut count, mut size) = (0, 0);
        while count < entries.len() && size < FRAME_SIZE.min(room).max(1) {
            (count, size) = (count + 1, size + ENTRY_LEN + payload_len(&entries[count]));
        }
        let (start, body) = (self.end, self.len + FrameHeader::LEN);
        self.reserve(body + size);
        let (table, payloads) = self.buffer[self.base + body..].split_at_mut(count * ENTRY_LEN);
        let (mut payload_bytes, mut taken) = (0, 0);
        for (entry, slot) in entries.iter().zip(table.chunks_exact_mut(ENTRY_LEN)) {
            let (mut stored, len) = (*entry, payload_len(entry));
            match fill(entry, &mut payloads[payload_bytes..][..len]) {
                Filled::Intact => payload_bytes += len,
                Filled::Void => Entry::void(&mut stored),
                Filled::Missing => break,
            }
            put_words(&stored, slot);
            self.end.pass(entry);
            taken += 1;
        }
        if taken == 0 {
            return 0;
        }
        let (frame, table) = (&mut self.buffer[self.base + body..], taken * ENTRY_LEN);
        if taken < count {
            frame.copy_within(count * ENTRY_LEN..count * ENTRY_LEN + payload_bytes, table);
        }
        self.frames.push(FrameHeader {
            offset: self.len as u64,
            start,
            synced: 0,
            entries: taken as u32,
            payload_bytes: payload_bytes as u32,
            entries_crc: crc32c(&frame[..table]),
        });
        self.len = body + table + payload_bytes;
        taken
    }

    /// Writes the frames' headers, for the place at `offset` in the segment that has this `marker`.
    /// Everything before the group is on disk.
    pub fn seal(&mut self, marker: u64, offset: u64) {
        let base = Self::base_for(offset);
        if base != self.base && self.is_bulky() {
            self.buffer
                .copy_within(self.base..self.base + self.len, base);
            self.base = base;
        }
        for frame in &self.frames {
            let sealed = FrameHeader {
                offset: offset + frame.offset,
                synced: self.frames[0].start.seq,
                ..*frame
            };
            self.buffer[self.base + frame.offset as usize..][..FrameHeader::LEN]
                .copy_from_slice(&sealed.encode(marker));
        }
    }
}
