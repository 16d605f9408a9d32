//! The one loop that replays the log: it takes entries from a source, and applies them to a state.
//!
//! Recovery, a committee's standby, the snapshot agent and a reader without a server all rebuild
//! their state with [`replay`]. They differ only in their [`ReplaySource`] and [`ReplayTarget`].

use embarcadero_protocol::{BatchHeader, Entry, EntryWords, GlobalSeq, LogTimestamp, Result};
use embarcadero_sequencer::SequencerState;
use embarcadero_sequencer::streams::StreamTable;

use crate::journal::JournalCursor;

/// One entry on its way from a [`ReplaySource`] to a [`ReplayTarget`].
pub struct ReplayEntry<'a> {
    /// The entry's number. A hole has the last of the numbers that it stands for.
    pub seq: GlobalSeq,
    pub time: LogTimestamp,
    pub entry: Entry,
    /// The same entry, as it is stored.
    pub words: EntryWords,
    /// The checked payload. It is empty if the entry is void, and may be empty if the target does
    /// not need it.
    pub payload: &'a [u8],
}

/// A state that is the result of applying the log's entries in order.
pub trait ReplayTarget {
    /// Whether applying this entry reads its payload. If not, the source may skip the work of
    /// copying and checking the payload.
    fn needs_payload(entry: &Entry) -> bool;

    /// Applies the next entry of the log.
    fn apply_entry(&mut self, entry: &ReplayEntry<'_>);
}

/// Yields the log's entries in order.
pub trait ReplaySource {
    /// The number of the entry before the next one.
    fn last_seq(&self) -> u64;

    /// The next entry, or `None` if the source has no more for now.
    fn next_entry(
        &mut self,
        needs_payload: impl Fn(&Entry) -> bool,
    ) -> Result<Option<ReplayEntry<'_>>>;
}

/// Why [`replay`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplayStopReason {
    /// The last wanted entry has been applied, or the source has no more for now.
    CaughtUp,
    /// The budget of bytes is used up. Another call continues.
    BudgetSpent,
}

/// Applies the source's entries to the target, up to the entry `through`. Stops early after about
/// `max_bytes` of entries and payloads, so that an agent's step stays short.
///
/// After an error the source may be one entry ahead of the target, so the pair cannot be used
/// again.
pub fn replay<Target: ReplayTarget>(
    source: &mut impl ReplaySource,
    target: &mut Target,
    through: u64,
    max_bytes: usize,
) -> Result<ReplayStopReason> {
    let mut budget = max_bytes;
    while source.last_seq() < through {
        if budget == 0 {
            return Ok(ReplayStopReason::BudgetSpent);
        }
        let Some(entry) = source.next_entry(Target::needs_payload)? else {
            break;
        };
        target.apply_entry(&entry);
        budget = budget.saturating_sub(size_of::<EntryWords>() + entry.payload.len());
    }
    Ok(ReplayStopReason::CaughtUp)
}

/// A journal cursor does not know where the journal ends, so every entry up to `through` must
/// exist.
impl ReplaySource for JournalCursor {
    #[inline]
    fn last_seq(&self) -> u64 {
        self.position().seq
    }

    #[inline]
    fn next_entry(
        &mut self,
        needs_payload: impl Fn(&Entry) -> bool,
    ) -> Result<Option<ReplayEntry<'_>>> {
        let (entry, time) = self.advance()?;
        let payload = if needs_payload(&entry) {
            self.checked_payload()?
        } else {
            &[]
        };
        Ok(Some(ReplayEntry {
            seq: GlobalSeq(self.position().seq),
            time,
            entry,
            words: *self.words(),
            payload,
        }))
    }
}

impl ReplayTarget for SequencerState {
    /// Of a committed batch's payload, the sequencer keeps only the idempotency key.
    #[inline]
    fn needs_payload(entry: &Entry) -> bool {
        match entry {
            Entry::Committed { batch, .. } => batch.has_any_flag(BatchHeader::KEY),
            _ => true,
        }
    }

    #[inline]
    fn apply_entry(&mut self, next: &ReplayEntry<'_>) {
        self.apply(&next.entry, next.payload, next.seq, next.time);
    }
}

impl ReplayTarget for StreamTable {
    #[inline]
    fn needs_payload(entry: &Entry) -> bool {
        matches!(entry, Entry::StreamChanged(_))
    }

    #[inline]
    fn apply_entry(&mut self, next: &ReplayEntry<'_>) {
        self.apply(&next.entry, next.seq, next.payload);
    }
}
