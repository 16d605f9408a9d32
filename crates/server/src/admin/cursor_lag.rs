//! The lag of a cursor of all streams, which leaves out the records that its actor may not read.
//!
//! Only the journal says which streams the records after a position belong to. The count is
//! remembered, so that each call reads only what the cursor has passed and what the log has gained
//! since the call before.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Entry, Result, StreamId};
use embarcadero_storage::journal::{Disk, ReadOnlyJournal};

use super::{AdminService, streams};

/// The entries that are read between two checks of the deadline.
const STRIDE: usize = 1 << 14;
/// For this long after its deadline, a call still reads one stride for each further cursor.
const OVERTIME: Duration = Duration::from_secs(1);

/// What has been counted of the records after a cursor.
#[derive(Clone, Default)]
struct CursorLagCount {
    /// The term of the count. In another term, the streams' members may have changed.
    term: u64,
    /// The records after `counted.start`, up to and including `counted.end`.
    counted: Range<u64>,
    /// How many of the counted records the actor may not read.
    hidden: u64,
    /// How many of the counted records retention had removed, so that their streams are unknown.
    trimmed: u64,
}

/// Remembers the backlog of each cursor of all streams between calls.
pub struct CursorLagCache {
    disk: Arc<dyn Disk>,
    /// By the actor, and then by the cursor's name.
    counts: SharedMutex<HashMap<String, HashMap<String, CursorLagCount>>>,
}

impl CursorLagCache {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            counts: SharedMutex::default(),
        }
    }

    /// Drops what has been counted for an actor, whose rights or cursors have changed.
    pub(super) fn invalidate(&self, actor: &str) {
        self.counts.lock().remove(actor);
    }

    /// Drops every count, because streams have been deleted.
    pub(super) fn invalidate_all(&self) {
        self.counts.lock().clear();
    }
}

/// Counts the records after `position` that an actor may read. Records that are trimmed,
/// damaged or not reached by the deadline may be private, so they count only `with_unknown`.
/// The next call continues with the records that this call did not reach.
pub(super) fn in_all_streams(
    admin: &AdminService,
    actor: &str,
    name: &str,
    position: u64,
    with_unknown: bool,
    deadline: Instant,
) -> Result<u64> {
    let metadata = admin.metadata.lock();
    let records = metadata.records;
    let may_be_hidden = metadata.may_have_private_stream;
    drop(metadata);
    if !may_be_hidden || position >= records {
        return Ok(records.saturating_sub(position));
    }
    if Instant::now() > deadline + OVERTIME {
        return Ok(if with_unknown { records - position } else { 0 });
    }
    let term = admin.pipeline()?.term;
    // If `invalidate` removes this entry meanwhile, the result is out of date and is not kept.
    let known = {
        let mut counts = admin.cursor_lag_cache.counts.lock();
        counts
            .entry(actor.into())
            .or_default()
            .entry(name.into())
            .or_default()
            .clone()
    };
    let mut backlog = CursorLagCount {
        term,
        counted: position..position,
        hidden: 0,
        trimmed: 0,
    };
    // Reuse the last count by subtracting what the cursor has passed since, but only if that is
    // less to read than counting the rest again.
    if known.term == term
        && known.counted.contains(&position)
        && position - known.counted.start <= known.counted.end - position
    {
        let passed = count_hidden(admin, actor, known.counted.start..position, deadline)?;
        if passed.counted == (known.counted.start..position) {
            backlog.counted.end = known.counted.end;
            backlog.hidden = known.hidden.saturating_sub(passed.hidden);
            backlog.trimmed = known.trimmed;
        }
    }
    let gained = count_hidden(admin, actor, backlog.counted.end..u64::MAX, deadline)?;
    backlog.trimmed += gained.counted.start - backlog.counted.end;
    backlog.counted.end = gained.counted.end;
    backlog.hidden += gained.hidden;

    let last = if gained.has_reached_end || !with_unknown {
        gained.counted.end
    } else {
        records
    };
    let left_out = backlog.hidden + if with_unknown { 0 } else { backlog.trimmed };
    let lag = last.saturating_sub(position).saturating_sub(left_out);
    let mut counts = admin.cursor_lag_cache.counts.lock();
    if let Some(kept) = counts
        .get_mut(actor)
        .and_then(|cursors| cursors.get_mut(name))
    {
        *kept = backlog;
    }
    Ok(lag)
}

/// Counts the durable records after `wanted.start`, up to and including `wanted.end`, that an
/// actor may not read. Reads at least one stride, even after the deadline.
fn count_hidden(
    admin: &AdminService,
    actor: &str,
    wanted: Range<u64>,
    deadline: Instant,
) -> Result<UnreadableRecordCount> {
    let mut count = UnreadableRecordCount {
        counted: wanted.start..wanted.start,
        hidden: 0,
        has_reached_end: false,
    };
    let mut by_stream = BTreeMap::new();
    if !wanted.is_empty()
        && let Err(error) = count_by_stream(admin, wanted, deadline, &mut count, &mut by_stream)
    {
        tracing::debug!("the lag of a cursor of {actor:?} may be too high: {error}");
    }
    let wanted_rows: Vec<_> = by_stream
        .keys()
        .map(|&id| (id, Some(actor.to_owned())))
        .collect();
    let rows = streams::rows_for_actors(admin, &wanted_rows)?;
    for (row, records) in rows.iter().zip(by_stream.values()) {
        if !row.allowed {
            count.hidden += records;
        }
    }
    Ok(count)
}

/// Reads the journal, and adds each stream's records in `wanted` to `by_stream`. After an error,
/// `count` and `by_stream` still describe the part that was read.
fn count_by_stream(
    admin: &AdminService,
    wanted: Range<u64>,
    deadline: Instant,
    count: &mut UnreadableRecordCount,
    by_stream: &mut BTreeMap<StreamId, u64>,
) -> Result<()> {
    let durable = admin.writer.durable_and_applied();
    let Some(journal) = ReadOnlyJournal::open(&admin.cursor_lag_cache.disk)? else {
        return Ok(());
    };
    let mut cursor = journal
        .seek(|position| position.seq <= durable && position.records <= wanted.start)?
        .without_payloads();
    if cursor.position().records > wanted.start {
        count.counted = cursor.position().records..cursor.position().records;
    }
    loop {
        for _ in 0..STRIDE {
            if cursor.position().seq >= durable || count.counted.end >= wanted.end {
                count.has_reached_end = true;
                return Ok(());
            }
            let (entry, _) = cursor.advance()?;
            let through = cursor
                .position()
                .records
                .min(wanted.end)
                .max(count.counted.end);
            let records = through - count.counted.end;
            match entry {
                Entry::Committed { batch, .. } => {
                    *by_stream.entry(batch.stream()).or_default() += records;
                }
                // The cleaner has removed these records, which may have been anyone's.
                Entry::Expired { .. } | Entry::Removed { .. } => count.hidden += records,
                _ => {}
            }
            count.counted.end = through;
        }
        if Instant::now() >= deadline && !count.counted.is_empty() {
            return Ok(());
        }
    }
}

/// The result of one pass over the journal.
struct UnreadableRecordCount {
    counted: Range<u64>,
    hidden: u64,
    /// Whether the pass has come to the last record that was wanted, or that is durable.
    has_reached_end: bool,
}
