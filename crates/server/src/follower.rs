//! A follower: a copy of a log's durable entries, on a host that does not share its region.
//!
//! It has a small region of its own, in which nothing is ordered. So readers and brokers use its directory as they
//! would a server's. That region has the incarnation of the log's, and is replaced when that one is.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_client::remote::{Caller, Change, Fleet, Remote, Spread};
use embarcadero_io::cores;
use embarcadero_protocol::admin::{Call, Reply};
use embarcadero_protocol::{Error, Identity, Lineage, Policy, Result};
use embarcadero_shm::{Duties, Seat, Term};
use embarcadero_storage::history::locator::{LINEAGE, Locator};
use embarcadero_storage::journal::{Catalog, Disk};

use crate::assembly::{Assembly, Post, Remains, Staff};
use crate::clock::Clock;
use crate::door::Door;
use crate::persistence::{Courier, SourcePolicy};
use crate::recovery::{self, Found, Stored};
use crate::runner::{self, Host, Node};
use crate::settings::Values;
use crate::{Settings, Topology, home, is_start_over};

/// How long one that has a copy waits for the log as it starts. It then serves what it has.
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);
/// How long it waits, once one broker has answered, for the others to say whether they need tokens.
const POLICY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it then waits for the log to show that it goes on from the copy, if the greeting leaves that in doubt.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3);

/// Follows the log behind `source` until the host says to stop. `log` is that of `dir`.
pub fn run(
    source: &Remote,
    dir: &Path,
    log: &Log,
    settings: &Settings,
    host: &mut dyn Host,
) -> Result<()> {
    while !host.is_stopping()? {
        let values = settings.values().for_follower();
        let door = Door::open(dir, values.mode.0)?;
        let assembly = assemble(source, door.directory.clone(), &values)?;
        let (mut node, _) = Node::run(door, assembly, log.clone(), settings, Clock::new())?;
        host.started(&node);
        while node.check().is_ok() && !host.is_stopping()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        match node.stop() {
            Err(error) if is_start_over(&error) => {
                tracing::info!("starting over: {}", error.message())
            }
            Ok(()) => {}
            Err(error) => {
                // Its region has nothing for a next start to take over.
                let _ = node.region.remove();
                return Err(error);
            }
        }
    }
    Ok(())
}

/// What the log's brokers have said as the follower starts.
struct Greeting {
    /// The log and the incarnation that they serve.
    identity: Identity,
    /// The last entry that is sure to have survived of the incarnation that was known.
    survivor: Option<u64>,
    is_answered: bool,
}

fn greet(source: &Remote, known: Option<Identity>) -> Result<Greeting> {
    let fleet = Fleet::new(source, Spread::One, source.timeout)?;
    let (mut fleet, mut survivor) = (known.into_iter().fold(fleet, Fleet::knowing), None);
    let deadline = source.stopwatch.now() + GREETING_TIMEOUT;
    fleet.block_on(|fleet, now| {
        fleet.maintain(now);
        while let Some(change) = fleet.change()? {
            if let Change::Moved {
                survivor: last,
                is_exact,
            } = change
            {
                survivor = Some(if is_exact { last } else { 0 });
            }
        }
        Ok((fleet.any().is_some() || known.is_some() && now >= deadline).then_some(()))
    })?;
    if fleet.any().is_some() && !fleet.policy().journal {
        return Err(embarcadero_protocol::admin::no_journal(
            "it cannot be followed",
        ));
    }
    Ok(Greeting {
        identity: fleet.identity(),
        survivor,
        is_answered: fleet.any().is_some(),
    })
}

/// Whether the courier is given the entry after the copy's last, in time. If the log has parted from the copy, that is the error.
fn goes_on_from(stored: &Stored, mut courier: Courier) -> Result<bool> {
    let end = stored.writer.end();
    let incarnation = stored.registry.timeline.index.incarnation_of(end.seq);
    let since = Instant::now();
    while since.elapsed() < PROOF_TIMEOUT {
        match courier.receive(end, incarnation, |_| {}) {
            Ok(false) => std::thread::sleep(Duration::from_millis(1)),
            Err(error) if is_start_over(&error) => break,
            outcome => return outcome,
        }
    }
    Ok(false)
}

