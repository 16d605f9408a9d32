//! Frames that are written and synced together.

use super::Point;
use super::format::{ENTRY_LEN, FrameHeader, put_words};
use crate::protocol::{Entry, Words};

/// A reader loads a whole frame to get at one entry, so a frame ends once it has this many bytes.
const FRAME_SIZE: usize = 128 << 10;

/// Frames in memory. They learn where they lie when they are sealed.
#[derive(Default)]
pub struct Group {
    /// Never shortened, so that it is not zeroed again for each use.
    buffer: Vec<u8>,
    len: usize,
    /// With offsets in the buffer.
    frames: Vec<FrameHeader>,
    end: Point,
}

impl Group {
    /// Empties it, for the entries after `start`.
    pub fn begin(&mut self, start: Point) {
        self.frames.clear();
        (self.len, self.end) = (0, start);
    }

    /// Where its last frame ends in the log.
    pub fn end(&self) -> Point {
        self.end
    }

    /// Its frames, which are whole once it is sealed.
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Adds a frame of about `room` bytes at most, with one entry at least. Returns how many it has.
    ///
    /// `fill` gets each entry, with space for its payload. If it says that it has no intact payload,
    /// the entry is stored as void.
    pub fn push(
        &mut self,
        entries: &[Words],
        room: usize,
        mut fill: impl FnMut(&Words, &mut [u8]) -> bool,
    ) -> usize {
        let payload_len = |entry| Entry::payload(entry).map_or(0, |it| it.1.len as usize);
        let (mut count, mut size) = (0, 0);
        while count < entries.len() && size < FRAME_SIZE.min(room).max(1) {
            (count, size) = (count + 1, size + ENTRY_LEN + payload_len(&entries[count]));
        }
        let (start, body) = (self.end, self.len + FrameHeader::LEN);
        self.buffer.resize(self.buffer.len().max(body + size), 0);
        let (table, payloads) = self.buffer[body..].split_at_mut(count * ENTRY_LEN);
        let mut payload_bytes = 0;
        for (entry, slot) in entries.iter().zip(table.chunks_exact_mut(ENTRY_LEN)) {
            let (mut stored, len) = (*entry, payload_len(entry));
            if fill(entry, &mut payloads[payload_bytes..][..len]) {
                payload_bytes += len;
            } else {
                Entry::void(&mut stored);
            }
            put_words(&stored, slot);
            self.end.pass(entry);
        }
        self.frames.push(FrameHeader {
            offset: self.len as u64,
            start,
            synced: 0,
            entries: count as u32,
            payload_bytes: payload_bytes as u32,
            entries_crc: crc32c::crc32c(table),
        });
        self.len = body + table.len() + payload_bytes;
        count
    }

    /// Writes the frames' headers, for the place at `offset` in the segment that has this `marker`.
    /// Everything before the group is on disk.
    pub fn seal(&mut self, marker: u64, offset: u64) {
        for frame in &self.frames {
            let sealed = FrameHeader {
                offset: offset + frame.offset,
                synced: self.frames[0].start.seq,
                ..*frame
            };
            self.buffer[frame.offset as usize..][..FrameHeader::LEN]
                .copy_from_slice(&sealed.encode(marker));
        }
    }
}
