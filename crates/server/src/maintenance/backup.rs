//! Copying a journal while its server runs. The copy is a data directory of its own.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::{
    Directory, Disk, JournalTail, Manifest, TimelineIndex, segment_name, trimmed, write_failed,
};
use embarcadero_storage::progress;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::{VerifyReport, verify};

/// How often it begins again when retention has overtaken it.
const ATTEMPTS: usize = 20;
/// Segments that are opened ahead of their turn. Retention cannot take an open file away.
const OPEN_AHEAD: usize = 256;

/// Directories that file systems put at the root of a new volume: ext4 and its kin, NetApp, and ZFS.
const VOLUME_DIRECTORIES: [&str; 3] = ["lost+found", ".snapshot", ".zfs"];

/// The names in a directory, apart from those that its file system has put there.
fn contents(disk: &dyn Disk) -> Result<Vec<String>> {
    let mut names = disk.names()?;
    names.retain(|name| !(VOLUME_DIRECTORIES.contains(&name.as_str()) && disk.path(name).is_dir()));
    Ok(names)
}

/// Copies all that is durable now into an empty directory, and verifies the copy.
pub fn backup(source: &Arc<dyn Disk>, destination: &Path) -> Result<VerifyReport> {
    super::open(source)?;
    let directory = Directory::create(destination, 0o600)?;
    if let Some(name) = contents(&directory)?.first() {
        return Err(
            Error::invalid(format!("{destination:?} is not empty: it has {name:?}"))
                .with_help("a backup never overwrites; name a new directory"),
        );
    }
    let (_lock, target): (_, Arc<dyn Disk>) = (directory.lock()?, Arc::new(directory));
    let attempt = || {
        copy(source, &*target).inspect_err(|_| {
            contents(&*target)
                .into_iter()
                .flatten()
                .for_each(|name| drop(target.discard(&name)));
        })
    };
    let mut attempts = std::iter::repeat_with(attempt).take(ATTEMPTS);
    let is_overtaken = |result: &Result<()>| {
        result
            .as_ref()
            .is_err_and(|it| it.code() == ErrorCode::Trimmed)
    };
    attempts
        .find(|result| !is_overtaken(result))
        .unwrap_or_else(|| Err(trimmed()))?;

    let mut first_problem = None;
    let summary = verify(&target, |problem| _ = first_problem.get_or_insert(problem))?;
    first_problem.map_or(Ok(summary), |problem| {
        Err(problem.with_context("the copy is complete, and has a flaw"))
    })
}

fn copy(source: &Arc<dyn Disk>, target: &dyn Disk) -> Result<()> {
    // Before the manifest, which then names the snapshot's segment unless that has been removed.
    let snapshots = snapshot::FILES.map(|name| Snapshot::read(&**source, name).ok().flatten());
    let by_region =
        super::region_of(&super::open(source)?).map_or(0, |region| region.active_slot().durable());
    let region = RegionFile::read(&**source)
        .ok()
        .flatten()
        .and_then(|it| it.open_region().ok()?);
    let in_committee = region.map_or(0, |region| region.active_slot().durable());
    let journal = super::open(source)?;
    let Manifest {
        log_id: log,
        first_segment: first,
        last_segment: last,
        ..
    } = journal.manifest;
    let mut files = (first..=last).map(|number| {
        let path = source.path(&segment_name(number));
        File::open(&path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => journal.missing_segment_error(number),
            _ => Error::file("read", &path)(error),
        })
    });
    let mut opened = files
        .by_ref()
        .take(OPEN_AHEAD)
        .collect::<Result<VecDeque<_>>>()?;
    let tail = JournalTail::read(&journal, by_region)?;
    tail.require_undamaged()?;
    journal.sync_last_segment()?;

    // What the tail has may be newer than the manifest that was read before it.
    let has_streams = super::open(source)?.manifest.has_streams;
    match snapshots
        .into_iter()
        .flatten()
        .filter(|it| it.header.log_id == log)
        .max_by_key(|it| it.header.segment)
    {
        Some(snapshot) if snapshot.header.segment < first => return Err(trimmed()),
        Some(snapshot) => copy_snapshot(&snapshot, &**source, target)?,
        None => {}
    }
    for number in first..=last {
        let name = segment_name(number);
        opened.extend(files.next().transpose()?);
        let from = opened.pop_front().expect("there is one for each number");
        let copy = || {
            target.open(&name, true)?;
            let mut to = fs::OpenOptions::new()
                .write(true)
                .open(target.path(&name))?;
            io::copy(
                &mut from.take(if number == last {
                    tail.offset
                } else {
                    u64::MAX
                }),
                &mut to,
            )?;
            to.sync_data()
        };
        copy().map_err(write_failed(&target.path(&name)))?;
        progress::report("copying", "segments", number + 1 - first, last + 1 - first);
    }
    // A server of the copy writes this file by itself, and a reader without a server needs it.
    match super::damage(TimelineIndex::read(&**source))? {
        Ok(Some(timeline)) => timeline.write(target)?,
        Ok(None) => {}
        Err(flaw) => tracing::warn!("serve the copy once before reading it by time: {flaw}"),
    }
    // Last, so that a copy which was cut short cannot be taken for a shorter log.
    target.sync_names()?;
    let committee_durable = journal
        .manifest
        .committee_durable
        .map(|known| known.max(in_committee).min(tail.end.seq));
    Manifest {
        durable: tail.end,
        is_closed: true,
        has_streams,
        committee_durable,
        ..journal.manifest
    }
    .write(target)
}

fn copy_snapshot(snapshot: &Snapshot, source: &dyn Disk, target: &dyn Disk) -> Result<()> {
    for shelf in &snapshot.key_files {
        let contents = shelf.read(source).map_err(|error| {
            match Snapshot::read(source, snapshot::FILES[0]) {
                Ok(Some(later)) if !later.key_files.contains(shelf) => trimmed(),
                _ => error,
            }
        })?;
        shelf.write(target, &contents.keys)?;
    }
    snapshot.write(target).map(drop)
}
