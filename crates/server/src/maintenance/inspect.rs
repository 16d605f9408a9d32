//! Reads a data directory that may be damaged, and whose server may be running. `verify`, `repair`
//! and `backup` share these functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::integrity_scan::IntegrityScanHints;
use embarcadero_storage::journal::{
    Disk, JournalTail, LogPosition, ReadOnlyJournal, journal_missing,
};
use embarcadero_storage::snapshot::Snapshot;

/// Opens the directory's journal, and fails if there is none.
pub fn open_journal(disk: &Arc<dyn Disk>) -> Result<ReadOnlyJournal> {
    ReadOnlyJournal::open(disk)?.ok_or_else(|| no_journal(&**disk))
}

/// The error for a directory that has no journal, and perhaps should have one.
pub fn no_journal(disk: &dyn Disk) -> Error {
    match RegionLocatorFile::read(disk) {
        Ok(Some(region_file)) if region_file.has_journal => journal_missing(disk),
        _ => Error::invalid(format!("{:?} holds no journal", disk.location())),
    }
}

/// Moves a `DAMAGED` error into the inner result, so that `?` passes on only other failures.
pub fn catch_damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.code() != ErrorCode::Damaged => Err(error),
        result => Ok(result),
    }
}

/// The directory's region, if that can be found and used.
pub fn any_region(disk: &dyn Disk) -> Option<Region> {
    RegionLocatorFile::read(disk).ok()??.open_region().ok()?
}

/// The journal's region, if that can be found and is not a committee's. Only such a region's
/// `durable_seq` says what this journal has had on disk.
pub fn unshared_region(journal: &ReadOnlyJournal) -> Option<Region> {
    let region_file = RegionLocatorFile::read(journal.disk()).ok()??;
    if region_file.member.is_some() {
        return None;
    }
    let region = region_file.open_region().ok()??;
    let is_this_log = region_file.has_journal && region.identity().log == journal.manifest.log_id;
    is_this_log.then_some(region)
}

/// A region's `durable_seq`, or zero without a region.
pub fn durable_seq_of(region: Option<&Region>) -> u64 {
    region.map_or(0, |region| region.active_slot().durable())
}

/// Collects what the region, the manifest, the last frames and the snapshots say about a journal.
pub fn scan_hints(journal: &ReadOnlyJournal, region_durable: u64) -> Result<IntegrityScanHints> {
    let mut known_synced = region_durable.max(journal.manifest.durable.seq);
    if let Ok(tail) = catch_damage(JournalTail::read(journal, 0))? {
        known_synced = known_synced.max(tail.known_synced);
    }
    Ok(IntegrityScanHints {
        known_synced,
        segment_starts: snapshot_positions(journal.disk(), journal.manifest.log_id),
    })
}

/// The segments at which a log's readable snapshots were taken, and where those segments start.
pub fn snapshot_positions(disk: &dyn Disk, log_id: u128) -> BTreeMap<u64, LogPosition> {
    let mut positions = BTreeMap::new();
    for Snapshot { header, .. } in Snapshot::readable_copies(disk) {
        if header.log_id == log_id {
            positions.entry(header.segment).or_insert(header.position);
        }
    }
    positions
}
