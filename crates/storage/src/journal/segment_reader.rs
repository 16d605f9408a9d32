//! Reads one segment: loads and checks the frame at an offset, or finds a frame from any offset.
//!
//! A frame can be recognised wherever a search lands, so a segment is its own index.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{Entry, EntryWords, Error, Result, crc32c};
use embarcadero_shm::crc::payload_crc;

use super::file_format::require_version;
use super::segment_format::{CLEANED_VERSION, ENTRY_LEN, SegmentFrameHeader, VERSION, read_words};
use super::{Disk, DiskFile, LogPosition, SegmentHeader, damaged_at, segment_name};

/// Bytes read beyond a frame, so that small frames do not cost a system call each.
const READ_AHEAD: usize = 128 << 10;
/// Bytes read at once while searching for a frame.
const PROBE_LEN: u64 = 16 << 10;
/// The unit that is lost with one bad sector.
const BLOCK_LEN: u64 = 4096;

/// How much of the file is read along with a frame's entries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameReadExtent {
    /// The frame's payloads, and some of the file after the frame.
    FrameAndAhead,
    /// The frame's payloads.
    FrameOnly,
    /// Nothing, not even the payloads. A small frame is still read whole, with read-ahead.
    EntriesOnly,
}

/// An open segment, with a buffer that holds the frame that was loaded last.
pub struct SegmentReader {
    pub header: SegmentHeader,
    pub path: PathBuf,
    pub file: Arc<dyn DiskFile>,
    buffer: Vec<u8>,
    /// The part of the file that is in the buffer.
    buffered: Range<u64>,
    /// The part of the buffer whose payloads have passed their checksums.
    verified: Range<u64>,
    /// The first block of the buffer that the disk could not read. Such blocks are zeros in the
    /// buffer.
    unreadable: Option<u64>,
}

/// One entry of the loaded frame, and the file offset of its payload.
#[derive(Clone, Copy, Default)]
pub struct SegmentFrameEntry {
    pub words: EntryWords,
    pub payload_at: u64,
}

/// Where a frame starts, in its file and in the log.
#[derive(Clone, Copy)]
pub struct SegmentFrameStart {
    pub offset: u64,
    pub position: LogPosition,
}

/// A frame whose entries and payloads have all passed their checksums.
pub struct VerifiedSegmentFrame {
    pub header: SegmentFrameHeader,
    /// The position after the frame's last entry.
    pub end: LogPosition,
}

/// The entries of the loaded frame that have not been returned yet.
#[derive(Clone, Default)]
pub struct UnreadFrameEntries {
    entries: Range<u64>,
    payload_at: u64,
}

impl UnreadFrameEntries {
    pub fn of(frame: &SegmentFrameHeader) -> Self {
        Self {
            entries: frame.entries_range(),
            payload_at: frame.entries_range().end,
        }
    }
}

fn payload_len(entry: &EntryWords) -> u64 {
    Entry::payload(entry).map_or(0, |(_, payload)| payload.len.into())
}

impl SegmentReader {
    /// Opens a segment and checks its header. Returns `None` if the file does not exist.
    pub fn open(disk: &dyn Disk, log_id: u128, number: u64) -> Result<Option<Self>> {
        let Some(mut segment) = Self::open_unchecked(disk, log_id, number)? else {
            return Ok(None);
        };
        let header = SegmentHeader::decode(segment.read(0, SegmentHeader::LEN, 0)?);
        let Some((header, version)) = header else {
            return Err(segment.damage_at(0, "the segment's header fails its checksum"));
        };
        require_version(&segment.path, version, VERSION..=CLEANED_VERSION)?;
        if header.log_id != log_id || header.number != number {
            return Err(segment.damage_at(0, "the segment is another log's, or has been renamed"));
        }
        segment.header = header;
        Ok(Some(segment))
    }

    /// Opens a segment without reading its header. The `header` field has no marker and no start.
    pub fn open_unchecked(disk: &dyn Disk, log_id: u128, number: u64) -> Result<Option<Self>> {
        let name = segment_name(number);
        let header = SegmentHeader {
            log_id,
            number,
            last_number: number,
            generation: 0,
            marker: 0,
            start: LogPosition::default(),
        };
        let segment = |file| Self {
            header,
            path: disk.path(&name),
            file,
            buffer: Vec::new(),
            buffered: 0..0,
            verified: 0..0,
            unreadable: None,
        };
        Ok(disk.find(&name)?.map(segment))
    }

