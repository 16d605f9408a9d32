//! Keeps the manifest of a journal that is being written. The journal's writer and retention both
//! change the manifest, from different threads.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Result, StreamId};
use serde::{Deserialize, Serialize};

use super::{
    Disk, DiskFile, JournalManifest, LogPosition, ReadOnlyJournal, SegmentFrameLocation,
    SegmentHeader, segment_name,
};

/// The right to add segments to a journal, to remove them, and to update its manifest.
pub struct JournalCatalog {
    pub(super) disk: Arc<dyn Disk>,
    manifest: SharedMutex<JournalManifest>,
    /// Has its own lock, so that the writer does not wait while the manifest is synced.
    durable: SharedMutex<LogPosition>,
    /// Set for a cluster's member, whose synced entries can still be removed until they are
    /// committed.
    committed: SharedMutex<Option<CommittedPrefix>>,
    /// The cleaner wants the writer to end this segment. Relaxed, as it publishes no other data.
    segment_to_seal: AtomicU64,
    pub cleaning: SharedMutex<CleaningStatus>,
    /// Held while the [file of removals](super::removal_file) is being written.
    pub removal_file: SharedMutex<()>,
}

/// How a server's cleaner has answered the last request to clean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CleaningStatus {
    /// The entry of the request.
    pub answered: u64,
    /// What the cleaner has had to leave, as a sum of the constants.
    pub leftovers: u64,
}

impl CleaningStatus {
    pub const DISK_FULL: u64 = 1;
    pub const DAMAGED_SEGMENT: u64 = 2;
    /// The causes for which the journal itself has not been cleaned.
    pub const OBSTACLES: u64 = Self::DISK_FULL | Self::DAMAGED_SEGMENT;
    /// The directory has files that a repair, a truncation or a start has set aside.
    pub const FILES_SET_ASIDE: u64 = 4;
    pub const FOLLOWER: u64 = 8;
}

/// The part of a cluster member's journal that will never be truncated.
#[derive(Clone, Copy, PartialEq)]
pub struct CommittedPrefix {
    /// Where the first frame after the prefix is, or will be.
    pub location: SegmentFrameLocation,
    pub position: LogPosition,
}

impl JournalCatalog {
    /// Takes charge of a directory's journal. If there is none, this creates one for the given log.
    pub fn open(disk: &Arc<dyn Disk>, log_id: u128) -> Result<Self> {
        // The last server may have died before it synced a file name that this server relies on.
        disk.sync_names()?;
        let manifest = match ReadOnlyJournal::open(disk)? {
            Some(journal) => journal.manifest,
            None => {
                let manifest = JournalManifest {
                    log_id,
                    first_segment: 1,
                    ..JournalManifest::default()
                };
                manifest.write(&**disk)?;
                manifest
            }
        };
        let durable = SharedMutex::new(manifest.durable);
        let is_new = manifest.last_segment == 0;
        let catalog = Self {
            disk: disk.clone(),
            manifest: SharedMutex::new(manifest),
            durable,
            committed: SharedMutex::default(),
            segment_to_seal: AtomicU64::new(0),
            cleaning: SharedMutex::default(),
            removal_file: SharedMutex::default(),
        };
        if is_new {
            catalog.add_segment(LogPosition::default())?;
        }
        Ok(catalog)
    }

    /// The journal with the segments that it has now.
    pub fn journal(&self) -> ReadOnlyJournal {
        ReadOnlyJournal::with_manifest(&self.disk, *self.manifest.lock())
    }

    /// The position up to which the journal is synced, and will never be truncated.
    pub fn durable(&self) -> LogPosition {
        match self.committed() {
            Some(committed) => committed.position,
            None => *self.durable.lock(),
        }
    }

    pub fn committed(&self) -> Option<CommittedPrefix> {
        *self.committed.lock()
    }

    /// Limits [`durable`](Self::durable) to a prefix, which must be synced.
    pub fn set_committed(&self, prefix: CommittedPrefix) {
        *self.committed.lock() = Some(prefix);
    }

    pub(super) fn set_durable(&self, durable: LogPosition) {
        *self.durable.lock() = durable;
    }

