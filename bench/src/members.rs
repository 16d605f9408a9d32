//! Three members of a committee or a cluster, each a process.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use embarcadero::Log;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;

pub const NAMES: [&str; 3] = ["a", "b", "c"];
pub const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A process that is killed when this is dropped.
pub struct KilledOnDrop(pub Child);

impl KilledOnDrop {
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id() as i32), signal)?)
    }
}

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct MemberProcesses {
    pub members: Vec<KilledOnDrop>,
    pub addresses: Vec<String>,
    /// If the members run in namespaces of their own, a process in each member's.
    hosts: Vec<u32>,
    settings: Vec<String>,
    dirs: TempDir,
    _memory: TempDir,
}

impl MemberProcesses {
    /// `kind` is `committee` or `cluster`.
    pub fn on_loopback(kind: &str, dirs: TempDir, settings: &[String]) -> Result<Self> {
        let mut free = Vec::new();
        for _ in NAMES {
            free.push(TcpListener::bind("127.0.0.2:0")?);
        }
        let addresses = free.into_iter().map(|it| Ok(it.local_addr()?.to_string()));
        Self::start(
            kind,
            addresses.collect::<Result<_>>()?,
            Vec::new(),
            dirs,
            settings,
        )
    }

    pub fn start(
        kind: &str,
        addresses: Vec<String>,
        hosts: Vec<u32>,
        dirs: TempDir,
        changes: &[String],
    ) -> Result<Self> {
        let memory = tempfile::tempdir_in("/dev/shm")?;
        let mut settings = vec![format!("region.path={}", memory.path().display())];
        for (name, address) in NAMES.iter().zip(&addresses) {
            settings.push(format!("{kind}.members.{name}={address}"));
        }
        settings.extend_from_slice(changes);
        let mut group = Self {
            members: Vec::new(),
            addresses,
            hosts,
            settings,
            dirs,
            _memory: memory,
        };
        for member in 0..NAMES.len() {
            group.members.push(group.spawn(member)?);
        }
        group.await_term(0, true)?;
        Ok(group)
    }

    pub fn dir(&self, member: usize) -> PathBuf {
        self.dirs.path().join(NAMES[member])
    }

    pub fn spawn(&self, member: usize) -> Result<KilledOnDrop> {
        let mut command = crate::embarcadero("serve", &self.dir(member));
        if let Some(host) = self.hosts.get(member) {
            // The program learns from its name that it is to act as the command.
            let as_command = format!(r#"exec -a {} "$0" "$@""#, crate::COMMAND);
            let serve = std::mem::replace(&mut command, Command::new("nsenter"));
            command.args([
                "--net",
                "--target",
                &host.to_string(),
                "bash",
                "-c",
                &as_command,
            ]);
            command
                .arg(std::env::current_exe()?)
                .args(serve.get_args())
                .arg("--insecure");
        }
        command.args([
            "--member",
            NAMES[member],
            "--listen",
            &self.addresses[member],
            "--log-level=error",
        ]);
        command.args(self.settings.iter().map(|it| format!("--set={it}")));
        Ok(KilledOnDrop(command.stdin(Stdio::null()).spawn()?))
    }

    /// Waits for a term later than `after`, and with `all` for every member to be ready. Returns
    /// the term and its member.
    pub fn await_term(&mut self, after: u64, all: bool) -> Result<(u64, usize)> {
        self.await_term_without(None, after, all)
    }

    /// Like [`await_term`](Self::await_term), but does not ask a member that may not answer.
    pub fn await_term_without(
        &mut self,
        absent: Option<usize>,
        after: u64,
        all: bool,
    ) -> Result<(u64, usize)> {
        let since = Instant::now();
        loop {
            let look = |member| Some(json!(Log::attach(self.dir(member)).ok()?.status().ok()?));
            let status = (0..NAMES.len())
                .filter(|&it| Some(it) != absent)
                .find_map(look)
                .unwrap_or_default();
            let is_active = |it: usize| status["members"][it]["state"] == "active";
            let is_in = |it: usize| is_active(it) || status["members"][it]["state"] == "standby";
            if let Some(term) = status["term"].as_u64()
                && term > after
                && (0..NAMES.len()).any(is_active)
                && (!all || (0..NAMES.len()).all(is_in))
            {
                let active = NAMES.iter().position(|&name| status["active"] == name);
                return Ok((term, active.context("no member is active")?));
            }
            let has_failed = all
                && self
                    .members
                    .iter_mut()
                    .any(|it| !matches!(it.0.try_wait(), Ok(None)));
            ensure!(
                !has_failed && since.elapsed() < SETTLE_TIMEOUT,
                "the members have not settled"
            );
            sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for MemberProcesses {
    /// Only a clean stop removes the small regions of a cluster's members.
    fn drop(&mut self) {
        for member in &mut self.members {
            if member
                .signal(Signal::SIGTERM)
                .and(member.signal(Signal::SIGCONT))
                .is_ok()
            {
                let _ = member.0.wait();
            }
        }
    }
}
