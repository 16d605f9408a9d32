//! Changing a journal into the start of another's: by setting a tail aside, or by taking the other's files.
//!
//! The new files are written under other names. A plan then commits the change in one step, and a start that
//! finds the plan carries it out, however often that is cut short.

use embarcadero_protocol::{Error, Result};
use embarcadero_storage::index::IndexManifest;
use embarcadero_storage::journal::file_format::FileFormat;
use embarcadero_storage::journal::{
    Disk, Journal, LogPosition, Manifest, REWRITE_PLAN_FILE, SegmentHeader, TimelineIndex, damaged,
    segment_name, segment_number, write_failed,
};
use embarcadero_storage::stored::KEY_FILE_PREFIX;
use serde::{Deserialize, Serialize};

use super::snapshot::{self, Snapshot};
use crate::region_lifecycle;

const ENVELOPE: FileFormat = FileFormat {
    magic: *b"EMBRCGFT",
    additions: &[],
};
const INCOMING: &str = "incoming-";

#[derive(Serialize, Deserialize)]
struct RewritePlan {
    manifest: PlannedManifest,
    /// Segments that are kept under names with this prefix.
    aside: (std::ops::RangeInclusive<u64>, String),
    /// Files that nothing replaces.
    obsolete: Vec<String>,
}

/// The fields of the [`Manifest`] that the journal will have.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct PlannedManifest {
    log: u128,
    first: u64,
    last: u64,
    durable: LogPosition,
    is_closed: bool,
    has_streams: bool,
}

fn incoming(name: &str) -> String {
    format!("{INCOMING}{name}")
}

/// Whether a name that has come from the network is that of a file which a seed has.
pub fn is_seed(name: &str) -> bool {
    let is_numbers =
        |rest: &str| rest.len() < 64 && rest.chars().all(|c| "0123456789-.".contains(c));
    name == snapshot::FILES[0]
        || segment_number(name).is_some()
        || name.strip_prefix(KEY_FILE_PREFIX).is_some_and(is_numbers)
}

/// Stores a piece of such a file.
pub fn receive(disk: &dyn Disk, name: &str, offset: u64, bytes: &[u8]) -> Result<()> {
    let name = incoming(name);
    let written = disk
        .open(&name, true)
        .and_then(|file| file.write(offset, bytes));
    written.map_err(write_failed(&disk.path(&name)))
}

fn arrivals(disk: &dyn Disk) -> Result<Vec<String>> {
    Ok(disk
        .names()?
        .iter()
        .filter_map(|it| it.strip_prefix(INCOMING).map(Into::into))
        .collect())
}

/// Removes what has been received, unless there is a plan for it.
pub fn abandon(disk: &dyn Disk) -> Result<()> {
    match disk.find(REWRITE_PLAN_FILE)? {
        Some(_) => Ok(()),
        None => arrivals(disk)?
            .iter()
            .try_for_each(|name| disk.discard(&incoming(name))),
    }
}

/// Commits to what has been received: a snapshot, and the segments from `first` up to it.
pub fn seed(disk: &dyn Disk, log: u128, first: u64, has_streams: bool) -> Result<()> {
    let incomplete = || damaged("the other journal has changed while it was copied".into());
    let name = incoming(snapshot::FILES[0]);
    let Snapshot {
        header: at,
        key_files: shelves,
        ..
    } = Snapshot::read(disk, &name)?.ok_or_else(incomplete)?;
    let arrived = arrivals(disk)?;
    let mut needed = (first..at.segment)
        .map(segment_name)
        .chain(shelves.iter().flat_map(|it| it.names()));
    if at.log_id != log
        || !(1..=at.segment).contains(&first)
        || !needed.all(|it| arrived.contains(&it))
    {
        return Err(incomplete());
    }
    for name in arrived.iter().map(|name| incoming(name)) {
        disk.open(&name, true)
            .and_then(|file| file.sync())
            .map_err(Error::file("sync", &disk.path(&name)))?;
    }
    disk.write(
        &incoming(snapshot::FILES[1]),
        &disk.read(&name)?.unwrap_or_default(),
    )?;
    let manifest = PlannedManifest {
        log,
        first,
        last: at.segment,
        durable: at.position,
        is_closed: false,
        has_streams,
    };
    commit(
        disk,
        RewritePlan {
            manifest,
            aside: (std::ops::RangeInclusive::new(1, 0), String::new()),
            obsolete: Vec::new(),
        },
    )
}