    /// Creates the next segment. The manifest lists the segment before any frame is written to it.
    pub(super) fn add_segment(
        &self,
        start: LogPosition,
    ) -> Result<(SegmentHeader, Arc<dyn DiskFile>)> {
        let manifest = *self.manifest.lock();
        let header = SegmentHeader::new(manifest.log_id, manifest.last_segment + 1, start)?;
        let file = self
            .disk
            .write(&segment_name(header.number), &header.encode())?;
        self.disk.sync_names()?;
        self.update(|manifest| manifest.last_segment = header.number)?;
        Ok((header, file))
    }

    /// Removes the last segment, which must be empty.
    pub(super) fn remove_last_segment(&self) -> Result<()> {
        let last = self.manifest.lock().last_segment;
        self.update(|manifest| manifest.last_segment = last - 1)?;
        self.disk.discard(&segment_name(last))
    }

    /// Records in the manifest how far the journal is durable, so that damage up to there is never
    /// taken for a torn write. `is_closed` says that nothing more will be written, and
    /// `region_durable` is the region's `durable_seq`.
    pub fn record_durable(&self, is_closed: bool, region_durable: u64) -> Result<()> {
        self.update(|manifest| {
            manifest.is_closed = is_closed;
            if let Some(known) = &mut manifest.committee_durable {
                *known = region_durable.min(manifest.durable.seq).max(*known);
            }
        })
    }

    /// Records that entries will be appended, and whether a member of a committee or of a cluster
    /// appends them.
    pub fn reopen(&self, is_member: bool) -> Result<()> {
        let current = *self.manifest.lock();
        if !current.is_closed && current.committee_durable.is_some() == is_member {
            return Ok(());
        }
        self.update(|manifest| {
            let known = manifest.committee_durable.unwrap_or(0);
            manifest.committee_durable = is_member.then_some(known);
            manifest.is_closed = false;
        })
    }

    /// Must be called before the first entry of the stream is written.
    pub fn admit_stream(&self, stream: StreamId) -> Result<()> {
        if stream == StreamId::DEFAULT || self.manifest.lock().has_streams {
            return Ok(());
        }
        self.update(|manifest| manifest.has_streams = true)
    }

    /// Must be called before the first entry is written that may remove records.
    pub fn admit_removals(&self) -> Result<()> {
        if self.manifest.lock().has_removals {
            return Ok(());
        }
        self.update(|manifest| {
            manifest.has_streams = true;
            manifest.has_removals = true;
        })
    }

    /// Must be called before the cleaner applies the server's retention.
    pub fn admit_expiry(&self) -> Result<()> {
        if self.manifest.lock().has_expiry {
            return Ok(());
        }
        self.update(|manifest| manifest.has_expiry = true)
    }

    /// Asks the writer to start a new segment, unless it is beyond the segment `number` already.
    pub fn request_seal(&self, number: u64) {
        self.segment_to_seal.store(number, Relaxed);
    }

    pub(super) fn is_seal_requested(&self, number: u64) -> bool {
        self.segment_to_seal.load(Relaxed) == number
    }

    /// Must be called before a cleaned segment takes the place of the segments that it has merged.
    pub fn admit_cleaned(&self, header: &SegmentHeader) -> Result<()> {
        self.update(|manifest| {
            manifest.cleaned_before = manifest.cleaned_before.max(header.last_number + 1);
            manifest.last_generation = header.generation;
        })
    }

    /// Removes the segments before `first`, including any that a crash has left behind.
    pub fn remove_segments_before(&self, first: u64) -> Result<()> {
        self.update(|manifest| manifest.first_segment = first)?;
        for number in JournalManifest::segments_in(&*self.disk)? {
            if number < first {
                self.disk.discard(&segment_name(number))?;
            }
        }
        Ok(())
    }

    /// Changes the manifest, and records the current durable position along with the change.
    fn update(&self, change: impl FnOnce(&mut JournalManifest)) -> Result<()> {
        let mut manifest = self.manifest.lock();
        let mut changed = JournalManifest {
            durable: self.durable(),
            ..*manifest
        };
        change(&mut changed);
        if changed != *manifest {
            changed.write(&*self.disk)?;
            *manifest = changed;
        }
        Ok(())
    }
}
