//! A server that is one member of a committee. It [joins](Joining) the committee's region, and from then on
//! its [`MemberController`] decides when it orders.

mod controller;
mod failure_detector;
pub mod history;
mod joining;
mod region_finder;
mod standby_replay;

use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_protocol::Result;

use crate::clock::ServerClock;
use crate::data_dir::DataDirLock;
use crate::pipeline::{Pipeline, ShardQueryClient};
use crate::runner::{self, LifecycleHooks, Server};
use crate::thread_group::ThreadGroup;
use crate::{ServerCore, Settings, StopCause};

pub use controller::{MemberController, RoleAction};
pub use failure_detector::{CommitteeView, FailureDetector, MemberObservation};
pub use joining::Startup;

/// How often a member looks whether the others have come.
const JOIN_EVERY: Duration = Duration::from_millis(2);
/// How long the last active member waits for the others' journals, before it closes the region.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Is a member, of one region after another, until the host says to stop. `log` is that of `dir`.
pub fn run(
    dir: &Path,
    log: &Log,
    settings: &Settings,
    host: &mut dyn LifecycleHooks,
) -> Result<()> {
    settings.resolve().require_address_space_for_new_region()?;
    while !host.should_stop()? {
        let clock = ServerClock::new();
        let door = DataDirLock::acquire(dir, settings.resolve().mode.0)?;
        let Some(assembly) = join(&door, settings, &clock, host)? else {
            break;
        };
        let (mut node, _) = Server::run(door, assembly, log.clone(), settings, clock)?;
        host.started(&node);
        let served = serve(&mut node, settings, host);
        match served.and(node.stop()) {
            Ok(()) => {}
            Err(StopCause::Restart(reason)) => tracing::info!("starting over: {reason}"),
            Err(StopCause::Failed(error)) => return Err(error),
        }
    }
    Ok(())
}

fn join(
    door: &DataDirLock,
    settings: &Settings,
    clock: &ServerClock,
    host: &mut dyn LifecycleHooks,
) -> Result<Option<ServerCore>> {
    let spool = runner::new_write_backend(&settings.resolve())?;
    let mut joining = Startup::begin(door.disk.clone(), settings, spool, None)?;
    let mut wait = || {
        while !host.should_stop()? {
            match joining.step(clock.now())? {
                None => std::thread::sleep(JOIN_EVERY),
                joined => return Ok(joined),
            }
        }
        Ok(None)
    };
    let joined = wait();
    joining.leave().and(joined)
}

/// The calling thread is the steward's.
fn serve(
    node: &mut Server,
    settings: &Settings,
    host: &mut dyn LifecycleHooks,
) -> Result<(), StopCause> {
    let values = settings.resolve();
    let bell = node.steward().bell();
    let look_every =
        (values.dead_after / 8).clamp(Duration::from_micros(250), Duration::from_millis(2));
    let mut sequencer: Option<ThreadGroup> = None;
    loop {
        if host.should_stop()? {
            node.steward().request_stop();
        }
        sequencer
            .iter()
            .try_for_each(ThreadGroup::check)
            .and(node.check())?;
        let alarm = bell.arm();
        let now = node.clock.now();
        match node.steward().step(now)? {
            RoleAction::Rest => alarm.wait(look_every),
            RoleAction::Again => {}
            RoleAction::Lead(Pipeline {
                agent_groups: crews,
                queries: office,
            }) => {
                let threads = ThreadGroup::new(node.threads.spare_cores.clone());
                let term = office.term;
                *node.admin.pipeline.lock() = Some(office);
                sequencer.insert(threads).spawn_pipeline(
                    crews,
                    &node.topology,
                    &values,
                    &node.clock,
                )?;
                tracing::info!(term, "this member is active");
            }
            RoleAction::StepDown => (*node.admin.pipeline.lock(), sequencer) = (None, None),
            RoleAction::End if sequencer.is_some() && node.steward().is_last() => break,
            RoleAction::End => return Ok(()),
        }
    }
    node.drain(ShardQueryClient::sleep_briefly);
    let seat = node.region.active_slot();
    let since = Instant::now();
    while seat.durable() < seat.committed()
        && node.steward().has_quorum()
        && since.elapsed() < SETTLE_TIMEOUT
    {
        ShardQueryClient::sleep_briefly();
    }
    Ok(())
}
