//! Getting an administrative call to a committee's active member: through its socket if its directory can be
//! seen from here, and otherwise through its broker.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use embarcadero_protocol::admin::{Call, Reply};
use embarcadero_protocol::{Error, ErrorCode, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::locator::Locator;
use embarcadero_storage::history::notes::{Charter, Testimony};
use embarcadero_storage::journal::Directory;
use embarcadero_storage::local::Local;
use embarcadero_storage::local::admin_socket::{self, Silence};

use crate::Brokers;
use crate::remote::{Caller, Remote};

const RETRY: Duration = Duration::from_millis(5);
/// How long a broker is waited for, before the region is asked again who is active.
const BROKER_TIMEOUT: Duration = Duration::from_secs(2);

/// The brokers of some members, as one who can read their region reaches them.
pub fn members(
    charter: &Charter,
    seats: impl Iterator<Item = usize>,
    authority: Option<&Path>,
) -> Result<Remote> {
    let addresses: Vec<_> = seats.map(|seat| charter.members[seat].1.as_str()).collect();
    let brokers = Brokers {
        tls_ca: authority.map(Into::into),
        ..Brokers::new(addresses.join(","))
    };
    Remote::new(&brokers)?.as_member(&charter.secret)
}

/// It rides out a takeover.
pub fn to_active(log: &Local, call: &Call, timeout: Duration) -> Result<Reply> {
    let since = Instant::now();
    loop {
        let region = log.served_region()?;
        let (active, left) = (
            region.seat().index(),
            timeout.saturating_sub(since.elapsed()),
        );
        let is_futile = || call.is_repeatable() && region.seat().index() != active;
        let reply = match home_of(log, &region, active) {
            Some(home) => admin_socket::exchange(&home, call, left, is_futile),
            None => through_broker(log, &region, active, call),
        };
        let error = match reply {
            Ok(Reply::NotActive) => Error::new(ErrorCode::NoServer, "no member is active"),
            Ok(reply) => return reply.into_result(),
            Err(Silence::Unanswered(error)) if !call.is_repeatable() => {
                let doubt = "the call may or may not have been carried out";
                return Err(error.recoded(ErrorCode::OutcomeUnknown, doubt));
            }
            Err(Silence::Unreachable(error)) if error.code() != ErrorCode::NoServer => {
                return Err(error.within("cannot reach the active member"));
            }
            Err(silence) => silence.into_error(),
        };
        if since.elapsed() > timeout {
            return Err(error.within("cannot reach the active member"));
        }
        std::thread::sleep(RETRY);
    }
}

fn home_of(log: &Local, region: &Region, seat: usize) -> Option<PathBuf> {
    if region.member() == Some(seat) {
        return Some(log.disk.location().into());
    }
    let committee = region.committee().filter(|_| !region.spans_hosts())?;
    let home = Testimony::of(&committee.members[seat])?.home;
    // In a container, the path may lead nowhere, or to another directory.
    let locator = Locator::read(&Directory::open(&home).ok()?).ok()??;
    let is_in_region = locator.is_unmoved() && locator.identity() == region.identity();
    (is_in_region && locator.seating?.seat == seat).then_some(home)
}

fn through_broker(
    log: &Local,
    region: &Region,
    seat: usize,
    call: &Call,
) -> Result<Reply, Silence> {
    let connect = || {
        let charter = region
            .committee()
            .as_ref()
            .and_then(Charter::of)
            .expect("it is open");
        let authority = Locator::read(&*log.disk)?.and_then(|it| it.seating?.authority);
        let active = members(&charter, [seat].into_iter(), authority.as_deref())?;
        Caller::new(&active, BROKER_TIMEOUT)
    };
    let reply = connect().map_err(Silence::Unreachable)?.exchange(call);
    reply.map_err(|error| match error.code() {
        ErrorCode::OutcomeUnknown => Silence::Unanswered(error),
        _ => Silence::Unreachable(error),
    })
}
