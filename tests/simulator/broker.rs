//! The production broker on the simulated network, restarted whenever it has died.

use std::time::Duration;

use embarcadero::Log;
use embarcadero_server::broker::{BrokerCore, BrokerLimits, UnbatchedSocketIo};
use embarcadero_shm::crash;

use crate::network::{ReadinessProbe, SimulatedNetwork};

const LIMITS: BrokerLimits = BrokerLimits {
    needs_tokens: false,
    max_connections: 1000,
    max_subscriptions: 1000,
    timeout: Duration::from_secs(1),
    large_frame_bytes: 1 << 20,
    frames_per_epoch: 50,
};

pub struct SimulatedBroker {
    index: usize,
    log: Log,
    network: SimulatedNetwork,
    running: Option<(BrokerCore, Vec<(u64, ReadinessProbe)>)>,
}

impl SimulatedBroker {
    pub fn new(index: usize, log: Log, network: SimulatedNetwork) -> Self {
        Self {
            index,
            log,
            network,
            running: None,
        }
    }

    pub fn step(&mut self) {
        let (core, probes) = self.running.get_or_insert_with(|| {
            let mut core = BrokerCore::new(&self.log, LIMITS, None).unwrap();
            core.set_anonymous_actor("system:simulated");
            (core, Vec::new())
        });
        let accepted = self.network.state().backlogs[self.index].replace(Vec::new());
        for (end, probe) in accepted.into_iter().flatten() {
            probes.push((core.add_connection(Box::new(end), "a client".into()), probe));
        }
        probes.retain(|(id, probe)| {
            if let Some(readiness) = probe.take_readiness() {
                core.set_ready(*id, readiness);
            }
            !probe.is_closed()
        });
        core.step(&mut UnbatchedSocketIo);
    }

    pub fn kill(&mut self) {
        self.network.state().backlogs[self.index] = None;
        crash::drop_as_killed(self.running.take());
    }
}