/// Sets aside every segment that has an entry after `shared`, in a journal that ends at `end`. With no snapshot
/// before those, that is all of them. What is left is the start of the log `log`.
pub fn truncate(journal: &Journal, end: LogPosition, shared: u64, log: u128) -> Result<()> {
    let (
        disk,
        Manifest {
            first_segment: first,
            last_segment: last,
            has_streams,
            ..
        },
    ) = (journal.disk(), journal.manifest);
    let start = |number| Some((number, journal.start_of(number).ok()?));
    let kept = (first..=last)
        .rev()
        .filter_map(start)
        .find(|(_, start)| start.seq <= shared);
    let fits = |name: &&str| match (Snapshot::read_matching(journal, name), kept) {
        (Ok(Some(snapshot)), Some((number, _))) => snapshot.header.segment <= number,
        _ => false,
    };
    let (snapshots, mut obsolete): (Vec<_>, Vec<_>) = snapshot::FILES.into_iter().partition(fits);
    let kept =
        kept.filter(|_| log == journal.manifest.log_id && (first == 1 || !snapshots.is_empty()));
    let empty = PlannedManifest {
        log,
        first: 1,
        last: 1,
        durable: LogPosition::default(),
        is_closed: false,
        has_streams,
    };
    let (from, manifest) = match kept {
        Some((number, start)) => (
            number,
            PlannedManifest {
                first,
                last: number,
                durable: start,
                ..empty
            },
        ),
        None => {
            obsolete.extend(snapshots);
            (first, empty)
        }
    };
    let prefix = format!("aside-{:016x}-", region_lifecycle::random_id()? as u64);
    if end.seq > shared {
        tracing::warn!(
            "the log has gone on without this journal's entries {} to {}; they are set aside in {:?}",
            shared + 1,
            end.seq,
            disk.path(&format!("{prefix}*"))
        );
    }
    let obsolete = obsolete.into_iter().map(Into::into);
    commit(
        disk,
        RewritePlan {
            manifest,
            aside: (from..=last, prefix),
            obsolete: obsolete.collect(),
        },
    )?;
    finish_pending(disk)
}

/// The journal will end with an empty segment.
fn commit(disk: &dyn Disk, plan: RewritePlan) -> Result<()> {
    let PlannedManifest {
        log, last, durable, ..
    } = plan.manifest;
    disk.write(
        &incoming(&segment_name(last)),
        &SegmentHeader::new(log, last, durable)?.encode(),
    )?;
    let draft = incoming(REWRITE_PLAN_FILE);
    disk.write(&draft, &ENVELOPE.encode(&plan))?;
    disk.sync_names()?;
    rename(disk, &draft, REWRITE_PLAN_FILE).and_then(|()| disk.sync_names())
}

fn rename(disk: &dyn Disk, from: &str, to: &str) -> Result<()> {
    disk.discard(to)?;
    disk.exchange(from, to)
        .map_err(write_failed(&disk.path(to)))
}

/// Carries out the plan that a directory has, if it has one.
pub fn finish_pending(disk: &dyn Disk) -> Result<()> {
    let Some(RewritePlan {
        manifest,
        aside: (aside, prefix),
        obsolete,
    }) = ENVELOPE.read(disk, REWRITE_PLAN_FILE)?
    else {
        return abandon(disk);
    };
    // Whoever made the plan may have died before its name was on disk.
    disk.sync_names()?;
    for number in Manifest::segments_in(disk)? {
        let name = segment_name(number);
        let kept = format!("{prefix}{name}");
        if aside.contains(&number) && disk.find(&kept)?.is_none() {
            rename(disk, &name, &kept)?;
        } else if !(manifest.first..=manifest.last).contains(&number) {
            disk.discard(&name)?;
        }
    }
    obsolete
        .iter()
        .map(String::as_str)
        .chain([IndexManifest::FILE, TimelineIndex::FILE])
        .try_for_each(|it| disk.discard(it))?;
    disk.sync_names()?;
    arrivals(disk)?
        .iter()
        .try_for_each(|name| rename(disk, &incoming(name), name))?;
    disk.sync_names()?;
    let PlannedManifest {
        log,
        first,
        last,
        durable,
        is_closed,
        has_streams,
    } = manifest;
    let known = Manifest::read(disk)
        .ok()
        .flatten()
        .and_then(|old| old.committee_durable);
    let committee_durable = known.map(|known| known.min(durable.seq));
    Manifest {
        log_id: log,
        first_segment: first,
        last_segment: last,
        durable,
        is_closed,
        has_streams,
        committee_durable,
    }
    .write(disk)?;
    disk.discard(REWRITE_PLAN_FILE)
        .and_then(|()| disk.sync_names())
}
