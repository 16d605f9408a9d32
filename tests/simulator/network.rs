//! Simulated connections, which deliver any prefix of the written bytes at any time, and which
//! stall and break.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};

use embarcadero::Log;
use embarcadero_io::MonotonicClock;
use embarcadero_io::net::{BrokerNetwork, Dialer, ProgressWaitHandle, Socket, SocketReadiness};
use embarcadero_protocol::ServerPolicyForClients;
use embarcadero_shm::Doorbell;
use fastrand::Rng;

const NOT_READY: SocketReadiness = SocketReadiness {
    read: false,
    write: false,
    closed: false,
};
const CLIENT: usize = 0;
const BROKER: usize = 1;

/// One direction of a connection.
#[derive(Default)]
struct OneWayPipe {
    bytes: VecDeque<u8>,
    /// How many of `bytes` have arrived at the reader.
    arrived: usize,
    /// The end of the stream has arrived at the reader.
    has_ended: bool,
    /// The writer has closed the pipe.
    is_finished: bool,
    /// A write has found no room, so the writer is told when there is room again.
    is_writer_blocked: bool,
    stalled_until: u64,
}

pub struct SimulatedConnection {
    /// The pipe that each side writes to.
    pipes: [OneWayPipe; 2],
    capacity: usize,
    /// For each side, true if the side has been dropped or has had a reset.
    is_gone: [bool; 2],
    /// The broker's side's readiness, edge-triggered as a poller reports it.
    readiness: SocketReadiness,
}

/// One side of a connection.
pub struct SimulatedSocket(Arc<Mutex<SimulatedConnection>>, usize);

/// Lets a simulated broker poll a connection whose socket it has handed to the production code.
pub struct ReadinessProbe(Arc<Mutex<SimulatedConnection>>);

impl ReadinessProbe {
    pub fn take_readiness(&self) -> Option<SocketReadiness> {
        let readiness = std::mem::replace(&mut self.0.lock().unwrap().readiness, NOT_READY);
        (readiness.read || readiness.write || readiness.closed).then_some(readiness)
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
            pipes,
            is_gone,
            readiness,
            ..
        } = &mut *self.0.lock().unwrap();
        let pipe = &mut pipes[1 - self.1];
        let mut total = 0;
        for part in parts {
            let count = part.len().min(pipe.arrived);
            pipe.bytes.read_exact(&mut part[..count])?;
            pipe.arrived -= count;
            total += count;
        }
        readiness.write |=
            total > 0 && self.1 == CLIENT && std::mem::take(&mut pipe.is_writer_blocked);
        match total {
            0 if is_gone[self.1] => Err(ErrorKind::ConnectionReset.into()),
            0 if !pipe.has_ended => Err(ErrorKind::WouldBlock.into()),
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
            pipes,
            is_gone,
            capacity,
            ..
        } = &mut *self.0.lock().unwrap();
        let pipe = &mut pipes[self.1];
        let before = pipe.bytes.len();
        if is_gone[self.1] {
            return Err(ErrorKind::BrokenPipe.into());
        }
        for part in parts {
            let count = part.len().min(*capacity - pipe.bytes.len());
            pipe.bytes.extend(&part[..count]);
            pipe.is_writer_blocked |= count < part.len();
        }
        Some(pipe.bytes.len() - before)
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

/// Bytes that the socket has written are still delivered, however late.
impl Drop for SimulatedSocket {
    fn drop(&mut self) {
        let mut connection = self
            .0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        connection.pipes[self.1].is_finished = true;
        connection.is_gone[self.1] = true;
    }
}

impl SimulatedConnection {
    fn deliver(&mut self, now: u64, random: &mut Rng) {
        for side in [CLIENT, BROKER] {
            let pipe = &mut self.pipes[side];
            if now < pipe.stalled_until {
                continue;
            }
            let waiting = pipe.bytes.len() - pipe.arrived;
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
            pipe.arrived += count;
            let ends = count == waiting
                && pipe.is_finished
                && !std::mem::replace(&mut pipe.has_ended, true);
            self.readiness.read |= side == CLIENT && count > 0;
            self.readiness.closed |= side == CLIENT && ends;
        }
    }

