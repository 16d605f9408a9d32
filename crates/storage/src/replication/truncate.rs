//! Cuts the tail off a journal whose last entries conflict with those of the log that it copies.

use embarcadero_protocol::{Error, Result};

use super::rewrite_plan::{JournalRewritePlan, PlannedManifest, finish_pending};
use crate::journal::{LogPosition, ReadOnlyJournal};
use crate::snapshot::{self, Snapshot};

/// Makes a journal that ends at `end` a prefix of the log `log_id`, with which it shares the
/// entries up to `last_shared`. Nothing else may be using the journal.
///
/// Whole segments are cut, so the journal may end before `last_shared` afterwards. It becomes empty
/// if it is another log's, or if no snapshot is left to replay from. The segments that are cut are
/// kept under names that begin with `aside-`.
pub fn truncate(
    journal: &ReadOnlyJournal,
    end: LogPosition,
    last_shared: u64,
    log_id: u128,
) -> Result<()> {
    let disk = journal.disk();
    let old = journal.manifest;
    let random = getrandom::u64().map_err(Error::system("choose a random file name"))?;
    let mut plan = JournalRewritePlan {
        manifest: PlannedManifest {
            log_id,
            first_segment: 1,
            last_segment: 1,
            durable: LogPosition::default(),
            is_closed: false,
            has_streams: old.has_streams,
        },
        aside_segments: old.segments(),
        aside_prefix: format!("aside-{random:016x}-"),
        obsolete_files: snapshot::FILES.map(String::from).into(),
    };
    if log_id == old.log_id
        && let Some((first_cut, start)) = first_segment_to_cut(journal, last_shared)
    {
        let later_snapshots = snapshots_unusable_before(journal, first_cut);
        if !old.lacks_history() || later_snapshots.len() < snapshot::FILES.len() {
            plan.manifest.first_segment = old.first_segment;
            plan.manifest.last_segment = first_cut;
            plan.manifest.durable = start;
            plan.aside_segments = first_cut..=old.last_segment;
            plan.obsolete_files = later_snapshots;
        }
    }
    if end.seq > last_shared {
        tracing::warn!(
            "the log has gone on without this journal's entries {} to {}; they are set aside in {:?}",
            last_shared + 1,
            end.seq,
            disk.path(&format!("{}*", plan.aside_prefix))
        );
    }
    plan.commit(disk)?;
    finish_pending(disk)
}

/// The number and start of the last segment that has only shared entries before it.
fn first_segment_to_cut(journal: &ReadOnlyJournal, last_shared: u64) -> Option<(u64, LogPosition)> {
    for number in journal.manifest.segments().rev() {
        if let Ok(start) = journal.start_of(number)
            && start.seq <= last_shared
        {
            return Some((number, start));
        }
    }
    None
}

/// The copies of the snapshot that are missing or damaged, or include entries of this segment.
fn snapshots_unusable_before(journal: &ReadOnlyJournal, segment: u64) -> Vec<String> {
    let mut unusable = Vec::new();
    for name in snapshot::FILES {
        match Snapshot::read_matching(journal, name) {
            Ok(Some(copy)) if copy.header.segment <= segment => {}
            _ => unusable.push(name.to_owned()),
        }
    }
    unusable
}
