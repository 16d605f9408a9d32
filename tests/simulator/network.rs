//! Connections that deliver any part of what was written, at any time, and that stall and break.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use embarcadero_io::net::{Dialer, Network, Readiness, Socket, WaitHandle};
use embarcadero_shm::Doorbell;
use fastrand::Rng;

const NOT_READY: Readiness = Readiness {
    read: false,
    write: false,
    closed: false,
};
const CLIENT: usize = 0;
const BROKER: usize = 1;

/// One direction of a connection.
struct OneWayPipe {
    bytes: VecDeque<u8>,
    /// How many of those have arrived, and whether the end of the stream has.
    arrived: usize,
    has_ended: bool,
    is_finished: bool,
    /// A write has found no room, so its writer is told when there is some.
    is_writer_blocked: bool,
    stalled_until: u64,
}

pub struct SimulatedConnection {
    /// From each side.
    pipes: [OneWayPipe; 2],
    capacity: usize,
    /// Each side has been dropped, or has had a reset.
    is_gone: [bool; 2],
    /// As a poller would tell the broker: each change once.
    readiness: Readiness,
}

/// One side of a connection.
pub struct SimulatedSocket(Arc<Mutex<SimulatedConnection>>, usize);

/// Lets a broker ask for the news of a connection whose end it has given away.
pub struct ReadinessProbe(Arc<Mutex<SimulatedConnection>>);

impl ReadinessProbe {
    pub fn take_readiness(&self) -> Option<Readiness> {
        let news = std::mem::replace(&mut self.0.lock().unwrap().readiness, NOT_READY);
        (news.read || news.write || news.closed).then_some(news)
    }

    pub fn is_closed(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Read for SimulatedSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let SimulatedConnection {
            pipes: flows,
            is_gone,
            readiness: news,
            ..
        } = &mut *self.0.lock().unwrap();
        let flow = &mut flows[1 - self.1];
        let mut total = 0;
        for part in parts {
            let count = part.len().min(flow.arrived);
            flow.bytes.read_exact(&mut part[..count])?;
            flow.arrived -= count;
            total += count;
        }
        news.write |= total > 0 && self.1 == CLIENT && std::mem::take(&mut flow.is_writer_blocked);
        match total {
            0 if is_gone[self.1] => Err(ErrorKind::ConnectionReset.into()),
            0 if !flow.has_ended => Err(ErrorKind::WouldBlock.into()),
            total => Ok(total),
        }
    }
}

