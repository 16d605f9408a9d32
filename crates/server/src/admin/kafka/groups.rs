//! The calls about Kafka's consumer groups: runs the coordinator, and writes its changes to the
//! log.

use std::collections::BTreeMap;

use embarcadero_kafka::KafkaError;
use embarcadero_kafka::coordinator::{
    CONSUMER_PROTOCOL_TYPE, ConsumerGroup, Coordinator, EMPTY_STATE, GroupDescription,
};
use embarcadero_kafka::server_call::{
    Caller, CommittedOffset, ConsumerGroupAction, ConsumerGroupCall, ConsumerGroupCallResult,
    ConsumerGroupReply, GroupOutcome, ListedGroup, ServerCall, decode_reply, encode_reply,
};
use embarcadero_kafka::topics::partition_of;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{KafkaGroupId, MetadataRecord, MonotonicTime, Result};

use super::offsets::{self, PendingCommits};
use crate::admin::{AdminService, ReplySender};

/// Carries out the calls, and then writes what they have changed with one wait for the disk.
pub fn answer_group_calls(
    admin: &AdminService,
    calls: Vec<ConsumerGroupCall>,
) -> Result<Vec<ConsumerGroupCallResult>> {
    // A heartbeat bypasses the queue of calls, so it must not write.
    let may_write = calls
        .iter()
        .any(|call| !matches!(call.action, ConsumerGroupAction::Heartbeat(_)));
    let mut commits = PendingCommits::default();
    let mut answers = Vec::new();
    for ConsumerGroupCall {
        caller,
        group,
        action,
    } in calls
    {
        let id = KafkaGroupId {
            owner: caller.owner(),
            name: group,
        };
        let bytes_before = commits.bytes;
        let outcome = apply_action(admin, &caller, &id, action, &mut commits)?;
        answers.push((id, outcome, commits.bytes - bytes_before));
    }
    let mut saved = BTreeMap::new();
    if may_write {
        commits.write(admin)?;
        saved = save_groups(admin)?;
    }
    let complete =
        |(id, outcome, committed): (KafkaGroupId, GroupOutcome, usize)| ConsumerGroupCallResult {
            outcome,
            written: committed + saved.remove(&id).unwrap_or(0),
        };
    Ok(answers.into_iter().map(complete).collect())
}

/// Returns the call in another form, if it commits a Kafka group's offsets.
pub fn as_commit(call: &AdminCall) -> Option<ConsumerGroupCall> {
    let AdminCall::Kafka { request, .. } = call else {
        return None;
    };
    match ServerCall::decode(request) {
        Ok(ServerCall::Group(call))
            if matches!(call.action, ConsumerGroupAction::Commit { .. }) =>
        {
            Some(call)
        }
        _ => None,
    }
}

/// Answers commits that have followed each other in the queue of calls.
pub fn serve_commits(admin: &AdminService, commits: Vec<(ConsumerGroupCall, ReplySender)>) {
    if commits.is_empty() {
        return;
    }
    let (calls, callers): (Vec<_>, Vec<_>) = commits.into_iter().unzip();
    let answers = match admin.answer(ServerCall::Commits(calls).encode()) {
        Ok(AdminReply::NotActive) => Ok(None),
        reply => reply
            .and_then(decode_reply::<Vec<ConsumerGroupCallResult>>)
            .map(Some),
    };
    for (index, reply_to) in callers.into_iter().enumerate() {
        reply_to(match &answers {
            Ok(Some(answers)) => Ok(encode_reply(&answers[index])),
            Ok(None) => Ok(AdminReply::NotActive),
            Err(error) => Err(error.clone()),
        });
    }
}

fn with_coordinator<T>(
    admin: &AdminService,
    use_it: impl FnOnce(&mut Coordinator, MonotonicTime) -> T,
) -> Result<T> {
    let pipeline = admin.pipeline()?;
    let mut current = admin.kafka.coordinator.lock();
    let (_, coordinator) = match &mut *current {
        Some(current) if current.0 == pipeline.term => current,
        outdated => {
            let writer = &admin.writer;
            writer.wait_until(|| writer.durable_and_applied() >= pipeline.inherited_through)?;
            let saved = &admin.metadata.lock().kafka_groups;
            outdated.insert((
                pipeline.term,
                Coordinator::restore(saved, admin.clock.now().monotonic),
            ))
        }
    };
    Ok(use_it(coordinator, admin.clock.now().monotonic))
}

fn with_group<T>(
    admin: &AdminService,
    id: &KafkaGroupId,
    use_it: impl FnOnce(&mut ConsumerGroup, MonotonicTime) -> T,
) -> Result<T> {
    with_coordinator(admin, |coordinator, now| {
        coordinator.with_group(id, now, |group| use_it(group, now))
    })
}

