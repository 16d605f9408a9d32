//! Finds where the journal ends, and whether the bytes after the end are a torn write or damage.
//!
//! One group of frames is written at a time, and each frame records what was on disk before it. So
//! an unreadable frame is a torn write only if nothing says that it was synced: no later frame, no
//! manifest and no region.

use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{
    Disk, LogPosition, ReadOnlyJournal, SegmentFrameLocation, SegmentHeader, segment_name,
    write_failed,
};

/// The end of a journal's last segment.
pub struct JournalTail {
    /// The last segment's header.
    pub(super) header: SegmentHeader,
    /// The position after the last whole frame.
    pub end: LogPosition,
    /// The file offset after the last whole frame.
    pub offset: u64,
    /// The frames that end at `offset` and may not be on disk, exactly as they were checked.
    unsynced: Vec<u8>,
    /// The number of bytes after `offset`, without any trailing zeros.
    #[cfg_attr(
        not(feature = "write"),
        expect(dead_code, reason = "only a server reads it")
    )]
    pub(super) torn_bytes: u64,
    /// The last entry that is known to have been on disk.
    pub known_synced: u64,
    /// Why no frame could be read at `offset`.
    end_reason: Error,
}

impl JournalTail {
    /// Reads the frames that were written after the manifest. `region_durable` is the last entry
    /// that a region says was on disk, or zero.
    pub fn read(journal: &ReadOnlyJournal, region_durable: u64) -> Result<Self> {
        let manifest_durable = journal.manifest.durable.seq;
        let mut segment = journal.open_segment(journal.manifest.last_segment)?;
        let mut known_synced = region_durable.max(manifest_durable);
        // The marks after the last durable entry may be torn, so a member checks one more frame.
        let may_have_marks = journal.manifest.committee_durable.is_some();
        let first_unchecked =
            segment.bisect(|start| start.seq + u64::from(may_have_marks) <= manifest_durable)?;
        let mut offset = first_unchecked.offset;
        let mut end = first_unchecked.position;
        let mut unsynced = Vec::new();
        let mut trailing_mark_bytes = 0;
        let end_reason = loop {
            let (frame, bytes) = match segment.load_frame_bytes(offset, end) {
                Ok(loaded) => loaded,
                Err(error) if error.code() == ErrorCode::Damaged => break error,
                Err(error) => return Err(error),
            };
            known_synced = known_synced.max(frame.header.synced);
            // That an entry was on disk says nothing about the marks which follow the entry.
            let start = frame.header.start.seq;
            if start < known_synced {
                unsynced.clear();
            } else if start == known_synced {
                unsynced.drain(..unsynced.len() - trailing_mark_bytes);
            }
            if frame.header.is_mark() && start >= known_synced {
                unsynced.extend_from_slice(bytes);
                trailing_mark_bytes += bytes.len();
            } else {
                if frame.end.seq > known_synced {
                    unsynced.extend_from_slice(bytes);
                }
                trailing_mark_bytes = 0;
            }
            offset = frame.header.end();
            end = frame.end;
        };
        known_synced = known_synced.max(segment.synced_according_to_later_frames(offset, end)?);
        Ok(Self {
            header: segment.header,
            end,
            offset,
            unsynced,
            torn_bytes: segment.written_len_from(offset)?,
            known_synced,
            end_reason,
        })
    }

    /// The tail as the disk has it, and not merely the page cache. This is for a reader that has no
    /// server and may not write.
    pub fn read_from_disk(journal: &ReadOnlyJournal) -> Result<Self> {
        let cached = Self::read(journal, 0)?;
        if cached.unsynced.is_empty() {
            return Ok(cached);
        }
        journal.sync_last_segment()?;
        // A sync does not store the pages that an earlier sync has failed to write.
        let segment = journal.open_segment(journal.manifest.last_segment)?;
        segment
            .file
            .drop_cache()
            .map_err(Error::file("read", &segment.path))?;
        let stored = Self::read(journal, 0)?;
        // A server that has just started may have added frames since the sync.
        if stored.offset < cached.offset {
            Ok(stored)
        } else {
            Ok(cached)
        }
    }

    /// Where the last whole frame ends.
    pub fn location(&self) -> SegmentFrameLocation {
        SegmentFrameLocation {
            segment: self.header.number,
            offset: self.offset,
        }
    }

    /// Fails with `DAMAGED` if the journal ends before an entry that was on disk.
    pub fn require_undamaged(&self) -> Result<()> {
        if self.known_synced <= self.end.seq {
            return Ok(());
        }
        let consequence = format!("entries up to {} were on disk", self.known_synced);
        Err(self.end_reason.clone().with_consequence(consequence))
    }

    /// Puts every frame up to `offset` on disk. The journal's contents do not change.
    ///
    /// After a failed sync, the kernel keeps pages that it calls clean and will never write, so
    /// only writing them again stores them. The kernel may also drop those pages at any moment, so
    /// the bytes come from memory and are not read a second time.
    pub fn make_durable(&mut self, disk: &dyn Disk) -> Result<()> {
        let name = segment_name(self.header.number);
        let path = disk.path(&name);
        let file = disk.open(&name, true).map_err(write_failed(&path))?;
        let start = self.offset - self.unsynced.len() as u64;
        disk.with_reserve(0, &mut || {
            file.write(start, &self.unsynced)
                .map_err(write_failed(&path))?;
            file.sync().map_err(Error::file("sync", &path))
        })?;
        self.unsynced = Vec::new();
        Ok(())
    }
}
