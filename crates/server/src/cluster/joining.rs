//! Gets a member a journal that it can take part in Raft with: it founds the cluster, or copies the
//! leader's files.
//!
//! A cluster is founded only while every configured member answers, and none of them has ever been
//! in a cluster. The settings may be stale, so the founder also waits for calls from members
//! that they do not list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_storage::journal::{Disk, PwriteBackend};
use tokio::runtime::Handle;

use super::copy::CopyReceiver;
use super::member::{JoiningMember, MemberProcess, PurgedEntry};
use super::messages::{CopyExtent, DirectoryContents, LogAndClusterIds};
use super::storage::{AppliedPoint, StoredMemberState};
use super::types::{LeaderId, LogId, MemberNode, Membership, NodeId, StoredMembership, Vote};
use crate::recovery::RecoveredJournal;
use crate::region_lifecycle::{new_log_id, random_id};
use crate::settings::ResolvedSettings;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const COPY_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Each attempt at a copy pauses the leader's retention, so a member without room tries seldom.
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// The reason for a wait is logged once it has lasted for the delay, and then at the interval.
const FIRST_REPORT_DELAY: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_secs(30);
/// How long a member whose journal can still be opened waits for a leader to copy from.
const RECOPY_TIMEOUT: Duration = Duration::from_secs(2);

const WAITS_FOR_LEADER: &str = "the other members to elect a leader, whose log this member will \
    copy; if a majority has lost its directories, see `embarcadero cluster recover`";

/// Why a member cannot take part in Raft with its directory as it is.
pub enum JoinReason {
    /// The directory has no journal.
    Empty,
    /// The directory has the journal of a lone server, whose log has this id.
    LoneJournal(u128),
    /// The journal cannot be opened.
    Unusable,
    /// The member has found damage while it ran.
    Damaged,
    /// The leader has purged entries that the journal lacks. The member keeps its id and its vote.
    BehindRetention {
        node: NodeId,
        vote: Option<Vote>,
        missing: PurgedEntry,
    },
}

/// One attempt of a member to get a usable journal.
pub struct Joiner<'a> {
    pub process: &'a MemberProcess,
    pub runtime: &'a Handle,
    pub disk: &'a Arc<dyn Disk>,
    pub settings: &'a ResolvedSettings,
}

