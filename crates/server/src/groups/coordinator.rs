//! Coordinates the groups that have workers, for one term of the sequencer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use embarcadero_io::SharedMutex;
use embarcadero_protocol::group::{GroupId, GroupProgress, WorkRequest};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result};
use embarcadero_shm::Region;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::metadata::MetadataState;

use super::active::{ActiveGroup, GroupActivity, GroupQueueBudget, WorkReplySender};
use super::queue::LeaseSlots;
use super::writer::DeadLetter;
use crate::pipeline::PipelineQueryClients;

/// The most memory of one group's queue. While records that are leased or have failed take all of
/// it, the group reads no further.
const MAX_QUEUE_BYTES: usize = 32 << 20;
/// The memory that the queues of all groups share, beyond their reserves, which add up to half as
/// much.
const SHARED_QUEUE_BYTES: usize = 256 << 20;
/// How long calls wait for a coordinator that cannot start yet.
const MAX_WAIT_FOR_START: Duration = Duration::from_secs(1);

/// The parts of a server that a coordinator uses.
pub struct CoordinatorDependencies {
    pub log: LocalLog,
    pub region: Region,
    pub metadata: SharedMutex<MetadataState>,
    pub queries: PipelineQueryClients,
}

impl CoordinatorDependencies {
    /// The last entry that is durable, and is also in this server's metadata.
    fn durable_and_applied(&self) -> u64 {
        let slot = self.region.active_slot();
        slot.durable_and_synced()
    }
}

/// What a coordinator wants appended to the log. Appending any of it twice does no harm.
#[derive(Default)]
pub struct CoordinatorAppends {
    pub progress: Vec<(GroupId, GroupProgress)>,
    pub dead_letters: Vec<DeadLetter>,
}

impl CoordinatorAppends {
    pub fn is_empty(&self) -> bool {
        self.progress.is_empty() && self.dead_letters.is_empty()
    }
}

/// Leases records to workers. Its leases end with it.
pub struct GroupCoordinator {
    /// The coordinator takes the acknowledgements up to this entry for durable, so it does nothing
    /// until they are. They include any that a lane still held from an earlier term.
    starts_after: u64,
    calls_wait_since: Option<MonotonicTime>,
    deps: CoordinatorDependencies,
    groups: BTreeMap<GroupId, ActiveGroup>,
    budget: GroupQueueBudget,
    /// Calls that wait until the metadata has every acknowledgement of the earlier terms.
    calls: VecDeque<(WorkRequest, WorkReplySender)>,
}

impl GroupCoordinator {
    pub fn new(deps: CoordinatorDependencies) -> Self {
        let mut metadata = deps.metadata.lock();
        metadata.groups.undurable = Some(VecDeque::new());
        let starts_after = metadata
            .timeline
            .last_entry()
            .max(deps.queries.inherited_through);
        drop(metadata);
        Self {
            starts_after,
            calls_wait_since: None,
            budget: GroupQueueBudget {
                slots: LeaseSlots::new(deps.queries.leases.clone()),
                spare_bytes: 0,
                reserved_bytes: 0,
                max_bytes: MAX_QUEUE_BYTES,
            },
            deps,
            groups: BTreeMap::new(),
            calls: VecDeque::new(),
        }
    }

    /// Lowers the memory of each group's queue, so that a simulation reaches the limit.
    pub fn limit_queues(&mut self, bytes: usize) {
        self.budget.max_bytes = bytes;
    }

    pub fn term(&self) -> u64 {
        self.deps.queries.term
    }

    /// The next [`step`](Self::step) looks at the call.
    pub fn add_call(&mut self, request: WorkRequest, reply_to: WorkReplySender) {
        self.calls.push_back((request, reply_to));
    }

    /// True if nothing happens until the next call.
    pub fn is_idle(&self) -> bool {
        self.groups.is_empty() && self.calls.is_empty()
    }

    /// True if a group waits for the GOI writer, whose answer wakes nobody.
    pub fn awaits_query(&self) -> bool {
        self.groups.values().any(ActiveGroup::awaits_query)
    }

    pub fn activity(&self, now: MonotonicTime) -> BTreeMap<GroupId, GroupActivity> {
        let groups = self.groups.iter();
        groups
            .map(|(&id, group)| (id, group.activity(now)))
            .collect()
    }

