//! Threads that stop together: when they are told to, or as soon as one of them fails.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use embarcadero_io::{IdleStrategy, cores};
use embarcadero_protocol::{Error, Result};
use embarcadero_shm::Doorbell;

use crate::clock::ServerClock;
use crate::pipeline::AgentGroup;
use crate::settings::{ResolvedSettings, TuningProfile};
use crate::stop_cause::StopCause;
use crate::topology::Topology;

#[derive(Default)]
struct HaltSignal {
    is_raised: AtomicBool,
    failure: OnceLock<StopCause>,
}

/// Halts them all when any one ends.
struct HaltOnExit(Arc<HaltSignal>);

impl Drop for HaltOnExit {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self
                .0
                .failure
                .set(Error::system("go on")("a thread of the sequencer has panicked").into());
        }
        self.0.is_raised.store(true, Relaxed);
    }
}

/// Dropping this stops them, and waits for that.
pub struct ThreadGroup {
    halt: Arc<HaltSignal>,
    /// What they may be asleep on.
    pub doorbells: Vec<Doorbell>,
    /// The cores to which those keep that are not pinned. With none, they run on any.
    pub spare_cores: Vec<usize>,
    handles: Vec<JoinHandle<()>>,
}

impl ThreadGroup {
    pub fn new(spare_cores: Vec<usize>) -> Self {
        Self {
            halt: Arc::default(),
            doorbells: Vec::new(),
            spare_cores,
            handles: Vec::new(),
        }
    }

    /// Starts one that does `round` again and again.
    pub fn spawn(
        &mut self,
        name: &str,
        mut round: impl FnMut() -> Result<(), StopCause> + Send + 'static,
    ) -> Result<()> {
        let halt = HaltOnExit(self.halt.clone());
        let cores = self.spare_cores.clone();
        let mut elsewhere = Some(cores.clone())
            .filter(|it| !it.is_empty())
            .unwrap_or_else(cores::allowed);
        self.handles.push(embarcadero_io::spawn(name, move || {
            let halt = halt;
            cores::set_affinity(cores::THIS_THREAD, &cores);
            while !halt.0.is_raised.load(Relaxed) {
                if let Err(error) = round() {
                    let _ = halt.0.failure.set(error);
                    return;
                }
            }
            // Freeing a sequencer's tables takes milliseconds, and its successor may be on the same core.
            if let [pinned] = cores::allowed()[..] {
                elsewhere.retain(|&core| core != pinned);
                cores::set_affinity(cores::THIS_THREAD, &elsewhere);
            }
        })?);
        Ok(())
    }

    /// Starts one for each crew, on its core.
    pub fn spawn_pipeline(
        &mut self,
        crews: Vec<AgentGroup>,
        topology: &Topology,
        settings: &ResolvedSettings,
        clock: &ServerClock,
    ) -> Result<()> {
        for (index, mut crew) in crews.into_iter().enumerate() {
            let thread = topology.threads.get(index).cloned();
            let spin_only = settings.profile == TuningProfile::Dedicated && thread.is_some();
            let mut idler = IdleStrategy::new(spin_only);
            let bell = crew.doorbell.clone();
            let clock = clock.clone();
            let park = settings.park_timeout();
            let mut unpinned = thread.as_ref().map(|it| it.core);
            self.doorbells.push(bell.clone());
            self.spawn(
                &thread.map_or("emb-shadow".into(), |it| it.name()),
                move || {
                    if let Some(core) = unpinned.take().filter(|&core| !cores::pin(core)) {
                        tracing::warn!("cannot pin a thread to core {core}, so it runs on any");
                    }
                    idler.wait(&bell, park, || crew.step(clock.now()).then_some(()));
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// Says from any thread whether they still run.
    pub fn running_probe(&self) -> Box<dyn Fn() -> bool + Send + Sync> {
        let halt = self.halt.clone();
        Box::new(move || !halt.is_raised.load(Relaxed))
    }

    /// The failure that has halted them, if one has.
    pub fn check(&self) -> Result<(), StopCause> {
        self.halt.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops them. `wake` is for any that no bell reaches.
    pub fn stop(&mut self, wake: impl FnOnce()) {
        self.halt.is_raised.store(true, Relaxed);
        self.doorbells.iter().for_each(Doorbell::ring);
        wake();
        for thread in self.handles.drain(..) {
            thread.thread().unpark();
            // If it panicked, it has said so already.
            let _ = thread.join();
        }
    }
}

impl Drop for ThreadGroup {
    fn drop(&mut self) {
        self.stop(|| {});
    }
}
