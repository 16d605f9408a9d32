//! Writes the replacement for a damaged segment, from the entries that are still readable.

use std::path::PathBuf;
use std::sync::Arc;

use embarcadero_protocol::{Entry, EntryWords, Result};
use embarcadero_storage::journal::{
    Disk, DiskFile, GroupCommitBuffer, LogPosition, PayloadCopyResult, SegmentHeader, write_failed,
};

/// The entries, and the payload bytes, that are buffered before they are written.
const BUFFERED_ENTRIES: usize = 1024;
const BUFFERED_BYTES: usize = 1 << 20;

/// Writes a replacement segment, under a temporary name that is not a segment's.
pub struct SegmentRewriter {
    path: PathBuf,
    file: Arc<dyn DiskFile>,
    marker: u64,
    offset: u64,
    group: GroupCommitBuffer,
    entries: Vec<EntryWords>,
    payloads: Vec<u8>,
}

impl SegmentRewriter {
    pub fn begin(disk: &dyn Disk, name: &str, header: SegmentHeader) -> Result<Self> {
        let file = disk.write(name, &header.encode())?;
        let mut group = GroupCommitBuffer::default();
        group.reset(header.start, SegmentHeader::LEN);
        Ok(Self {
            path: disk.path(name),
            file,
            marker: header.marker,
            offset: SegmentHeader::LEN,
            group,
            entries: Vec::new(),
            payloads: Vec::new(),
        })
    }

    /// Appends an entry. An entry that has lost its payload is stored as void.
    pub fn push(&mut self, mut words: EntryWords, payload: Option<&[u8]>) -> Result<()> {
        match payload {
            Some(payload) => self.payloads.extend_from_slice(payload),
            None => Entry::clear_payload(&mut words),
        }
        self.entries.push(words);
        if self.entries.len() >= BUFFERED_ENTRIES || self.payloads.len() >= BUFFERED_BYTES {
            self.write_buffered()?;
        }
        Ok(())
    }

    /// Appends a hole that takes the numbers between these positions.
    pub fn push_hole(&mut self, from: LogPosition, to: LogPosition) -> Result<()> {
        let hole = Entry::Hole {
            entries: to.seq - from.seq,
            records: to.records - from.records,
        };
        self.push(hole.encode(to.time), Some(&[]))
    }

    pub fn finish(mut self) -> Result<()> {
        self.write_buffered()?;
        self.file.sync().map_err(write_failed(&self.path))
    }

    fn write_buffered(&mut self) -> Result<()> {
        let mut entries = &self.entries[..];
        let mut payloads = &self.payloads[..];
        while !entries.is_empty() {
            let pushed = self.group.push_frame(entries, usize::MAX, |_, bytes| {
                bytes.copy_from_slice(
                    payloads
                        .split_off(..bytes.len())
                        .expect("each payload was pushed whole"),
                );
                PayloadCopyResult::Intact
            });
            entries = &entries[pushed..];
        }
        self.group.seal(self.marker, self.offset);
        self.file
            .write(self.offset, self.group.bytes())
            .map_err(write_failed(&self.path))?;
        self.offset += self.group.bytes().len() as u64;
        self.group.reset(self.group.end(), self.offset);
        self.entries.clear();
        self.payloads.clear();
        Ok(())
    }
}
