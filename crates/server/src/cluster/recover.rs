//! Takes a member's directory out of its cluster, after a majority has been lost for good.

use std::path::Path;
use std::sync::Arc;

use embarcadero_protocol::{Error, Result};
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::{
    CLUSTER_FILE, Directory, DirectoryLock, Disk, JournalManifest, JournalTail, LogPosition,
    ReadOnlyJournal,
};
use embarcadero_storage::replication::finish_pending;

use super::messages::MemberList;
use super::regions::remove_leftover_regions;
use super::storage::{SYNCED_FILE, StoredMemberState, last_raft_entry};

/// A locked member's directory, and what it holds. Whatever is damaged is `None`.
pub struct ClusterRecovery {
    pub name: Option<String>,
    /// The names of the cluster's other members.
    pub others: Vec<String>,
    /// The term and the index of the last Raft entry. Of several survivors, the one with the
    /// highest pair has every durable entry that any of them has.
    pub last_raft_entry: Option<(u64, u64)>,
    /// The end of the journal.
    pub end: Option<LogPosition>,
    disk: Arc<dyn Disk>,
    _lock: DirectoryLock,
}

impl ClusterRecovery {
    /// Examines the directory of a member that is not running.
    pub fn new(dir: &Path) -> Result<Self> {
        let directory = Directory::open(dir).map_err(Error::file("open", dir))?;
        let directory = directory.with_permissions_of(JournalManifest::FILE);
        let lock = directory.lock()?;
        let disk: Arc<dyn Disk> = Arc::new(directory);
        finish_pending(&*disk)?;
        if disk.find(CLUSTER_FILE)?.is_none() {
            return Err(Error::invalid(format!(
                "{dir:?} does not belong to a cluster's member"
            )));
        }
        let state = StoredMemberState::read(&*disk).ok().flatten();
        let journal = ReadOnlyJournal::open(&disk).ok().flatten();
        let tail = journal
            .as_ref()
            .and_then(|journal| JournalTail::read(journal, 0).ok());
        let mut others = Vec::new();
        let mut last = None;
        if let Some(state) = &state {
            others.extend(
                MemberList::of(&state.applied.membership)
                    .addresses
                    .into_keys(),
            );
            others.retain(|name| *name != state.name);
            last = journal.and_then(|journal| last_raft_entry(&journal, state).ok()?);
        }
        Ok(Self {
            name: state.map(|state| state.name),
            others,
            last_raft_entry: last.map(|id| (id.leader_id.term, id.index)),
            end: tail.map(|tail| tail.end),
            disk,
            _lock: lock,
        })
    }

    /// Makes the directory a lone server's, in which every stored entry counts as durable.
    pub fn apply(self) -> Result<()> {
        let disk = &*self.disk;
        remove_leftover_regions(disk)?;
        if let Ok(Some(mut manifest)) = JournalManifest::read(disk) {
            manifest.committee_durable = None;
            manifest.write(disk)?;
        }
        for name in [
            RegionLocatorFile::SPARE_REGION_FILE,
            SYNCED_FILE,
            &RegionLocatorFile::spare_name(RegionLocatorFile::SPARE_REGION_FILE),
            StoredMemberState::SPARE,
            CLUSTER_FILE,
        ] {
            disk.discard(name)?;
        }
        disk.sync_names()
    }
}
