//! The client of the row `many-writers`: one thread with many connections, each of which waits for
//! the acknowledgement of one record before it sends the next. The peers' program includes this
//! file too, so that every side has the same client.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const WRITERS: usize = 1000;
const WARM_UP: Duration = Duration::from_millis(200);
const MAX_SILENCE_MILLISECONDS: u16 = 30_000;

/// One server's wire protocol. Writers are numbered from zero.
pub trait WriterProtocol {
    /// Connects the next writer, and returns once it can send records.
    fn connect(&mut self, writer: usize) -> Result<TcpStream>;
    /// Appends the request for the next record to `out`.
    fn request(&mut self, writer: usize, out: &mut Vec<u8>);
    /// Reads the first message in `input`, and appends to `out` any reply that the message needs.
    /// Returns `None` if the message has not arrived whole.
    fn parse(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<Option<ServerMessage>>;
}

/// A message that has arrived whole.
pub struct ServerMessage {
    pub len: usize,
    /// True if the message says that the connection's record is durable.
    pub is_acknowledgement: bool,
}

/// Lets this process, and any that it starts, open a descriptor for each end of each connection.
pub fn raise_descriptor_limit() -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// Returns the records acknowledged each second. Every record has its acknowledgement by then.
pub fn measure(protocol: &mut impl WriterProtocol, duration: Duration) -> Result<f64> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let mut connections = Vec::new();
    for writer in 0..WRITERS {
        let socket = protocol.connect(writer)?;
        socket.set_nodelay(true)?;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, writer as u64))?;
        connections.push(WriterConnection {
            socket,
            input: Vec::new(),
        });
    }
    write_for(&epoll, &mut connections, protocol, WARM_UP)?;
    write_for(&epoll, &mut connections, protocol, duration)
}

struct WriterConnection {
    socket: TcpStream,
    /// The start of a message that has not arrived whole.
    input: Vec<u8>,
}

fn write_for(
    epoll: &Epoll,
    connections: &mut [WriterConnection],
    protocol: &mut impl WriterProtocol,
    duration: Duration,
) -> Result<f64> {
    let began = Instant::now();
    let mut out = Vec::new();
    for (writer, connection) in connections.iter_mut().enumerate() {
        protocol.request(writer, &mut out);
        connection.socket.write_all(&out)?;
        out.clear();
    }
    let mut waiting = connections.len();
    let mut acknowledged = 0u64;
    let mut events = vec![EpollEvent::empty(); connections.len()];
    let mut received = [0; 4096];
    while waiting > 0 {
        let ready = epoll.wait(&mut events, MAX_SILENCE_MILLISECONDS)?;
        ensure!(ready > 0, "{waiting} writers have had no answer");
        let is_over = began.elapsed() >= duration;
        for event in &events[..ready] {
            let writer = event.data() as usize;
            let WriterConnection { socket, input } = &mut connections[writer];
            let len = socket.read(&mut received)?;
            ensure!(len > 0, "the server has closed a connection");
            input.extend_from_slice(&received[..len]);
            while let Some(message) = protocol.parse(input, &mut out)? {
                input.drain(..message.len);
                if message.is_acknowledgement {
                    acknowledged += 1;
                    if is_over {
                        waiting -= 1;
                    } else {
                        protocol.request(writer, &mut out);
                    }
                }
            }
            socket.write_all(&out)?;
            out.clear();
        }
    }
    Ok(acknowledged as f64 / began.elapsed().as_secs_f64())
}

/// Checks that numbered records come back once each, in any order.
pub struct SeenNumbers(Vec<bool>);

impl SeenNumbers {
    pub fn new(sent: u64) -> Self {
        Self(vec![false; sent as usize])
    }

    /// Fails unless `record` is a number that has been sent and not yet seen, followed by `body`.
    pub fn check(&mut self, record: &[u8], body: &[u8]) -> Result<()> {
        let seen = record
            .split_first_chunk()
            .filter(|&(_, rest)| rest == body)
            .and_then(|(&number, _)| self.0.get_mut(u64::from_le_bytes(number) as usize));
        ensure!(
            seen.is_some_and(|seen| !std::mem::replace(seen, true)),
            "a record was not sent, or has come twice"
        );
        Ok(())
    }

    pub fn require_all(&self) -> Result<()> {
        ensure!(self.0.iter().all(|&seen| seen), "a record is missing");
        Ok(())
    }
}
