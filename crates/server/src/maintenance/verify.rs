//! Checking every checksum and every invariant of a journal. Its server may be running.

use std::sync::Arc;

use embarcadero_protocol::{Entry, Error, Result};
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::index::{IndexFileReader, IndexManifest};
use embarcadero_storage::journal::integrity_scan::IntegrityEvent;
use embarcadero_storage::journal::{
    Disk, Journal, LogPosition, TimelineIndex, damaged, segment_name,
};
use embarcadero_storage::progress;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::ordering_checker::OrderingChecker;
use super::stream_checker::StreamChecker;

/// What a journal holds.
#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct VerifyReport {
    /// Its segments.
    pub segments: u64,
    /// The entries that were checked.
    pub entries: u64,
    /// The records in them.
    pub records: u64,
    /// The last entry.
    pub last_global_seq: u64,
    /// Records that have their numbers and no bytes: their publisher damaged them, or a repair gave them up.
    pub void_records: u64,
    /// Bytes at the end that were being written, and that the next start would cut off.
    pub torn_bytes: u64,
    /// The problems that were reported.
    pub problems: u64,
}

/// Checks the journal in a directory, and gives each problem to `report`.
pub fn verify(disk: &Arc<dyn Disk>, mut report: impl FnMut(Error)) -> Result<VerifyReport> {
    // Before the manifest, so that all that the region calls durable is in the segments that it names.
    let by_region =
        super::region_of(&super::open(disk)?).map_or(0, |region| region.active_slot().durable());
    let journal = super::open(disk)?;
    let vouched = super::vouched(&journal, by_region)?;
    let mut summary = VerifyReport::default();
    let mut invariants = OrderingChecker::default();
    let mut problems = 0;
    let mut report = |problem| {
        problems += 1;
        report(problem);
    };
    let mut path = disk.location().to_owned();
    let mut reached = LogPosition::default();
    let mut is_explained = false;
    let first = journal
        .start_of(journal.manifest.first_segment)
        .map_or(0, |start| start.seq);
    let mut is_sound = true;
    let mut numbering = StreamChecker::default();
    let snapshots =
        snapshot::FILES.map(|name| Some((name, Snapshot::read_matching(&journal, name).ok()??)));
    let end = journal.survey(vouched, &super::landmarks(&journal), |finding| {
        match finding {
            IntegrityEvent::SegmentStart(number, _) => {
                path = disk.path(&segment_name(number));
                summary.segments += 1;
                for (name, copy) in snapshots.iter().flatten().filter(|it| {
                    is_sound && it.1.header.position == reached && it.1.header.segment == number
                }) {
                    if let Err(why) = numbering.compare(&copy.streams) {
                        report(Error::invalid(format!(
                            "{:?} breaks a rule: {why}",
                            disk.path(name)
                        )));
                    }
                }
            }
            IntegrityEvent::Entry(words, point, payload) => {
                let (entries, records) = Entry::extent(words);
                if std::mem::replace(&mut reached, point).seq + entries != point.seq {
                    invariants.skip();
                    numbering.skip(point.seq - entries);
                }
                summary.entries += entries;
                summary.records += records;
                summary.void_records += if payload.is_some_and(<[u8]>::is_empty) {
                    records
                } else {
                    0
                };
                is_explained = false;
                if point.seq % 1024 == 0 || payload.is_some_and(|it| it.len() > 4096) {
                    progress::report(
                        "verifying",
                        "entries",
                        point.seq.saturating_sub(first),
                        vouched.saturating_sub(first),
                    );
                }
                let entry =
                    Entry::decode(*words).ok_or_else(|| "it is of no known kind".to_owned());
                if let Err(why) = entry.and_then(|(entry, _)| {
                    let payload = payload.unwrap_or_default();
                    invariants
                        .check(&entry, point, payload)
                        .and(numbering.check(&entry, point.seq, payload))
                }) {
                    report(Error::invalid(format!(
                        "{path:?}: entry {} breaks a rule: {why}",
                        point.seq
                    )));
                }
            }
            IntegrityEvent::Damage(flaw) => {
                is_explained = true;
                is_sound = false;
                report(flaw);
            }
            IntegrityEvent::LostEntries(..) if is_explained => {}
            IntegrityEvent::LostEntries(from, to) => report(ends_early(&path, from.seq, to.seq)),
            IntegrityEvent::TornTail(bytes) => summary.torn_bytes = bytes,
        }
        Ok(())
    })?;
    if end.seq < vouched && !is_explained {
        report(ends_early(&path, end.seq, vouched));
    }
    super::damage(RegionFile::read(&**disk))?
        .err()
        .into_iter()
        .for_each(&mut report);
    if let Err(flaw) = super::damage(TimelineIndex::read(&**disk))? {
        report(flaw);
    }
    // Whether a snapshot fits a damaged journal says nothing more.
    if is_sound {
        snapshot_problems(disk)?.into_iter().for_each(&mut report);
        settled(|| check_shelves(disk))?
            .into_iter()
            .for_each(&mut report);
        let flaw = settled(|| check_index(disk))?;
        for flaw in flaw.into_iter() {
            report(
                flaw.with_consequence("the next start rebuilds the index")
                    .with_help("restart the server"),
            )
        }
    }
    Ok(VerifyReport {
        last_global_seq: end.seq,
        problems,
        ..summary
    })
}

