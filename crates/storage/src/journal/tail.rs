//! Where the journal ends, and whether what follows is a torn write or damage.
//!
//! One group of frames is written at a time, and each frame says what was on disk before it. So a
//! flaw is a torn write only if nothing vouches for it: no later frame, no manifest and no region.

use embarcadero_protocol::{Error, ErrorCode, Result};

use super::{Disk, Journal, LogPosition, SegmentHeader, segment_name, write_failed};

/// The end of the last segment.
pub struct JournalTail {
    /// That segment.
    pub header: SegmentHeader,
    /// The end of its last whole frame, in the log and in the file.
    pub end: LogPosition,
    /// See `end`.
    pub offset: u64,
    /// The frames that end at `offset` and may not be on disk, exactly as they were checked.
    unsynced: Vec<u8>,
    /// The bytes after `offset`, but for any zeros that end them.
    pub torn_bytes: u64,
    /// The last entry that is known to have been on disk.
    pub known_synced: u64,
    end_reason: Error,
}

impl JournalTail {
    /// Why the journal ends too soon, if it does.
    pub fn damage(&self) -> Option<Error> {
        let consequence = format!("entries up to {} were on disk", self.known_synced);
        (self.known_synced > self.end.seq)
            .then(|| self.end_reason.clone().with_consequence(consequence))
    }

    /// Puts every frame up to `offset` on disk. The journal's contents do not change.
    ///
    /// After a failed sync, the kernel keeps pages that it calls clean and will never write, so only writing them
    /// again stores them. It may also drop those pages at any moment, so they are not read a second time.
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

impl Journal {
    /// Reads what was written since the manifest. `durable` is what a region says was on disk.
    pub fn tail(&self, durable: u64) -> Result<JournalTail> {
        let mut segment = self.open_segment(self.manifest.last_segment)?;
        let mut vouched = durable.max(self.manifest.durable.seq);
        let (mut offset, mut end) =
            segment.bisect(|start| start.seq <= self.manifest.durable.seq)?;
        let mut unsynced = Vec::new();
        let flaw = loop {
            match segment.load_frame_bytes(offset, end) {
                Ok((frame, after, bytes)) => {
                    vouched = vouched.max(frame.synced);
                    if frame.start.seq <= vouched {
                        unsynced.clear();
                    }
                    if after.seq > vouched {
                        unsynced.extend_from_slice(bytes);
                    }
                    offset = frame.end();
                    end = after;
                }
                Err(flaw) if flaw.code() == ErrorCode::Damaged => break flaw,
                Err(error) => return Err(error),
            }
        };
        let vouched = vouched.max(segment.synced_according_to_later_frames(offset, end)?);
        let torn = segment.written_len_from(offset)?;
        Ok(JournalTail {
            header: segment.header,
            end,
            offset,
            unsynced,
            torn_bytes: torn,
            known_synced: vouched,
            end_reason: flaw,
        })
    }

    /// The tail as the disk has it, for a reader that has no server and may not write.
    pub fn stored_tail(&self) -> Result<JournalTail> {
        let cached = self.tail(0)?;
        if cached.unsynced.is_empty() {
            return Ok(cached);
        }
        self.sync_tail()?;
        // A sync does not store the pages that an earlier sync has failed to write.
        let segment = self.open_segment(self.manifest.last_segment)?;
        segment
            .file
            .drop_cache()
            .map_err(Error::file("read", &segment.path))?;
        let stored = self.tail(0)?;
        // A server that has just started may have added frames since the sync.
        Ok(if stored.offset < cached.offset {
            stored
        } else {
            cached
        })
    }

    /// Syncs the last segment without writing to it.
    pub fn sync_tail(&self) -> Result<()> {
        let segment = self.open_segment(self.manifest.last_segment)?;
        match segment.file.sync() {
            // A read-only medium has nothing to sync, and may say so like this.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(nix::libc::EINVAL | nix::libc::EROFS)
                ) =>
            {
                Ok(())
            }
            synced => synced.map_err(Error::file("sync", &segment.path)),
        }
    }
}
