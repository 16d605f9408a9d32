//! The coordinator of Kafka's consumer groups, with the classic protocol.
//!
//! It runs in the log's active server, so all listeners share it. It has no timers: each call first
//! applies what has become due in its group. A group's members and assignments are saved in the log
//! before any member learns its assignment, so a restart or a failover causes no rebalance. A group
//! that is too large for an entry is not saved, and rebalances.

mod group;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use embarcadero_protocol::tenant::room_in_table;
use embarcadero_protocol::{CursorOwner, KafkaGroupId, MonotonicTime};
pub use group::ConsumerGroup;
use serde::{Deserialize, Serialize};

use crate::KafkaError;
use crate::server_call::{GroupOutcome, ListedGroup};

/// The memory of all groups together. A tenant gets a quarter.
const MAX_BYTES: usize = 128 << 20;
/// How often the groups that get no calls are looked at.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// The protocol type of a group that has only offsets.
pub const CONSUMER_PROTOCOL_TYPE: &str = "consumer";
/// The state of a group without members.
pub const EMPTY_STATE: &str = "Empty";

/// How a request names a member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberName {
    pub id: String,
    /// The `group.instance.id` of a static member.
    pub instance: Option<String>,
}

/// A member's claim to be in one generation of its group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub name: MemberName,
    pub generation: i32,
}

/// A way to assign partitions, with the member's subscription for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupProtocol {
    pub name: String,
    pub metadata: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub name: MemberName,
    /// True if the client had no id, and the listener has chosen the one in `name`.
    pub is_new: bool,
    /// True if a new member must repeat the request with its id. So a client that retries leaves no
    /// second member behind.
    pub must_confirm_id: bool,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocol_type: String,
    /// In the order of the member's preference.
    pub protocols: Vec<GroupProtocol>,
}

impl JoinRequest {
    /// The bytes of the request's texts and data, and a few for each of its protocols.
    pub(crate) fn size(&self) -> usize {
        let protocols = self.protocols.iter();
        let protocols =
            protocols.map(|it| size_of::<GroupProtocol>() + it.name.len() + it.metadata.len());
        let texts = [
            &self.name.id,
            &self.client_id,
            &self.client_host,
            &self.protocol_type,
        ];
        let texts = texts
            .into_iter()
            .chain(&self.name.instance)
            .map(String::len);
        protocols.chain(texts).sum()
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JoinResult {
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    /// Every member with its subscription, if the result is for the leader.
    pub members: Vec<(MemberName, Vec<u8>)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct GroupDescription {
    pub state: String,
    pub protocol_type: String,
    pub protocol: String,
    pub members: Vec<MemberDescription>,
}

impl GroupDescription {
    /// The description of a group that the coordinator does not have.
    pub fn without_members(has_offsets: bool) -> Self {
        let (state, protocol_type) = if has_offsets {
            (EMPTY_STATE, CONSUMER_PROTOCOL_TYPE)
        } else {
            ("Dead", "")
        };
        Self {
            state: state.into(),
            protocol_type: protocol_type.into(),
            ..Self::default()
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberDescription {
    pub name: MemberName,
    pub client_id: String,
    pub client_host: String,
    pub metadata: Vec<u8>,
    pub assignment: Vec<u8>,
}

/// The groups that have members, or have had some lately.
#[derive(Default)]
pub struct Coordinator {
    groups: BTreeMap<KafkaGroupId, ConsumerGroup>,
    /// The groups whose saved states are out of date.
    unsaved: BTreeSet<KafkaGroupId>,
    bytes: usize,
    bytes_by_owner: BTreeMap<CursorOwner, usize>,
    swept_at: MonotonicTime,
}

impl Coordinator {
    /// Takes over the groups that the log has. Their members' sessions begin anew.
    pub fn restore(saved: &BTreeMap<KafkaGroupId, Vec<u8>>, now: MonotonicTime) -> Self {
        let mut coordinator = Self::default();
        for (id, state) in saved {
            match ConsumerGroup::restore(state, now) {
                Some(group) => coordinator.put(id.clone(), group),
                None => coordinator.mark_unsaved([id.clone()]),
            }
        }
        coordinator
    }

    /// Brings a group up to date, and runs `action` on it. A group that does not exist is an empty
    /// one, which is kept only if the action gives it a member.
    pub fn with_group<T>(
        &mut self,
        id: &KafkaGroupId,
        now: MonotonicTime,
        action: impl FnOnce(&mut ConsumerGroup) -> T,
    ) -> T {
        let mut group = self.take(id).unwrap_or_default();
        group.advance(now);
        let result = action(&mut group);
        if std::mem::take(&mut group.needs_saving) {
            self.unsaved.insert(id.clone());
        }
        if group.exists() {
            self.put(id.clone(), group);
        }
        result
    }

    /// Lets a member join or rejoin, within the limit on memory.
    pub fn join(
        &mut self,
        id: &KafkaGroupId,
        request: JoinRequest,
        is_tenant: bool,
        now: MonotonicTime,
    ) -> GroupOutcome {
        let room = self.room(&id.owner, is_tenant);
        self.with_group(id, now, |group| {
            if group.growth_by(&request) > room {
                return Err(KafkaError::GroupMaxSizeReached);
            }
            group.join(request, now)
        })
    }

    /// The bytes by which an owner's groups may grow.
    pub fn room(&self, owner: &CursorOwner, is_tenant: bool) -> usize {
        let own = self.bytes_by_owner.get(owner).copied().unwrap_or(0);
        room_in_table(MAX_BYTES, self.bytes, is_tenant.then_some(own))
    }

    pub fn list(&self, owner: &CursorOwner) -> Vec<ListedGroup> {
        let own = self.groups.iter().filter(|(id, _)| id.owner == *owner);
        own.map(|(id, group)| ListedGroup {
            name: id.name.clone(),
            protocol_type: group.protocol_type.clone(),
            state: group.state().into(),
        })
        .collect()
    }

    /// Applies the timeouts of the groups that get no calls, unless that has been done lately.
    pub fn sweep_if_due(&mut self, now: MonotonicTime) {
        if now.since(self.swept_at) >= SWEEP_INTERVAL {
            self.swept_at = now;
            for id in Vec::from_iter(self.groups.keys().cloned()) {
                self.with_group(&id, now, |_| {});
            }
        }
    }

    /// Returns the states that must be saved before any reply is sent. `None` is a group without
    /// assignments. If saving fails, the caller must [mark them](Self::mark_unsaved) again.
    pub fn take_unsaved(&mut self) -> Vec<(KafkaGroupId, Option<Vec<u8>>)> {
        let mut states = Vec::new();
        for id in std::mem::take(&mut self.unsaved) {
            let state = self.groups.get(&id).and_then(ConsumerGroup::save);
            states.push((id, state));
        }
        states
    }

    pub fn mark_unsaved(&mut self, ids: impl IntoIterator<Item = KafkaGroupId>) {
        self.unsaved.extend(ids);
    }

    fn take(&mut self, id: &KafkaGroupId) -> Option<ConsumerGroup> {
        let group = self.groups.remove(id)?;
        let size = group.size();
        self.bytes -= size;
        match self.bytes_by_owner.get_mut(&id.owner) {
            Some(bytes) if *bytes > size => *bytes -= size,
            _ => drop(self.bytes_by_owner.remove(&id.owner)),
        }
        Some(group)
    }

    fn put(&mut self, id: KafkaGroupId, group: ConsumerGroup) {
        let size = group.size();
        self.bytes += size;
        *self.bytes_by_owner.entry(id.owner.clone()).or_default() += size;
        self.groups.insert(id, group);
    }
}
