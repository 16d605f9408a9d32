//! Threads that stop together: when they are told to, or as soon as one of them fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use embarcadero_io::{IdleStrategy, cores};
use embarcadero_protocol::{Error, RegionIdentity, Result};
use embarcadero_shm::Doorbell;

use crate::clock::ServerClock;
use crate::pipeline::{ThreadAgents, ThreadKind};
use crate::settings::{ResolvedSettings, TuningProfile};
use crate::shared_sequencer::SharedSequencerOwner;
use crate::stop_cause::AgentStopCause;
use crate::topology::SequencerTopology;

/// Tells all threads of a group to exit.
#[derive(Default)]
struct HaltSignal {
    /// Relaxed everywhere: the flag publishes no data, and `cause` synchronizes on its own.
    is_raised: AtomicBool,
    /// Set by the first thread that fails or asks for a restart.
    cause: OnceLock<AgentStopCause>,
}

/// Raises the halt signal when the thread that owns it exits or panics.
struct HaltOnExit(Arc<HaltSignal>);

impl Drop for HaltOnExit {
    fn drop(&mut self) {
        if thread::panicking() {
            let error = Error::system("continue")("a thread of the sequencer has panicked");
            let _ = self.0.cause.set(AgentStopCause::Failed(error));
        }
        self.0.is_raised.store(true, Relaxed);
    }
}

/// Threads that each repeat a duty cycle. Dropping the group stops and joins them.
pub(crate) struct ThreadGroup {
    halt: Arc<HaltSignal>,
    /// The doorbells that the threads may be asleep on.
    doorbells: Vec<Doorbell>,
    spare_cores: Vec<usize>,
    handles: Vec<JoinHandle<()>>,
}

impl ThreadGroup {
    /// Threads that are not pinned keep to `spare_cores`. If that is empty, they run on any core.
    pub fn new(spare_cores: Vec<usize>) -> Self {
        Self {
            halt: Arc::default(),
            doorbells: Vec::new(),
            spare_cores,
            handles: Vec::new(),
        }
    }

    pub fn spare_cores(&self) -> &[usize] {
        &self.spare_cores
    }

    /// Adds a doorbell that a thread may be asleep on when the group is stopped.
    pub fn ring_on_stop(&mut self, doorbell: Doorbell) {
        self.doorbells.push(doorbell);
    }

    /// Starts a thread that calls `duty_cycle` until the group halts.
    pub fn spawn(
        &mut self,
        name: &str,
        mut duty_cycle: impl FnMut() -> Result<(), AgentStopCause> + Send + 'static,
    ) -> Result<()> {
        let halt = HaltOnExit(self.halt.clone());
        let spare_cores = self.spare_cores.clone();
        let mut exit_cores = if spare_cores.is_empty() {
            cores::allowed()
        } else {
            spare_cores.clone()
        };
        let handle = embarcadero_io::spawn(name, move || {
            // As a local, this is dropped before the captured `duty_cycle` and its agents are.
            let halt = halt;
            cores::set_affinity(cores::THIS_THREAD, &spare_cores);
            while !halt.0.is_raised.load(Relaxed) {
                if let Err(cause) = duty_cycle() {
                    let _ = halt.0.cause.set(cause);
                    return;
                }
            }
            // A pinned thread leaves its core before it drops its agents. Freeing a sequencer's
            // tables takes milliseconds, and the next sequencer may be pinned to the same core.
            if let [pinned] = cores::allowed()[..] {
                exit_cores.retain(|&core| core != pinned);
                cores::set_affinity(cores::THIS_THREAD, &exit_cores);
            }
        })?;
        self.handles.push(handle);
        Ok(())
    }

    /// Starts a thread for each of a sequencer's agent groups, and pins those that order as the
    /// topology says.
    pub fn spawn_pipeline(
        &mut self,
        groups: Vec<ThreadAgents>,
        region: RegionIdentity,
        topology: &SequencerTopology,
        settings: &ResolvedSettings,
        clock: &ServerClock,
    ) -> Result<()> {
        for (index, mut group) in groups.into_iter().enumerate() {
            let pinned = (group.kind == ThreadKind::Ordering).then(|| &topology.threads[index]);
            let name = match pinned {
                Some(thread) => thread.name(),
                None if group.kind == ThreadKind::Shadow => "emb-shadow".into(),
                None => "emb-keys".into(),
            };
            let mut core_to_pin = pinned.map(|thread| thread.core);
            let spin_only = settings.profile == TuningProfile::Dedicated && pinned.is_some();
            let mut idle_strategy = IdleStrategy::new(false);
            let timeouts = settings.park_timeouts();
            let doorbell = group.doorbell.clone();
            let clock = clock.clone();
            self.ring_on_stop(doorbell.clone());
            let mut step_or_wait: Box<dyn FnMut() + Send> =
                if topology.is_shared_with_brokers && pinned.is_some() {
                    let owner = SharedSequencerOwner::register(region, group, clock);
                    Box::new(move || owner.step_or_wait(&mut idle_strategy, timeouts))
                } else if spin_only {
                    Box::new(move || group.spin_and_step(&clock))
                } else {
                    let is_running = self.running_probe();
                    Box::new(move || {
                        let park_timeout = group.park_timeout(timeouts);
                        // A halt rings the doorbell only once, and perhaps before the thread parks.
                        let step = || (group.step(clock.now()) || !is_running()).then_some(());
                        idle_strategy.wait(&doorbell, park_timeout, step);
                    })
                };
            self.spawn(&name, move || {
                if let Some(core) = core_to_pin.take()
                    && !cores::pin(core)
                {
                    tracing::warn!("cannot pin a thread to core {core}, so it runs on any core");
                }
                step_or_wait();
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Returns a function that tells any thread whether the group is still running.
    pub fn running_probe(&self) -> Box<dyn Fn() -> bool + Send + Sync> {
        let halt = self.halt.clone();
        Box::new(move || !halt.is_raised.load(Relaxed))
    }

    /// Returns the cause that has halted the group, if one has.
    pub fn check(&self) -> Result<(), AgentStopCause> {
        match self.halt.cause.get() {
            Some(cause) => Err(cause.clone()),
            None => Ok(()),
        }
    }

    /// Tells the threads to stop, without waiting for them.
    pub fn raise_halt(&mut self) {
        self.halt.is_raised.store(true, Relaxed);
        for doorbell in &self.doorbells {
            doorbell.ring();
        }
    }

    /// Stops and joins the threads. `wake` must wake any thread that is neither parked nor asleep
    /// on one of the group's doorbells.
    pub fn stop(&mut self, wake: impl FnOnce()) {
        self.raise_halt();
        wake();
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            // `HaltOnExit` has recorded any panic already.
            let _ = handle.join();
        }
    }
}

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        self.stop(|| {});
    }
}
