//! The main loop of a lone server, a committee's member or a follower: it starts a server, steps
//! the role's controller, and starts the server again whenever it must restart.

use std::path::Path;
use std::time::{Duration, Instant};

use embarcadero_client::Log;
use embarcadero_protocol::Result;
use embarcadero_shm::Doorbell;

use crate::pipeline::ShardQueryClient;
use crate::role::RoleAction;
use crate::server::{RunningServer, Server};
use crate::settings::Settings;
use crate::startup::ServerRole;
use crate::stop_cause::AgentStopCause;
use crate::thread_group::ThreadGroup;

/// How long the last active member waits for the other members' journals before it stops.
const DURABILITY_TIMEOUT: Duration = Duration::from_secs(1);

/// The callbacks of the process around a server. One process may start its server many times.
pub trait LifecycleHooks {
    /// Called after each start of the server, and whenever a cluster's member has a new region.
    /// An error stops the server.
    fn started(&mut self, server: &RunningServer) -> Result<()>;

    /// Polled often. Returns true from the time that the server is asked to stop. An error
    /// stops the server without a handover.
    fn should_stop(&mut self) -> Result<bool>;
}

/// Serves a data directory in a role, until `hooks` asks for a stop or the server fails. `log` is
/// the directory's log, if the process has opened it already.
pub fn serve(
    role: &ServerRole,
    dir: &Path,
    log: Option<&Log>,
    settings: &Settings,
    hooks: &mut dyn LifecycleHooks,
) -> Result<()> {
    // A lone server starts even if it has been asked to stop, because its clean stop then journals
    // and removes a region that a crash has left.
    if !matches!(role, ServerRole::Lone) && hooks.should_stop()? {
        return Ok(());
    }
    loop {
        let Some(started) = Server::start(role, dir, log, settings, || hooks.should_stop())? else {
            return Ok(());
        };
        let mut server = started.spawn_sequencer()?;
        let served = run_controller(&mut server, hooks);
        let stopped = server.stop();
        if matches!(stopped, Err(AgentStopCause::Failed(_))) && !role.can_order() {
            // A region in which nothing is ordered has nothing for the next start to adopt.
            let _ = server.region.remove();
        }
        match served.and(stopped) {
            // A member also exits unasked, when its committee closes the region.
            Ok(()) => {}
            Err(AgentStopCause::Restart(reason)) => tracing::info!("starting over: {reason}"),
            Err(AgentStopCause::Failed(error)) => return Err(error),
        }
        if hooks.should_stop()? {
            return Ok(());
        }
    }
}

/// Steps the role's controller on the calling thread, and carries out its actions until it exits.
fn run_controller(
    server: &mut Server,
    hooks: &mut dyn LifecycleHooks,
) -> Result<(), AgentStopCause> {
    hooks.started(&server.view())?;
    let doorbell = server.controller().doorbell();
    let mut term_threads: Option<ThreadGroup> = None;
    loop {
        if hooks.should_stop()? {
            server.controller().request_stop();
        }
        if let Some(threads) = &term_threads {
            threads.check()?;
        }
        server.check()?;
        // The doorbell is armed before the step, so that a ring during the step ends the wait.
        let armed = doorbell.as_ref().map(Doorbell::arm);
        let now = server.clock.now();
        match server.controller().step(now)? {
            RoleAction::Wait(timeout) => match armed {
                Some(armed) => armed.wait(timeout),
                None => std::thread::sleep(timeout),
            },
            RoleAction::Continue => {}
            RoleAction::StartSequencer(pipeline) => {
                let term = pipeline.queries.term;
                term_threads = Some(server.spawn_term(pipeline)?);
                tracing::info!(term, "this member is active");
            }
            RoleAction::StopSequencer => {
                if let Some(threads) = term_threads.take() {
                    server.end_term(threads);
                }
            }
            RoleAction::Exit => return Ok(()),
            RoleAction::DrainAndExit => {
                server.drain(ShardQueryClient::sleep_briefly);
                wait_for_durability(server);
                return Ok(());
            }
        }
    }
}

fn wait_for_durability(server: &mut Server) {
    let started = Instant::now();
    while server.controller().awaits_durability() && started.elapsed() < DURABILITY_TIMEOUT {
        ShardQueryClient::sleep_briefly();
    }
}
