//! The `handover` call, which makes another member of a committee the active one.

use std::time::{Duration, Instant};

use embarcadero_protocol::admin::AdminReply;
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::committee::{CommitteeSharedState, MemberReadinessPhase};
use embarcadero_storage::history::committee_messages::CommitteeConfig;

use super::{AdminService, stopping_error};

/// How long a handover waits for its target to catch up.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a target that has just started may take to be seen as up.
const START_GRACE: Duration = Duration::from_millis(200);

/// Asks this member's controller to hand over to the member `name`, and waits for the outcome.
pub(super) fn hand_over(admin: &AdminService, name: &str) -> Result<AdminReply> {
    let committee = admin.writer.region.committee().ok_or_else(|| {
        Error::invalid("this log has one server, and no committee or cluster")
            .with_help("set cluster.members or committee.members, and start each member with `serve --member NAME`")
    })?;
    let config = CommitteeConfig::of(&committee).expect("a running member has read the config");
    let names: Vec<_> = config.members.iter().map(|member| &member.name).collect();
    let Some(target) = names.iter().position(|member| *member == name) else {
        return Err(Error::invalid(format!(
            "there is no member {name:?}; there are {names:?}"
        )));
    };
    *admin.handover_target.lock() = Some(target);
    committee.doorbell().ring();
    let result = wait_until_active(admin, &committee, target, name);
    *admin.handover_target.lock() = None;
    result
}

fn wait_until_active(
    admin: &AdminService,
    committee: &CommitteeSharedState,
    target: usize,
    name: &str,
) -> Result<AdminReply> {
    let region = &admin.writer.region;
    let doorbell = committee.doorbell();
    let started = Instant::now();
    loop {
        let armed = doorbell.arm();
        let active = region.active_slot().index();
        let status = committee.members[target].status();
        if active == target && matches!(status.phase, MemberReadinessPhase::Leading) {
            return Ok(AdminReply::Done);
        }
        let has_third_member_taken_over = active != target && Some(active) != region.member();
        if !(admin.writer.is_running)() || has_third_member_taken_over {
            return Err(stopping_error());
        }
        let is_down = matches!(status.phase, MemberReadinessPhase::Absent)
            || !committee.is_up(target) && started.elapsed() > START_GRACE;
        let why = if is_down {
            "is down"
        } else if status.is_leaving {
            "is stopping"
        } else if status.is_full {
            "has a full disk"
        } else if status.is_stalled {
            "has a disk that does not respond"
        } else if started.elapsed() > HANDOVER_TIMEOUT {
            "has not caught up in time"
        } else {
            armed.wait(Duration::from_millis(10));
            continue;
        };
        return Err(
            Error::invalid(format!("cannot hand over to {name:?}, which {why}"))
                .with_help("`embarcadero status` shows the state of each member"),
        );
    }
}
