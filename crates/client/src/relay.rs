//! Getting an administrative call to a committee's active member: through its socket if its directory can be
//! seen from here, and otherwise through its broker.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::committee_messages::{CommitteeConfig, JournalSummary};
use embarcadero_storage::history::region_file::RegionFile;
use embarcadero_storage::journal::Directory;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::admin_socket::{self, AdminCallFailure};

use crate::Brokers;
use crate::remote::{RemoteAdminClient, RemoteLog};

const RETRY: Duration = Duration::from_millis(5);
/// How long a broker is waited for, before the region is asked again who is active.
const BROKER_TIMEOUT: Duration = Duration::from_secs(2);

/// The brokers of some members, as one who can read their region reaches them.
pub fn member_brokers(
    charter: &CommitteeConfig,
    seats: impl Iterator<Item = usize>,
    authority: Option<&Path>,
) -> Result<RemoteLog> {
    let addresses: Vec<_> = seats
        .map(|seat| charter.members[seat].address.as_str())
        .collect();
    let brokers = Brokers {
        tls_ca: authority.map(Into::into),
        ..Brokers::new(addresses.join(","))
    };
    RemoteLog::new(&brokers)?.as_member(&charter.secret)
}

/// It rides out a takeover.
pub fn call_active_member(
    log: &LocalLog,
    call: &AdminCall,
    timeout: Duration,
) -> Result<AdminReply> {
    let since = Instant::now();
    loop {
        let region = log.served_region()?;
        let active = region.active_slot().index();
        let left = timeout.saturating_sub(since.elapsed());
        let is_futile = || call.is_idempotent() && region.active_slot().index() != active;
        let reply = match home_of(log, &region, active) {
            Some(home) => admin_socket::exchange(&home, call, left, is_futile),
            None => through_broker(log, &region, active, call),
        };
        let error = match reply {
            Ok(AdminReply::NotActive) => Error::new(ErrorCode::NoServer, "no member is active"),
            Ok(reply) => return reply.into_result(),
            Err(AdminCallFailure::Unanswered(error)) if !call.is_idempotent() => {
                let doubt = "the call may or may not have been carried out";
                return Err(error.escalate(ErrorCode::OutcomeUnknown, doubt));
            }
            Err(AdminCallFailure::NotSent(error)) if error.code() != ErrorCode::NoServer => {
                return Err(error.with_context("cannot reach the active member"));
            }
            Err(silence) => silence.into_error(),
        };
        if since.elapsed() > timeout {
            return Err(error.with_context("cannot reach the active member"));
        }
        std::thread::sleep(RETRY);
    }
}

fn home_of(log: &LocalLog, region: &Region, seat: usize) -> Option<PathBuf> {
    if region.member() == Some(seat) {
        return Some(log.disk.location().into());
    }
    let committee = region.committee().filter(|_| !region.spans_hosts())?;
    let home = JournalSummary::of(&committee.members[seat])?.data_dir;
    // In a container, the path may lead nowhere, or to another directory.
    let locator = RegionFile::read(&Directory::open(&home).ok()?).ok()??;
    let is_in_region = locator.is_unmoved() && locator.identity() == region.identity();
    (is_in_region && locator.member?.slot == seat).then_some(home)
}

fn through_broker(
    log: &LocalLog,
    region: &Region,
    seat: usize,
    call: &AdminCall,
) -> Result<AdminReply, AdminCallFailure> {
    let connect = || {
        let charter = region
            .committee()
            .as_ref()
            .and_then(CommitteeConfig::of)
            .expect("it is open");
        let authority = RegionFile::read(&*log.disk)?.and_then(|it| it.member?.ca_file);
        let active = member_brokers(&charter, [seat].into_iter(), authority.as_deref())?;
        RemoteAdminClient::new(&active, BROKER_TIMEOUT)
    };
    let reply = connect().map_err(AdminCallFailure::NotSent)?.exchange(call);
    reply.map_err(|error| match error.code() {
        ErrorCode::OutcomeUnknown => AdminCallFailure::Unanswered(error),
        _ => AdminCallFailure::NotSent(error),
    })
}
