//! Decides which calls a server answers in its current role, and handles the `handover` call.

use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{AdminCall, AdminReply, read_only_follower};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::committee::{CommitteeSharedState, MemberPhase};
use embarcadero_storage::history::committee_messages::CommitteeConfig;

use super::{AdminService, stopping_error};

/// How long a handover waits for its member to catch up.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);

impl AdminService {
    pub(super) fn answer(&self, call: AdminCall) -> Result<AdminReply> {
        match (self.writer.region.committee(), &call) {
            (_, AdminCall::Settings) => self.execute(call),
            (Some(committee), _) => self.answer_as_member(&committee, call),
            _ if !self.writer.region.policy().is_follower => self.execute(call),
            (_, AdminCall::Tokens | AdminCall::TokenHashes | AdminCall::IsPublic) => {
                self.execute(call)
            }
            // On this error the caller looks the streams up in the journal.
            (_, AdminCall::Stream { .. } | AdminCall::Streams { .. }) => Err(Error::new(
                ErrorCode::NoServer,
                "a follower has no sequencer",
            )),
            _ => Err(read_only_follower()),
        }
    }

    fn answer_as_member(
        &self,
        committee: &CommitteeSharedState,
        call: AdminCall,
    ) -> Result<AdminReply> {
        let Ok(term) = self.office().map(|office| office.term) else {
            return Ok(AdminReply::NotActive);
        };
        let is_active = || {
            committee
                .members
                .iter()
                .all(|member| member.claim() <= term)
        };
        if !is_active() {
            return Ok(AdminReply::NotActive);
        }
        let is_repeatable = call.is_idempotent();
        let is_handover = matches!(call, AdminCall::Handover { .. });
        let needs_only_sequencer = matches!(
            call,
            AdminCall::Stream { .. }
                | AdminCall::Streams { .. }
                | AdminCall::Members { .. }
                | AdminCall::SuspendedMembers
                | AdminCall::List
                | AdminCall::Holding
        );
        // Other members' journals may have made entries durable that this server has not applied.
        let durable = self.writer.region.active_slot().durable();
        let reply = (self.writer)
            .wait_until(|| {
                needs_only_sequencer || is_handover || self.writer.durable_and_applied() >= durable
            })
            .and_then(|()| self.execute(call));
        // If this member was deposed during the call, the reply may rest on stale state.
        let is_void = !(is_active() && (self.writer.is_running)() || is_handover && reply.is_ok());
        if is_void && is_repeatable {
            Ok(AdminReply::NotActive)
        } else {
            reply
        }
    }

    pub(super) fn hand_over(&self, name: &str) -> Result<AdminReply> {
        let region = &self.writer.region;
        let committee = region.committee().ok_or_else(|| {
            Error::invalid("this log has one server, and no committee")
                .with_help("set committee.members, and start each with `serve --member NAME`")
        })?;
        let charter = CommitteeConfig::of(&committee).expect("a member has read it");
        let names: Vec<_> = charter.members.iter().map(|member| &member.name).collect();
        let heir = names.iter().position(|it| *it == name).ok_or_else(|| {
            Error::invalid(format!("there is no member {name:?}; there are {names:?}"))
        })?;
        let since = Instant::now();
        let bell = committee.doorbell();
        *self.handover_target.lock() = Some(heir);
        bell.ring();
        let result = loop {
            let alarm = bell.arm();
            let active = region.active_slot().index();
            let bulletin = committee.members[heir].status();
            let why = match bulletin.phase {
                MemberPhase::Leading if active == heir => break Ok(AdminReply::Done),
                _ if !(self.writer.is_running)()
                    || ![region.member(), Some(heir)].contains(&Some(active)) =>
                {
                    break Err(stopping_error());
                }
                MemberPhase::Absent => "is down",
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
        *self.handover_target.lock() = None;
        result
    }
}
