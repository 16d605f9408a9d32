//! A consumer's requests about its place in a group: `JoinGroup`, `SyncGroup`, `Heartbeat` and
//! `LeaveGroup`. The [coordinator](crate::coordinator) decides them.

use std::time::Duration;

use embarcadero_protocol::Result;

use super::{Answer, RequestContext, WaitingKind, WaitingRequest, respond};
use crate::KafkaError;
use crate::api::{Request, RequestHeader};
use crate::coordinator::{GroupProtocol, JoinRequest, JoinResult, MemberName, Membership};
use crate::server_call::{ConsumerGroupAction, ConsumerGroupReply, GroupOutcome, split_into_calls};
use crate::wire::{Decoder, malformed};

/// The longest id of a member, an instance or a client that a group keeps.
const MAX_ID_BYTES: usize = 255;
/// The part of a client's id that goes into a new member's id.
const MAX_ID_PREFIX: usize = 128;
const MAX_PROTOCOLS: usize = 32;

/// Reads a member's id, and the instance that follows it if the version `has_instance`.
fn decode_name(body: &mut Decoder, has_instance: bool) -> Result<MemberName> {
    let id = body.string()?;
    let instance = if has_instance {
        body.nullable_string()?
    } else {
        None
    };
    if id.len().max(instance.map_or(0, str::len)) > MAX_ID_BYTES {
        return Err(malformed(format_args!(
            "the id of a member or an instance has over {MAX_ID_BYTES} bytes"
        )));
    }
    Ok(MemberName {
        id: id.into(),
        instance: instance.map(String::from),
    })
}

pub(super) fn decode_membership(body: &mut Decoder, has_instance: bool) -> Result<Membership> {
    let generation = body.i32()?;
    Ok(Membership {
        generation,
        name: decode_name(body, has_instance)?,
    })
}

fn decode_timeout(body: &mut Decoder) -> Result<Duration> {
    Ok(Duration::from_millis(body.i32()?.try_into().unwrap_or(0)))
}

fn shorten(text: &str, max_bytes: usize) -> &str {
    &text[..text.floor_char_boundary(max_bytes)]
}

pub struct PendingJoin {
    header: RequestHeader,
    group: String,
    name: MemberName,
    is_new: bool,
}

