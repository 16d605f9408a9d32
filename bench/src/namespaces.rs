//! Network namespaces on one bridge, so that a cluster's member can be cut off without root.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::members::{KilledOnDrop, NAMES};

const MARKER: &str = "EMBARCADERO_BENCH_HAS_NAMESPACES";

/// One network namespace for each member. This process is on the bridge between them.
pub struct MemberNamespaces(Vec<KilledOnDrop>);

fn run_script(mut shell: Command, script: &str) -> Result<()> {
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH")?);
    let status = shell.args(["-ec", script]).env("PATH", path).status()?;
    ensure!(
        status.success(),
        "this has failed, and needs iproute2 and nftables: {script}"
    );
    Ok(())
}

pub fn ip_of(member: usize) -> String {
    format!("10.77.0.{}", member + 1)
}

impl MemberNamespaces {
    /// First starts this program again, in a user and a network namespace of its own.
    pub fn create() -> Result<Self> {
        if std::env::var_os(MARKER).is_none() {
            let mut unshare = Command::new("unshare");
            unshare
                .args(["--map-root-user", "--net"])
                .arg(std::env::current_exe()?);
            let error = unshare
                .args(std::env::args_os().skip(1))
                .env(MARKER, "1")
                .exec();
            return Err(error).context("cannot run unshare, from util-linux");
        }
        let bridge = "ip link set lo up; ip link add br0 up type bridge; ip address add 10.77.0.99/24 dev br0";
        run_script(Command::new("sh"), bridge)?;
        let mut namespaces = Self(Vec::new());
        for member in 0..NAMES.len() {
            let mut unshare = Command::new("unshare");
            unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
            let mut holder = KilledOnDrop(
                unshare
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .spawn()?,
            );
            holder
                .0
                .stdout
                .as_mut()
                .expect("it is piped")
                .read_exact(&mut [0])?;
            let pid = holder.0.id();
            namespaces.0.push(holder);
            let link = format!(
                "ip link add v{member} type veth peer name eth0 netns {pid}; ip link set v{member} master br0 up"
            );
            run_script(Command::new("sh"), &link)?;
            let ip = ip_of(member);
            namespaces.run_script(
                member,
                &format!("ip link set lo up; ip address add {ip}/24 dev eth0; ip link set eth0 up"),
            )?;
        }
        Ok(namespaces)
    }

    /// The id of a process in each namespace.
    pub fn processes(&self) -> Vec<u32> {
        self.0.iter().map(|holder| holder.0.id()).collect()
    }

    fn run_script(&self, member: usize, script: &str) -> Result<()> {
        let mut shell = Command::new("nsenter");
        shell.args([
            "--net",
            "--target",
            &self.0[member].0.id().to_string(),
            "sh",
        ]);
        run_script(shell, script)
    }

    /// Drops the packets between a member and the other members, and also those of this process if
    /// `from_clients` is true.
    pub fn cut_off(&self, member: usize, from_clients: bool) -> Result<()> {
        let others = if from_clients {
            "10.77.0.0/24"
        } else {
            "10.77.0.0/29"
        };
        let rules = format!(
            "table ip cut {{
                chain in {{ type filter hook input priority 0; iif eth0 ip saddr {others} drop; }}
                chain out {{ type filter hook output priority 0; oif eth0 ip daddr {others} drop; }}
            }}"
        );
        self.run_script(member, &format!("echo '{rules}' | nft -f -"))
    }

    pub fn reconnect(&self, member: usize) -> Result<()> {
        self.run_script(member, "nft delete table ip cut")
    }
}
