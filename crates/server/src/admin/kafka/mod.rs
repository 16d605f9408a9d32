//! The calls of Kafka listeners. The active server has the list of the listeners and the groups'
//! coordinator, so that all listeners give the same answers.

mod offsets;

use embarcadero_io::SharedMutex;
use embarcadero_kafka::KafkaError;
use embarcadero_kafka::coordinator::{
    CONSUMER_PROTOCOL_TYPE, ConsumerGroup, Coordinator, GroupDescription,
};
use embarcadero_kafka::listeners::ListenerRegistry;
use embarcadero_kafka::server_call::{
    Caller, GroupAction, GroupOutcome, GroupReply, ListedGroup, ServerCall, encode_reply,
};
use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::group::Base64Bytes;
use embarcadero_protocol::{KafkaGroupId, MetadataRecord, MonotonicTime, Result};
use embarcadero_storage::local_log::read_status;

use super::{AdminService, streams};

/// What a server keeps in memory for the Kafka listeners.
#[derive(Default)]
pub struct KafkaState {
    listeners: SharedMutex<ListenerRegistry>,
    /// The coordinator, with the term in which it has been restored from the log.
    coordinator: SharedMutex<Option<(u64, Coordinator)>>,
}

pub(super) fn answer(admin: &AdminService, request: &Base64Bytes) -> Result<AdminReply> {
    Ok(match ServerCall::decode(request)? {
        ServerCall::Announce(listener) => {
            let region = &admin.writer.region;
            let mut status = read_status(region);
            if let Some(cluster) = &admin.cluster {
                cluster.complete_status(&mut status);
            }
            let copies = status.members.len().max(1);
            let now = admin.clock.now().monotonic;
            encode_reply(&admin.kafka.listeners.lock().announce(
                &listener,
                region.identity(),
                copies,
                now,
            ))
        }
        ServerCall::FindStreams { names, actor } => {
            AdminReply::Streams(streams::find_many(admin, names, actor)?)
        }
        ServerCall::ListGroups(caller) => encode_reply(&list_groups(admin, &caller)?),
        ServerCall::Group {
            caller,
            group,
            action,
        } => {
            let id = KafkaGroupId {
                owner: caller.owner(),
                name: group,
            };
            // A heartbeat bypasses the queue of calls, so it must not write.
            let may_write = !matches!(action, GroupAction::Heartbeat(_));
            let outcome = act(admin, &caller, &id, action)?;
            if may_write {
                save_groups(admin)?;
            }
            encode_reply(&outcome)
        }
    })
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

fn act(
    admin: &AdminService,
    caller: &Caller,
    id: &KafkaGroupId,
    action: GroupAction,
) -> Result<GroupOutcome> {
    match action {
        GroupAction::Join(request) => with_coordinator(admin, |coordinator, now| {
            coordinator.join(id, request, caller.is_tenant, now)
        }),
        GroupAction::AwaitJoin(name) => {
            with_group(admin, id, |group, now| group.await_join(&name, now))
        }
        GroupAction::Sync {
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
        GroupAction::Heartbeat(member) => {
            with_group(admin, id, |group, now| group.heartbeat(&member, now))
        }
        GroupAction::Leave(name) => with_group(admin, id, |group, now| group.leave(&name, now)),
        GroupAction::Describe => {
            let without_members =
                || GroupDescription::without_members(!offsets::cursors_of(admin, id).is_empty());
            let description = with_group(admin, id, |group, _| group.describe())?;
            Ok(Ok(GroupReply::Description(
                description.unwrap_or_else(without_members),
            )))
        }
        GroupAction::Delete => match with_group(admin, id, |group, _| group.delete())? {
            Ok(has_existed) if offsets::delete(admin, id)? || has_existed => {
                Ok(Ok(GroupReply::Done))
            }
            Ok(_) => Ok(Err(KafkaError::GroupIdNotFound)),
            Err(error) => Ok(Err(error)),
        },
        // A partition's next consumer sees these offsets, since its calls queue behind this one.
        GroupAction::Commit { member, offsets } => {
            match with_group(admin, id, |group, now| group.check_commit(&member, now))? {
                Ok(()) => Ok(Ok(GroupReply::Committed(offsets::commit(
                    admin, caller, id, offsets,
                )?))),
                Err(error) => Ok(Err(error)),
            }
        }
        GroupAction::Offsets(streams) => Ok(Ok(GroupReply::Offsets(offsets::list(
            admin, caller, id, streams,
        )?))),
    }
}

/// Writes the groups whose members or assignments have changed to the log.
fn save_groups(admin: &AdminService) -> Result<()> {
    let unsaved = with_coordinator(admin, Coordinator::take_unsaved)?;
    // A group that is too large for one entry rebalances after a failover.
    let max_bytes = admin.writer.max_payload() / 2;
    let mut ids = Vec::new();
    let mut records = Vec::new();
    for (id, state) in unsaved {
        let state = state.filter(|state| state.len() <= max_bytes);
        ids.push(id.clone());
        records.push(MetadataRecord::SetKafkaGroup(id, state));
    }
    if !records.is_empty()
        && let Err(error) = admin.write_metadata_records(records)
    {
        with_coordinator(admin, |coordinator, _| coordinator.mark_unsaved(ids))?;
        return Err(error);
    }
    Ok(())
}

fn list_groups(admin: &AdminService, caller: &Caller) -> Result<Vec<ListedGroup>> {
    let mut groups = with_coordinator(admin, |coordinator, _| coordinator.list(&caller.owner()))?;
    for name in offsets::group_names(admin, caller)? {
        groups.push(ListedGroup {
            name,
            protocol_type: CONSUMER_PROTOCOL_TYPE.into(),
        });
    }
    groups.sort_by(|a, b| a.name.cmp(&b.name));
    groups.dedup_by(|a, b| a.name == b.name);
    Ok(groups)
}