impl Write for SimulatedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let SimulatedConnection {
            pipes: flows,
            is_gone,
            capacity,
            ..
        } = &mut *self.0.lock().unwrap();
        let flow = &mut flows[self.1];
        let before = flow.bytes.len();
        if is_gone[self.1] {
            return Err(ErrorKind::BrokenPipe.into());
        }
        for part in parts {
            let count = part.len().min(*capacity - flow.bytes.len());
            flow.bytes.extend(&part[..count]);
            flow.is_writer_blocked |= count < part.len();
        }
        Some(flow.bytes.len() - before)
            .filter(|&count| count > 0)
            .ok_or(ErrorKind::WouldBlock.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for SimulatedSocket {
    fn shutdown_write(&mut self) {
        self.0.lock().unwrap().pipes[self.1].is_finished = true;
    }
}

/// What it has written is still delivered, however late.
impl Drop for SimulatedSocket {
    fn drop(&mut self) {
        let mut wire = self
            .0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        (wire.pipes[self.1].is_finished, wire.is_gone[self.1]) = (true, true);
    }
}

impl SimulatedConnection {
    fn deliver(&mut self, now: u64, random: &mut Rng) {
        for side in [CLIENT, BROKER] {
            let flow = &mut self.pipes[side];
            if now < flow.stalled_until {
                continue;
            }
            let waiting = flow.bytes.len() - flow.arrived;
            if self.is_gone[1 - side] {
                // Bytes for a side that is gone are answered with a reset.
                if waiting > 0 && !self.is_gone[side] {
                    self.reset(side);
                }
                continue;
            }
            let count = if random.u8(..4) == 0 {
                random.usize(..=waiting)
            } else {
                waiting
            };
            flow.arrived += count;
            let ends = count == waiting
                && flow.is_finished
                && !std::mem::replace(&mut flow.has_ended, true);
            self.readiness.read |= side == CLIENT && count > 0;
            self.readiness.closed |= side == CLIENT && ends;
        }
    }

    /// The side reads what has arrived, and no more.
    fn reset(&mut self, side: usize) {
        let flow = &mut self.pipes[1 - side];
        flow.bytes.truncate(flow.arrived);
        (flow.is_finished, self.is_gone[side]) = (true, true);
        self.readiness.closed |= side == BROKER;
    }
}

pub struct SimulatedNetworkState {
    connections: Vec<Arc<Mutex<SimulatedConnection>>>,
    /// For each broker that is alive, the connections that it has yet to accept.
    pub backlogs: Vec<Option<Vec<(SimulatedSocket, ReadinessProbe)>>>,
    random: Rng,
}

#[derive(Clone)]
pub struct SimulatedNetwork(Arc<Mutex<SimulatedNetworkState>>);

impl SimulatedNetwork {
    pub fn new(brokers: usize, random: Rng) -> Self {
        Self(Arc::new(Mutex::new(SimulatedNetworkState {
            connections: Vec::new(),
            backlogs: (0..brokers).map(|_| None).collect(),
            random,
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, SimulatedNetworkState> {
        self.0.lock().unwrap()
    }
}

impl SimulatedNetworkState {
    pub fn step(&mut self, now: u64) {
        self.connections.retain(|wire| {
            let mut wire = wire.lock().unwrap();
            wire.deliver(now, &mut self.random);
            wire.is_gone != [true; 2]
        });
    }

    /// Resets one side of some connection, and perhaps the other. Says whether there was one.
    pub fn cut(&mut self) -> bool {
        let Some(wire) = self.random.choice(&self.connections) else {
            return false;
        };
        let sides: &[usize] = self
            .random
            .choice([&[CLIENT][..], &[BROKER], &[CLIENT, BROKER]])
            .unwrap();
        for &side in sides.iter() {
            wire.lock().unwrap().reset(side);
        }
        true
    }

    /// Stops one direction of some connection until then. Says whether there was one.
    pub fn stall(&mut self, until: u64) -> bool {
        let Some(wire) = self.random.choice(&self.connections) else {
            return false;
        };
        wire.lock().unwrap().pipes[self.random.usize(..2)].stalled_until = until;
        true
    }
}

impl Network for SimulatedNetwork {
    fn broker_names(&self) -> Vec<String> {
        (0..self.state().backlogs.len())
            .map(|index| format!("broker {index}"))
            .collect()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(self.clone()))
    }
}

impl Dialer for SimulatedNetwork {
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Socket>> {
        let SimulatedNetworkState {
            connections: wires,
            backlogs,
            random,
        } = &mut *self.state();
        let backlog = backlogs[broker]
            .as_mut()
            .ok_or(ErrorKind::ConnectionRefused)?;
        let flow = |_| {
            let (bytes, arrived, has_ended, is_finished, is_choked, stalled_until) =
                Default::default();
            OneWayPipe {
                bytes,
                arrived,
                has_ended,
                is_finished,
                is_writer_blocked: is_choked,
                stalled_until,
            }
        };
        let capacity = random.choice([3 << 10, 64 << 10, 1 << 20]).unwrap();
        let wire = Arc::new(Mutex::new(SimulatedConnection {
            pipes: [0, 1].map(flow),
            capacity,
            is_gone: [false; 2],
            readiness: NOT_READY,
        }));
        backlog.push((
            SimulatedSocket(wire.clone(), BROKER),
            ReadinessProbe(wire.clone()),
        ));
        wires.push(wire.clone());
        Ok(Box::new(SimulatedSocket(wire, CLIENT)))
    }

    fn wait_handle(&self) -> WaitHandle {
        WaitHandle::Doorbell(Doorbell::private())
    }

    fn jitter(&mut self) -> u64 {
        self.state().random.u64(..)
    }
}
