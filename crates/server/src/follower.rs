//! A follower: a copy of a log's durable entries, on a host that does not share its region.
//!
//! It has a small region of its own, in which nothing is ordered. So readers and brokers use its directory as they
//! would a server's. That region has the incarnation of the log's, and is replaced when that one is.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_client::remote::{BrokerPool, ConnectTo, PoolEvent, RemoteAdminClient, RemoteLog};
use embarcadero_io::cores;
use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{ClientPolicy, Error, IncarnationHistory, RegionIdentity, Result};
use embarcadero_shm::{BackgroundHandles, LoneServerHandles, SequencerHandles};
use embarcadero_storage::history::region_file::{MAX_HISTORY_LEN, RegionFile};
use embarcadero_storage::journal::{Disk, SegmentCatalog};

use crate::clock::ServerClock;
use crate::data_dir::DataDirLock;
use crate::persistence::{ReplicaFetcher, SourceAuthMonitor};
use crate::recovery::{self, CheckedJournal, OpenJournal};
use crate::runner::{self, LifecycleHooks, Server};
use crate::server_core::{BackgroundAgents, Post, Remains, ServerCore};
use crate::settings::ResolvedSettings;
use crate::{Settings, StopCause, Topology, region_lifecycle};

/// How long one that has a copy waits for the log as it starts. It then serves what it has.
const GREETING_TIMEOUT: Duration = Duration::from_millis(500);
/// How long it waits, once one broker has answered, for the others to say whether they need tokens.
const POLICY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it then waits for the log to show that it goes on from the copy, if the greeting leaves that in doubt.
const PROOF_TIMEOUT: Duration = Duration::from_secs(3);

