//! A server that is one member of a committee. It [joins](Joining) the committee's region, and from then on
//! its [`Steward`] decides when it orders.

mod election;
pub mod history;
mod joining;
mod steward;
mod understudy;
mod venue;

use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_protocol::Result;

use crate::clock::Clock;
use crate::door::Door;
use crate::pipeline::{Desk, Pipeline};
use crate::runner::{self, Host, Node};
use crate::threads::Threads;
use crate::{Assembly, Settings, is_start_over};

pub use election::{Lookout, Outlook, Sighting};
pub use joining::Joining;
pub use steward::{Steward, Turn};

/// How often a member looks whether the others have come.
const JOIN_EVERY: Duration = Duration::from_millis(2);
/// How long the last active member waits for the others' journals, before it closes the region.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Is a member, of one region after another, until the host says to stop. `log` is that of `dir`.
pub fn run(dir: &Path, log: &Log, settings: &Settings, host: &mut dyn Host) -> Result<()> {
    settings.values().require_address_space_for_new_region()?;
    while !host.is_stopping()? {
        let (clock, door) = (Clock::new(), Door::open(dir, settings.values().mode.0)?);
        let Some(assembly) = join(&door, settings, &clock, host)? else {
            break;
        };
        let (mut node, _) = Node::run(door, assembly, log.clone(), settings, clock)?;
        host.started(&node);
        let served = serve(&mut node, settings, host);
        match served.and(node.stop()) {
            Err(error) if is_start_over(&error) => {
                tracing::info!("starting over: {}", error.message())
            }
            ended => ended?,
        }
    }
    Ok(())
}

fn join(
    door: &Door,
    settings: &Settings,
    clock: &Clock,
    host: &mut dyn Host,
) -> Result<Option<Assembly>> {
    let spool = runner::spool(&settings.values())?;
    let mut joining = Joining::begin(door.directory.clone(), settings, spool, None)?;
    let mut wait = || {
        while !host.is_stopping()? {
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
fn serve(node: &mut Node, settings: &Settings, host: &mut dyn Host) -> Result<()> {
    let (values, bell) = (settings.values(), node.steward().bell());
    let look_every =
        (values.dead_after / 8).clamp(Duration::from_micros(250), Duration::from_millis(2));
    let mut sequencer: Option<Threads> = None;
    loop {
        if host.is_stopping()? {
            node.steward().leave();
        }
        sequencer
            .iter()
            .try_for_each(Threads::check)
            .and(node.check())?;
        let (alarm, now) = (bell.arm(), node.clock.now());
        match node.steward().step(now)? {
            Turn::Rest => alarm.wait(look_every),
            Turn::Again => {}
            Turn::Lead(Pipeline { crews, office }) => {
                let (threads, term) = (Threads::new(node.threads.spare_cores.clone()), office.term);
                *node.admin.office.lock() = Some(office);
                sequencer
                    .insert(threads)
                    .run(crews, &node.topology, &values, &node.clock)?;
                tracing::info!(term, "this member is active");
            }
            Turn::StepDown => (*node.admin.office.lock(), sequencer) = (None, None),
            Turn::End if sequencer.is_some() && node.steward().is_last() => break,
            Turn::End => return Ok(()),
        }
    }
    node.drain(Desk::nap);
    let (seat, since) = (node.region.seat(), Instant::now());
    while seat.durable() < seat.committed()
        && node.steward().has_quorum()
        && since.elapsed() < SETTLE_TIMEOUT
    {
        Desk::nap();
    }
    Ok(())
}
