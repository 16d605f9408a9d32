//! What an operator does to a data directory: checking it, repairing it, and copying it.

mod backup;
mod invariants;
mod numbering;
mod repair;
mod rewrite;
mod verify;

use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::locator::Locator;
use embarcadero_storage::journal::{self, Disk, Journal, Point};

use crate::persistence::snapshot::{self, Snapshot};

pub use backup::backup;
pub use repair::Repair;
pub use verify::{Summary, verify};

fn open(disk: &Arc<dyn Disk>) -> Result<Journal> {
    Journal::open(disk)?.ok_or_else(|| no_journal(&**disk))
}

fn no_journal(disk: &dyn Disk) -> Error {
    match Locator::read(disk) {
        Ok(Some(locator)) if locator.journal => journal::vanished(disk),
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
    let locator = Locator::read(journal.disk())
        .ok()?
        .filter(|it| it.seating.is_none())?;
    locator
        .open()
        .ok()?
        .filter(|region| locator.journal && region.identity().log == journal.manifest.log)
}

/// The last entry that is known to have been on disk.
fn vouched(journal: &Journal, by_region: u64) -> Result<u64> {
    let by_frames = damage(journal.tail(0))?.map_or(0, |tail| tail.vouched);
    Ok(by_region.max(by_frames).max(journal.manifest.durable.seq))
}

/// Where the snapshots say that their segments start.
fn landmarks(journal: &Journal) -> Vec<(u64, Point)> {
    let copies = snapshot::FILES
        .iter()
        .filter_map(|name| Snapshot::read(journal.disk(), name).ok()?);
    copies
        .filter(|it| it.at.log == journal.manifest.log)
        .map(|it| (it.at.segment, it.at.point))
        .collect()
}
