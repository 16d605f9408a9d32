//! Copies a journal while its server runs. The copy is a data directory of its own.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::journal::{
    Directory, Disk, DiskFile, IncarnationAndClockIndex, JournalManifest, JournalTail,
    ReadOnlyJournal, segment_name, trimmed, write_failed,
};
use embarcadero_storage::keys::KeyFileMeta;
use embarcadero_storage::progress;
use embarcadero_storage::snapshot::{self, Snapshot};

use super::inspect::{any_region, catch_damage, durable_seq_of, open_journal, unshared_region};
use super::verify::{VerifyReport, verify};

/// How often a backup starts afresh because retention has removed a file that it had yet to copy.
const ATTEMPTS: usize = 20;
/// The segments that are opened before their turn. Retention cannot take an open file away.
const OPEN_AHEAD: usize = 256;

/// The directories that ext4 and its kin, NetApp and ZFS put at the root of a new volume.
const VOLUME_DIRECTORIES: [&str; 3] = ["lost+found", ".snapshot", ".zfs"];

/// Copies all that is durable now into an empty directory, and verifies the copy.
pub fn backup(source: &Arc<dyn Disk>, destination: &Path) -> Result<VerifyReport> {
    open_journal(source)?;
    let directory = Directory::create(destination, 0o600)?;
    if let Some(name) = contents(&directory)?.first() {
        return Err(
            Error::invalid(format!("{destination:?} is not empty: it has {name:?}"))
                .with_help("a backup never overwrites; name a new directory"),
        );
    }
    let _lock = directory.lock()?;
    let target: Arc<dyn Disk> = Arc::new(directory);
    copy_with_retries(source, &*target)?;

    let mut first_problem = None;
    let report = verify(&target, |problem| {
        first_problem.get_or_insert(problem);
    })?;
    match first_problem {
        Some(problem) => Err(problem.with_context("the copy is complete, but fails verification")),
        None => Ok(report),
    }
}

/// The names in a directory, apart from those that its file system has put there.
fn contents(disk: &dyn Disk) -> Result<Vec<String>> {
    let mut names = disk.names()?;
    names.retain(|name| !(VOLUME_DIRECTORIES.contains(&name.as_str()) && disk.path(name).is_dir()));
    Ok(names)
}

/// After a failure, this leaves the target empty if it can.
fn copy_with_retries(source: &Arc<dyn Disk>, target: &dyn Disk) -> Result<()> {
    for _ in 0..ATTEMPTS {
        let Err(error) = copy(source, target) else {
            return Ok(());
        };
        for name in contents(target).unwrap_or_default() {
            let _ = target.discard(&name);
        }
        if error.code() != ErrorCode::Trimmed {
            return Err(error);
        }
    }
    Err(trimmed())
}