fn ends_early(path: &std::path::Path, last: u64, due: u64) -> Error {
    damaged(format!(
        "{path:?} ends after entry {last}, and entries up to {due} were on disk"
    ))
}

fn snapshot_problems(disk: &Arc<dyn Disk>) -> Result<Vec<Error>> {
    // A running server may replace a snapshot between our reading of the manifest and of that.
    let read = |name| {
        let attempt = || {
            super::open(disk).and_then(|journal: Journal| Snapshot::read_matching(&journal, name))
        };
        super::damage(attempt().or_else(|_| attempt()).map(|copy| copy.is_some()))
    };
    let copies = snapshot::FILES
        .into_iter()
        .map(read)
        .collect::<Result<Vec<_>>>()?;
    let is_rebuildable = copies.iter().any(|it| matches!(it, Ok(true)))
        || super::open(disk)?.manifest.first_segment == 1;
    let problems = copies.into_iter().filter_map(Result::err);
    Ok(if is_rebuildable {
        problems
            .map(|error| error.with_consequence("the next start rebuilds it"))
            .collect()
    } else {
        problems
            .chain([snapshot::no_usable_snapshot(&**disk)])
            .collect()
    })
}

/// The damage that a check finds again and again. A running server may remove a file that it has just listed.
fn settled(check: impl Fn() -> Result<()>) -> Result<Option<Error>> {
    super::damage(check().or_else(|_| check()).or_else(|_| check())).map(Result::err)
}

fn check_shelves(disk: &Arc<dyn Disk>) -> Result<()> {
    let copies = snapshot::FILES
        .iter()
        .filter_map(|name| Snapshot::read(&**disk, name).ok()?);
    let shelves = copies
        .max_by_key(|it| it.header.segment)
        .map(|it| it.key_files)
        .unwrap_or_default();
    shelves.iter().try_for_each(|shelf| {
        shelf
            .read(&**disk)?
            .other_copy_error
            .map_or(Ok(()), |flaw| {
                Err(flaw.with_consequence("the next start mends it"))
            })
    })
}

fn check_index(disk: &Arc<dyn Disk>) -> Result<()> {
    let runs = IndexManifest::read(&super::open(disk)?, u64::MAX)?
        .unwrap_or_default()
        .files;
    // All at once, since an open file outlives the merge that replaces it.
    let readers = runs
        .into_iter()
        .map(|run| IndexFileReader::open(&**disk, run))
        .collect::<Result<Vec<_>>>()?;
    readers.into_iter().try_for_each(|mut reader| {
        (0..reader.info().rows).try_for_each(|at| reader.row(at).map(drop))
    })
}
