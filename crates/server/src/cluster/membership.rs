//! The leader's changes to who is in the cluster and who leads it.
//!
//! Every member enters as a learner, and becomes a voter once it has caught up. A member that has
//! replaced its journal enters again under a new id, which takes the place of its old one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::{Error, ErrorCode, Result};
use openraft::{ChangeMembers, LogIdOptionExt};
use tokio::time::sleep;

use super::member::{CAUGHT_UP_ENTRIES, RunningMember};
use super::messages::{MemberList, PeerDescription, PeerReply, PeerRequest, within};
use super::types::{MemberNode, Membership, NodeId};
use crate::region_lifecycle::random_id;
use crate::settings::ClusterSettings;

const RECONCILE_INTERVAL: Duration = Duration::from_millis(50);
/// How long a change of membership may take to be committed.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a handover waits for its target to become ready, and how often it asks.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(8);
const HANDOVER_POLL_INTERVAL: Duration = Duration::from_millis(10);

type MembershipChange = ChangeMembers<NodeId, MemberNode>;

fn membership_of(member: &RunningMember) -> Membership {
    member.with_metrics(|metrics| metrics.membership_config.membership().clone())
}

fn ids_named(membership: &Membership, name: &str) -> BTreeSet<NodeId> {
    let nodes = membership.nodes().filter(|(_, node)| node.name == name);
    nodes.map(|(&id, _)| id).collect()
}

/// True if the leader has replicated nearly all of its log to this id.
fn has_caught_up(member: &RunningMember, id: NodeId) -> bool {
    member.with_metrics(|metrics| {
        let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
        matched.is_some()
            && matched.next_index() + CAUGHT_UP_ENTRIES >= metrics.local_committed.next_index()
    })
}

/// While this member leads, admits the members that have a journal, and gives way if its own disk
/// hangs. Never returns.
pub async fn reconcile(member: &RunningMember) {
    loop {
        sleep(RECONCILE_INTERVAL).await;
        let may_lead = member.describe().unfit_to_lead().is_none() || successor(member).is_none();
        member
            .raft
            .runtime_config()
            .elect(may_lead && !member.is_leaving.load(Relaxed));
        if member.own_leadership().is_none() {
            continue;
        }
        // The controller hands over in all other cases, but it may be waiting for the disk too.
        if member.health.is_stalled.load(Relaxed)
            && let Some(successor) = successor(member)
        {
            let _ = member.raft.trigger().transfer_leader(successor).await;
        }
        let _lock = member.membership_lock.lock().await;
        if let Some((change, done)) = next_change(member)
            && apply(member, change).await.is_ok()
        {
            tracing::info!("{done}");
        }
    }
}

/// The next change that the membership needs, and what to log once it has been made.
fn next_change(member: &RunningMember) -> Option<(MembershipChange, String)> {
    let membership = membership_of(member);
    if let [_, .., last] = &membership.get_joint_config()[..] {
        let done = "finished an earlier change of the members".into();
        return Some((ChangeMembers::ReplaceAllVoters(last.clone()), done));
    }
    let mut voters: BTreeSet<_> = membership.voter_ids().collect();
    let mut promoted = Vec::new();
    for (_, node) in membership.nodes() {
        let description = member.peers.description(&node.name);
        let Some(PeerDescription { node: id, .. }) = description.ok().filter(|it| it.is_running)
        else {
            continue;
        };
        let listed_ids = ids_named(&membership, &node.name);
        if node.name == member.peers.own_name() || voters.contains(&id) {
            continue;
        }
        if !listed_ids.contains(&id) {
            let change = ChangeMembers::Batch(vec![
                ChangeMembers::RemoveNodes(&listed_ids - &voters),
                ChangeMembers::AddNodes(BTreeMap::from([(id, node.clone())])),
            ]);
            let name = &node.name;
            return Some((
                change,
                format!("member {name} has a new journal, and is catching up"),
            ));
        }
        if has_caught_up(member, id) {
            voters = &voters - &listed_ids;
            voters.insert(id);
            promoted.push(format!("member {} has caught up, and votes", node.name));
        }
    }
    let waits_for_all =
        member.is_forming() && promoted.len() < membership.non_write_voter_ids().count();
    if promoted.is_empty() || waits_for_all {
        return None;
    }
    Some((ChangeMembers::ReplaceAllVoters(voters), promoted.join("; ")))
}

async fn apply(member: &RunningMember, change: MembershipChange) -> Result<()> {
    let change = member.raft.change_membership(change, false);
    let outcome = tokio::time::timeout(CHANGE_TIMEOUT, change).await;
    member.controller.unpark();
    let why = match outcome {
        Ok(Ok(_)) => return Ok(()),
        Ok(Err(error)) if error.forward_to_leader().is_some() => "the leader has changed",
        Ok(Err(_)) => "an earlier change has not finished",
        Err(_) => "no majority has confirmed it",
    };
    let why = format!("the change of the members may or may not take effect, since {why}");
    Err(Error::new(ErrorCode::OutcomeUnknown, why)
        .with_help("`embarcadero status` lists the members"))
}

fn no_such_member(member: &RunningMember, name: &str) -> Error {
    let names: Vec<_> = member.peers.own_list().addresses.into_keys().collect();
    Error::invalid(format!("there is no member {name:?}; there are {names:?}"))
}