/// Adds the starts of the log after `last_known` to a lineage that ends with the present one. Without them, a reader
/// that comes from a start which this follower has missed is told that its records may be lost. The copy must be a
/// prefix of the log.
fn learn_missed_starts(source: &Remote, last_known: u64, lineage: &mut Lineage) {
    let reply =
        Caller::new(source, PROOF_TIMEOUT).and_then(|mut caller| caller.call(&Call::Lineage));
    let mut missed = match reply {
        Ok(Reply::Lineage(theirs)) => theirs,
        Ok(_) => Vec::new(),
        Err(error) => {
            tracing::warn!("cannot learn the log's earlier starts: {}", error.message());
            return;
        }
    };
    missed.retain(|&(incarnation, _)| incarnation > last_known);
    // The log may have started again since the greeting. This follower then starts over too.
    let latest = |lineage: &Lineage| lineage.last().map(|&(incarnation, _)| incarnation);
    if latest(&missed) == latest(lineage) {
        lineage.pop();
        lineage.append(&mut missed);
        lineage.drain(..lineage.len().saturating_sub(LINEAGE));
    }
}

fn assemble(source: &Remote, disk: Arc<dyn Disk>, settings: &Values) -> Result<Assembly> {
    settings.require_address_space_for_new_region()?;
    let topology = Topology::plan(settings, &cores::allowed())?;
    let (locator, has_journal) = recovery::survey(&disk)?;
    home::require_leave(locator.as_ref(), &settings.without.0, &[])
        .map_err(|error| error.with_help("follow into another directory"))?;
    let examine = |log| Found::examine(Catalog::open(&disk, log)?, 0, settings, 1);
    let found = has_journal.then(|| examine(0)).transpose()?;
    let known = found.as_ref().map(|Found { catalog, fold, .. }| Identity {
        log: catalog.journal().manifest.log,
        incarnation: locator
            .iter()
            .map(|it| it.identity().incarnation)
            .fold(fold.state.incarnation, u64::max),
    });
    if let Some(region) = known
        .map(|it| home::survivor(locator.as_ref(), it.log))
        .transpose()?
        .flatten()
    {
        return Err(Error::invalid(format!(
            "a server has left entries in {:?} that may not be on disk",
            region.path()
        ))
        .with_help("follow into another directory"));
    }
    let Greeting {
        mut identity,
        survivor,
        is_answered,
    } = greet(source, known)?;
    let found = found.map_or_else(|| examine(identity.log), Ok)?;
    let (stored, state) = found.resume(runner::spool(settings)?, settings, false)?;
    let end = stored.writer.end().seq;
    let timeout = if is_answered {
        POLICY_TIMEOUT
    } else {
        Duration::ZERO
    };
    let source_policy = SourcePolicy::learn(source, identity, disk.clone(), timeout)?;
    let courier = |identity| Courier::new(source.clone(), identity, disk.clone(), false);
    // Under an incarnation that has parted from the copy, clients would take one history for the other.
    if let Some(known) = known.filter(|_| survivor.is_some_and(|it| it < end)) {
        let proof = goes_on_from(&stored, courier(identity));
        if !proof.inspect_err(|_| drop(locator.as_ref().map(home::clear_away)))? {
            identity = known;
        }
    }
    let base = survivor.unwrap_or(0).max(end);
    let mut next = Locator::new(&*disk, identity, Some(base), locator.as_ref())?;
    next.descend_from(state.incarnation);
    let last_known = known.map_or(0, |known| known.incarnation);
    if identity.incarnation > last_known && survivor.unwrap_or(0) >= end {
        learn_missed_starts(source, last_known, &mut next.lineage);
    }
    next.is_copy = true;
    let region = home::place(&*disk, settings, next, locator.as_ref())?;
    region.note_home(disk.location());
    let Seat {
        term: Term { mut writer, .. },
        duties,
        tenure,
    } = region.claim_seat(Some(end)).map_err(Error::from)?;
    let duties = Duties {
        durable: duties.durable.for_copy(),
        ..duties
    };
    let mut staff = Staff::new(&region, duties, Some(stored), settings)
        .inspect_err(|_| home::remove_if_unused(&region))?;
    let (scribe, _) = staff.keepers.as_mut().expect("it has a journal");
    let needs_tokens = source_policy.needs_tokens();
    scribe.employ(courier(identity).watching(source_policy), u64::MAX);
    let mut policy = Policy {
        spin_only: false,
        is_copy: true,
        ..settings.policy(region.geometry())
    };
    policy.needs_tokens |= needs_tokens;
    writer.start(policy.encode());
    staff.warden.beacon = Some(writer);
    Ok(Assembly {
        pipeline: None,
        staff,
        topology,
        remains: Remains {
            disk,
            region,
            post: Post::Alone(tenure.into()),
        },
    })
}
