//! The sources with which [`replay`](crate::replay::replay) reads entries from a region.

use embarcadero_protocol::{Entry, GlobalSeq, LogTimestamp, Result};
use embarcadero_shm::Region;

use super::GoiCursor;
use super::log_cursor::{LogCursor, LogCursorError};
use crate::journal::trimmed;
use crate::replay::{ReplayEntry, ReplaySource};

/// Yields the committed entries of a lone server's region that its journal does not have yet. The
/// region overwrites none of those, so there is no journal to fall back on.
pub struct RegionReplaySource<'a> {
    region: &'a Region,
    goi: GoiCursor,
    committed: u64,
    payload: Vec<u8>,
}

impl<'a> RegionReplaySource<'a> {
    /// A source for the entries after `durable`, up to the last one that is committed now.
    pub fn new(region: &'a Region, durable: u64) -> Self {
        let slot = region.active_slot();
        Self {
            region,
            goi: GoiCursor::new(&slot, GlobalSeq(durable)),
            committed: slot.committed(),
            payload: Vec::new(),
        }
    }
}

impl ReplaySource for RegionReplaySource<'_> {
    fn last_seq(&self) -> u64 {
        self.goi.position().0
    }

    fn next_entry(
        &mut self,
        needs_payload: impl Fn(&Entry) -> bool,
    ) -> Result<Option<ReplayEntry<'_>>> {
        let next = self
            .goi
            .advance(self.committed)
            .expect("a region keeps each entry until it is durable");
        let Some((entry, time)) = next else {
            return Ok(None);
        };
        let words = entry.encode(time);
        self.payload.clear();
        if needs_payload(&entry)
            && let Some((lane, payload)) = Entry::payload(&words)
        {
            self.payload.resize(payload.len as usize, 0);
            // The checksum alone decides whether the entry is void, as it will in the journal.
            let _ = self
                .region
                .lane(lane)
                .copy(payload.offset, &mut self.payload);
            if !payload.crc_matches(&self.payload) {
                self.payload.clear();
            }
        }
        Ok(Some(ReplayEntry {
            seq: self.goi.position(),
            time,
            entry,
            words,
            payload: &self.payload,
        }))
    }
}

/// Reads from the region, and from the journal whatever the region has overwritten. Fails with
/// `TRIMMED` if retention or the cleaner may have removed the next entry.
impl ReplaySource for LogCursor {
    #[inline]
    fn last_seq(&self) -> u64 {
        self.position()
    }

    #[inline]
    fn next_entry(
        &mut self,
        needs_payload: impl Fn(&Entry) -> bool,
    ) -> Result<Option<ReplayEntry<'_>>> {
        let loaded = loop {
            let before = self.position();
            match load_next(self, &needs_payload) {
                Ok(Some(loaded)) => break loaded,
                Ok(None) => return Ok(None),
                Err(LogCursorError::Journal(error)) => return Err(error),
                Err(_) => self.fall_back_to_journal(before),
            }
        };
        Ok(Some(ReplayEntry {
            seq: GlobalSeq(self.position()),
            time: loaded.time,
            entry: loaded.entry,
            words: loaded.entry.encode(loaded.time),
            payload: if loaded.has_payload {
                self.payload()
            } else {
                &[]
            },
        }))
    }
}

/// An entry that a [`LogCursor`] has just returned, and whether the cursor holds its payload.
struct EntryWithPayloadStatus {
    entry: Entry,
    time: LogTimestamp,
    has_payload: bool,
}

#[inline]
fn load_next(
    cursor: &mut LogCursor,
    needs_payload: impl Fn(&Entry) -> bool,
) -> Result<Option<EntryWithPayloadStatus>, LogCursorError> {
    let Some((entry, time)) = cursor.advance()? else {
        return Ok(None);
    };
    if cursor.is_in_cleaned_segment() {
        return Err(LogCursorError::Journal(trimmed()));
    }
    let mut has_payload = false;
    // A journal's payloads are read from disk with their entries, so they count against the
    // replay's budget even if the target does not need them.
    if (needs_payload(&entry) || !cursor.is_in_region())
        && let Some((lane, payload)) = Entry::payload(&entry.encode(time))
    {
        match cursor.load_payload(lane, payload) {
            Ok(()) => has_payload = true,
            Err(error @ LogCursorError::Journal(_)) => return Err(error),
            Err(error) if is_in_any_journal(cursor) => return Err(error),
            // Only a broken publisher overwrites a payload before it is durable, and the journals
            // will store its entry as void.
            Err(_) => {}
        }
    }
    Ok(Some(EntryWithPayloadStatus {
        entry,
        time,
        has_payload,
    }))
}

/// Whether the entry that the cursor returned last has become durable.
fn is_in_any_journal(cursor: &LogCursor) -> bool {
    cursor
        .region()
        .is_none_or(|region| region.slot.durable_in_any() >= cursor.position())
}