/// Adds a member as a learner, or gives a member a new address.
pub async fn add(member: &RunningMember, name: &str, address: &str) -> Result<AdminReply> {
    let _lock = member.membership_lock.lock().await;
    let membership = membership_of(member);
    let mut addresses = member
        .with_metrics(|it| MemberList::of(&it.membership_config))
        .addresses;
    if addresses.insert(name.into(), address.into()).as_deref() == Some(address) {
        return Ok(AdminReply::Done);
    }
    ClusterSettings::check_members(&addresses)?;
    member.peers.require_tls_beyond_loopback(address)?;
    // A member that is not running yet, or does not know this one yet, can still be added.
    if let Err(error) = member.peers.connect_at(name, address).await
        && error.code() == ErrorCode::Invalid
    {
        return Err(error.with_context(format_args!("cannot add {name:?} at {address}")));
    }

    let mut ids = ids_named(&membership, name);
    if ids.is_empty() {
        // The learner's true id replaces this one once it has copied the log.
        ids.insert(random_id()? as NodeId);
    }
    let node = MemberNode {
        name: name.into(),
        address: address.into(),
    };
    let nodes = ids.into_iter().map(|id| (id, node.clone())).collect();
    apply(member, ChangeMembers::SetNodes(nodes)).await?;
    tracing::info!("member {name} is at {address} from now on");
    Ok(AdminReply::Done)
}

/// Removes a member other than the leader, unless too few working members would remain.
pub async fn remove(member: &RunningMember, name: &str) -> Result<AdminReply> {
    let _lock = member.membership_lock.lock().await;
    let membership = membership_of(member);
    let ids = ids_named(&membership, name);
    if ids.is_empty() {
        return Err(no_such_member(member, name));
    }
    if ids.contains(&member.node()) {
        return Err(
            Error::invalid(format!("cannot remove {name:?}, which is the leader"))
                .with_help("hand over to another member first"),
        );
    }
    let voters: BTreeSet<_> = membership.voter_ids().collect();
    let remaining = &voters - &ids;
    let is_working = |id: &&NodeId| {
        **id == member.node() || voter_description(member, &membership, **id).is_some()
    };
    let working = remaining.iter().filter(is_working).count();
    if 2 * working <= remaining.len() {
        let why = format!(
            "cannot remove {name:?}, since only {working} of the {} remaining voters are up",
            remaining.len()
        );
        return Err(
            Error::invalid(why).with_help("start or remove the members that are down first")
        );
    }
    let change = ChangeMembers::Batch(vec![
        ChangeMembers::RemoveNodes(&ids - &voters),
        ChangeMembers::ReplaceAllVoters(remaining),
    ]);
    apply(member, change).await?;
    tracing::info!("member {name} has been removed");
    Ok(AdminReply::Done)
}

/// What the member with this id has lately said of itself, if it is running under that id.
fn voter_description(
    member: &RunningMember,
    membership: &Membership,
    id: NodeId,
) -> Option<PeerDescription> {
    let description = member
        .peers
        .description(&membership.get_node(&id)?.name)
        .ok()?;
    (description.is_running && description.node == id).then_some(description)
}

/// True if every other voter is running, and those voters are a majority without this member.
pub fn can_do_without(member: &RunningMember) -> bool {
    let membership = membership_of(member);
    let is_other = |id: &NodeId| *id != member.node();
    let has_majority = |voters: &BTreeSet<NodeId>| {
        2 * voters.iter().copied().filter(is_other).count() > voters.len()
    };
    let mut others = membership.voter_ids().filter(is_other);
    // While the members change, Raft needs a majority of the old voters and one of the new.
    membership.get_joint_config().iter().all(has_majority)
        && others.all(|id| voter_description(member, &membership, id).is_some())
}

/// The best of the other voters to lead in this member's place, if any is fit to.
pub fn successor(member: &RunningMember) -> Option<NodeId> {
    let membership = membership_of(member);
    let others = membership.voter_ids().filter(|&id| id != member.node());
    others
        .filter_map(|id| voter_description(member, &membership, id))
        .filter(|other| other.unfit_to_lead().is_none() && other.is_caught_up)
        .max_by_key(|other| (other.is_prepared, other.durable_seq))
        .map(|other| other.node)
}

/// Waits until the member `name` is ready, and has the controller hand over to it. The reply is
/// `NotActive`, so that the caller repeats the call at the next leader.
pub async fn hand_over(member: &RunningMember, name: &str) -> Result<AdminReply> {
    let started = Instant::now();
    let mut leaders = member.leader.subscribe();
    while member.own_leadership().is_some() {
        let membership = membership_of(member);
        if ids_named(&membership, name).is_empty() {
            return Err(no_such_member(member, name));
        }
        let describe = member.peers.call(name, &PeerRequest::Describe);
        let why = match within(member.peers.silence_timeout(), describe).await {
            Ok(PeerReply::Description(target)) => {
                let is_voter = membership.voter_ids().any(|id| id == target.node);
                if let Some(why) = target.unfit_to_lead() {
                    why
                } else if is_voter && target.is_prepared && has_caught_up(member, target.node) {
                    member.request(|requests| requests.hand_over_to = Some(target.node));
                    let _ = tokio::time::timeout(member.peers.silence_timeout(), leaders.changed())
                        .await;
                    break;
                } else if started.elapsed() > HANDOVER_TIMEOUT {
                    "has not caught up in time"
                } else {
                    sleep(HANDOVER_POLL_INTERVAL).await;
                    continue;
                }
            }
            _ => "is down",
        };
        return Err(
            Error::invalid(format!("cannot hand over to {name:?}, which {why}"))
                .with_help("`embarcadero status` shows the state of each member"),
        );
    }
    Ok(AdminReply::NotActive)
}
