//! A log that has no server to ask: where it ends, and its streams, folded from its snapshot and its journal.

use embarcadero_protocol::admin::StreamListing;
use embarcadero_protocol::{Entry, ErrorCode, GlobalSeq, RegionIdentity, Result, StreamRow};
use embarcadero_sequencer::streams::StreamTable;

use crate::history::region_file::RegionFile;
use crate::journal::{Journal, JournalTail};
use crate::local_log::LocalLog;
use crate::snapshot;

/// A journal that has no region.
pub struct OfflineLog {
    pub identity: RegionIdentity,
    /// Its last entry. If the journal ends before it should, this is later, so that a reader comes to the damage
    /// and names it.
    pub end: u64,
    /// Its last entry that is known to be durable. A member's manifest before version 3 does not say.
    pub durable: Option<u64>,
}

/// The streams as they are after the entry `position`.
pub struct ReplayedStreams {
    identity: RegionIdentity,
    streams: StreamTable,
    position: u64,
}

impl ReplayedStreams {
    fn begin(journal: &Journal, identity: RegionIdentity) -> Result<Self> {
        let snapshot = snapshot::read_streams(journal)?;
        Ok(Self {
            identity,
            streams: snapshot.streams,
            position: snapshot.seq,
        })
    }

    fn advance(&mut self, journal: &Journal, end: u64) -> Result<()> {
        if self.position >= end {
            return Ok(());
        }
        let mut cursor = journal.seek(|point| point.seq <= self.position)?;
        cursor.skip_to(self.position)?;
        while self.position < end {
            let (entry, _) = cursor.advance()?;
            let payload = if let Entry::StreamChanged(_) = entry {
                cursor.checked_payload()?
            } else {
                &[]
            };
            self.position = cursor.position().seq;
            self.streams
                .apply(&entry, GlobalSeq(self.position), payload);
        }
        Ok(())
    }
}

impl LocalLog {
    pub fn at_rest(&self, journal: &Journal) -> Result<OfflineLog> {
        let end = match JournalTail::read_from_disk(journal) {
            Err(error) if error.code() == ErrorCode::Damaged => u64::MAX,
            tail => tail.map(|tail| tail.end.seq.max(tail.known_synced))?,
        };
        let locator = RegionFile::read(&*self.disk)?;
        let is_member = locator.as_ref().is_some_and(|it| it.member.is_some());
        // A member's last incarnation may not have been settled.
        if let Some(locator) = locator.as_ref().filter(|_| !is_member) {
            self.known_history
                .learn(locator.identity().log, &locator.history);
        }
        let durable = match journal.manifest.committee_durable {
            Some(known) => Some(known.min(end)),
            None if is_member => None,
            None => Some(end),
        };
        let first = RegionIdentity {
            log: journal.manifest.log_id,
            incarnation: 0,
        };
        Ok(OfflineLog {
            identity: locator.map_or(first, |it| it.identity()),
            end,
            durable,
        })
    }

    /// The records that a member without a region has stored, and does not know to be durable.
    pub fn records_beyond_durable(&self) -> Result<u64> {
        let Some(journal) = Journal::open(&self.disk)? else {
            return Ok(0);
        };
        let Some(durable) = journal.manifest.committee_durable else {
            return Ok(0);
        };
        if self.find_region()?.is_some() {
            return Ok(0);
        }
        let mut cursor = journal.seek(|point| point.seq <= durable)?;
        cursor.skip_to(durable)?;
        Ok(JournalTail::read(&journal, 0)?
            .end
            .records
            .saturating_sub(cursor.position().records))
    }

    /// Lists what `pick` finds among the streams that are on disk.
    pub fn list_stored(
        &self,
        journal: &Journal,
        is_for_reader: bool,
        pick: impl FnOnce(&StreamTable) -> Vec<StreamRow>,
    ) -> Result<StreamListing> {
        let ((identity, durable), synced) = match self.find_region()? {
            Some(region) => {
                let seat = region.active_slot();
                ((region.identity(), seat.durable()), seat.synced())
            }
            None => {
                let OfflineLog {
                    identity,
                    end,
                    durable,
                } = self.at_rest(journal)?;
                // A reader at the level ordered needs the streams of all that is stored.
                let last = durable.filter(|_| !is_for_reader).unwrap_or(end);
                ((identity, last), None)
            }
        };
        let (mut cache, kept) = (
            self.replayed_streams.lock(),
            journal.start_of(journal.manifest.first_segment)?.seq,
        );
        let known = cache
            .take()
            .filter(|it| it.identity == identity && it.position >= kept);
        let folded =
            cache.insert(known.map_or_else(|| ReplayedStreams::begin(journal, identity), Ok)?);
        folded.advance(journal, durable.min(synced.unwrap_or(u64::MAX)))?;
        // A member's snapshot may be ahead of what is durable.
        let mut rows = pick(&folded.streams);
        rows.retain(|row| row.created.0 <= durable);
        Ok(folded
            .streams
            .listing(identity, GlobalSeq(folded.position), rows))
    }
}
