//! Reads from the journal what a server would otherwise report: where the log ends, and its
//! streams.

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{ErrorCode, GlobalSeq, RegionIdentity, Result, StreamDescription};
use embarcadero_sequencer::streams::StreamTable;

use crate::history::inherited_entries::IncarnationHistoryCache;
use crate::history::region_file::RegionLocatorFile;
use crate::journal::{JournalTail, ReadOnlyJournal};
use crate::replay::replay;
use crate::snapshot;

/// The identity and the extent of a log that has a journal and no region.
pub struct OfflineLog {
    pub identity: RegionIdentity,
    /// The journal's last entry. If the journal ends before it should, this is a later entry, so
    /// that a reader reaches the damage and reports it.
    pub end: u64,
    /// The last entry that is known to be durable. `None` for a committee member whose manifest is
    /// older than version 3, which does not record that entry.
    pub durable: Option<u64>,
}

impl OfflineLog {
    /// Examines the journal and its directory. Adds the directory's incarnations to
    /// `known_history`.
    pub fn inspect(
        journal: &ReadOnlyJournal,
        known_history: &IncarnationHistoryCache,
    ) -> Result<Self> {
        let end = match JournalTail::read_from_disk(journal) {
            Ok(tail) => tail.end.seq.max(tail.known_synced),
            Err(error) if error.code() == ErrorCode::Damaged => u64::MAX,
            Err(error) => return Err(error),
        };
        let region_file = RegionLocatorFile::read(journal.disk())?;
        let identity = match &region_file {
            Some(file) => file.identity(),
            None => RegionIdentity {
                log: journal.manifest.log_id,
                incarnation: 0,
            },
        };
        let is_member = region_file
            .as_ref()
            .is_some_and(|file| file.member.is_some());
        // A committee may never have settled the last incarnation that one of its members lists.
        if let Some(file) = &region_file
            && !is_member
        {
            known_history.learn(identity.log, &file.history);
        }
        let durable = match journal.manifest.committee_durable {
            Some(durable) => Some(durable.min(end)),
            None if is_member => None,
            None => Some(end),
        };
        Ok(Self {
            identity,
            end,
            durable,
        })
    }
}

/// The table of streams after the entry `position`, rebuilt from the snapshot and the journal.
pub(super) struct ReplayedStreams {
    identity: RegionIdentity,
    streams: StreamTable,
    position: u64,
}

impl ReplayedStreams {
    /// Loads the streams from the snapshot. A journal that has kept every entry needs no snapshot.
    pub fn load(journal: &ReadOnlyJournal, identity: RegionIdentity) -> Result<Self> {
        let snapshot = snapshot::read_streams(journal)?;
        Ok(Self {
            identity,
            streams: snapshot.streams,
            position: snapshot.seq,
        })
    }

    /// Applies the entries up to `end`. An error drops the table, which may be half updated.
    pub fn replay_through(mut self, journal: &ReadOnlyJournal, end: u64) -> Result<Self> {
        if self.position < end {
            let mut cursor = journal.cursor_after(self.position)?;
            replay(&mut cursor, &mut self.streams, end, usize::MAX)?;
            self.position = cursor.position().seq;
        }
        Ok(self)
    }

    /// True if the table belongs to the incarnation `identity`, and can be replayed further from a
    /// journal that has kept the entries after `kept_after`.
    pub fn can_resume(&self, identity: RegionIdentity, kept_after: u64) -> bool {
        self.identity == identity && self.position >= kept_after
    }

    /// Lists the rows that `select` returns, except streams created after the entry `through`.
    pub fn listing(
        &self,
        through: u64,
        select: impl FnOnce(&StreamTable) -> Vec<StreamDescription>,
    ) -> StreamListing {
        let rows = select(&self.streams);
        let as_of = GlobalSeq(self.position);
        let mut listing = self.streams.listing(self.identity, as_of, rows);
        // A member's snapshot may be ahead of what is durable.
        listing.hide_created_after(GlobalSeq(through));
        listing
    }
}