/// Follows the log behind `source` until the host says to stop. `log` is that of `dir`.
pub fn run(
    source: &RemoteLog,
    dir: &Path,
    log: &Log,
    settings: &Settings,
    host: &mut dyn LifecycleHooks,
) -> Result<()> {
    while !host.should_stop()? {
        let values = settings.resolve().for_follower();
        let door = DataDirLock::acquire(dir, values.mode.0)?;
        let assembly = assemble(source, door.disk.clone(), &values)?;
        let (mut node, _) = Server::run(door, assembly, log.clone(), settings, ServerClock::new())?;
        host.started(&node);
        while node.check().is_ok() && !host.should_stop()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        match node.stop() {
            Err(StopCause::Restart(reason)) => tracing::info!("starting over: {reason}"),
            Ok(()) => {}
            Err(StopCause::Failed(error)) => {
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
    identity: RegionIdentity,
    /// The last entry that is sure to have survived of the incarnation that was known.
    survivor: Option<u64>,
    is_answered: bool,
}

fn greet(source: &RemoteLog, known: Option<RegionIdentity>) -> Result<Greeting> {
    let fleet = BrokerPool::new(source, ConnectTo::One, source.timeout)?;
    let mut fleet = known.into_iter().fold(fleet, BrokerPool::with_known_log);
    let mut survivor = None;
    let deadline = source.clock.now() + GREETING_TIMEOUT;
    fleet.block_on(|fleet, now| {
        fleet.maintain(now);
        while let Some(change) = fleet.next_event()? {
            if let PoolEvent::RegionReplaced {
                survivor: last,
                is_exact,
            } = change
            {
                survivor = Some(if is_exact { last } else { 0 });
            }
        }
        Ok((fleet.any_connected().is_some() || known.is_some() && now >= deadline).then_some(()))
    })?;
    if fleet.any_connected().is_some() && !fleet.policy().has_journal {
        return Err(embarcadero_protocol::admin::no_journal(
            "it cannot be followed",
        ));
    }
    Ok(Greeting {
        identity: fleet.identity(),
        survivor,
        is_answered: fleet.any_connected().is_some(),
    })
}

/// Whether the courier is given the entry after the copy's last, in time. If the log has parted from the copy, that is the error.
fn goes_on_from(stored: &OpenJournal, mut courier: ReplicaFetcher) -> Result<bool> {
    let end = stored.writer.end();
    let incarnation = stored.registry.timeline.index.incarnation_of(end.seq);
    let since = Instant::now();
    while since.elapsed() < PROOF_TIMEOUT {
        match courier.receive(end, incarnation, |_| {}) {
            Ok(false) => std::thread::sleep(Duration::from_millis(1)),
            Ok(true) => return Ok(true),
            Err(StopCause::Restart(_)) => break,
            Err(StopCause::Failed(error)) => return Err(error),
        }
    }
    Ok(false)
}

/// Adds the starts of the log after `last_known` to a lineage that ends with the present one. Without them, a reader
/// that comes from a start which this follower has missed is told that its records may be lost. The copy must be a
/// prefix of the log.
fn learn_missed_starts(source: &RemoteLog, last_known: u64, lineage: &mut IncarnationHistory) {
    let reply = RemoteAdminClient::new(source, PROOF_TIMEOUT)
        .and_then(|mut caller| caller.call(&AdminCall::Lineage));
    let mut missed = match reply {
        Ok(AdminReply::Lineage(theirs)) => theirs,
        Ok(_) => Vec::new(),
        Err(error) => {
            tracing::warn!("cannot learn the log's earlier starts: {}", error.message());
            return;
        }
    };
    missed.retain(|start| start.incarnation > last_known);
    // The log may have started again since the greeting. This follower then starts over too.
    let latest = |lineage: &IncarnationHistory| lineage.last().map(|start| start.incarnation);
    if latest(&missed) == latest(lineage) {
        lineage.pop();
        lineage.append(&mut missed);
        lineage.drain(..lineage.len().saturating_sub(MAX_HISTORY_LEN));
    }
}

fn assemble(
    source: &RemoteLog,
    disk: Arc<dyn Disk>,
    settings: &ResolvedSettings,
) -> Result<ServerCore> {
    settings.require_address_space_for_new_region()?;
    let topology = Topology::plan(settings, &cores::allowed())?;
    let (locator, has_journal) = recovery::survey(&disk)?;
    region_lifecycle::require_members_accounted_for(locator.as_ref(), &settings.without.0, &[])
        .map_err(|error| error.with_help("follow into another directory"))?;
    let examine = |log| CheckedJournal::examine(SegmentCatalog::open(&disk, log)?, 0, settings, 1);
    let found = has_journal.then(|| examine(0)).transpose()?;
    let known = found
        .as_ref()
        .map(|CheckedJournal { catalog, fold, .. }| RegionIdentity {
            log: catalog.journal().manifest.log_id,
            incarnation: locator
                .iter()
                .map(|it| it.identity().incarnation)
                .fold(fold.state.incarnation, u64::max),
        });
    if let Some(region) = known
        .map(|it| region_lifecycle::surviving_region(locator.as_ref(), it.log))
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
    let (stored, state) = found.resume(runner::new_write_backend(settings)?, settings, false)?;
    let end = stored.writer.end().seq;
    let timeout = if is_answered {
        POLICY_TIMEOUT
    } else {
        Duration::ZERO
    };
    let source_policy = SourceAuthMonitor::connect(source, identity, disk.clone(), timeout)?;
    let courier = |identity| ReplicaFetcher::new(source.clone(), identity, disk.clone(), false);
    // Under an incarnation that has parted from the copy, clients would take one history for the other.
    if let Some(known) = known.filter(|_| survivor.is_some_and(|it| it < end)) {
        let proof = goes_on_from(&stored, courier(identity));
        if !proof.inspect_err(|_| {
            drop(
                locator
                    .as_ref()
                    .map(region_lifecycle::remove_previous_region),
            )
        })? {
            identity = known;
        }
    }
    let base = survivor.unwrap_or(0).max(end);
    let mut next = RegionFile::new(&*disk, identity, Some(base), locator.as_ref())?;
    next.set_parent_incarnation(state.incarnation);
    let last_known = known.map_or(0, |known| known.incarnation);
    if identity.incarnation > last_known && survivor.unwrap_or(0) >= end {
        learn_missed_starts(source, last_known, &mut next.history);
    }
    next.is_follower = true;
    let region = region_lifecycle::replace_region(&*disk, settings, next, locator.as_ref())?;
    region.set_data_dir(disk.location());
    let LoneServerHandles {
        sequencer: SequencerHandles { mut writer, .. },
        background: duties,
        guard: tenure,
    } = region.claim_lone_slot(Some(end)).map_err(Error::from)?;
    let duties = BackgroundHandles {
        durable: duties.durable.for_follower(),
        ..duties
    };
    let mut staff = BackgroundAgents::new(&region, duties, Some(stored), settings)
        .inspect_err(|_| region_lifecycle::remove_if_unused(&region))?;
    let (scribe, _) = staff.keepers.as_mut().expect("it has a journal");
    let needs_tokens = source_policy.needs_tokens();
    scribe.set_fetcher(courier(identity).with_auth_monitor(source_policy), u64::MAX);
    let mut policy = ClientPolicy {
        spin_only: false,
        is_follower: true,
        ..settings.policy(region.geometry())
    };
    policy.needs_tokens |= needs_tokens;
    writer.start(policy.encode());
    staff.warden.follower_heartbeat = Some(writer);
    Ok(ServerCore {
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