    /// Another reader of the same open file, which overwrites this buffer.
    pub fn with_buffer(&self, buffer: Vec<u8>) -> Self {
        Self {
            header: self.header,
            path: self.path.clone(),
            file: self.file.clone(),
            buffer,
            buffered: 0..0,
            verified: 0..0,
            unreadable: None,
        }
    }

    pub fn into_buffer(self) -> Vec<u8> {
        self.buffer
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(Error::file("examine", &self.path))
    }

    /// The error for damage at an offset of this segment.
    pub fn damage_at(&self, offset: u64, why: impl std::fmt::Display) -> Error {
        let error = damaged_at(&self.path, offset, why);
        match self.unreadable {
            Some(block) => {
                error.with_consequence(format_args!("the disk cannot read offset {block}"))
            }
            None => error,
        }
    }

    /// Returns `len` bytes at `offset`, or fewer if the file ends. If they are not in the buffer,
    /// `ahead` more bytes are read along with them.
    pub fn read(&mut self, offset: u64, len: u64, ahead: usize) -> Result<&[u8]> {
        if offset < self.buffered.start || offset + len > self.buffered.end {
            let wanted = len as usize + ahead;
            self.buffer.resize(self.buffer.len().max(wanted), 0);
            self.clear_buffer();
            self.unreadable = None;
            let read = match self.file.read(offset, &mut self.buffer[..wanted]) {
                Err(error) if error.raw_os_error() == Some(nix::libc::EIO) => {
                    self.read_by_blocks(offset, wanted)
                }
                read => read,
            };
            self.buffered = offset..offset + read.map_err(Error::file("read", &self.path))? as u64;
        }
        Ok(self.bytes(offset..self.buffered.end.min(offset + len)))
    }

    /// Reads one block at a time after an I/O error, so that only the bad blocks are lost.
    #[cold]
    fn read_by_blocks(&mut self, offset: u64, len: usize) -> std::io::Result<usize> {
        let mut at = offset;
        let end = self.file.size()?.clamp(offset, offset + len as u64);
        while at < end {
            let next = (at + 1).next_multiple_of(BLOCK_LEN).min(end);
            let block = &mut self.buffer[(at - offset) as usize..(next - offset) as usize];
            if self.file.read(at, block).is_err() {
                block.fill(0);
                self.unreadable.get_or_insert(at);
            }
            at = next;
        }
        Ok((end - offset) as usize)
    }

    /// The bytes at these file offsets, which must be in the buffer.
    #[inline]
    pub fn bytes(&self, range: Range<u64>) -> &[u8] {
        &self.buffer[(range.start - self.buffered.start) as usize..]
            [..(range.end - range.start) as usize]
    }

    /// Discards the bytes that were read ahead. They may be a torn tail that has been cut since.
    pub fn clear_buffer(&mut self) {
        self.buffered = 0..0;
        self.verified = 0..0;
    }

    /// Takes over the buffer of a segment that is no longer read, to save an allocation.
    pub fn reuse_buffer_of(&mut self, earlier: &mut Self) {
        self.buffer = std::mem::take(&mut earlier.buffer);
        self.clear_buffer();
        earlier.clear_buffer();
    }

    pub fn header_at(&mut self, offset: u64) -> Result<Option<SegmentFrameHeader>> {
        let marker = self.header.marker;
        Ok(SegmentFrameHeader::decode(
            self.read(offset, SegmentFrameHeader::LEN as u64, 0)?,
            marker,
            offset,
        ))
    }