fn apply_action(
    admin: &AdminService,
    caller: &Caller,
    id: &KafkaGroupId,
    action: ConsumerGroupAction,
    commits: &mut PendingCommits,
) -> Result<GroupOutcome> {
    match action {
        ConsumerGroupAction::Join(request) => with_coordinator(admin, |coordinator, now| {
            coordinator.join(id, request, caller.is_tenant, now)
        }),
        ConsumerGroupAction::AwaitJoin(name) => {
            with_group(admin, id, |group, now| group.await_join(&name, now))
        }
        ConsumerGroupAction::Sync {
            member,
            assignments,
            has_more,
        } => with_coordinator(admin, |coordinator, now| {
            let bytes: usize = assignments
                .iter()
                .map(|(_, assignment)| assignment.len())
                .sum();
            if bytes > coordinator.room(&id.owner, caller.is_tenant) {
                return Err(KafkaError::GroupMaxSizeReached);
            }
            coordinator.with_group(id, now, |group| {
                group.sync(&member, assignments, has_more, now)
            })
        }),
        ConsumerGroupAction::Heartbeat(member) => {
            with_group(admin, id, |group, now| group.heartbeat(&member, now))
        }
        ConsumerGroupAction::Leave(name) => {
            with_group(admin, id, |group, now| group.leave(&name, now))
        }
        ConsumerGroupAction::Describe => {
            let without_members =
                || GroupDescription::without_members(!offsets::cursors_of(admin, id).is_empty());
            let description = with_group(admin, id, |group, _| group.describe())?;
            Ok(Ok(ConsumerGroupReply::Description(
                description.unwrap_or_else(without_members),
            )))
        }
        ConsumerGroupAction::Delete => match with_group(admin, id, |group, _| group.delete())? {
            Ok(has_existed) if offsets::delete(admin, id)? || has_existed => {
                Ok(Ok(ConsumerGroupReply::Done))
            }
            Ok(_) => Ok(Err(KafkaError::GroupIdNotFound)),
            Err(error) => Ok(Err(error)),
        },
        // A partition's next consumer sees these offsets, since its calls queue behind this one.
        ConsumerGroupAction::Commit { member, offsets } => {
            match with_group(admin, id, |group, now| group.check_commit(&member, now))? {
                Ok(()) => Ok(Ok(ConsumerGroupReply::Committed(
                    commits.add(admin, caller, id, offsets)?,
                ))),
                Err(error) => Ok(Err(error)),
            }
        }
        ConsumerGroupAction::DeleteOffsets(streams) => {
            delete_offsets(admin, caller, id, streams, commits)
        }
        ConsumerGroupAction::Offsets(streams) => Ok(Ok(ConsumerGroupReply::Offsets(
            offsets::list(admin, caller, id, streams)?,
        ))),
    }
}

/// Deletes the group's offsets in those of the streams that no member consumes.
fn delete_offsets(
    admin: &AdminService,
    caller: &Caller,
    id: &KafkaGroupId,
    streams: Vec<String>,
    commits: &mut PendingCommits,
) -> Result<GroupOutcome> {
    // An earlier call may have timed out with its deletion pending. Wait until that is durable.
    admin.writer.wait_until_ordered_is_applied()?;
    let subscribed = match with_group(admin, id, |group, _| group.subscribed_topics())? {
        Ok(topics) if topics.is_empty() && offsets::cursors_of(admin, id).is_empty() => {
            return Ok(Err(KafkaError::GroupIdNotFound));
        }
        Ok(topics) => topics,
        Err(error) => return Ok(Err(error)),
    };
    let is_consumed =
        |stream: &str| partition_of(stream).is_some_and(|(topic, _)| subscribed.contains(topic));
    let deletion = |stream: &String| CommittedOffset {
        stream: stream.clone(),
        offset: -1,
        metadata: Vec::new(),
    };
    let deletions = streams.iter().filter(|it| !is_consumed(it)).map(deletion);
    let mut errors = commits
        .add(admin, caller, id, deletions.collect())?
        .into_iter();
    let error_of = |stream: &String| {
        if is_consumed(stream) {
            Some(KafkaError::GroupSubscribedToTopic)
        } else {
            errors.next().flatten()
        }
    };
    Ok(Ok(ConsumerGroupReply::Committed(
        streams.iter().map(error_of).collect(),
    )))
}

/// Writes the groups whose members or assignments have changed to the log, and returns their sizes.
fn save_groups(admin: &AdminService) -> Result<BTreeMap<KafkaGroupId, usize>> {
    let unsaved = with_coordinator(admin, |coordinator, now| {
        coordinator.sweep_if_due(now);
        coordinator.take_unsaved()
    })?;
    // A group that is too large for one entry rebalances after a failover.
    let max_bytes = admin.writer.max_payload() / 2;
    let mut sizes = BTreeMap::new();
    let mut records = Vec::new();
    for (id, state) in unsaved {
        let state = state.filter(|state| state.len() <= max_bytes);
        sizes.insert(
            id.clone(),
            id.name.len() + state.as_ref().map_or(0, Vec::len),
        );
        records.push(MetadataRecord::SetKafkaGroup(id, state));
    }
    if !records.is_empty()
        && let Err(error) = admin.write_metadata_records(records)
    {
        with_coordinator(admin, |coordinator, _| {
            coordinator.mark_unsaved(sizes.into_keys())
        })?;
        return Err(error);
    }
    Ok(sizes)
}

pub fn list_groups(admin: &AdminService, caller: &Caller) -> Result<Vec<ListedGroup>> {
    let mut groups = with_coordinator(admin, |coordinator, now| {
        coordinator.sweep_if_due(now);
        coordinator.list(&caller.owner())
    })?;
    for name in offsets::group_names(admin, caller)? {
        groups.push(ListedGroup {
            name,
            protocol_type: CONSUMER_PROTOCOL_TYPE.into(),
            state: EMPTY_STATE.into(),
        });
    }
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    groups.dedup_by(|a, b| a.name == b.name);
    Ok(groups)
}
