//! Builds the agents that every server runs, whether or not it orders.

use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use embarcadero_shm::{BackgroundRegionHandles, Region, TokenDigestWriter};
use embarcadero_storage::metadata::MetadataState;

use crate::liveness_monitor::{ClientAndDiskMonitor, DiskStallMonitor};
use crate::persistence::{IndexAgent, JournalAgent, SnapshotAgent};
use crate::recovery::WritableJournal;
use crate::settings::ResolvedSettings;

/// A server's agents outside the sequencer, and the state that they share with administrative
/// calls.
pub(crate) struct BackgroundAgents {
    pub liveness: ClientAndDiskMonitor,
    /// `None` with the journal off.
    pub persistence: Option<PersistenceAgents>,
    pub metadata: SharedMutex<MetadataState>,
    pub token_digest: TokenDigestWriter,
}

/// The agents that write the data directory.
pub(crate) struct PersistenceAgents {
    pub journal: JournalAgent,
    pub snapshot: SnapshotAgent,
    pub index: IndexAgent,
}

impl BackgroundAgents {
    /// Must be called before the server starts a term in the region.
    pub fn new(
        region: &Region,
        handles: BackgroundRegionHandles,
        journal: Option<WritableJournal>,
        settings: &ResolvedSettings,
    ) -> Result<Self> {
        let mut token_digest = handles.tokens;
        let metadata = SharedMutex::new(MetadataState::default());
        let mut persistence = None;
        let mut disk_monitor = None;
        if let Some(journal) = journal {
            // The digest is published before the term starts, so that no broker takes the log for
            // one without tokens. A member that joins a running committee instead gets the digest
            // from the member that it takes over from.
            if region.member().is_none() || region.active_slot().term() == 0 {
                token_digest.publish(journal.metadata.tokens.digest());
            }
            *metadata.lock() = journal.metadata;
            let journal_agent = JournalAgent::new(
                region,
                journal.writer,
                handles.durable,
                metadata.clone(),
                settings.max_segment_age(),
                handles.counters,
            );
            let index = IndexAgent::new(journal.catalog.clone())?;
            let snapshot = SnapshotAgent::new(
                journal.catalog,
                journal_agent.recent_entries(),
                metadata.clone(),
                Box::new(region.clone()),
                settings,
                journal.snapshot_segment,
                journal.keys,
            );
            let health = journal_agent.health.clone();
            disk_monitor = Some(DiskStallMonitor::new(health, handles.monitor_counters));
            persistence = Some(PersistenceAgents {
                journal: journal_agent,
                snapshot,
                index,
            });
        }
        Ok(Self {
            liveness: ClientAndDiskMonitor::new(
                region.clone(),
                handles.dead_owner_scan,
                disk_monitor,
            ),
            persistence,
            metadata,
            token_digest,
        })
    }
}