    /// Reads the frame that must be at `offset` and begin at `start`, and checks everything but
    /// its payloads.
    pub fn load_frame(
        &mut self,
        offset: u64,
        start: LogPosition,
        extent: FrameReadExtent,
    ) -> Result<SegmentFrameHeader> {
        let Some(frame) = self.header_at(offset)?.filter(|frame| frame.start == start) else {
            let what = if offset >= self.size()? {
                "the file ends"
            } else {
                "a frame's header is damaged"
            };
            return Err(self.damage_at(
                offset,
                format_args!("{what} where entry {} should be", start.seq + 1),
            ));
        };
        let (len, ahead) = match (extent, frame.end() - offset) {
            (FrameReadExtent::FrameOnly, len) => (len, 0),
            (FrameReadExtent::EntriesOnly, PROBE_LEN..) => (frame.entries_range().end - offset, 0),
            // After a large frame, bytes that were read ahead would only be read again.
            (_, len @ PROBE_LEN..) => (len, SegmentFrameHeader::LEN),
            (_, len) => (len, READ_AHEAD),
        };
        // A damaged length must not make the buffer larger than the file.
        let readable = if len > READ_AHEAD as u64 {
            len.min(self.size()?.saturating_sub(offset))
        } else {
            len
        };
        if (self.read(offset, readable, ahead)?.len() as u64) < len {
            return Err(self.damage_at(self.buffered.end, "the file ends in the middle of a frame"));
        }
        if frame.is_mark() {
            if crc32c(self.bytes(frame.payload_range())) != frame.entries_crc {
                let why = format!("the mark after entry {} fails its checksum", start.seq);
                return Err(self.damage_at(offset, why));
            }
            return Ok(frame);
        }
        let entries = self.bytes(frame.entries_range());
        let mut payloads = 0;
        let mut end = start;
        let mut has_valid_numbers = true;
        for entry in entries.chunks_exact(ENTRY_LEN).map(read_words) {
            let (count, records) = Entry::extent(&entry);
            end.seq = end.seq.saturating_add(count);
            end.records = end.records.saturating_add(records);
            payloads += payload_len(&entry);
            has_valid_numbers = has_valid_numbers && Entry::has_valid_numbers(&entry);
        }
        if crc32c(entries) != frame.entries_crc
            || payloads != u64::from(frame.payload_bytes)
            || !(has_valid_numbers && end.is_in_range())
        {
            let why = format!("the entries from {} on fail their checksum", start.seq + 1);
            return Err(self.damage_at(frame.entries_range().start, why));
        }
        Ok(frame)
    }

    /// Checks the whole frames in the buffer from `offset` on, up to the first that is damaged, so
    /// that [`check_payload`](Self::check_payload) need not check their payloads again. Calls
    /// `each` with their entries and payloads, and returns the offset after them.
    pub fn verify_buffered_frames(
        &mut self,
        mut offset: u64,
        mut each: impl FnMut(&SegmentFrameEntry, &[u8]),
    ) -> u64 {
        let first = offset;
        while let Some(frame) = self.buffered_frame_at(offset)
            && self.load_checked_frame(offset, frame.start).is_ok()
        {
            let mut unread = UnreadFrameEntries::of(&frame);
            while let Some(entry) = self.next_entry(&mut unread) {
                each(&entry, self.payload(&entry));
            }
            offset = frame.end();
        }
        self.verified = first..offset;
        offset
    }

    /// The header of the frame at `offset`, if all of that frame is in the buffer.
    fn buffered_frame_at(&self, offset: u64) -> Option<SegmentFrameHeader> {
        if !self.buffered.contains(&offset) {
            return None;
        }
        let bytes = self.bytes(offset..self.buffered.end);
        SegmentFrameHeader::decode(bytes, self.header.marker, offset)
            .filter(|frame| frame.end() <= self.buffered.end)
    }

    /// The next entry of the loaded frame.
    #[inline]
    pub fn next_entry(&self, unread: &mut UnreadFrameEntries) -> Option<SegmentFrameEntry> {
        if unread.entries.is_empty() {
            return None;
        }
        let at = unread.entries.start;
        unread.entries.start += ENTRY_LEN as u64;
        let entry = SegmentFrameEntry {
            words: read_words(self.bytes(at..unread.entries.start)),
            payload_at: unread.payload_at,
        };
        unread.payload_at += payload_len(&entry.words);
        Some(entry)
    }

    /// The payload of an entry of the loaded frame, without checking it.
    #[inline]
    pub fn payload(&self, entry: &SegmentFrameEntry) -> &[u8] {
        self.bytes(entry.payload_at..entry.payload_at + payload_len(&entry.words))
    }

    /// Checks the payload of the entry whose number is `seq`.
    #[inline]
    pub fn check_payload(&self, entry: &SegmentFrameEntry, seq: u64) -> Result<()> {
        if self.verified.contains(&entry.payload_at) {
            return Ok(());
        }
        match Entry::payload(&entry.words) {
            Some((_, payload)) if payload_crc(0, self.payload(entry)) != payload.crc => {
                let why = format!(
                    "the {} bytes of entry {seq} fail their checksum",
                    payload.len
                );
                Err(self.damage_at(entry.payload_at, why))
            }
            _ => Ok(()),
        }
    }

