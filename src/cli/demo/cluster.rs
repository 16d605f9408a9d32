//! The demo's last part: a publisher sends the input to a cluster of three processes, whose leader
//! is killed halfway.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use embarcadero_io::signals::StopSignal;
use embarcadero_protocol::member_status::MemberState;
use embarcadero_server::cluster::remove_leftover_regions;
use embarcadero_storage::journal::Directory;
use tempfile::TempDir;

use super::input::DemoInput;
use super::process::DemoChildProcess;
use crate::{Error, Log, Result};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// Three members with these settings need less memory than the demo's first part.
const SETTINGS: [&str; 3] = ["region.path=/dev/shm", "region.size=8MiB", "region.lanes=4"];
/// The most bytes of the input that are published, and the longest line among them.
const MAX_BYTES: usize = 2 << 20;
const MAX_LINE: usize = 64 << 10;
const START_TIMEOUT: Duration = Duration::from_secs(60);

pub struct DemoClusterReport {
    pub killed: String,
    pub successor: String,
    /// From the kill until the next record was durable.
    pub pause: Duration,
    pub lines: u64,
    pub is_exact: bool,
}

/// Dropping this kills the members, and removes their regions and directories.
struct DemoCluster {
    members: Vec<DemoChildProcess>,
    addresses: Vec<String>,
    dir: TempDir,
}

impl DemoCluster {
    fn start() -> Result<Self> {
        let mut cluster = Self {
            members: Vec::new(),
            addresses: free_addresses().map_err(Error::system("find free ports"))?,
            dir: super::temporary_directory()?,
        };
        let listed = NAMES.iter().zip(&cluster.addresses);
        let mut settings: Vec<_> = listed
            .map(|(name, address)| format!("cluster.members.{name}={address}"))
            .collect();
        settings.extend(SETTINGS.map(String::from));
        for (name, address) in NAMES.iter().zip(&cluster.addresses) {
            let flags = [
                "--log-level=error",
                "--member",
                name,
                "--listen",
                address,
                "--dir",
            ];
            let mut arguments = Vec::from(flags.map(OsString::from));
            arguments.push(cluster.dir_of(name).into());
            arguments.extend(settings.iter().map(|it| format!("--set={it}").into()));
            cluster
                .members
                .push(DemoChildProcess::start_with("member", &arguments)?);
        }
        Ok(cluster)
    }

    fn dir_of(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn wait_until_formed(&mut self, stop: &StopSignal) -> Result<Log> {
        let started = Instant::now();
        while started.elapsed() < START_TIMEOUT
            && !stop.is_raised()
            && !self.members.iter_mut().any(DemoChildProcess::has_exited)
        {
            if let Ok(status) = Log::attach(self.dir_of(NAMES[0])).and_then(|log| log.status())
                && status
                    .members
                    .iter()
                    .all(|it| matches!(it.state, MemberState::Active | MemberState::Standby))
            {
                return Log::connect(self.addresses.join(","));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(Error::system("finish the demo")(
            "its cluster has not formed",
        ))
    }
}

impl Drop for DemoCluster {
    fn drop(&mut self) {
        self.members.clear();
        for name in NAMES {
            if let Ok(directory) = Directory::open(&self.dir_of(name)) {
                let _ = remove_leftover_regions(&directory);
            }
        }
    }
}

/// Outgoing connections take their ports on 127.0.0.1, so none of them takes one of these.
fn free_addresses() -> std::io::Result<Vec<String>> {
    let mut listeners = Vec::new();
    for _ in NAMES {
        listeners.push(TcpListener::bind("127.0.0.2:0")?);
    }
    listeners
        .iter()
        .map(|listener| Ok(listener.local_addr()?.to_string()))
        .collect()
}

pub fn run(input: &DemoInput, stop: &StopSignal) -> Result<DemoClusterReport> {
    let mut bytes = 0;
    let short_lines = input.lines().filter(|line| line.len() <= MAX_LINE);
    let lines: Vec<&[u8]> = short_lines
        .take_while(|line| {
            bytes += line.len() + 1;
            bytes <= MAX_BYTES
        })
        .collect();
    let mut cluster = DemoCluster::start()?;
    let log = cluster.wait_until_formed(stop)?;
    let mut publisher = log.publisher().open()?;
    let killed = log.status()?.active;
    let leader = NAMES
        .iter()
        .position(|&name| name == killed)
        .expect("a member leads");

    let (first_half, second_half) = lines.split_at(lines.len() / 2);
    for line in first_half {
        publisher.send(line)?;
    }
    let killed_at = Instant::now();
    drop(cluster.members.remove(leader));
    let mut pause = Duration::ZERO;
    for line in second_half {
        publisher.send(line)?;
        if pause.is_zero() {
            publisher.flush()?;
            pause = killed_at.elapsed();
        }
    }
    publisher.close()?;

    let mut expected = lines.iter();
    let mut is_exact = true;
    for record in log.reader().open()? {
        is_exact &= expected.next() == Some(&&record?.data[..]);
    }
    Ok(DemoClusterReport {
        killed,
        successor: log.status()?.active,
        pause,
        lines: lines.len() as u64,
        is_exact: is_exact && expected.next().is_none(),
    })
}
