//! The client of the rows `fan-out` and `beside-replay`: one thread with many connections, each of
//! which gets numbered records and checks them. The peers' program includes this file too, so that
//! every side has the same client.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

pub const FAN_OUT_READERS: usize = 1000;
/// The publisher stays at most this many records ahead of the average reader, because core NATS
/// drops a reader that falls far behind.
const WINDOW: u64 = 1024;
const BURST: u64 = WINDOW / 4;
const WARM_UP: Duration = Duration::from_millis(200);
const MAX_SILENCE_MILLISECONDS: u16 = 30_000;
/// The most bytes of one read, and of one message.
const BUFFER_BYTES: usize = 512 << 10;

/// One server's wire protocol.
pub trait ReaderProtocol {
    /// Reads the first message in `input`, passes its records to `check`, and appends to `out` any
    /// reply that the message needs. Returns the message's length, or `None` if the message has not
    /// arrived whole.
    fn parse(
        input: &[u8],
        out: &mut Vec<u8>,
        check: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<usize>>;
}

/// Connections that have subscribed.
pub struct ReaderConnections {
    epoll: Epoll,
    connections: Vec<ReaderConnection>,
    buffer: Vec<u8>,
    /// The bytes that follow each record's number.
    body: Vec<u8>,
    pub deliveries: u64,
}

struct ReaderConnection {
    socket: TcpStream,
    /// The start of a message that has not arrived whole.
    input: Vec<u8>,
    /// The number of the record that must come next.
    due: u64,
}

impl ReaderConnections {
    pub fn new(body: &[u8]) -> Result<Self> {
        Ok(Self {
            epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            connections: Vec::new(),
            buffer: vec![0; BUFFER_BYTES],
            body: body.into(),
            deliveries: 0,
        })
    }

    /// Adds a connection whose first record has the number `due`.
    pub fn add(&mut self, socket: TcpStream, due: u64) -> Result<()> {
        let index = self.connections.len() as u64;
        self.epoll
            .add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, index))?;
        self.connections.push(ReaderConnection {
            socket,
            input: Vec::new(),
            due,
        });
        Ok(())
    }

    /// The number of the record that each connection must get next.
    pub fn due(&self) -> impl Iterator<Item = u64> {
        self.connections.iter().map(|connection| connection.due)
    }

    /// Waits for input, and reads once from some of the connections that have any.
    pub fn receive<P: ReaderProtocol>(&mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        let ready = self.epoll.wait(&mut events, MAX_SILENCE_MILLISECONDS)?;
        ensure!(ready > 0, "the readers have had nothing");
        let mut out = Vec::new();
        for event in &events[..ready] {
            let ReaderConnection { socket, input, due } =
                &mut self.connections[event.data() as usize];
            let (kept, free) = self.buffer.split_at_mut(input.len());
            kept.copy_from_slice(input);
            let len = socket.read(free)?;
            ensure!(len > 0, "the server has closed a connection");
            let mut rest = &self.buffer[..input.len() + len];
            let before = *due;
            let mut check = |record: &[u8]| {
                ensure!(
                    record.split_first_chunk() == Some((&due.to_le_bytes(), &self.body)),
                    "record {due} is not what was sent"
                );
                *due += 1;
                Ok(())
            };
            while let Some(len) = P::parse(rest, &mut out, &mut check)? {
                rest = &rest[len..];
            }
            self.deliveries += *due - before;
            input.clear();
            input.extend_from_slice(rest);
            socket.write_all(&out)?;
            out.clear();
        }
        Ok(())
    }

    /// Returns the deliveries each second, while `publish` sends the given number of records at a
    /// time. Every reader has every record when the clock stops.
    pub fn measure_fan_out<P: ReaderProtocol>(
        &mut self,
        duration: Duration,
        mut publish: impl FnMut(u64) -> Result<()>,
    ) -> Result<f64> {
        let readers = self.connections.len() as u64;
        let mut sent = 0;
        let mut rate = 0.0;
        for phase in [WARM_UP, duration] {
            let began = Instant::now();
            let before = self.deliveries;
            while began.elapsed() < phase {
                while sent + BURST <= self.deliveries / readers + WINDOW {
                    publish(BURST)?;
                    sent += BURST;
                }
                self.receive::<P>()?;
            }
            while self.deliveries < sent * readers {
                self.receive::<P>()?;
            }
            rate = (self.deliveries - before) as f64 / began.elapsed().as_secs_f64();
        }
        ensure!(
            self.due().all(|due| due == sent),
            "a reader has had more records than were sent"
        );
        Ok(rate)
    }
}
