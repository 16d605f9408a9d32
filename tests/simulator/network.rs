//! Connections that deliver any part of what was written, at any time, and that stall and break.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use embarcadero_io::net::{Dialer, Network, Readiness, Stream, Vigil};
use embarcadero_shm::Bell;
use fastrand::Rng;

const NO_NEWS: Readiness = Readiness {
    read: false,
    write: false,
    closed: false,
};
const CLIENT: usize = 0;
const BROKER: usize = 1;

/// One direction of a connection.
struct Flow {
    bytes: VecDeque<u8>,
    /// How many of those have arrived, and whether the end of the stream has.
    arrived: usize,
    has_ended: bool,
    is_finished: bool,
    /// A write has found no room, so its writer is told when there is some.
    is_choked: bool,
    stalled_until: u64,
}

pub struct Wire {
    /// From each side.
    flows: [Flow; 2],
    capacity: usize,
    /// Each side has been dropped, or has had a reset.
    is_gone: [bool; 2],
    /// As a poller would tell the broker: each change once.
    news: Readiness,
}

/// One side of a connection.
pub struct End(Arc<Mutex<Wire>>, usize);

/// Lets a broker ask for the news of a connection whose end it has given away.
pub struct Tap(Arc<Mutex<Wire>>);

impl Tap {
    pub fn news(&self) -> Option<Readiness> {
        let news = std::mem::replace(&mut self.0.lock().unwrap().news, NO_NEWS);
        (news.read || news.write || news.closed).then_some(news)
    }

    pub fn is_closed(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Read for End {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let Wire {
            flows,
            is_gone,
            news,
            ..
        } = &mut *self.0.lock().unwrap();
        let (flow, mut total) = (&mut flows[1 - self.1], 0);
        for part in parts {
            let count = part.len().min(flow.arrived);
            flow.bytes.read_exact(&mut part[..count])?;
            (flow.arrived, total) = (flow.arrived - count, total + count);
        }
        news.write |= total > 0 && self.1 == CLIENT && std::mem::take(&mut flow.is_choked);
        match total {
            0 if is_gone[self.1] => Err(ErrorKind::ConnectionReset.into()),
            0 if !flow.has_ended => Err(ErrorKind::WouldBlock.into()),
            total => Ok(total),
        }
    }
}

impl Write for End {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let Wire {
            flows,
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
            flow.is_choked |= count < part.len();
        }
        Some(flow.bytes.len() - before)
            .filter(|&count| count > 0)
            .ok_or(ErrorKind::WouldBlock.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for End {
    fn finish(&mut self) {
        self.0.lock().unwrap().flows[self.1].is_finished = true;
    }
}

/// What it has written is still delivered, however late.
impl Drop for End {
    fn drop(&mut self) {
        let mut wire = self
            .0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner());
        (wire.flows[self.1].is_finished, wire.is_gone[self.1]) = (true, true);
    }
}

impl Wire {
    fn carry(&mut self, now: u64, random: &mut Rng) {
        for side in [CLIENT, BROKER] {
            let flow = &mut self.flows[side];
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
            self.news.read |= side == CLIENT && count > 0;
            self.news.closed |= side == CLIENT && ends;
        }
    }

    /// The side reads what has arrived, and no more.
    fn reset(&mut self, side: usize) {
        let flow = &mut self.flows[1 - side];
        flow.bytes.truncate(flow.arrived);
        (flow.is_finished, self.is_gone[side]) = (true, true);
        self.news.closed |= side == BROKER;
    }
}

pub struct Fabric {
    wires: Vec<Arc<Mutex<Wire>>>,
    /// For each broker that is alive, the connections that it has yet to accept.
    pub backlogs: Vec<Option<Vec<(End, Tap)>>>,
    random: Rng,
}

#[derive(Clone)]
pub struct SimulatedNetwork(Arc<Mutex<Fabric>>);

impl SimulatedNetwork {
    pub fn new(brokers: usize, random: Rng) -> Self {
        Self(Arc::new(Mutex::new(Fabric {
            wires: Vec::new(),
            backlogs: (0..brokers).map(|_| None).collect(),
            random,
        })))
    }

    pub fn fabric(&self) -> MutexGuard<'_, Fabric> {
        self.0.lock().unwrap()
    }
}

impl Fabric {
    pub fn step(&mut self, now: u64) {
        self.wires.retain(|wire| {
            let mut wire = wire.lock().unwrap();
            wire.carry(now, &mut self.random);
            wire.is_gone != [true; 2]
        });
    }

    /// Resets one side of some connection, and perhaps the other. Says whether there was one.
    pub fn cut(&mut self) -> bool {
        let Some(wire) = self.random.choice(&self.wires) else {
            return false;
        };
        let sides: &[usize] = self
            .random
            .choice([&[CLIENT][..], &[BROKER], &[CLIENT, BROKER]])
            .unwrap();
        sides
            .iter()
            .for_each(|&side| wire.lock().unwrap().reset(side));
        true
    }

    /// Stops one direction of some connection until then. Says whether there was one.
    pub fn stall(&mut self, until: u64) -> bool {
        let Some(wire) = self.random.choice(&self.wires) else {
            return false;
        };
        wire.lock().unwrap().flows[self.random.usize(..2)].stalled_until = until;
        true
    }
}

impl Network for SimulatedNetwork {
    fn brokers(&self) -> Vec<String> {
        (0..self.fabric().backlogs.len())
            .map(|index| format!("broker {index}"))
            .collect()
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(self.clone()))
    }
}

impl Dialer for SimulatedNetwork {
    fn dial(&mut self, broker: usize) -> io::Result<Box<dyn Stream>> {
        let Fabric {
            wires,
            backlogs,
            random,
        } = &mut *self.fabric();
        let backlog = backlogs[broker]
            .as_mut()
            .ok_or(ErrorKind::ConnectionRefused)?;
        let flow = |_| {
            let (bytes, arrived, has_ended, is_finished, is_choked, stalled_until) =
                Default::default();
            Flow {
                bytes,
                arrived,
                has_ended,
                is_finished,
                is_choked,
                stalled_until,
            }
        };
        let capacity = random.choice([3 << 10, 64 << 10, 1 << 20]).unwrap();
        let wire = Arc::new(Mutex::new(Wire {
            flows: [0, 1].map(flow),
            capacity,
            is_gone: [false; 2],
            news: NO_NEWS,
        }));
        backlog.push((End(wire.clone(), BROKER), Tap(wire.clone())));
        wires.push(wire.clone());
        Ok(Box::new(End(wire, CLIENT)))
    }

    fn vigil(&self) -> Vigil {
        Vigil::Bell(Bell::private())
    }

    fn jitter(&mut self) -> u64 {
        self.fabric().random.u64(..)
    }
}