impl Joiner<'_> {
    /// Blocks until the directory has a new journal, or `is_cancelled` returns true. If the old
    /// journal can still be opened, this also returns when there is no leader to copy from, since
    /// the others may need this member's vote, or no room for a copy, which its retention may make.
    pub fn join(
        &self,
        reason: JoinReason,
        is_cancelled: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<()> {
        let peers = &self.process.peers;
        let (node, vote, missing) = match &reason {
            JoinReason::BehindRetention {
                node,
                vote,
                missing,
            } => (*node, *vote, Some(missing)),
            _ => (random_id()? as NodeId, None, None),
        };
        let directory = match reason {
            JoinReason::Empty => DirectoryContents::Nothing,
            JoinReason::LoneJournal(_) => DirectoryContents::LoneJournal,
            _ => DirectoryContents::MemberFiles,
        };
        let log = match reason {
            JoinReason::LoneJournal(log) => Some(log),
            _ => None,
        };
        if directory != DirectoryContents::MemberFiles {
            peers.set_ids(LogAndClusterIds { log, cluster: None }, None);
        }
        *self.process.joining.lock() = JoiningMember { node, directory };

        let receiver = CopyReceiver {
            peers,
            runtime: self.runtime,
            disk: self.disk,
            node,
            vote,
            extent: match missing {
                Some(missing) => CopyExtent::Through(missing.log_id),
                None => CopyExtent::AllCommitted,
            },
        };
        let can_resume = matches!(
            reason,
            JoinReason::Damaged | JoinReason::BehindRetention { .. }
        );
        let started = Instant::now();
        let mut report_at = started + FIRST_REPORT_DELAY;
        let should_resume = || can_resume && started.elapsed() > RECOPY_TIMEOUT;
        while !is_cancelled()? && !should_resume() {
            let leader = peers.leader().map(|(name, _)| name);
            // The member that has purged the entry may have no majority without this one.
            let leader = leader
                .filter(|name| name != peers.own_name())
                .or_else(|| Some(missing?.purged_by.clone()));
            if log.is_some() {
                self.require_no_other_log(leader.is_some())?;
            }
            let waits_for = if leader.is_some() && peers.lacks_room_for_copy() {
                "room for a copy of the log".into()
            } else if let Some(leader) = leader {
                match receiver.copy_from(&leader, is_cancelled) {
                    Ok(()) => break,
                    Err(error) if error.code() == ErrorCode::DiskFull => {
                        tracing::error!(
                            help = "free some space, or stop this member and empty its directory",
                            "there is no room for a copy of the log: {}",
                            error.message()
                        );
                        peers.postpone_copy(FULL_DISK_RETRY_INTERVAL);
                        continue;
                    }
                    Err(error) => {
                        std::thread::sleep(COPY_RETRY_INTERVAL);
                        format!(
                            "a copy of the log from member {leader}: {}",
                            error.message()
                        )
                    }
                }
            } else if directory == DirectoryContents::MemberFiles {
                WAITS_FOR_LEADER.into()
            } else {
                match self.founding_members(node, directory) {
                    // The members of a running cluster call each other several times a second.
                    Ok(_) if started.elapsed() < peers.settings.election_timeout => {
                        "calls from a running cluster".into()
                    }
                    Ok(nodes) => return self.found(node, log, nodes),
                    Err(waits_for) => waits_for,
                }
            };
            if Instant::now() >= report_at {
                report_at = Instant::now() + REPORT_INTERVAL;
                tracing::warn!("waiting for {waits_for}");
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Refuses a lone server's journal unless the cluster is yet to be founded on it.
    fn require_no_other_log(&self, has_leader: bool) -> Result<()> {
        let peers = &self.process.peers;
        let help = "only one member can bring a log into a new cluster; start the others on empty \
                    directories";
        for name in peers.settings.others() {
            match peers.description(name) {
                Err(error) if error.code() == ErrorCode::Invalid => {
                    return Err(error.with_help(help));
                }
                Ok(other) if has_leader || other.directory == DirectoryContents::LoneJournal => {
                    let why = format!(
                        "member {:?} has a lone server's journal in {:?}, and member {name:?} has a \
                         journal too",
                        peers.own_name(),
                        self.disk.location()
                    );
                    return Err(Error::invalid(why).with_help(help));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns every member, if this member is to found the cluster now. Otherwise the error
    /// says what this member waits for.
    fn founding_members(
        &self,
        node: NodeId,
        directory: DirectoryContents,
    ) -> Result<BTreeMap<NodeId, MemberNode>, String> {
        let peers = &self.process.peers;
        let configured = &peers.settings.members;
        let mut nodes = BTreeMap::new();
        let mut absent = Vec::new();
        let mut journal_holder = None;
        for (name, address) in configured {
            let (node, directory) = match peers.description(name) {
                _ if name == peers.own_name() => (node, directory),
                Ok(other) if other.directory == DirectoryContents::MemberFiles => {
                    return Err(WAITS_FOR_LEADER.into());
                }
                Ok(other) if other.members.addresses != *configured => {
                    return Err(format!("member {name} to have the same cluster.members"));
                }
                Ok(other) => (other.node, other.directory),
                Err(error) => {
                    absent.push(format!("member {name} at {address} ({})", error.message()));
                    continue;
                }
            };
            if directory == DirectoryContents::LoneJournal {
                journal_holder = Some(name);
            }
            nodes.insert(
                node,
                MemberNode {
                    name: name.clone(),
                    address: address.clone(),
                },
            );
        }
        if !absent.is_empty() {
            return Err(absent.join(", and "));
        }
        if let Some(caller) = peers.recent_cluster_caller() {
            return Err(format!(
                "cluster.members to list {caller:?}, which is in a running cluster with this member"
            ));
        }
        let founder = journal_holder.or(configured.keys().next());
        match founder {
            Some(founder) if founder != peers.own_name() => {
                Err(format!("member {founder} to found the cluster"))
            }
            _ => Ok(nodes),
        }
    }

    /// Makes the directory the first of a new cluster. The other members are learners, until they
    /// have copied the journal.
    fn found(
        &self,
        node: NodeId,
        log: Option<u128>,
        nodes: BTreeMap<NodeId, MemberNode>,
    ) -> Result<()> {
        let log = match log {
            Some(log) => log,
            None => new_log_id()?,
        };
        let recovered = RecoveredJournal::load(self.disk, log, 0, self.settings, None)?;
        let backend = Box::new(PwriteBackend::default());
        let (mut journal, _) = recovered.open_for_writing(backend, self.settings, false)?;
        journal.writer.roll_if_idle()?;

        let log_id = Some(LogId::new(
            LeaderId {
                term: 0,
                node_id: 0,
            },
            0,
        ));
        let membership = Membership::new(vec![BTreeSet::from([node])], nodes);
        let applied = AppliedPoint {
            log_id,
            position: journal.writer.end(),
            membership: StoredMembership::new(log_id, membership.expect("the founder is a member")),
        };
        let first_segment = journal.catalog.journal().manifest.last_segment;
        let name = self.process.peers.own_name();
        let mut state = StoredMemberState::new(random_id()?, node, name, first_segment, applied);
        state.founded_at = Some(journal.writer.end().seq);
        state.write(&**self.disk)?;
        tracing::info!(
            "founded a cluster, after entry {}",
            journal.writer.end().seq
        );
        Ok(())
    }
}
