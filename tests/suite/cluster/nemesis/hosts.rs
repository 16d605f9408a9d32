//! Hosts that are network and mount namespaces on one bridge, each with its own `/dev/shm` and its
//! own wall clock.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::support::cluster::NAMES;
use crate::support::process::{ChildProcess, PROGRAM, TestServer};
use crate::support::wait_until;

/// The clients run beside the bridge, and have this host number.
pub const CLIENTS: usize = 99;

pub fn ip_of(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}

pub fn address_of(host: usize) -> String {
    format!("{}:7400", ip_of(host))
}

#[track_caller]
fn run_script(mut shell: Command, script: &str) {
    ChildProcess::start(shell.args(["-ec", script])).wait().ok();
}

pub struct NamespaceHost {
    pub server: TestServer,
    number: usize,
    /// A process that keeps the namespaces alive.
    holder: ChildProcess,
    /// libfaketime reads the wall clock's offset from this file.
    clock_file: PathBuf,
}

impl NamespaceHost {
    /// Call this only in a network namespace that the test has made.
    pub fn create_all() -> Vec<Self> {
        let ip = ip_of(CLIENTS);
        run_script(
            Command::new("sh"),
            &format!(
                "ip link set lo up; ip link add br0 up type bridge; ip address add {ip}/24 dev br0"
            ),
        );
        (0..NAMES.len()).map(Self::create).collect()
    }

    fn create(number: usize) -> Self {
        let hold = "mount -t tmpfs none /dev/shm; echo ready; exec cat";
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--net", "--mount", "sh", "-ec", hold])
            .stdin(std::process::Stdio::piped());
        let holder = ChildProcess::start(&mut unshare);
        wait_until("the namespaces exist", || holder.stdout_len() > 0);
        let pid = holder.id();
        run_script(
            Command::new("sh"),
            &format!(
                "ip link add v{number} type veth peer name eth0 netns {pid}; ip link set v{number} master br0 up"
            ),
        );
        let server = TestServer::new();
        let host = Self {
            clock_file: server.file(b"+0"),
            server,
            number,
            holder,
        };
        host.run_script(&format!(
            "ip link set lo up; ip address add {}/24 dev eth0; ip link set eth0 up
             nft 'add table ip faults; add chain ip faults input {{ type filter hook input priority 0; }}'",
            ip_of(number)
        ));
        host
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--net",
            "--mount",
            "--target",
            &self.holder.id().to_string(),
            program,
        ]);
        command
    }

    #[track_caller]
    fn run_script(&self, script: &str) {
        run_script(self.command("sh"), script);
    }

    /// Starts the host's member, with these hosts in its settings.
    pub fn start(&mut self, members: &[usize]) {
        let mut settings: Vec<_> = members
            .iter()
            .map(|&it| format!("cluster.members.{}={}", NAMES[it], address_of(it)))
            .collect();
        settings.extend(["region.path=/dev/shm", crate::cluster::SMALL_SEGMENTS].map(String::from));
        let serve = self
            .server
            .serve_command(&settings.iter().map(String::as_str).collect::<Vec<_>>());
        let mut faketime = self.command("faketime");
        faketime.args(["-f", "+0", "printenv", "LD_PRELOAD"]);
        let library = ChildProcess::start(&mut faketime).wait().text();
        let mut command = self.command("env");
        command
            .arg(format!("LD_PRELOAD={}", library.trim()))
            .arg(PROGRAM)
            .args(serve.get_args())
            .args([
                "--member",
                NAMES[self.number],
                "--insecure",
                "--listen",
                &address_of(self.number),
            ])
            .env("FAKETIME_TIMESTAMP_FILE", &self.clock_file)
            .env("FAKETIME_CACHE_DURATION", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        self.server.server = Some(ChildProcess::start(&mut command));
    }

    /// Kills the member, and empties the host's shared memory.
    pub fn crash(&mut self) {
        self.server.server = None;
        self.run_script("rm -f /dev/shm/*");
    }

    /// Drops this percentage of the packets that come from another host.
    pub fn drop_packets_from(&self, sender: usize, percent: u32) {
        let ip = ip_of(sender);
        self.run_script(&format!(
            "nft 'add rule ip faults input ip saddr {ip} numgen random mod 100 <= {} drop'",
            percent - 1
        ));
    }

    pub fn heal_network(&self) {
        self.run_script("nft flush chain ip faults input; ip neighbour flush all");
    }

    /// Sets the wall clock this many seconds ahead of the true time.
    pub fn set_clock(&self, offset: i64) {
        fs::rename(
            self.server.file(format!("{offset:+}").as_bytes()),
            &self.clock_file,
        )
        .unwrap();
    }
}