    /// Like `load_frame`, but checks the payloads too.
    pub fn load_checked_frame(
        &mut self,
        offset: u64,
        mut position: LogPosition,
    ) -> Result<VerifiedSegmentFrame> {
        let frame = self.load_frame(offset, position, FrameReadExtent::FrameAndAhead)?;
        let mut unread = UnreadFrameEntries::of(&frame);
        while let Some(entry) = self.next_entry(&mut unread) {
            position.advance(&entry.words);
            self.check_payload(&entry, position.seq)?;
        }
        Ok(VerifiedSegmentFrame {
            header: frame,
            end: position,
        })
    }

    /// Like `load_checked_frame`, but also returns the frame's bytes, all of which are checked.
    pub fn load_frame_bytes(
        &mut self,
        offset: u64,
        start: LogPosition,
    ) -> Result<(VerifiedSegmentFrame, &[u8])> {
        let frame = self.load_checked_frame(offset, start)?;
        // The header was decoded from an earlier read than the one that filled the buffer.
        let bytes = self.bytes(offset..frame.header.end());
        if bytes[..SegmentFrameHeader::LEN] != frame.header.encode(self.header.marker) {
            return Err(self.damage_at(offset, "a frame's header has changed while it was read"));
        }
        Ok((frame, bytes))
    }

    /// The first intact frame header that begins among these offsets.
    pub fn find_frame(&mut self, offsets: Range<u64>) -> Result<Option<SegmentFrameHeader>> {
        let marker = self.header.marker;
        let pattern = marker.to_le_bytes();
        for at in offsets.clone().step_by(PROBE_LEN as usize) {
            let span = PROBE_LEN.min(offsets.end - at);
            let bytes = self.read(at, span + SegmentFrameHeader::LEN as u64, 0)?;
            for hit in memchr::memmem::find_iter(bytes, &pattern) {
                if hit as u64 >= span {
                    break;
                }
                if let Some(frame) =
                    SegmentFrameHeader::decode(&bytes[hit..], marker, at + hit as u64)
                {
                    return Ok(Some(frame));
                }
            }
        }
        Ok(None)
    }

    /// The last entry that was on disk, according to the frames at and after a damaged frame.
    /// Returns zero if that frame is intact now, because a running server has written it since.
    pub fn synced_according_to_later_frames(
        &mut self,
        damaged_offset: u64,
        start: LogPosition,
    ) -> Result<u64> {
        let size = self.size()?;
        let mut offset = damaged_offset;
        let mut synced = 0;
        while let Some(frame) = self.find_frame(offset..size)? {
            synced = synced.max(frame.synced);
            offset = frame.offset + 1;
        }
        self.clear_buffer();
        if self.load_checked_frame(damaged_offset, start).is_ok() {
            return Ok(0);
        }
        Ok(synced)
    }

    /// The number of bytes from `offset` to the end of the file, without the trailing zeros that
    /// the writer pads a segment with.
    pub fn written_len_from(&mut self, offset: u64) -> Result<u64> {
        let mut written = 0;
        for at in (offset..self.size()?).step_by(PROBE_LEN as usize) {
            if let Some(last) = self
                .read(at, PROBE_LEN, 0)?
                .iter()
                .rposition(|&byte| byte != 0)
            {
                written = at + last as u64 + 1 - offset;
            }
        }
        Ok(written)
    }

    pub fn first_frame(&self) -> SegmentFrameStart {
        SegmentFrameStart {
            offset: SegmentHeader::LEN,
            position: self.header.start,
        }
    }

    /// The last frame whose start `is_early`, or else the first frame, found by binary search.
    pub fn bisect(&mut self, is_early: impl Fn(&LogPosition) -> bool) -> Result<SegmentFrameStart> {
        let mut low = self.first_frame();
        let mut high = self.size()?;
        while high > low.offset + 1 {
            let middle = low.offset.midpoint(high);
            match self.find_frame(middle..high)? {
                Some(frame) if is_early(&frame.start) => {
                    low = SegmentFrameStart {
                        offset: frame.offset,
                        position: frame.start,
                    };
                }
                _ => high = middle,
            }
        }
        Ok(low)
    }
}
