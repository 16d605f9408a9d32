//! Writes the replacement for a segment, for a repair or for the cleaner.

use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{Entry, EntryWords, Result};

use super::{
    Disk, DiskFile, GroupCommitBuffer, LogPosition, PayloadCopyResult, SegmentHeader, write_failed,
};

/// A frame ends at the first chance after it has this many bytes.
const FRAME_BYTES: usize = 64 << 10;
/// The most bytes that are written between two syncs. A longer sync would delay the journal's own.
const BYTES_PER_SYNC: u64 = 2 << 20;

/// Writes a replacement segment, under a temporary name that is not a segment's.
pub struct SegmentRewriter {
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    marker: u64,
    offset: u64,
    synced_offset: u64,
    group: GroupCommitBuffer,
    /// The next frame.
    entries: Vec<EntryWords>,
    payloads: Vec<u8>,
}

impl SegmentRewriter {
    pub fn begin(disk: &dyn Disk, name: &str, header: SegmentHeader) -> Result<Self> {
        let mut file = None;
        disk.with_reserve(SegmentHeader::LEN, &mut || {
            file = Some(disk.write(name, &header.encode())?);
            Ok(())
        })?;
        let mut group = GroupCommitBuffer::default();
        group.reset(header.start, SegmentHeader::LEN);
        Ok(Self {
            path: disk.path(name),
            file: file.expect("the write has succeeded"),
            marker: header.marker,
            offset: SegmentHeader::LEN,
            synced_offset: SegmentHeader::LEN,
            group,
            entries: Vec::new(),
            payloads: Vec::new(),
        })
    }

    /// Adds an entry to the next frame. An entry that has lost its payload is stored as void.
    pub fn push(&mut self, mut words: EntryWords, payload: Option<&[u8]>) {
        match payload {
            Some(payload) => self.payloads.extend_from_slice(payload),
            None => Entry::clear_payload(&mut words),
        }
        self.entries.push(words);
    }

    /// Adds a hole that takes the numbers between these positions.
    pub fn push_hole(&mut self, from: LogPosition, to: LogPosition) {
        let hole = Entry::Hole {
            entries: to.seq - from.seq,
            records: to.records - from.records,
        };
        self.push(hole.encode(to.time), Some(&[]));
    }

    pub fn is_frame_full(&self) -> bool {
        size_of_val(&self.entries[..]) + self.payloads.len() >= FRAME_BYTES
    }

    /// Writes the next frame if it is large enough. Frames end only here, and at the segment's end.
    /// After `DISK_FULL` the call can be repeated.
    pub fn allow_frame_end(&mut self, disk: &dyn Disk) -> Result<()> {
        if self.is_frame_full() {
            self.write_frame(disk)?;
        }
        if self.offset - self.synced_offset >= BYTES_PER_SYNC {
            self.sync()?;
        }
        Ok(())
    }

    /// Writes the last frame, and syncs the file.
    pub fn finish(&mut self, disk: &dyn Disk) -> Result<()> {
        self.write_frame(disk)?;
        self.sync()
    }

    /// The bytes that have been written to the file.
    pub fn size(&self) -> u64 {
        self.offset
    }

    fn sync(&mut self) -> Result<()> {
        self.file.sync().map_err(write_failed(&self.path))?;
        self.synced_offset = self.offset;
        Ok(())
    }

    fn write_frame(&mut self, disk: &dyn Disk) -> Result<()> {
        if !self.entries.is_empty() {
            let mut payloads = &self.payloads[..];
            self.group.push_whole_frame(&self.entries, |_, bytes| {
                let payload = payloads.split_off(..bytes.len());
                bytes.copy_from_slice(payload.expect("each payload was pushed whole"));
                PayloadCopyResult::Intact
            });
            self.entries.clear();
            self.payloads.clear();
        }
        self.group.seal(self.marker, self.offset);
        let bytes = self.group.bytes();
        disk.with_reserve(bytes.len() as u64, &mut || {
            let written = self.file.write(self.offset, bytes);
            written.map_err(write_failed(&self.path))
        })?;
        self.offset += bytes.len() as u64;
        self.group.reset(self.group.end(), self.offset);
        Ok(())
    }
}
