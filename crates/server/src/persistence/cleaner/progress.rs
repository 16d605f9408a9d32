//! The file in which the cleaner notes how far it has come. If the file is lost, the cleaner only
//! does some work again.

use std::time::Duration;

use embarcadero_protocol::{ErrorCode, LogAge, Result};
use embarcadero_sequencer::streams::StreamTable;
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{CLEANER_FILE, Disk};
use serde::{Deserialize, Serialize};

use crate::persistence::retention::EntryAges;

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCCLN");
const SPARE: &str = "cleaner.spare";

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CleanerProgress {
    /// No file has anything that an entry up to this one has removed.
    pub swept_through: u64,
    /// The last request to clean that has been carried out.
    pub answered: u64,
    /// The log's age when the cleaner first left something for the next sweep.
    pub waiting_since: Option<LogAge>,
    /// No record up to this entry is superseded by another one up to this entry.
    pub compacted_through: u64,
    /// `compacted_through` holds for the streams that were compacted as of this entry.
    compaction_start: u64,
    /// True if the last compaction has kept a null value.
    pub has_tombstones: bool,
}

impl CleanerProgress {
    /// `end` is the journal's last entry. A file that is damaged, or is of a longer log, is ignored.
    pub fn read(disk: &dyn Disk, end: u64) -> Result<Self> {
        let stored: Option<Self> = match FORMAT.read(disk, CLEANER_FILE) {
            Err(error) if error.code() == ErrorCode::Damaged => None,
            stored => stored?,
        };
        let fits = |it: &Self| it.swept_through.max(it.compacted_through) <= end;
        Ok(stored.filter(fits).unwrap_or_default())
    }

    pub fn write(&self, disk: &dyn Disk) -> Result<()> {
        disk.replace(CLEANER_FILE, SPARE, &FORMAT.encode(self))
    }

    /// Makes compaction start over if it has been turned on for a stream that has records.
    pub fn note_table(&mut self, table: &StreamTable) {
        let start = table.last_compaction_start().0;
        if std::mem::replace(&mut self.compaction_start, start) != start {
            self.compacted_through = 0;
        }
    }

    pub fn begin_waiting(&mut self, ages: &EntryAges) {
        // A restart forgets the time since the last entry, so the log's age can go back.
        let now = ages.log_age();
        self.waiting_since = Some(self.waiting_since.map_or(now, |since| since.min(now)));
    }

    pub fn has_waited(&self, ages: &EntryAges, max_delay: Duration) -> bool {
        let since = self.waiting_since;
        since.is_some_and(|since| ages.log_age().since(since) >= max_delay)
    }
}
