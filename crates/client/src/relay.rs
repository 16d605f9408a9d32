//! Takes an administrative call from a committee member's host to the active member: through that
//! member's admin socket if its directory is visible here, and otherwise through its broker.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
#[cfg(feature = "tcp")]
use embarcadero_storage::history::committee_messages::CommitteeConfig;
use embarcadero_storage::history::committee_messages::MemberJournalSummary;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Directory;
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::admin_socket::{self, AdminCallFailure};

#[cfg(feature = "tcp")]
use crate::remote::{Brokers, RemoteAdminClient, RemoteLog};

const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// How long to wait for a member's broker, before looking up the active member again.
#[cfg(feature = "tcp")]
const BROKER_TIMEOUT: Duration = Duration::from_secs(2);

/// Makes `call` on the active member. Retries until `timeout`, so that the call survives a
/// takeover.
pub(crate) fn call_active_member(
    log: &LocalLog,
    call: &AdminCall,
    timeout: Duration,
) -> Result<AdminReply> {
    let since = Instant::now();
    loop {
        let region = log.served_region()?;
        let active = region.active_slot().index();
        let left = timeout.saturating_sub(since.elapsed());
        // After a takeover, stop waiting for the old member if the call can safely be repeated.
        let is_futile = || call.is_idempotent() && region.active_slot().index() != active;
        let reply = match visible_data_dir(log, &region, active) {
            Some(dir) => admin_socket::exchange(&dir, call, left, is_futile),
            None => call_through_broker(log, &region, active, call),
        };
        let error = match reply {
            Ok(AdminReply::NotActive) => Error::unavailable("no member is active"),
            Ok(reply) => return reply.into_result(),
            Err(AdminCallFailure::Unanswered(error)) if !call.is_idempotent() => {
                let consequence = "the call may or may not have been carried out";
                return Err(error.escalate(ErrorCode::OutcomeUnknown, consequence));
            }
            Err(AdminCallFailure::NotSent(error)) if error.code() != ErrorCode::NoServer => {
                return Err(error.with_context("cannot reach the active member"));
            }
            Err(failure) => failure.into_error(),
        };
        if since.elapsed() > timeout {
            return Err(error.with_context("cannot reach the active member"));
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// Returns the data directory of the member in `slot`, if this process can see that directory.
fn visible_data_dir(log: &LocalLog, region: &Region, slot: usize) -> Option<PathBuf> {
    if region.member() == Some(slot) {
        return Some(log.disk.location().into());
    }
    if region.spans_hosts() {
        return None;
    }
    let dir = MemberJournalSummary::of(&region.committee()?.members[slot])?.data_dir;
    // In a container, the path may lead nowhere, or to another directory.
    let file = RegionLocatorFile::read(&Directory::open(&dir).ok()?).ok()??;
    let is_in_region = file.is_unmoved() && file.identity() == region.identity();
    (is_in_region && file.member?.slot == slot).then_some(dir)
}

/// Returns a log that reaches the brokers of the members in `slots`. It authenticates with the
/// committee's secret, which any process that can read the region knows.
#[cfg(feature = "tcp")]
pub fn member_brokers(
    config: &CommitteeConfig,
    slots: impl Iterator<Item = usize>,
    ca_file: Option<&std::path::Path>,
) -> Result<RemoteLog> {
    let addresses: Vec<_> = slots
        .map(|slot| config.members[slot].address.as_str())
        .collect();
    let brokers = Brokers::new(addresses.join(",")).optional_tls_ca(ca_file.map(Into::into));
    RemoteLog::new(&brokers)?.as_member(&config.secret)
}

#[cfg(feature = "tcp")]
fn call_through_broker(
    log: &LocalLog,
    region: &Region,
    slot: usize,
    call: &AdminCall,
) -> Result<AdminReply, AdminCallFailure> {
    let connect = || {
        let config = region.committee().as_ref().and_then(CommitteeConfig::of);
        let config = config.expect("a region that admits clients has its committee's config");
        let ca_file = RegionLocatorFile::read(&*log.disk)?.and_then(|file| file.member?.ca_file);
        let member = member_brokers(&config, [slot].into_iter(), ca_file.as_deref())?;
        RemoteAdminClient::new(&member, BROKER_TIMEOUT)
    };
    let mut client = connect().map_err(AdminCallFailure::NotSent)?;
    client.exchange(call).map_err(|error| match error.code() {
        ErrorCode::OutcomeUnknown => AdminCallFailure::Unanswered(error),
        _ => AdminCallFailure::NotSent(error),
    })
}

#[cfg(not(feature = "tcp"))]
fn call_through_broker(
    _log: &LocalLog,
    _region: &Region,
    _slot: usize,
    _call: &AdminCall,
) -> Result<AdminReply, AdminCallFailure> {
    let message =
        "calling a member on another host needs TLS, and this program was built without TLS";
    let error = Error::invalid(message).with_help("turn on the feature `tls`");
    Err(AdminCallFailure::NotSent(error))
}
