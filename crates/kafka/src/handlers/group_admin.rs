//! `ListGroups`, `DescribeGroups` and `DeleteGroups`.

use std::collections::HashMap;

use embarcadero_protocol::Result;

use super::{Answer, RequestContext, respond};
use crate::KafkaError;
use crate::api::Request;
use crate::coordinator::GroupDescription;
use crate::server_call::{ConsumerGroupAction, ConsumerGroupReply, ListedGroup, ServerCall};

const GROUP_TYPE: &str = "classic";

pub fn list(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let states = if header.version >= 4 {
        body.names()?
    } else {
        Vec::new()
    };
    let types = if header.version >= 5 {
        body.names()?
    } else {
        Vec::new()
    };
    // A client asks every listener, and joins the lists.
    let leader = context.listeners()?.leader;
    let mut groups = Vec::<ListedGroup>::new();
    if leader.as_ref() == Some(&context.listener.endpoint) {
        groups = context.ask(&ServerCall::ListGroups(context.caller.clone()))?;
    }
    let allows = |filter: &[&str], value: &str| {
        filter.is_empty() || filter.iter().any(|it| it.eq_ignore_ascii_case(value))
    };
    let mut allowed_states = HashMap::new();
    let has_type = allows(&types, GROUP_TYPE);
    groups.retain(|group| {
        let state = allowed_states.entry(group.state.clone());
        has_type && *state.or_insert_with(|| allows(&states, &group.state))
    });
    Ok(respond(header, |out| {
        if header.version >= 1 {
            out.throttle_time();
        }
        out.error(
            leader
                .is_none()
                .then_some(KafkaError::CoordinatorNotAvailable),
        );
        out.array(&groups, |out, group| {
            out.string(&group.name);
            out.string(&group.protocol_type);
            if header.version >= 4 {
                out.string(&group.state);
            }
            if header.version >= 5 {
                out.string(GROUP_TYPE);
            }
        });
    }))
}

pub fn describe(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let version = header.version;
    let names = body.names()?;
    if version >= 3 {
        let _wants_authorized_operations = body.bool()?;
    }
    Ok(respond(header, |out| {
        if version >= 1 {
            out.throttle_time();
        }
        out.array(&names, |out, name| {
            let (error, group) = match context.ask_group(name, ConsumerGroupAction::Describe) {
                Ok(ConsumerGroupReply::Description(group)) => (None, group),
                outcome => (outcome.err(), GroupDescription::default()),
            };
            out.error(error);
            out.string(name);
            out.string(&group.state);
            out.string(&group.protocol_type);
            out.string(&group.protocol);
            out.array(&group.members, |out, member| {
                out.string(&member.name.id);
                if version >= 4 {
                    out.nullable_string(member.name.instance.as_deref());
                }
                out.string(&member.client_id);
                out.string(&member.client_host);
                out.bytes(&member.metadata);
                out.bytes(&member.assignment);
            });
            if version >= 3 {
                out.no_authorized_operations();
            }
        });
    }))
}

pub fn delete(
    Request {
        header, mut body, ..
    }: Request,
    context: &RequestContext,
) -> Result<Answer> {
    let names = body.names()?;
    Ok(respond(header, |out| {
        out.throttle_time();
        out.array(&names, |out, name| {
            out.string(name);
            out.error(context.ask_group(name, ConsumerGroupAction::Delete).err());
        });
    }))
}
