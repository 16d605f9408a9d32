//! Runs a server on loopback and drives it. A stream and a round trip use a single connection,
//! which keeps the records in order.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::measure::{Figures, WARM_UP, round_trips};
use crate::record::Records;
use crate::writer_loop::{self, SeenNumbers, ServerMessage, WriterProtocol};
use crate::{Run, Work, stop};

pub const PATIENCE: Duration = Duration::from_secs(30);
const BURSTS_IN_FLIGHT: usize = 4;
/// The most bytes of records that are read back at a time.
const READ_BACK_BYTES: usize = 1 << 20;

/// Checks one message that has been read back.
pub type CheckMessage<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub trait Client {
    /// Returns the most messages in each write of a streaming run.
    fn burst(&self) -> usize;
    /// Sends the next `count` messages in one write.
    fn publish(&mut self, records: &mut Records, count: usize) -> Result<()>;
    /// Waits for the acknowledgements of the oldest `publish`, which had `count` messages.
    fn confirm(&mut self, count: usize) -> Result<()>;
    /// Returns the number of messages that the server reports as stored.
    fn stored(&mut self) -> Result<u64>;
    /// Fetches and checks the next `count` messages.
    fn read_back(&mut self, count: usize, check: CheckMessage) -> Result<()>;

    /// See [`WriterProtocol::connect`].
    fn connect_writer(&self, writer: usize) -> Result<TcpStream>;
    /// See [`WriterProtocol::request`].
    fn writer_request(&self, writer: usize, records: &mut Records, out: &mut Vec<u8>);
    /// See [`WriterProtocol::parse`].
    fn parse_for_writer(input: &[u8], out: &mut Vec<u8>) -> Result<Option<ServerMessage>>;
}

/// The writers of one server, which share one sequence of records.
struct Writers<'a, C> {
    client: &'a C,
    records: &'a mut Records,
}

impl<C: Client> WriterProtocol for Writers<'_, C> {
    fn connect(&mut self, writer: usize) -> Result<TcpStream> {
        self.client.connect_writer(writer)
    }

    fn request(&mut self, writer: usize, out: &mut Vec<u8>) {
        self.client.writer_request(writer, self.records, out);
    }

    fn parse(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<Option<ServerMessage>> {
        stop::check()?;
        C::parse_for_writer(input, out)
    }
}

pub fn measure(mut client: impl Client, run: &Run) -> Result<Figures> {
    let mut sent = run.records();
    let figures = match run.work {
        Work::Stream => {
            stream(&mut client, &mut sent, run.in_flight, WARM_UP)?;
            stream(&mut client, &mut sent, run.in_flight, run.duration)?
        }
        Work::RoundTrip => round_trips(run.duration, || {
            client.publish(&mut sent, 1)?;
            client.confirm(1)
        })?,
        Work::FanOut | Work::Group => unreachable!("the caller runs this work itself"),
        Work::ManyWriters => {
            ensure!(run.pack == 1, "each writer sends one record at a time");
            let mut writers = Writers {
                client: &client,
                records: &mut sent,
            };
            Figures::Rate(writer_loop::measure(&mut writers, run.duration)?)
        }
    };
    if let Work::ManyWriters = run.work {
        let mut seen = SeenNumbers::new(sent.count());
        read_all(&mut client, &sent, &mut |it| seen.check(it, sent.body()))?;
        seen.require_all()?;
    } else {
        let mut came = run.records();
        read_all(&mut client, &sent, &mut |it| came.check_next(it))?;
    }
    Ok(figures)
}

/// Reads back as many messages as have been sent, and fails if the server has another number.
fn read_all(client: &mut impl Client, sent: &Records, check: CheckMessage) -> Result<()> {
    let mut left = client.stored()?;
    ensure!(
        left == sent.messages(),
        "the server has {left} messages of {}",
        sent.messages()
    );
    while left > 0 {
        stop::check()?;
        let count = (READ_BACK_BYTES / sent.message_size()).min(left as usize);
        client
            .read_back(count, check)
            .context("cannot read the records back")?;
        left -= count as u64;
    }
    Ok(())
}

