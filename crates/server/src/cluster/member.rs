//! The state that a member's threads and tasks share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::SyncSender;
use std::thread::Thread;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_protocol::{Error, ErrorCode, Result};
use openraft::async_runtime::WatchReceiver;
use openraft::{Instant as _, LogIdOptionExt, RaftMetrics, ReadPolicy, ServerState};
use tokio::sync::watch;

use super::applier::{AppliedIndexes, AppliedProgress, StandbyState};
use super::messages::{
    DirectoryContents, MemberList, PeerDescription, PeerReply, PeerRequest, unexpected_message,
    within,
};
use super::peers::Peers;
use super::storage::{JournalStateMachine, RaftLog};
use super::types::{LogId, NodeId, RaftTypes, Vote};
use crate::admin::{AdminService, QueuedAdminCall};
use crate::persistence::JournalHealth;

pub type Raft = openraft::Raft<RaftTypes, JournalStateMachine>;

/// A member has caught up once it lacks at most this many of the committed Raft entries.
pub const CAUGHT_UP_ENTRIES: u64 = 64;
/// How long a task waits before it asks the leader again, unless the leader changes.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A member's process, whether or not the member takes part in Raft just now.
pub struct MemberProcess {
    pub peers: Arc<Peers>,
    /// The settings, as TOML.
    pub settings: String,
    pub running: watch::Sender<Option<Arc<RunningMember>>>,
    /// Describes the member while it is not running.
    pub joining: SharedMutex<JoiningMember>,
}

#[derive(Clone, Copy, Default)]
pub struct JoiningMember {
    /// The id that the member will have.
    pub node: NodeId,
    pub directory: DirectoryContents,
}

impl MemberProcess {
    pub fn member(&self) -> Result<Arc<RunningMember>> {
        let running = self.running.borrow().clone();
        running.ok_or_else(|| {
            let name = self.peers.own_name();
            Error::unavailable(format_args!(
                "member {name:?} is starting, or is copying the log"
            ))
            .with_help("check the member's log")
        })
    }

    pub fn describe(&self) -> PeerDescription {
        if let Ok(member) = self.member() {
            return member.describe();
        }
        let JoiningMember { node, directory } = *self.joining.lock();
        PeerDescription {
            node,
            directory,
            ids: self.peers.ids(),
            members: self.peers.own_list(),
            is_disk_full: self.peers.lacks_room_for_copy(),
            ..PeerDescription::default()
        }
    }
}

/// The leader that a member knows of.
#[derive(Clone)]
pub struct KnownLeader {
    pub vote: Vote,
    pub node: NodeId,
    pub name: String,
    pub known_since: Instant,
}

/// What tasks need of the region that the member serves.
#[derive(Clone)]
pub struct ServedRegionHandle {
    pub admin: Arc<AdminService>,
    /// Takes the calls that wait for their turn. `None` unless the member orders in this region.
    pub call_queue: Option<SyncSender<QueuedAdminCall>>,
}

/// A committed entry that a leader has purged, and that this member lacked when it was asked.
#[derive(Clone)]
pub struct PurgedEntry {
    pub log_id: LogId,
    /// The leader's name.
    pub purged_by: String,
}

/// What tasks and other threads ask of the controller.
#[derive(Default)]
pub struct ControllerRequests {
    pub hand_over_to: Option<NodeId>,
    pub purged_entry: Option<PurgedEntry>,
    /// Damage that has been found in the journal, and that does not stop the member at once.
    pub damage: Option<Error>,
}

/// A member that takes part in Raft. Its atomics publish no other data, and are accessed with
/// `Relaxed` ordering.
pub struct RunningMember {
    pub peers: Arc<Peers>,
    pub raft: Raft,
    pub log: Arc<RaftLog>,
    pub progress: Arc<AppliedProgress>,
    pub standby: Arc<StandbyState>,
    pub health: Arc<JournalHealth>,
    /// See [`StoredMemberState::founded_at`](super::storage::StoredMemberState::founded_at).
    pub founded_at: Option<u64>,