fn copy(source: &Arc<dyn Disk>, target: &dyn Disk) -> Result<()> {
    // The manifest is read after the snapshots and the region. It then lists the segments that they
    // refer to, unless retention has removed those.
    let snapshots = Snapshot::readable_copies(&**source);
    let synced_here = durable_seq_of(unshared_region(&open_journal(source)?).as_ref());
    let durable_in_committee = durable_seq_of(any_region(&**source).as_ref());
    let journal = open_journal(source)?;
    let manifest = journal.manifest;

    let newest_snapshot = snapshots
        .into_iter()
        .filter(|snapshot| snapshot.header.log_id == manifest.log_id)
        .max_by_key(|snapshot| snapshot.header.segment);
    let mut segments = SegmentsToCopy {
        journal: &journal,
        snapshot_segment: newest_snapshot.as_ref().map_or(1, |it| it.header.segment),
        opened: VecDeque::new(),
        oldest: Some(manifest.last_segment + 1),
    };
    segments.open_ahead()?;
    let tail = JournalTail::read(&journal, synced_here)?;
    tail.require_undamaged()?;
    journal.sync_last_segment()?;
    // The tail may have entries that are newer than the manifest that was read before it.
    let later_manifest = open_journal(source)?.manifest;

    if let Some(snapshot) = newest_snapshot {
        if snapshot.header.segment < manifest.first_segment {
            return Err(trimmed());
        }
        copy_snapshot(&snapshot, &**source, target)?;
    }

    let total = manifest.last_segment + 1 - manifest.first_segment;
    let mut first_segment = manifest.last_segment;
    while let Some((number, file)) = segments.opened.pop_front() {
        segments.open_ahead()?;
        first_segment = number;
        let max_len = if number == manifest.last_segment {
            tail.offset
        } else {
            u64::MAX
        };
        let name = segment_name(number);
        copy_file(&*file, max_len, target, &name).map_err(write_failed(&target.path(&name)))?;
        progress::report(
            "copying",
            "segments",
            manifest.last_segment + 1 - number,
            total,
        );
    }

    // A server of the copy would write the timeline itself, but a reader without a server needs it.
    match catch_damage(IncarnationAndClockIndex::read(&**source))? {
        Ok(Some(timeline)) => timeline.write(target)?,
        Ok(None) => {}
        Err(damage) => tracing::warn!("serve the copy once before reading it by time: {damage}"),
    }

    // The manifest comes last, so that an interrupted copy cannot be taken for a shorter log.
    target.sync_names()?;
    let committee_durable = manifest
        .committee_durable
        .map(|known| known.max(durable_in_committee).min(tail.end.seq));
    let mut copied = JournalManifest {
        first_segment,
        durable: tail.end,
        is_closed: true,
        has_streams: later_manifest.has_streams,
        has_removals: later_manifest.has_removals,
        has_expiry: later_manifest.has_expiry,
        committee_durable,
        ..manifest
    };
    // The cleaner may have merged a segment that was copied into one that was copied later.
    copied.note_cleaned_segments(target)?;
    copied.remove_leftovers(target)?;
    copied.write(target)
}

/// Opens a journal's segments from the newest to the oldest. The cleaner goes the other way, so the
/// copy never has an old value without the null value that has deleted it.
struct SegmentsToCopy<'a> {
    journal: &'a ReadOnlyJournal,
    snapshot_segment: u64,
    opened: VecDeque<(u64, Arc<dyn DiskFile>)>,
    /// The last segment that has been opened, or `None` once there are no more.
    oldest: Option<u64>,
}

impl SegmentsToCopy<'_> {
    fn open_ahead(&mut self) -> Result<()> {
        while let Some(oldest) = self.oldest.filter(|_| self.opened.len() < OPEN_AHEAD) {
            let next = self
                .journal
                .open_for_copy_before(oldest, self.snapshot_segment)?;
            self.oldest = next.as_ref().map(|(number, _)| *number);
            self.opened.extend(next);
        }
        Ok(())
    }
}

fn copy_file(from: &dyn DiskFile, max_len: u64, target: &dyn Disk, name: &str) -> io::Result<()> {
    let from = from.as_file().ok_or(io::ErrorKind::Unsupported)?;
    // Creating the file through the directory gives it the right owner and permissions.
    target.open(name, true)?;
    let mut to = File::options().write(true).open(target.path(name))?;
    io::copy(&mut from.take(max_len), &mut to)?;
    to.sync_data()
}

fn copy_snapshot(snapshot: &Snapshot, source: &dyn Disk, target: &dyn Disk) -> Result<()> {
    let mut key_files = snapshot.key_files.files.clone();
    KeyFileMeta::sort_for_copy(&mut key_files);
    for key_file in &key_files {
        let contents = key_file.read(source).map_err(|error| {
            // The server removes a key file once a later snapshot no longer refers to it.
            match Snapshot::read(source, snapshot::FILES[0]) {
                Ok(Some(later)) if !later.key_files.files.contains(key_file) => trimmed(),
                _ => error,
            }
        })?;
        key_file.write(target, &contents.bytes)?;
    }
    snapshot.write(target)?;
    Ok(())
}