pub fn join(
    Request {
        header,
        client_id,
        mut body,
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let group = body.string()?;
    let session_timeout = decode_timeout(&mut body)?;
    let rebalance_timeout = if header.version >= 1 {
        decode_timeout(&mut body)?
    } else {
        session_timeout
    };
    let mut name = decode_name(&mut body, header.version >= 5)?;
    let protocol_type = body.string()?;
    let protocols = body.array(|body| {
        Ok(GroupProtocol {
            name: body.string()?.into(),
            metadata: body.bytes()?.into(),
        })
    })?;

    let is_new = name.id.is_empty();
    if is_new {
        let prefix = shorten(name.instance.as_deref().unwrap_or(client_id), MAX_ID_PREFIX);
        name.id = format!("{prefix}-{:032x}", context.log.random()?);
    }
    let request = JoinRequest {
        name: name.clone(),
        is_new,
        must_confirm_id: header.version >= 4,
        client_id: shorten(client_id, MAX_ID_BYTES).into(),
        client_host: context.client_host.clone(),
        session_timeout,
        rebalance_timeout,
        protocol_type: protocol_type.into(),
        protocols,
    };
    let outcome = if request.protocols.len() > MAX_PROTOCOLS {
        Err(KafkaError::MessageTooLarge)
    } else {
        context.ask_group(group, ConsumerGroupAction::Join(request))
    };
    Ok(PendingJoin {
        header,
        group: group.into(),
        name,
        is_new,
    }
    .answer(outcome))
}

impl PendingJoin {
    pub fn resume(self, context: &RequestContext) -> Answer {
        match context.ask_group(
            &self.group,
            ConsumerGroupAction::AwaitJoin(self.name.clone()),
        ) {
            Err(KafkaError::CoordinatorLoadInProgress) => {
                self.answer(Ok(ConsumerGroupReply::Waiting))
            }
            outcome => self.answer(outcome),
        }
    }

    fn answer(self, outcome: GroupOutcome) -> Answer {
        let (error, result) = match outcome {
            Ok(ConsumerGroupReply::Joined(result)) => (None, result),
            Ok(_) => return Answer::Waiting(WaitingRequest(WaitingKind::Join(self))),
            Err(error) => (
                Some(error),
                JoinResult {
                    generation: -1,
                    ..JoinResult::default()
                },
            ),
        };
        let has_id = !self.is_new || matches!(error, None | Some(KafkaError::MemberIdRequired));
        let version = self.header.version;
        respond(self.header, |out| {
            if version >= 2 {
                out.throttle_time();
            }
            out.error(error);
            out.i32(result.generation);
            out.string(&result.protocol);
            out.string(&result.leader);
            out.string(if has_id { &self.name.id } else { "" });
            out.array(&result.members, |out, (name, metadata)| {
                out.string(&name.id);
                if version >= 5 {
                    out.nullable_string(name.instance.as_deref());
                }
                out.bytes(metadata);
            });
        })
    }
}

pub struct PendingSync {
    header: RequestHeader,
    group: String,
    member: Membership,
}

pub fn sync(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let group = body.string()?.into();
    let member = decode_membership(&mut body, header.version >= 3)?;
    let assignments = body.array(|body| Ok((body.string()?.to_owned(), body.bytes()?.to_vec())))?;

    let sync = PendingSync {
        header,
        group,
        member,
    };
    let size = |(id, assignment): &(String, Vec<u8>)| id.len() + assignment.len();
    let mut chunks = split_into_calls(&assignments, size);
    let last = chunks.pop().unwrap_or_default();
    let earlier = chunks
        .into_iter()
        .try_for_each(|chunk| sync.ask(chunk, true, context).map(drop));
    let outcome = earlier.and_then(|()| sync.ask(last, false, context));
    Ok(sync.answer(outcome))
}

impl PendingSync {
    fn ask(
        &self,
        assignments: &[(String, Vec<u8>)],
        has_more: bool,
        context: &RequestContext,
    ) -> GroupOutcome {
        let action = ConsumerGroupAction::Sync {
            member: self.member.clone(),
            assignments: assignments.to_vec(),
            has_more,
        };
        context.ask_group(&self.group, action)
    }

    pub fn resume(self, context: &RequestContext) -> Answer {
        // With `has_more`, this poll cannot complete the leader's assignments.
        match self.ask(&[], true, context) {
            Err(KafkaError::CoordinatorLoadInProgress) => {
                self.answer(Ok(ConsumerGroupReply::Waiting))
            }
            outcome => self.answer(outcome),
        }
    }

    fn answer(self, outcome: GroupOutcome) -> Answer {
        let (error, assignment) = match outcome {
            Ok(ConsumerGroupReply::Assignment(assignment)) => (None, assignment),
            Ok(_) => return Answer::Waiting(WaitingRequest(WaitingKind::Sync(self))),
            // Java's consumer does not expect that code here, and fails.
            Err(KafkaError::CoordinatorLoadInProgress) => {
                (Some(KafkaError::RebalanceInProgress), Vec::new())
            }
            Err(error) => (Some(error), Vec::new()),
        };
        respond(self.header, |out| {
            if self.header.version >= 1 {
                out.throttle_time();
            }
            out.error(error);
            out.bytes(&assignment);
        })
    }
}

pub fn heartbeat(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let group = body.string()?;
    let member = decode_membership(&mut body, header.version >= 3)?;
    let error = match context.ask_group(group, ConsumerGroupAction::Heartbeat(member)) {
        Err(KafkaError::CoordinatorLoadInProgress) => Some(KafkaError::CoordinatorNotAvailable),
        outcome => outcome.err(),
    };
    Ok(respond(header, |out| {
        if header.version >= 1 {
            out.throttle_time();
        }
        out.error(error);
    }))
}

pub fn leave(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let group = body.string()?;
    let is_list = header.version >= 3;
    let names = if is_list {
        body.array(|body| decode_name(body, true))?
    } else {
        vec![decode_name(&mut body, false)?]
    };

    let mut outcomes = Vec::new();
    for name in names {
        let error = context
            .ask_group(group, ConsumerGroupAction::Leave(name.clone()))
            .err();
        outcomes.push((name, error));
    }
    let is_about_group = |error: &KafkaError| {
        !is_list
            || !matches!(
                error,
                KafkaError::UnknownMemberId | KafkaError::FencedInstanceId
            )
    };
    Ok(respond(header, |out| {
        if header.version >= 1 {
            out.throttle_time();
        }
        out.error(
            outcomes
                .iter()
                .find_map(|(_, error)| error.filter(is_about_group)),
        );
        if is_list {
            out.array(&outcomes, |out, (name, error)| {
                out.string(&name.id);
                out.nullable_string(name.instance.as_deref());
                out.error(*error);
            });
        }
    }))
}

/// Answers `ConsumerGroupHeartbeat`, as a Kafka broker does on which that protocol is turned off.
pub fn refuse_new_protocol(header: RequestHeader) -> Answer {
    const NO_ASSIGNMENT: i8 = -1;
    let why = "Embarcadero does not support group.protocol=consumer; use classic";
    respond(header, |out| {
        out.throttle_time();
        out.failure(Some(&KafkaError::UnsupportedVersion.because(why)));
        // The member's id and epoch, and the interval between heartbeats.
        out.nullable_string(None);
        out.i32(0);
        out.i32(0);
        out.i8(NO_ASSIGNMENT);
    })
}