    /// `None` during an election. A leader that has been cut off stays here until another is known.
    pub leader: watch::Sender<Option<KnownLeader>>,
    /// The name of the latest leader that was known.
    pub last_leader: SharedMutex<String>,
    pub region: watch::Sender<Option<ServedRegionHandle>>,
    /// Held while the membership is being changed.
    pub membership_lock: tokio::sync::Mutex<()>,
    /// Retention waits until this time, for a member that copies the journal.
    pub retain_until: SharedMutex<Instant>,

    pub controller: Thread,
    pub requests: SharedMutex<ControllerRequests>,
    pub controller_steps: AtomicU64,
    pub has_spare_region: AtomicBool,
    pub has_spare_region_failed: AtomicBool,
    /// Set while a sequencer has the standby state.
    pub is_ordering: AtomicBool,
    pub is_leaving: AtomicBool,
}

impl RunningMember {
    pub fn node(&self) -> NodeId {
        self.log.files.node
    }

    pub fn with_metrics<T>(&self, read: impl FnOnce(&RaftMetrics<RaftTypes>) -> T) -> T {
        read(&self.raft.metrics().borrow_watched())
    }

    /// Changes the requests to the controller, and wakes it.
    pub fn request(&self, change: impl FnOnce(&mut ControllerRequests)) {
        change(&mut self.requests.lock());
        self.controller.unpark();
    }

    /// Has the journal replaced by a copy of the leader's, if the error is damage.
    pub fn report_if_damage(&self, error: &Error) {
        if error.code() == ErrorCode::Damaged {
            self.request(|requests| {
                if requests.damage.replace(error.clone()).is_none() {
                    tracing::error!("this member's journal is damaged: {}", error.message());
                }
            });
        }
    }

    /// This member's own entry as the leader, if Raft has elected it.
    pub fn own_leadership(&self) -> Option<KnownLeader> {
        self.leader
            .borrow()
            .clone()
            .filter(|leader| leader.node == self.node())
    }

    /// True if this member has lately heard from the leader or, as the leader, from a majority.
    pub fn has_recent_contact(&self) -> bool {
        self.with_metrics(|metrics| {
            let last_contact = match metrics.state {
                ServerState::Leader if metrics.membership_config.voter_ids().count() == 1 => {
                    return true;
                }
                ServerState::Leader => &metrics.last_quorum_acked,
                _ => &metrics.last_leader_contact,
            };
            last_contact.is_some_and(|time| time.elapsed() < self.peers.silence_timeout())
        })
    }

    /// True on the founder of a cluster until the other founding members can vote. Until then the
    /// founder's disk alone would count as a majority, so it orders nothing.
    pub fn is_forming(&self) -> bool {
        self.founded_at == Some(self.progress.position_and_scope().0.seq)
            && self.with_metrics(|metrics| {
                let membership = metrics.committed_membership_config.membership();
                membership.voter_ids().count() == 1 && membership.non_write_voter_ids().count() > 0
            })
    }

    pub fn has_disk_problem(&self) -> bool {
        self.health.is_full.load(Relaxed) || self.health.is_stalled.load(Relaxed)
    }

    pub fn describe(&self) -> PeerDescription {
        let has_recent_contact = self.has_recent_contact();
        let committed = self.with_metrics(|metrics| metrics.cluster_committed.next_index());
        let applied = self.progress.applied();
        let needs_copy = self.requests.lock().purged_entry.is_some();
        let waits_for_room = needs_copy && self.peers.lacks_room_for_copy();
        PeerDescription {
            node: self.node(),
            directory: DirectoryContents::MemberFiles,
            ids: self.peers.ids(),
            members: self.peers.own_list(),
            relay_key: self.peers.relay_key,
            is_running: true,
            is_leader: has_recent_contact && self.own_leadership().is_some(),
            is_forming: self.is_forming(),
            is_caught_up: has_recent_contact
                && applied.log_id.next_index() + CAUGHT_UP_ENTRIES >= committed,
            is_prepared: self.standby.is_ready() && self.has_spare_region.load(Relaxed),
            lacks_region_memory: self.has_spare_region_failed.load(Relaxed),
            is_leaving: self.is_leaving.load(Relaxed),
            is_damaged: self.requests.lock().damage.is_some(),
            is_disk_full: self.health.is_full.load(Relaxed) || waits_for_room,
            is_disk_stalled: self.health.is_stalled.load(Relaxed),
            durable_seq: applied.position.seq,
            cleaning: *self.log.files.catalog.cleaning.lock(),
        }
    }

