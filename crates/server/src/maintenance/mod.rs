//! What an operator does to a data directory: checking it, repairing it, and copying it.

mod backup;
mod ordering_checker;
mod repair;
mod segment_rewriter;
mod stream_checker;
mod verify;

use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::{self, Disk, Journal, JournalTail, LogPosition};
use embarcadero_storage::snapshot::{self, Snapshot};

pub use backup::backup;
pub use repair::RepairPlan;
pub use verify::{VerifyReport, verify};

fn open(disk: &Arc<dyn Disk>) -> Result<Journal> {
    Journal::open(disk)?.ok_or_else(|| no_journal(&**disk))
}

fn no_journal(disk: &dyn Disk) -> Error {
    match RegionFile::read(disk) {
        Ok(Some(locator)) if locator.has_journal => journal::journal_missing(disk),
        _ => Error::invalid(format!("{:?} holds no journal", disk.location())),
    }
}

/// Damage as a value, and any other failure as an error.
fn damage<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.code() != ErrorCode::Damaged => Err(error),
        result => Ok(result),
    }
}

/// The journal's region, if it has one to itself and that can be found.
fn region_of(journal: &Journal) -> Option<Region> {
    let locator = RegionFile::read(journal.disk())
        .ok()?
        .filter(|it| it.member.is_none())?;
    locator
        .open_region()
        .ok()?
        .filter(|region| locator.has_journal && region.identity().log == journal.manifest.log_id)
}

/// The last entry that is known to have been on disk.
fn vouched(journal: &Journal, by_region: u64) -> Result<u64> {
    let by_frames = damage(JournalTail::read(journal, 0))?.map_or(0, |tail| tail.known_synced);
    Ok(by_region.max(by_frames).max(journal.manifest.durable.seq))
}

/// Where the snapshots say that their segments start.
fn landmarks(journal: &Journal) -> Vec<(u64, LogPosition)> {
    let copies = snapshot::FILES
        .iter()
        .filter_map(|name| Snapshot::read(journal.disk(), name).ok()?);
    copies
        .filter(|it| it.header.log_id == journal.manifest.log_id)
        .map(|it| (it.header.segment, it.header.position))
        .collect()
}
