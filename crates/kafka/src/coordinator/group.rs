//! One consumer group.
//!
//! ```text
//! Empty ──join──► Joining ──all have joined──► Assigning ──the leader syncs──► Stable
//!                    ▲                             │                             │
//!                    └──── a member joins, changes, leaves or falls silent ◄─────┘
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use embarcadero_protocol::MonotonicTime;
use serde::{Deserialize, Serialize};

use super::{
    CONSUMER_PROTOCOL_TYPE, EMPTY_STATE, GroupDescription, JoinRequest, JoinResult,
    MemberDescription, MemberName, Membership,
};
use crate::KafkaError;
use crate::server_call::{ConsumerGroupReply, GroupOutcome};
use crate::wire::Decoder;

const SESSION_TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(30 * 60);
/// An empty group waits this long after each new member, so that consumers which start together
/// need one rebalance.
pub(super) const INITIAL_DELAY: Duration = Duration::from_millis(500);
/// How long a group without members is still listed, if it has no offsets.
const EMPTY_LIFETIME: Duration = Duration::from_secs(10 * 60);
const MAX_MEMBERS: usize = 2000;
/// More than the memory of a group or a member, apart from its texts and data.
const FIXED_BYTES: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// The group has never had a member, or has been forgotten.
    #[default]
    Absent,
    Empty {
        since: MonotonicTime,
    },
    Joining {
        since: MonotonicTime,
        not_before: MonotonicTime,
    },
    Assigning {
        since: MonotonicTime,
    },
    Stable,
}

#[derive(Serialize, Deserialize)]
struct Member {
    /// The member's last request to join.
    request: JoinRequest,
    assignment: Vec<u8>,
    #[serde(skip)]
    seen_at: MonotonicTime,
    /// True if the member has joined during the current `Joining`.
    #[serde(skip)]
    has_joined: bool,
    /// True if the member has not asked to join since the group was restored from the log.
    #[serde(skip)]
    is_restored: bool,
}

