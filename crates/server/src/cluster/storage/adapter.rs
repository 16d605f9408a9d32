//! Implements `openraft`'s storage traits on a [`RaftLog`].

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::Result;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use openraft::alias::{SnapshotMetaOf, SnapshotOf};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::{LogIdOptionExt, LogState, RaftLogReader, RaftSnapshotBuilder};

use super::member_files::MemberFiles;
use super::raft_log::RaftLog;
use crate::cluster::types::{EntryPayload, LogId, RaftEntry, RaftTypes, StoredMembership, Vote};

/// About the most bytes of entries that are read, and so sent to another member, at once.
const READ_BYTES: usize = 1 << 20;
/// Raft waits while this many bytes of committed entries wait for the applier.
const MAX_UNAPPLIED_BYTES: usize = 32 << 20;

/// Raft's handle on the log, for reading and for writing.
#[derive(Clone)]
pub struct JournalLogStore(pub Arc<RaftLog>);

impl JournalLogStore {
    /// Runs a job that blocks on the disk, without blocking Raft's thread.
    async fn on_disk<T: Send + 'static>(
        &self,
        job: impl FnOnce(&MemberFiles) -> Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let files = self.0.files.clone();
        let result = tokio::task::spawn_blocking(move || job(&files)).await?;
        result.map_err(|error| io::Error::other(self.0.failure.get_or_init(|| error).clone()))
    }

    /// The first few entries from `start` up to `end`, which is not included.
    async fn read_some(&self, start: u64, end: u64) -> io::Result<Vec<RaftEntry>> {
        let first = start.max(self.0.purged().next_index());
        let end = end.min(self.0.last().next_index());
        if first >= end {
            return Ok(Vec::new());
        }
        match self.0.cached_entries(first, end - 1, READ_BYTES) {
            Ok(entries) => Ok(entries),
            Err(last) => {
                self.on_disk(move |files| files.read_entries(first, last, READ_BYTES))
                    .await
            }
        }
    }

    /// The entries in a range, which are read a few at a time.
    fn read_all<Range: RangeBounds<u64>>(
        &self,
        range: Range,
    ) -> stream::BoxStream<'static, io::Result<RaftEntry>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        let pages = stream::try_unfold((self.clone(), start), move |(store, next)| async move {
            let entries = store.read_some(next, end).await?;
            let Some(after) = entries.last().map(|last| last.log_id.index + 1) else {
                return io::Result::Ok(None);
            };
            Ok(Some((stream::iter(entries).map(Ok), (store, after))))
        });
        pages.try_flatten().boxed()
    }
}

impl RaftLogReader<RaftTypes> for JournalLogStore {
    async fn try_get_log_entries<Range: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: Range,
    ) -> io::Result<Vec<RaftEntry>> {
        self.read_all(range).try_collect().await
    }

    async fn entries_stream<Range>(
        &mut self,
        range: Range,
    ) -> impl Stream<Item = io::Result<RaftEntry>> + Send
    where
        Range: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read_all(range)
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<RaftEntry>> {
        self.read_some(start, end).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.vote())
    }

    async fn get_key_log_ids(&mut self, range: RangeInclusive<LogId>) -> io::Result<Vec<LogId>> {
        let (first, last) = range.into_inner();
        let mut ends = self.0.term_ends();
        ends.retain(|end| end.index >= first.index && end.leader_id < last.leader_id);
        ends.push(last);
        Ok(ends)
    }
}

impl RaftLogStorage<RaftTypes> for JournalLogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<RaftTypes>> {
        Ok(LogState {
            last_purged_log_id: self.0.purged(),
            last_log_id: self.0.last(),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.save_vote(*vote).await.map_err(io::Error::other)
    }

    async fn append<Entries>(
        &mut self,
        entries: Entries,
        flushed: IOFlushed<RaftTypes>,
    ) -> io::Result<()>
    where
        Entries: IntoIterator<Item = RaftEntry> + Send,
        Entries::IntoIter: Send,
    {
        self.0.append(entries.into_iter().collect(), flushed);
        Ok(())
    }

    async fn truncate_after(&mut self, last_kept: Option<LogId>) -> io::Result<()> {
        self.0.truncate_after(last_kept);
        Ok(())
    }

    /// Removes nothing. Retention removes whole segments, once their entries have been purged.
    async fn purge(&mut self, log_id: LogId) -> io::Result<()> {
        self.on_disk(move |files| files.save_purged(log_id)).await?;
        self.0.set_purged(log_id);
        Ok(())
    }
}

/// Passes committed entries on to the applier.
///
/// The state is the journal itself, so the journal up to the last committed entry is always a
/// snapshot, and Raft's snapshots carry no data. A member that needs one copies the leader's files.
#[derive(Clone)]
pub struct JournalStateMachine {
    log: Arc<RaftLog>,
    committed: SharedMutex<SnapshotMetaOf<RaftTypes>>,
}

impl JournalStateMachine {
    pub fn new(log: Arc<RaftLog>) -> Self {
        let applied = log.files.state().applied;
        let committed = SharedMutex::new(SnapshotMetaOf::<RaftTypes> {
            last_log_id: applied.log_id,
            last_membership: applied.membership,
        });
        Self { log, committed }
    }