/// Keeps several bursts in flight, of about `in_flight` bytes at most together, so that the server
/// never waits for the client.
fn stream(
    client: &mut impl Client,
    sent: &mut Records,
    in_flight: usize,
    duration: Duration,
) -> Result<Figures> {
    let fitting = in_flight / BURSTS_IN_FLIGHT / sent.message_size();
    let burst = client.burst().min(fitting).max(1);
    let before = sent.count();
    let began = Instant::now();
    (0..BURSTS_IN_FLIGHT).try_for_each(|_| client.publish(sent, burst))?;
    while began.elapsed() < duration {
        stop::check()?;
        client.confirm(burst)?;
        client.publish(sent, burst)?;
    }
    (0..BURSTS_IN_FLIGHT).try_for_each(|_| client.confirm(burst))?;
    Ok(Figures::rate(sent.count() - before, began.elapsed()))
}

/// Splits the first line, without its CRLF, from the bytes after it.
pub fn split_line(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    Some((&input[..end.saturating_sub(1)], &input[end + 1..]))
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A server and the connection to it. The Redis and NATS protocols both consist of lines and of
/// blobs with a stated length.
pub struct Server {
    pub address: SocketAddr,
    socket: BufReader<TcpStream>,
    /// The bytes that `flush` will send.
    pub out: Vec<u8>,
    came: Vec<u8>,
    // This field is declared before `dir`, so that the server stops writing before its directory
    // is removed.
    _process: Process,
    dir: TempDir,
}

impl Server {
    /// Starts the executable `name`, which is next to this program, in a new directory within
    /// `parent`. The server's arguments are `flags` and a file that holds `config` for the chosen
    /// port.
    pub fn start(
        name: &str,
        flags: &[&str],
        parent: &Path,
        config: impl FnOnce(u16) -> String,
    ) -> Result<Self> {
        let program = std::env::current_exe()?.with_file_name(name);
        ensure!(
            program.exists(),
            "{} is missing: run bench/peers/install.sh",
            program.display()
        );
        let dir = TempDir::with_prefix_in("embarcadero-peers-", parent)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        fs::write(dir.path().join("config"), config(address.port()))?;
        let log = File::create(dir.path().join("log"))?;
        // With setpriv the kernel kills the server even if this program is killed outright.
        let mut process = Command::new("setpriv")
            .args(["--pdeathsig", "KILL"])
            .arg(program)
            .args(flags)
            .arg("./config")
            .current_dir(&dir)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .map(Process)
            .context("cannot run setpriv, from util-linux")?;

        let began = Instant::now();
        let socket = loop {
            stop::check()?;
            if process.0.try_wait()?.is_some() || began.elapsed() > PATIENCE {
                bail!(
                    "{name} did not start:\n{}",
                    fs::read_to_string(dir.path().join("log"))?
                );
            }
            match TcpStream::connect(address) {
                Ok(socket) => break socket,
                Err(_) => std::thread::sleep(Duration::from_millis(5)),
            }
        };
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let socket = BufReader::with_capacity(256 << 10, socket);
        Ok(Self {
            address,
            socket,
            out: Vec::new(),
            came: Vec::new(),
            _process: process,
            dir,
        })
    }

    /// What the server has logged so far.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.path().join("log"))?)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.socket
            .get_mut()
            .write_all(&self.out)
            .context("cannot write to the server")?;
        self.out.clear();
        Ok(())
    }

    pub fn line(&mut self) -> Result<&str> {
        self.came.clear();
        self.socket
            .read_until(b'\n', &mut self.came)
            .context("the server did not answer")?;
        let line = self
            .came
            .strip_suffix(b"\r\n")
            .context("the server closed the connection")?;
        Ok(str::from_utf8(line)?)
    }

    pub fn blob(&mut self, length: usize) -> Result<&[u8]> {
        self.came.resize(length + 2, 0);
        self.socket
            .read_exact(&mut self.came)
            .context("the server did not finish its answer")?;
        self.came
            .strip_suffix(b"\r\n")
            .context("an answer is longer than the server said")
    }
}
