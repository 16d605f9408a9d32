//! Runs a server on loopback and drives it over a single connection, which keeps the records in
//! order.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::measure::{Figures, WARM_UP, round_trips};
use crate::record::Records;
use crate::{Run, Work, stop};

const PATIENCE: Duration = Duration::from_secs(30);
const BURSTS_IN_FLIGHT: usize = 4;
/// The most record bytes in one burst. The limit keeps bursts of large records far below what the
/// servers will buffer.
const BURST_BYTES: usize = 1 << 20;

pub trait Client {
    /// Returns the number of records in each write of a streaming run.
    fn burst(&self) -> usize;
    /// Sends the next `count` records in one write.
    fn publish(&mut self, records: &mut Records, count: usize) -> Result<()>;
    /// Waits for the acknowledgements of the oldest `publish`, which had `count` records.
    fn confirm(&mut self, count: usize) -> Result<()>;
    /// Returns the number of records that the server reports as stored.
    fn stored(&mut self) -> Result<u64>;
    /// Fetches and checks the next `count` records.
    fn read_back(&mut self, records: &mut Records, count: usize) -> Result<()>;
}

pub fn measure(mut client: impl Client, run: &Run) -> Result<Figures> {
    let mut sent = Records::new(run.size);
    let figures = match run.work {
        Work::Stream => {
            stream(&mut client, &mut sent, WARM_UP)?;
            stream(&mut client, &mut sent, run.duration)?
        }
        Work::RoundTrip => round_trips(run.duration, || {
            client.publish(&mut sent, 1)?;
            client.confirm(1)
        })?,
    };
    let stored = client.stored()?;
    ensure!(
        stored == sent.count(),
        "the server has {stored} records of {}",
        sent.count()
    );
    let mut came = Records::new(run.size);
    while came.count() < stored {
        stop::check()?;
        let count = (BURST_BYTES / run.size).min((stored - came.count()) as usize);
        client
            .read_back(&mut came, count)
            .context("cannot read the records back")?;
    }
    Ok(figures)
}

/// Keeps several bursts in flight, so that the server never waits for the client.
fn stream(client: &mut impl Client, sent: &mut Records, duration: Duration) -> Result<Figures> {
    let burst = client.burst().min(BURST_BYTES / sent.size());
    let before = sent.count();
    let began = Instant::now();
    (0..BURSTS_IN_FLIGHT).try_for_each(|_| client.publish(sent, burst))?;
    while began.elapsed() < duration {
        stop::check()?;
        client.confirm(burst)?;
        client.publish(sent, burst)?;
    }
    (0..BURSTS_IN_FLIGHT).try_for_each(|_| client.confirm(burst))?;
    Ok(Figures::Rate {
        records: sent.count() - before,
        took: began.elapsed(),
    })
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
    socket: BufReader<TcpStream>,
    /// The bytes that `flush` will send.
    pub out: Vec<u8>,
    came: Vec<u8>,
    // This field is declared before `_dir`, so that the server stops writing before its directory
    // is removed.
    _process: Process,
    _dir: TempDir,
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
            socket,
            out: Vec::new(),
            came: Vec::new(),
            _process: process,
            _dir: dir,
        })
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