    /// Does a bounded piece of work for each group, and returns true if there is more to do at
    /// once. This may wait for the journal's disk, but never for a write.
    pub fn step(&mut self, now: MonotonicTime) -> bool {
        let durable = self.deps.durable_and_applied();
        if durable < self.starts_after {
            // A fetch that is served long after its worker has given up would cost its records an
            // attempt. Dropping the calls makes the workers that still wait ask again.
            if now.since(*self.calls_wait_since.get_or_insert(now)) >= MAX_WAIT_FOR_START {
                self.calls.clear();
                self.calls_wait_since = None;
            }
            return false;
        }
        self.follow_metadata(durable);
        while let Some((request, reply_to)) = self.calls.pop_front() {
            match self.activate(&request.group) {
                Ok(id) => {
                    let group = self.groups.get_mut(&id).expect("it has been activated");
                    group.take_call(request, reply_to, &mut self.budget.slots, &self.deps, now);
                }
                Err(error) => reply_to(Err(error)),
            }
        }

        let used: usize = self.groups.values().map(|group| group.queue.bytes()).sum();
        self.budget.spare_bytes = SHARED_QUEUE_BYTES.saturating_sub(used);
        self.budget.reserved_bytes = SHARED_QUEUE_BYTES / (2 * self.groups.len().max(1));
        let mut has_more = false;
        for group in self.groups.values_mut() {
            match group.step(&mut self.budget, &self.deps, now) {
                Ok(is_busy) => has_more |= is_busy,
                Err(error) => group.fail_fetches(&error),
            }
        }
        has_more
    }

    /// Drops the groups that have been deleted, and the records whose acknowledgements are durable.
    fn follow_metadata(&mut self, durable: u64) {
        let mut metadata = self.deps.metadata.lock();
        let saved = &mut metadata.groups;
        let undurable = saved.undurable.get_or_insert_default();
        let count = undurable.partition_point(|done| done.entry <= durable);
        let finished: Vec<_> = undurable.drain(..count).collect();
        let is_deleted = |id: &GroupId, _: &mut _| !saved.by_id.contains_key(id);
        let deleted: Vec<_> = self.groups.extract_if(.., is_deleted).collect();
        drop(metadata);
        for (_, group) in deleted {
            let error = unknown_group(&group.queue.definition.name);
            group.close(&error, &mut self.budget.slots);
        }
        for done in finished {
            if let Some(group) = self.groups.get_mut(&done.group) {
                group
                    .queue
                    .finish(done.stream, done.records, &mut self.budget.slots);
            }
        }
    }

    fn activate(&mut self, name: &str) -> Result<GroupId> {
        let metadata = self.deps.metadata.lock();
        let (id, saved) = metadata
            .groups
            .named(name)
            .ok_or_else(|| unknown_group(name))?;
        if !self.groups.contains_key(&id) {
            let (definition, done_through) = (saved.definition.clone(), saved.done_through_entry);
            drop(metadata);
            let group = ActiveGroup::new(id, definition, done_through, &self.deps)?;
            self.groups.insert(id, group);
        }
        Ok(id)
    }

    /// Takes what is to be appended. Call this only once the previous writes are in the metadata:
    /// it also forgets the groups that have nothing left to do, which the metadata then describes.
    pub fn take_writes(&mut self) -> CoordinatorAppends {
        self.groups.retain(|_, group| !group.is_unused());
        let mut writes = CoordinatorAppends::default();
        for (&id, group) in &mut self.groups {
            writes
                .progress
                .extend(group.take_progress().map(|progress| (id, progress)));
            writes.dead_letters.extend(group.queue.take_dead_letters());
        }
        writes
    }
}

/// The calls that still wait are dropped unanswered, which tells their callers to try again.
impl Drop for GroupCoordinator {
    fn drop(&mut self) {
        self.deps.metadata.lock().groups.undurable = None;
    }
}

pub(crate) fn unknown_group(name: &str) -> Error {
    Error::new(
        ErrorCode::UnknownGroup,
        format!("there is no group {name:?}"),
    )
    .with_help("`embarcadero group create` makes one")
}