impl Member {
    fn metadata(&self, protocol: &str) -> Option<&[u8]> {
        let mut protocols = self.request.protocols.iter();
        protocols
            .find(|it| it.name == protocol)
            .map(|it| &*it.metadata)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct ConsumerGroup {
    generation: i32,
    pub(super) protocol_type: String,
    protocol: String,
    leader: String,
    /// By their ids.
    members: BTreeMap<String, Member>,
    #[serde(skip)]
    phase: Phase,
    /// True once the leader has given the assignments of `generation`.
    #[serde(skip)]
    is_assigned: bool,
    /// The ids that clients have been told to join with, and when each expires.
    #[serde(skip)]
    offered_ids: BTreeMap<String, MonotonicTime>,
    #[serde(skip)]
    pub(super) needs_saving: bool,
}

/// The members' requests.
impl ConsumerGroup {
    pub(super) fn join(&mut self, request: JoinRequest, now: MonotonicTime) -> GroupOutcome {
        if !SESSION_TIMEOUTS.contains(&request.session_timeout) {
            return Err(KafkaError::InvalidSessionTimeout);
        }
        let replaced = self.replaced_by(&request);
        let name = request.name.clone();
        if !self.is_compatible(&request, replaced.as_ref().unwrap_or(&name.id)) {
            return Err(KafkaError::InconsistentGroupProtocol);
        }
        if let Some(old_id) = replaced {
            if let Some(result) = self.replace_static_member(&old_id, request, now) {
                return Ok(ConsumerGroupReply::Joined(result));
            }
        } else if self.members.contains_key(&name.id) {
            self.rejoin(request, now)?;
        } else if request.is_new || self.offered_ids.remove(&name.id).is_some() {
            self.add_member(request, now)?;
        }
        let member = self.touch_member(&name, now)?;
        member.has_joined = true;
        member.is_restored = false;
        self.await_join(&name, now)
    }

    /// The id of the static member that has been restarted, if the request is from one.
    fn replaced_by(&self, request: &JoinRequest) -> Option<String> {
        let instance = request.name.instance.as_ref().filter(|_| request.is_new)?;
        self.id_of_instance(instance).cloned()
    }

    fn id_of_instance(&self, instance: &String) -> Option<&String> {
        let mut names = self.members.values().map(|member| &member.request.name);
        names
            .find(|name| name.instance.as_ref() == Some(instance))
            .map(|name| &name.id)
    }

    /// True if the request shares a protocol with all members other than `own_id`.
    fn is_compatible(&self, request: &JoinRequest, own_id: &str) -> bool {
        let others = || {
            self.members
                .iter()
                .filter(|(id, _)| *id != own_id)
                .map(|(_, member)| member)
        };
        let has_same_type =
            others().next().is_none() || request.protocol_type == self.protocol_type;
        let mut protocols = request.protocols.iter();
        has_same_type
            && !request.protocol_type.is_empty()
            && protocols.any(|it| others().all(|member| member.metadata(&it.name).is_some()))
    }

    fn add_member(&mut self, request: JoinRequest, now: MonotonicTime) -> Result<(), KafkaError> {
        if self.members.len() + self.offered_ids.len() >= MAX_MEMBERS {
            return Err(KafkaError::GroupMaxSizeReached);
        }
        if request.is_new && request.must_confirm_id && request.name.instance.is_none() {
            self.offered_ids
                .insert(request.name.id, now + request.session_timeout);
            return Err(KafkaError::MemberIdRequired);
        }
        if request
            .name
            .instance
            .as_ref()
            .is_some_and(|it| self.id_of_instance(it).is_some())
        {
            return Err(KafkaError::FencedInstanceId);
        }
        self.phase = match self.phase {
            Phase::Absent | Phase::Empty { .. } => Phase::Joining {
                since: now,
                not_before: now + INITIAL_DELAY,
            },
            Phase::Joining { since, not_before } if now < not_before => Phase::Joining {
                since,
                not_before: now + INITIAL_DELAY,
            },
            phase => phase,
        };
        self.begin_rebalance(now);
        self.insert_member(request, Vec::new(), now);
        Ok(())
    }

    fn insert_member(&mut self, request: JoinRequest, assignment: Vec<u8>, now: MonotonicTime) {
        self.protocol_type.clone_from(&request.protocol_type);
        let member = Member {
            request,
            assignment,
            seen_at: now,
            has_joined: false,
            is_restored: false,
        };
        self.members.insert(member.request.name.id.clone(), member);
    }

    fn rejoin(&mut self, request: JoinRequest, now: MonotonicTime) -> Result<(), KafkaError> {
        // A leader rejoins a stable group when it has seen the topics change.
        let is_stable_leader = self.phase == Phase::Stable && self.leader == request.name.id;
        let member = self.touch_member(&request.name, now)?;
        let has_changed = member.request.protocols != request.protocols;
        member.request = request;
        if has_changed || is_stable_leader {
            self.begin_rebalance(now);
        }
        Ok(())
    }

    /// Gives a static member's place to its new process. Returns the result unless the group must
    /// rebalance.
    fn replace_static_member(
        &mut self,
        old_id: &str,
        request: JoinRequest,
        now: MonotonicTime,
    ) -> Option<JoinResult> {
        let old = self.members.remove(old_id)?;
        let old_leader = self.leader.clone();
        if self.leader == old_id {
            self.leader.clone_from(&request.name.id);
        }
        self.insert_member(request, old.assignment, now);
        if self.phase != Phase::Stable || self.choose_protocol() != self.protocol {
            self.begin_rebalance(now);
            return None;
        }
        self.needs_saving = true;
        // If the new process were told that it leads, it would compute assignments in vain.
        Some(JoinResult {
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: old_leader,
            members: Vec::new(),
        })
    }

    /// Returns the result of the rebalance that the member has joined, once that is complete. The
    /// next rebalance may have begun since, and the member must then join that one itself.
    pub fn await_join(&mut self, name: &MemberName, now: MonotonicTime) -> GroupOutcome {
        let is_assigned = self.is_assigned;
        let member = self.touch_member(name, now)?;
        if member.is_restored {
            // The request has been lost with the previous coordinator.
            return Err(KafkaError::RebalanceInProgress);
        }
        // A generation in which nothing has been assigned can be missed.
        member.has_joined |= !is_assigned;
        let has_joined = member.has_joined;
        self.try_finish_joining(now);
        if has_joined && matches!(self.phase, Phase::Joining { .. }) {
            return Ok(ConsumerGroupReply::Waiting);
        }
        let mut members = Vec::new();
        if name.id == self.leader {
            for member in self.members.values() {
                let metadata = member.metadata(&self.protocol).unwrap_or_default();
                members.push((member.request.name.clone(), metadata.to_vec()));
            }
        }
        Ok(ConsumerGroupReply::Joined(JoinResult {
            generation: self.generation,
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members,
        }))
    }

    /// Takes the leader's assignments, and gives a member its own. A member gets its assignment
    /// even if the next rebalance has begun, so that the result does not depend on who asks first.
    pub fn sync(
        &mut self,
        membership: &Membership,
        assignments: Vec<(String, Vec<u8>)>,
        has_more: bool,
        now: MonotonicTime,
    ) -> GroupOutcome {
        self.check_membership(membership, now)?;
        let id = &membership.name.id;
        if matches!(self.phase, Phase::Assigning { .. }) && *id == self.leader {
            for (id, assignment) in assignments {
                if let Some(member) = self.members.get_mut(&id) {
                    member.assignment = assignment;
                }
            }
            if !has_more {
                self.phase = Phase::Stable;
                self.is_assigned = true;
                self.needs_saving = true;
            }
        }
        match self.phase {
            _ if self.is_assigned => Ok(ConsumerGroupReply::Assignment(
                self.members[id].assignment.clone(),
            )),
            Phase::Assigning { .. } => Ok(ConsumerGroupReply::Waiting),
            _ => Err(KafkaError::RebalanceInProgress),
        }
    }

    pub fn heartbeat(&mut self, membership: &Membership, now: MonotonicTime) -> GroupOutcome {
        self.check_membership(membership, now)?;
        match self.phase {
            Phase::Joining { .. } => Err(KafkaError::RebalanceInProgress),
            _ => Ok(ConsumerGroupReply::Done),
        }
    }

    /// An operator removes a static member by its instance alone.
    pub fn leave(&mut self, name: &MemberName, now: MonotonicTime) -> GroupOutcome {
        let mut name = name.clone();
        if name.id.is_empty()
            && let Some(id) = name
                .instance
                .as_ref()
                .and_then(|it| self.id_of_instance(it))
        {
            name.id.clone_from(id);
        }
        if self.offered_ids.remove(&name.id).is_none() {
            self.touch_member(&name, now)?;
            self.members.remove(&name.id);
            self.begin_rebalance(now);
            self.try_finish_joining(now);
        }
        Ok(ConsumerGroupReply::Done)
    }

    /// Fails unless the client may commit offsets. One that is no member may, while nobody is.
    pub fn check_commit(
        &mut self,
        membership: &Membership,
        now: MonotonicTime,
    ) -> Result<(), KafkaError> {
        if membership.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.check_membership(membership, now)?;
        match self.phase {
            Phase::Assigning { .. } => Err(KafkaError::RebalanceInProgress),
            _ => Ok(()),
        }
    }

    /// The topics that the members consume. Fails if a member's subscription is not a consumer's.
    pub fn subscribed_topics(&self) -> Result<BTreeSet<String>, KafkaError> {
        let mut topics = BTreeSet::new();
        for protocol in self.members.values().flat_map(|it| &it.request.protocols) {
            let mut subscription = Decoder::new(&protocol.metadata);
            let names = subscription.i16().and_then(|_version| subscription.names());
            match names {
                Ok(names) if self.protocol_type == CONSUMER_PROTOCOL_TYPE => {
                    topics.extend(names.into_iter().map(String::from));
                }
                _ => return Err(KafkaError::NonEmptyGroup),
            }
        }
        Ok(topics)
    }

    /// Forgets a group that has no members. Returns true if the group existed.
    pub fn delete(&mut self) -> Result<bool, KafkaError> {
        if !self.members.is_empty() {
            return Err(KafkaError::NonEmptyGroup);
        }
        self.offered_ids.clear();
        Ok(std::mem::take(&mut self.phase) != Phase::Absent)
    }

    /// Kafka's name for the group's phase.
    pub(super) fn state(&self) -> &'static str {
        match self.phase {
            Phase::Absent | Phase::Empty { .. } => EMPTY_STATE,
            Phase::Joining { .. } => "PreparingRebalance",
            Phase::Assigning { .. } => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn describe(&self) -> Option<GroupDescription> {
        if self.phase == Phase::Absent {
            return None;
        }
        // As in Kafka, only a stable group shows its protocol, subscriptions and assignments.
        let is_stable = self.phase == Phase::Stable;
        let if_stable = |bytes: &[u8]| {
            if is_stable {
                bytes.to_vec()
            } else {
                Vec::new()
            }
        };
        let members = self.members.values().map(|member| MemberDescription {
            name: member.request.name.clone(),
            client_id: member.request.client_id.clone(),
            client_host: member.request.client_host.clone(),
            metadata: if_stable(member.metadata(&self.protocol).unwrap_or_default()),
            assignment: if_stable(&member.assignment),
        });
        Some(GroupDescription {
            state: self.state().into(),
            protocol_type: self.protocol_type.clone(),
            protocol: if is_stable {
                self.protocol.clone()
            } else {
                String::new()
            },
            members: members.collect(),
        })
    }

    /// Finds a member, and notes that it is alive.
    fn touch_member(
        &mut self,
        name: &MemberName,
        now: MonotonicTime,
    ) -> Result<&mut Member, KafkaError> {
        let holder = name
            .instance
            .as_ref()
            .and_then(|it| self.id_of_instance(it));
        if holder.is_some_and(|id| *id != name.id) {
            return Err(KafkaError::FencedInstanceId);
        }
        let member = self
            .members
            .get_mut(&name.id)
            .ok_or(KafkaError::UnknownMemberId)?;
        member.seen_at = now;
        Ok(member)
    }

    fn check_membership(
        &mut self,
        membership: &Membership,
        now: MonotonicTime,
    ) -> Result<(), KafkaError> {
        self.touch_member(&membership.name, now)?;
        if membership.generation != self.generation {
            return Err(KafkaError::IllegalGeneration);
        }
        Ok(())
    }
}

/// Rebalancing, and the timeouts.
impl ConsumerGroup {
    pub(super) fn advance(&mut self, now: MonotonicTime) {
        self.offered_ids.retain(|_, expires_at| now < *expires_at);
        let count = self.members.len();
        self.members
            .retain(|_, member| now.since(member.seen_at) < member.request.session_timeout);
        match self.phase {
            Phase::Assigning { since } if now.since(since) >= self.rebalance_timeout() => {
                self.members.remove(&self.leader);
            }
            Phase::Empty { since } if now.since(since) >= EMPTY_LIFETIME => {
                self.phase = Phase::Absent
            }
            _ => {}
        }
        if self.members.len() < count {
            self.begin_rebalance(now);
        }
        self.try_finish_joining(now);
    }

    /// The longest of the members' timeouts, and at least the time in which a listener asks again.
    fn rebalance_timeout(&self) -> Duration {
        let timeouts = self
            .members
            .values()
            .map(|member| member.request.rebalance_timeout);
        timeouts.fold(*SESSION_TIMEOUTS.start(), Duration::max)
    }

    fn begin_rebalance(&mut self, now: MonotonicTime) {
        if !matches!(self.phase, Phase::Joining { .. }) {
            self.phase = Phase::Joining {
                since: now,
                not_before: now,
            };
            for member in self.members.values_mut() {
                member.has_joined = false;
            }
        }
    }

    fn try_finish_joining(&mut self, now: MonotonicTime) {
        let Phase::Joining { since, not_before } = self.phase else {
            return;
        };
        if now.since(since) >= self.rebalance_timeout() {
            // A static member keeps its place until its session ends.
            self.members
                .retain(|_, it| it.has_joined || it.request.name.instance.is_some());
        } else if self
            .members
            .values()
            .any(|it| !it.has_joined || now < not_before)
        {
            return;
        }
        if self.members.is_empty() {
            self.phase = Phase::Empty { since: now };
            self.is_assigned = false;
            self.needs_saving = true;
            return;
        }
        if !self
            .members
            .get(&self.leader)
            .is_some_and(|it| it.has_joined)
        {
            let Some((id, _)) = self.members.iter().find(|(_, it)| it.has_joined) else {
                return;
            };
            self.leader = id.clone();
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.choose_protocol();
        self.phase = Phase::Assigning { since: now };
        self.is_assigned = false;
        for member in self.members.values_mut() {
            member.assignment = Vec::new();
        }
    }

    /// Each member votes for the first of its protocols that all members have.
    fn choose_protocol(&self) -> String {
        let mut is_shared = BTreeMap::new();
        let mut votes = BTreeMap::<&str, usize>::new();
        for member in self.members.values() {
            let mut names = member.request.protocols.iter().map(|it| it.name.as_str());
            let favourite = names.find(|&name| {
                let check = || self.members.values().all(|it| it.metadata(name).is_some());
                *is_shared.entry(name).or_insert_with(check)
            });
            *votes.entry(favourite.unwrap_or_default()).or_default() += 1;
        }
        let winner = votes.into_iter().max_by_key(|&(_, count)| count);
        winner.map(|(name, _)| name.into()).unwrap_or_default()
    }
}

/// What the coordinator needs to store the group.
impl ConsumerGroup {
    pub(super) fn exists(&self) -> bool {
        self.phase != Phase::Absent || !self.offered_ids.is_empty()
    }

    pub(super) fn size(&self) -> usize {
        let members = self
            .members
            .values()
            .map(|it| it.request.size() + it.assignment.len());
        (1 + self.members.len() + self.offered_ids.len()) * FIXED_BYTES + members.sum::<usize>()
    }

    /// The most by which [`size`](Self::size) grows if the request succeeds.
    pub(super) fn growth_by(&self, request: &JoinRequest) -> usize {
        match self.members.get(&request.name.id) {
            Some(member) => request.size().saturating_sub(member.request.size()),
            None => request.size() + 2 * FIXED_BYTES,
        }
    }

    /// Only a stable group is worth saving. Without a saved state, the members join again.
    pub(super) fn save(&self) -> Option<Vec<u8>> {
        let encode = || postcard::to_allocvec(self).expect("a vector takes any value");
        (self.phase == Phase::Stable).then(encode)
    }

    pub(super) fn restore(state: &[u8], now: MonotonicTime) -> Option<Self> {
        let mut group: Self = postcard::from_bytes(state).ok()?;
        group.phase = Phase::Stable;
        group.is_assigned = true;
        for member in group.members.values_mut() {
            member.seen_at = now;
            member.is_restored = true;
        }
        Some(group)
    }
}