    fn snapshot(&self) -> SnapshotOf<RaftTypes, ()> {
        SnapshotOf::<RaftTypes, ()> {
            meta: self.committed.lock().clone(),
            snapshot: (),
        }
    }
}

impl RaftStateMachine<RaftTypes> for JournalStateMachine {
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = self.snapshot().meta;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<RaftTypes>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            {
                let mut committed = self.committed.lock();
                committed.last_log_id = Some(entry.log_id);
                if let EntryPayload::Membership(membership) = &entry.payload {
                    committed.last_membership =
                        StoredMembership::new(Some(entry.log_id), membership.clone());
                }
            }
            let mut unapplied_bytes = self.log.push_committed(entry);
            if let Some(responder) = responder {
                responder.send(());
            }
            while unapplied_bytes > MAX_UNAPPLIED_BYTES {
                self.log.doorbell.ring();
                tokio::time::sleep(Duration::from_millis(1)).await;
                unapplied_bytes = self.log.committed_bytes();
            }
        }
        self.log.doorbell.ring();
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    /// Only `openraft`'s test suite calls this. A member installs a copy in `copy.rs`, while Raft
    /// is stopped.
    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<RaftTypes>,
        (): (),
    ) -> io::Result<()> {
        *self.committed.lock() = meta.clone();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<RaftTypes, ()>>> {
        Ok(Some(self.snapshot()).filter(|snapshot| snapshot.meta.last_log_id.is_some()))
    }
}

impl RaftSnapshotBuilder<RaftTypes> for JournalStateMachine {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<RaftTypes, ()>> {
        Ok(self.snapshot())
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_storage::journal::{Directory, Disk, JournalCatalog, PwriteBackend};
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::cluster::storage::{AppliedPoint, RaftJournal, RaftLogWriter, StoredMemberState};
    use crate::thread_group::ThreadGroup;

    /// Builds stores on a real directory, with segments of a few entries each.
    struct TemporaryStores {
        /// Whether every entry leaves the cache once it is synced, and so is read from disk.
        evicts: bool,
    }

    type Running = (ThreadGroup, TempDir);

    impl StoreBuilder<RaftTypes, JournalLogStore, JournalStateMachine, Running> for TemporaryStores {
        async fn build(
            &self,
        ) -> Result<(Running, JournalLogStore, JournalStateMachine), StorageError<RaftTypes>>
        {
            let dir = tempfile::tempdir().unwrap();
            let disk: Arc<dyn Disk> = Arc::new(Directory::open(dir.path()).unwrap());
            JournalCatalog::open(&disk, 1).unwrap();
            let state = StoredMemberState::new(1, 0, "a", 1, AppliedPoint::default());
            let backend = Box::new(PwriteBackend::default());
            let (journal, term_ends) = RaftJournal::open(&disk, state, backend, 512).unwrap();
            let log = Arc::new(RaftLog::new(journal.files.clone(), term_ends, None));

            let mut writer = RaftLogWriter::new(journal, log.clone());
            let (shared, evicts) = (log.clone(), self.evicts);
            let mut threads = ThreadGroup::new(Vec::new());
            threads.ring_on_stop(log.doorbell.clone());
            let duty_cycle = move || {
                let armed = shared.doorbell.arm();
                let last = shared.last();
                if !writer.take_changes()? & !writer.write(Duration::ZERO)? {
                    if evicts {
                        shared.shrink_cache(last, true);
                    }
                    armed.wait(Duration::from_millis(10));
                }
                Ok(())
            };
            threads.spawn("journal", duty_cycle).unwrap();
            let state_machine = JournalStateMachine::new(log.clone());
            Ok(((threads, dir), JournalLogStore(log), state_machine))
        }
    }

    #[tokio::test]
    async fn adapter_passes_the_storage_suite_of_openraft() {
        let from_memory = Suite::test_all(TemporaryStores { evicts: false });
        let from_disk = Suite::test_all(TemporaryStores { evicts: true });
        tokio::try_join!(from_memory, from_disk).unwrap();
    }
}
