//! Decides which calls a server answers in its current role, and handles the `handover` call.

use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{Call, Reply, only_a_copy};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::committee::{Committee, Role};
use embarcadero_storage::history::notes::Charter;

use super::{Admin, stopping};

/// How long a handover waits for its member to catch up.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

impl Admin {
    pub(super) fn answer(&self, call: Call) -> Result<Reply> {
        match (self.clerk.region.committee(), &call) {
            (_, Call::Settings) => self.carry_out(call),
            (Some(committee), _) => self.answer_as_member(&committee, call),
            _ if !self.clerk.region.policy().is_copy => self.carry_out(call),
            (_, Call::Tokens | Call::TokenHashes | Call::IsPublic) => self.carry_out(call),
            // On this error the caller looks the streams up in the journal.
            (_, Call::Stream { .. } | Call::Streams { .. }) => Err(Error::new(
                ErrorCode::NoServer,
                "a follower has no sequencer",
            )),
            _ => Err(only_a_copy()),
        }
    }

    fn answer_as_member(&self, committee: &Committee, call: Call) -> Result<Reply> {
        let Ok(term) = self.office().map(|office| office.term) else {
            return Ok(Reply::NotActive);
        };
        let is_active = || {
            committee
                .members
                .iter()
                .all(|member| member.claim() <= term)
        };
        if !is_active() {
            return Ok(Reply::NotActive);
        }
        let (is_repeatable, is_handover) =
            (call.is_repeatable(), matches!(call, Call::Handover { .. }));
        let needs_only_sequencer = matches!(
            call,
            Call::Stream { .. }
                | Call::Streams { .. }
                | Call::Members { .. }
                | Call::SuspendedMembers
                | Call::List
                | Call::Holding
        );
        // Other members' journals may have made entries durable that this server has not applied.
        let durable = self.clerk.region.seat().durable();
        let reply = (self.clerk)
            .wait_until(|| needs_only_sequencer || is_handover || self.clerk.durable() >= durable)
            .and_then(|()| self.carry_out(call));
        // If this member was deposed during the call, the reply may rest on stale state.
        let is_void = !(is_active() && (self.clerk.is_running)() || is_handover && reply.is_ok());
        if is_void && is_repeatable {
            Ok(Reply::NotActive)
        } else {
            reply
        }
    }

    pub(super) fn hand_over(&self, name: &str) -> Result<Reply> {
        let region = &self.clerk.region;
        let committee = region.committee().ok_or_else(|| {
            Error::invalid("this log has one server, and no committee")
                .with_help("set committee.members, and start each with `serve --member NAME`")
        })?;
        let charter = Charter::of(&committee).expect("a member has read it");
        let names: Vec<_> = charter.members.iter().map(|(name, _)| name).collect();
        let heir = names.iter().position(|it| *it == name).ok_or_else(|| {
            Error::invalid(format!("there is no member {name:?}; there are {names:?}"))
        })?;
        let (since, bell) = (Instant::now(), committee.bell());
        *self.heir.lock() = Some(heir);
        bell.ring();
        let result = loop {
            let (alarm, active) = (bell.arm(), region.seat().index());
            let bulletin = committee.members[heir].bulletin();
            let why = match bulletin.role {
                Role::Leading if active == heir => break Ok(Reply::Done),
                _ if !(self.clerk.is_running)()
                    || ![region.member(), Some(heir)].contains(&Some(active)) =>
                {
                    break Err(stopping());
                }
                Role::Absent => "is down",
                // A member that has just started gets a moment to be seen as up.
                _ if !committee.is_up(heir) && since.elapsed() > HANDOVER_TIMEOUT / 50 => "is down",
                _ if bulletin.is_leaving => "is stopping",
                _ if bulletin.is_full => "has a full disk",
                _ if bulletin.is_stalled => "has a disk that does not respond",
                _ if since.elapsed() > HANDOVER_TIMEOUT => "has not caught up in time",
                _ => {
                    alarm.wait(Duration::from_millis(10));
                    continue;
                }
            };
            break Err(
                Error::invalid(format!("cannot hand over to {name:?}, which {why}"))
                    .with_help("`embarcadero status` shows how the members are"),
            );
        };
        *self.heir.lock() = None;
        result
    }
}