    /// Follows Raft's leader and membership, until Raft stops.
    pub async fn follow_raft(&self) {
        let mut updates = self.raft.server_metrics();
        let mut membership_id = None;
        loop {
            let metrics = updates.borrow_and_update().clone();
            if membership_id != *metrics.membership_config.log_id() {
                membership_id = *metrics.membership_config.log_id();
                self.peers
                    .set_own_list(MemberList::of(&metrics.membership_config));
            }
            // A member that restarts may remember a vote for itself, without being the leader.
            let is_former_leader =
                metrics.current_leader == Some(self.node()) && metrics.state != ServerState::Leader;
            let leader = metrics.current_leader.filter(|_| !is_former_leader);
            let leader =
                leader.and_then(|node| Some((node, metrics.membership_config.get_node(&node)?)));
            let known_vote = self.leader.borrow().as_ref().map(|known| known.vote);
            if known_vote != leader.map(|_| metrics.vote) {
                if let Some((_, member)) = leader {
                    self.last_leader.lock().clone_from(&member.name);
                }
                self.leader
                    .send_replace(leader.map(|(node, member)| KnownLeader {
                        vote: metrics.vote,
                        node,
                        name: member.name.clone(),
                        known_since: Instant::now(),
                    }));
                self.controller.unpark();
            }
            if updates.changed().await.is_err() {
                return self.controller.unpark();
            }
        }
    }

    /// Calls `attempt` with the leader until it returns a value. An attempt is dropped when the
    /// leader changes. The caller must bound the wait.
    pub async fn with_leader<T, Attempt: Future<Output = Option<T>>>(
        &self,
        mut attempt: impl FnMut(KnownLeader) -> Attempt,
    ) -> T {
        let mut leaders = self.leader.subscribe();
        loop {
            let leader = leaders.borrow_and_update().clone();
            let attempt_or_pause = async {
                if let Some(leader) = leader
                    && let Some(value) = attempt(leader).await
                {
                    return Some(value);
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
                None
            };
            tokio::select! {
                outcome = attempt_or_pause => if let Some(value) = outcome {
                    return value;
                },
                _ = leaders.changed() => {}
            }
        }
    }

    /// On the leader: confirms with a majority that it still leads, and returns the index of a Raft
    /// entry that is as late as any committed one. No clock is trusted for this.
    pub async fn read_index(&self) -> Result<u64> {
        match self.raft.get_read_log_id(ReadPolicy::ReadIndex).await {
            Ok((log_id, _)) => Ok(log_id.index()),
            Err(_) => Err(self.no_leader_error()),
        }
    }

    pub async fn wait_for_indexes(&self, is_reached: impl FnMut(&AppliedIndexes) -> bool) {
        let mut indexes = self.progress.indexes.subscribe();
        drop(indexes.wait_for(is_reached).await);
    }

    /// On the leader: waits until every entry that is committed now has been applied here. Fails if
    /// no majority confirms in time that this member still leads.
    pub async fn apply_all_committed(&self) -> Result<()> {
        within(self.peers.silence_timeout(), async {
            let committed = self.read_index().await?;
            self.wait_for_indexes(|indexes| indexes.applied >= Some(committed))
                .await;
            Ok(())
        })
        .await
    }

    /// Waits until this member's clients can read every entry that is durable now. The caller must
    /// bound the wait.
    pub async fn catch_up_with_leader(&self) {
        let ask = |leader: KnownLeader| async move {
            if leader.node == self.node() {
                return self.read_index().await;
            }
            match self
                .peers
                .call(&leader.name, &PeerRequest::ReadIndex)
                .await?
            {
                PeerReply::ReadIndex(index) => Ok(index),
                _ => Err(unexpected_message()),
            }
        };
        let index = self
            .with_leader(|leader| async move { ask(leader).await.ok() })
            .await;
        self.wait_for_indexes(|indexes| indexes.served >= Some(index))
            .await;
    }

    pub fn no_leader_error(&self) -> Error {
        let name = self.peers.own_name();
        Error::unavailable(format_args!(
            "member {name:?} reaches no leader that has a majority"
        ))
        .with_help("`embarcadero status` shows which members are down")
    }
}