    /// Resets one side, which can then read only the bytes that have already arrived.
    fn reset(&mut self, side: usize) {
        let pipe = &mut self.pipes[1 - side];
        pipe.bytes.truncate(pipe.arrived);
        pipe.is_finished = true;
        self.is_gone[side] = true;
        self.readiness.closed |= side == BROKER;
    }
}

pub struct SimulatedNetworkState {
    connections: Vec<Arc<Mutex<SimulatedConnection>>>,
    /// For each broker, the connections that it has yet to accept, or `None` while the broker is
    /// dead.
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

    /// A log that reaches its brokers over this network.
    pub fn log(&self, clock: &Arc<AtomicU64>) -> Log {
        // The policy that a broker's first welcome would have given.
        let policy = ServerPolicyForClients {
            max_record: 8000,
            max_window: 10_000,
            has_journal: true,
            ..ServerPolicyForClients::default()
        };
        Log::on_network(
            Arc::new(self.clone()),
            MonotonicClock::Virtual(clock.clone()),
            policy,
        )
    }

    pub fn state(&self) -> MutexGuard<'_, SimulatedNetworkState> {
        self.0.lock().unwrap()
    }
}

impl SimulatedNetworkState {
    pub fn step(&mut self, now: u64) {
        self.connections.retain(|connection| {
            let mut connection = connection.lock().unwrap();
            connection.deliver(now, &mut self.random);
            connection.is_gone != [true; 2]
        });
    }

    /// For each connection, the bytes that its broker has written and its client has yet to read.
    pub fn unread_by_clients(&self) -> Vec<Vec<u8>> {
        let unread = |connection: &Arc<Mutex<SimulatedConnection>>| {
            connection.lock().unwrap().pipes[BROKER]
                .bytes
                .clone()
                .into()
        };
        self.connections.iter().map(unread).collect()
    }

    /// Resets one or both sides of a random connection. Returns false if there is no connection.
    pub fn cut(&mut self) -> bool {
        let Some(connection) = self.random.choice(&self.connections) else {
            return false;
        };
        let sides: &[usize] = self
            .random
            .choice([&[CLIENT][..], &[BROKER], &[CLIENT, BROKER]])
            .unwrap();
        for &side in sides.iter() {
            connection.lock().unwrap().reset(side);
        }
        true
    }

    /// Stalls one direction of a random connection. Returns false if there is no connection.
    pub fn stall(&mut self, until: u64) -> bool {
        let Some(connection) = self.random.choice(&self.connections) else {
            return false;
        };
        connection.lock().unwrap().pipes[self.random.usize(..2)].stalled_until = until;
        true
    }
}

impl BrokerNetwork for SimulatedNetwork {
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
            connections,
            backlogs,
            random,
        } = &mut *self.state();
        let backlog = backlogs[broker]
            .as_mut()
            .ok_or(ErrorKind::ConnectionRefused)?;

        let capacity = random.choice([3 << 10, 64 << 10, 1 << 20]).unwrap();
        let connection = Arc::new(Mutex::new(SimulatedConnection {
            pipes: Default::default(),
            capacity,
            is_gone: [false; 2],
            readiness: NOT_READY,
        }));
        backlog.push((
            SimulatedSocket(connection.clone(), BROKER),
            ReadinessProbe(connection.clone()),
        ));
        connections.push(connection.clone());
        Ok(Box::new(SimulatedSocket(connection, CLIENT)))
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        ProgressWaitHandle::Doorbell(Doorbell::private())
    }

    fn jitter(&mut self) -> u64 {
        self.state().random.u64(..)
    }
}
