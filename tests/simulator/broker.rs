//! The production broker on the simulated network, started again whenever it has died.

use std::time::Duration;

use embarcadero::Log;
use embarcadero_server::broker::{Hub, Limits, OneByOne};
use embarcadero_shm::crash;

use crate::network::{SimulatedNetwork, Tap};

const LIMITS: Limits = Limits {
    needs_tokens: false,
    connections: 1000,
    timeout: Duration::from_secs(1),
    large_frames: 1 << 20,
    frames_per_epoch: 50,
};

pub struct Broker {
    index: usize,
    log: Log,
    network: SimulatedNetwork,
    running: Option<(Hub, Vec<(u64, Tap)>)>,
}

impl Broker {
    pub fn new(index: usize, log: Log, network: SimulatedNetwork) -> Self {
        Self {
            index,
            log,
            network,
            running: None,
        }
    }

    pub fn step(&mut self) {
        let (hub, taps) = self.running.get_or_insert_with(|| {
            let mut hub = Hub::new(&self.log, LIMITS, None).unwrap();
            hub.rename_anonymous("system:simulated");
            (hub, Vec::new())
        });
        let accepted = self.network.fabric().backlogs[self.index].replace(Vec::new());
        for (end, tap) in accepted.into_iter().flatten() {
            taps.push((hub.admit(Box::new(end), "a client".into()), tap));
        }
        taps.retain(|(id, tap)| {
            tap.news().into_iter().for_each(|news| hub.note(*id, news));
            !tap.is_closed()
        });
        hub.step(&mut OneByOne);
    }

    pub fn kill(&mut self) {
        self.network.fabric().backlogs[self.index] = None;
        crash::bury(self.running.take());
    }
}
