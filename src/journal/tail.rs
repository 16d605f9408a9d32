//! Where the journal ends, and whether what follows is a torn write or damage.
//!
//! One group of frames is written at a time, and each frame says what was on disk before it. So a
//! flaw is a torn write only if nothing vouches for it: no later frame, no manifest and no region.

use super::{Journal, Point, SegmentHeader};
use crate::{Error, ErrorCode, Result};

/// The end of the last segment.
pub struct Tail {
    /// That segment.
    pub header: SegmentHeader,
    /// The end of its last whole frame, in the log and in the file.
    pub end: Point,
    /// See `end`.
    pub offset: u64,
    /// The frames from this offset on may not be on disk.
    pub unsynced: u64,
    /// The bytes after `offset`, but for any zeros that end them.
    pub torn: u64,
    /// The last entry that is known to have been on disk.
    pub vouched: u64,
    flaw: Error,
}

impl Tail {
    /// Why the journal ends too soon, if it does.
    pub fn damage(&self) -> Option<Error> {
        let consequence = format!("entries up to {} were on disk", self.vouched);
        (self.vouched > self.end.seq).then(|| self.flaw.clone().and_so(consequence))
    }
}

impl Journal {
    /// Reads what was written since the manifest. `durable` is what a region says was on disk.
    pub fn tail(&self, durable: u64) -> Result<Tail> {
        let mut segment = self.segment(self.manifest.last)?;
        let mut vouched = durable.max(self.manifest.durable.seq);
        let (mut offset, mut end) =
            segment.bisect(|start| start.seq <= self.manifest.durable.seq)?;
        let mut unsynced = offset;
        let flaw = loop {
            match segment.load_whole(offset, end) {
                Ok((frame, after)) => {
                    vouched = vouched.max(frame.synced);
                    if frame.start.seq <= vouched {
                        unsynced = if after.seq <= vouched { frame.end() } else { offset };
                    }
                    (offset, end) = (frame.end(), after);
                }
                Err(flaw) if flaw.code() == ErrorCode::Damaged => break flaw,
                Err(error) => return Err(error),
            }
        };
        let vouched = vouched.max(segment.vouched_beyond(offset, end)?);
        let torn = segment.written_from(offset)?;
        Ok(Tail { header: segment.header, end, offset, unsynced, torn, vouched, flaw })
    }

    /// Makes sure that what was found in the last segment is on disk, for a reader with no server.
    pub fn sync_tail(&self) -> Result<()> {
        let segment = self.segment(self.manifest.last)?;
        match segment.file.sync() {
            // A read-only medium has nothing to sync, and may say so like this.
            Err(error)
                if matches!(error.raw_os_error(), Some(nix::libc::EINVAL | nix::libc::EROFS)) =>
            {
                Ok(())
            }
            synced => synced.map_err(Error::file("sync", &segment.path)),
        }
    }
}
