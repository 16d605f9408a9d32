//! Replaces several of a journal's files as one atomic change, for a truncation or a snapshot
//! install.
//!
//! The new files are first written under names that begin with `incoming-`. Renaming the plan into
//! place commits the change. Carrying the plan out is idempotent, so a start that finds a plan
//! carries it out again, however often that is interrupted.

use std::ops::RangeInclusive;

use embarcadero_protocol::Result;
use serde::{Deserialize, Serialize};

use crate::index::IndexManifest;
use crate::journal::file_format::VersionedFileCodec;
use crate::journal::{
    CLEANER_FILE, Disk, IncarnationAndClockIndex, JournalManifest, LogPosition, REWRITE_PLAN_FILE,
    SegmentHeader, removal_file, segment_name, write_failed,
};

const FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCGFT");
const INCOMING_PREFIX: &str = "incoming-";

/// A change to a journal's files, as it is stored until it has been carried out.
#[derive(Serialize, Deserialize)]
pub(super) struct JournalRewritePlan {
    pub manifest: PlannedManifest,
    /// The segments that are renamed, so that their entries are kept for an operator.
    pub aside_segments: RangeInclusive<u64>,
    /// The prefix of those segments' new names.
    pub aside_prefix: String,
    /// Other files to remove.
    pub obsolete_files: Vec<String>,
}

/// The fields of the [`JournalManifest`] that the journal will have after the change.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PlannedManifest {
    pub log_id: u128,
    pub first_segment: u64,
    /// A new, empty segment, which starts at `durable`.
    pub last_segment: u64,
    pub durable: LogPosition,
    pub is_closed: bool,
    pub has_streams: bool,
}

impl JournalRewritePlan {
    /// Writes the empty last segment, and commits the plan durably. Every other incoming file must
    /// have been synced.
    pub fn commit(&self, disk: &dyn Disk) -> Result<()> {
        let planned = &self.manifest;
        let header = SegmentHeader::new(planned.log_id, planned.last_segment, planned.durable)?;
        let last_segment = incoming_name(&segment_name(planned.last_segment));
        disk.write(&last_segment, &header.encode())?;
        let incoming_plan = incoming_name(REWRITE_PLAN_FILE);
        disk.write(&incoming_plan, &FORMAT.encode(self))?;
        disk.sync_names()?;
        rename(disk, &incoming_plan, REWRITE_PLAN_FILE)?;
        disk.sync_names()
    }

    fn carry_out(&self, disk: &dyn Disk) -> Result<()> {
        // The process that committed the plan may have died before the plan's name was on disk.
        disk.sync_names()?;
        self.remove_old_files(disk)?;
        disk.sync_names()?;
        for name in incoming_files(disk)? {
            rename(disk, &incoming_name(&name), &name)?;
        }
        disk.sync_names()?;
        self.write_manifest(disk)?;
        disk.discard(REWRITE_PLAN_FILE)?;
        disk.sync_names()
    }

    fn remove_old_files(&self, disk: &dyn Disk) -> Result<()> {
        let kept_segments = self.manifest.first_segment..=self.manifest.last_segment;
        for number in JournalManifest::segments_in(disk)? {
            let name = segment_name(number);
            let aside_name = format!("{}{name}", self.aside_prefix);
            // If an earlier attempt has set a segment aside, the file with its name is the new one.
            if self.aside_segments.contains(&number) && disk.find(&aside_name)?.is_none() {
                rename(disk, &name, &aside_name)?;
            } else if !kept_segments.contains(&number) {
                disk.discard(&name)?;
            }
        }
        for name in &self.obsolete_files {
            disk.discard(name)?;
        }
        // These describe the old entries, and the server rebuilds them.
        disk.discard(IndexManifest::FILE)?;
        disk.discard(CLEANER_FILE)?;
        disk.discard(removal_file::FILE)?;
        disk.discard(IncarnationAndClockIndex::FILE)
    }

    fn write_manifest(&self, disk: &dyn Disk) -> Result<()> {
        let planned = &self.manifest;
        let old = JournalManifest::read(disk).ok().flatten();
        let committee_durable = old
            .and_then(|old| old.committee_durable)
            .map(|seq| seq.min(planned.durable.seq));
        let mut manifest = JournalManifest {
            log_id: planned.log_id,
            first_segment: planned.first_segment,
            last_segment: planned.last_segment,
            durable: planned.durable,
            is_closed: planned.is_closed,
            has_streams: planned.has_streams,
            committee_durable,
            has_removals: planned.has_streams,
            ..JournalManifest::default()
        };
        // An old segment may have a number that a merged segment of the new journal covers.
        let any_cleaned = JournalManifest {
            cleaned_before: planned.last_segment,
            ..manifest
        };
        any_cleaned.remove_leftovers(disk)?;
        manifest.note_cleaned_segments(disk)?;
        // Nothing says by which settings another server has cleaned these segments.
        manifest.has_expiry = manifest.cleaned_before > 0;
        manifest.write(disk)
    }
}

/// Finishes a truncation or a snapshot install that has been committed, or else removes the files
/// of one that has not. Nothing else may be using the journal.
pub fn finish_pending(disk: &dyn Disk) -> Result<()> {
    match FORMAT.read::<JournalRewritePlan>(disk, REWRITE_PLAN_FILE)? {
        Some(plan) => plan.carry_out(disk),
        None => discard_uncommitted(disk),
    }
}

/// Removes the incoming files, unless a committed plan needs them.
pub(super) fn discard_uncommitted(disk: &dyn Disk) -> Result<()> {
    if disk.find(REWRITE_PLAN_FILE)?.is_none() {
        for name in incoming_files(disk)? {
            disk.discard(&incoming_name(&name))?;
        }
    }
    Ok(())
}

/// The temporary name of the file that will become `name`.
pub(super) fn incoming_name(name: &str) -> String {
    format!("{INCOMING_PREFIX}{name}")
}

/// The final names of the incoming files.
pub(super) fn incoming_files(disk: &dyn Disk) -> Result<Vec<String>> {
    let names = disk.names()?;
    let incoming = names
        .iter()
        .filter_map(|name| name.strip_prefix(INCOMING_PREFIX));
    Ok(incoming.map(String::from).collect())
}

/// Removes `to` first, since an exchange would leave the old file under the name `from`.
fn rename(disk: &dyn Disk, from: &str, to: &str) -> Result<()> {
    disk.discard(to)?;
    disk.exchange(from, to)
        .map_err(write_failed(&disk.path(to)))
}
