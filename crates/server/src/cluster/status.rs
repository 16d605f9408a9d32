//! Adds the cluster's members to the status that a member reads from its region.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero_protocol::member_status::{MemberHealth, MemberState};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{ErrorCode, Result};
use embarcadero_storage::journal::CleaningStatus;

use super::member::RunningMember;
use super::messages::{MemberList, PeerDescription};
use crate::admin::ClusterView;

/// Shows a member to the code that every kind of server shares.
pub struct MemberView(pub Weak<RunningMember>);

impl ClusterView for MemberView {
    fn complete_status(&self, status: &mut Status) {
        if let Some(member) = self.0.upgrade() {
            complete_status(&member, status);
        }
    }

    fn cleaning_status(&self, name: &str) -> Option<CleaningStatus> {
        let description = description_of(&*self.0.upgrade()?, name).ok()?;
        Some(description.cleaning)
    }

    fn main_loop_steps(&self) -> u64 {
        self.0
            .upgrade()
            .map_or(0, |member| member.controller_steps.load(Relaxed))
    }
}

fn description_of(member: &RunningMember, name: &str) -> Result<PeerDescription> {
    if name == member.peers.own_name() {
        Ok(member.describe())
    } else {
        member.peers.description(name)
    }
}

/// The last entry that every member is known to have.
pub fn slowest_member(member: &RunningMember) -> Option<u64> {
    let membership = member.with_metrics(|metrics| metrics.membership_config.clone());
    let names = MemberList::of(&membership).addresses.into_keys();
    names
        .map(|name| description_of(member, &name).map_or(0, |it| it.durable_seq))
        .min()
}

fn complete_status(member: &RunningMember, status: &mut Status) {
    let (membership, term) =
        member.with_metrics(|metrics| (metrics.membership_config.clone(), metrics.current_term));
    // Until its promotion is complete, a new voter cannot stand in for another member.
    let committed = member.with_metrics(|metrics| metrics.committed_membership_config.clone());
    let is_voter = |node| {
        let mut voter_sets = committed.get_joint_config().iter();
        voter_sets.all(|voters| voters.contains(&node))
    };
    let own_name = member.peers.own_name();
    let leader = member
        .leader
        .borrow()
        .clone()
        .filter(|_| member.has_recent_contact());
    status.term = term;
    status.active = member.last_leader.lock().clone();
    status.cluster_member = Some(own_name.into());
    status.copies = membership.voter_ids().count() / 2 + 1;

    for (name, address) in MemberList::of(&membership).addresses {
        let description = description_of(member, &name);
        let state = match &description {
            Err(_) => MemberState::Down,
            Ok(it) if it.is_forming => MemberState::CatchingUp,
            Ok(_) if leader.as_ref().is_some_and(|leader| leader.name == name) => {
                MemberState::Active
            }
            Ok(it) if it.is_caught_up && is_voter(it.node) => MemberState::Standby,
            Ok(_) => MemberState::CatchingUp,
        };
        let description = description.unwrap_or_default();
        status.members.push(MemberHealth {
            name,
            address,
            state,
            synced_seq: description.durable_seq,
            disk_full: description.is_disk_full,
            disk_stalled: description.is_disk_stalled,
        });
    }

    let problem_of = |it: &MemberHealth| Some(format!("{} {}", it.name, it.journal_problem()?));
    // Without a leader, no member counts as caught up.
    let is_relevant = |it: &&MemberHealth| {
        leader.is_some() || it.state == MemberState::Down || it.disk_full || it.disk_stalled
    };
    let relevant = status.members.iter().filter(is_relevant);
    let problems: Vec<_> = relevant.filter_map(problem_of).collect();
    let working = status.members.len() - problems.len();
    let is_leader_stuck = status
        .members
        .iter()
        .any(|it| it.state == MemberState::Active && it.journal_problem().is_some());
    let refusal = status.members.iter().find_map(|it| {
        let error = member.peers.description(&it.name).err()?;
        let why = format!(
            "member {} refuses member {own_name}: {}",
            it.name,
            error.message()
        );
        (error.code() != ErrorCode::NoServer).then_some(why)
    });
    let leader_status = leader
        .as_ref()
        .and_then(|leader| description_of(member, &leader.name).ok())
        .unwrap_or_default();
    status.durable_waits = if leader.is_none() && refusal.is_some() {
        refusal
    } else if leader_status.is_forming {
        Some(format!(
            "the founding members are copying the log: {}",
            problems.join(", ")
        ))
    } else if working < status.copies || is_leader_stuck {
        Some(format!(
            "a majority that includes the leader must take entries, but {}",
            problems.join(", ")
        ))
    } else if leader.is_none() {
        Some(format!(
            "member {own_name} reaches no leader that has a majority"
        ))
    } else if leader_status.lacks_region_memory {
        Some("the leader has no memory for a region".into())
    } else {
        None
    };
}
