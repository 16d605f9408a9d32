//! The members of a cluster, each a process on loopback.

use std::fs;
use std::process::Command;

use embarcadero::Log;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::Directory;
use serde_json::Value;

use super::journals::assert_same_journals;
use super::network::{client, private_address};
use super::process::{ChildProcess, ProcessOutput, TestServer};
use super::wait_until;

pub const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

pub struct ClusterProcesses {
    pub members: Vec<TestServer>,
    pub addresses: Vec<String>,
    pub settings: Vec<String>,
}

impl ClusterProcesses {
    /// A cluster whose members have yet to be started.
    pub fn new(size: usize, changes: &[&str]) -> Self {
        let mut cluster = Self {
            members: Vec::new(),
            addresses: Vec::new(),
            settings: changes.iter().map(|&it| it.into()).collect(),
        };
        for _ in 0..size {
            cluster.configure_another();
        }
        cluster
    }

    pub fn serving(changes: &[&str]) -> Self {
        let mut cluster = Self::new(3, changes);
        cluster.start_all();
        cluster
    }

    /// Adds a member to the settings of the members that are started from now on.
    pub fn configure_another(&mut self) {
        self.members.push(TestServer::new());
        self.addresses.push(private_address());
    }

    pub fn command(&self, member: usize) -> Command {
        let listed = NAMES.iter().zip(&self.addresses);
        let listed: Vec<_> = listed
            .map(|(name, address)| format!("cluster.members.{name}={address}"))
            .collect();
        let changes: Vec<_> = listed
            .iter()
            .chain(&self.settings)
            .map(String::as_str)
            .collect();
        let mut command = self.members[member].serve_command(&changes);
        command.args([
            "--member",
            NAMES[member],
            "--listen",
            &self.addresses[member],
        ]);
        command
    }

    /// Starts a member, and first kills it if it runs.
    pub fn start(&mut self, member: usize) {
        self.start_with(member, &[]);
    }

    pub fn start_with(&mut self, member: usize, arguments: &[&str]) {
        self.kill(member);
        self.members[member].server =
            Some(ChildProcess::start(self.command(member).args(arguments)));
    }

    /// Returns the leader.
    pub fn start_all(&mut self) -> usize {
        for member in 0..self.members.len() {
            self.start(member);
        }
        self.settle()
    }

    /// Kills a member, and deletes its regions as the loss of its host would.
    pub fn kill(&mut self, member: usize) {
        let server = &mut self.members[member];
        server.lose_region();
        // A member that does not lead has its small region outside `region.path`.
        if let Ok(directory) = Directory::open(&server.dir)
            && let Ok(Some(file)) = RegionLocatorFile::read(&directory)
        {
            let _ = fs::remove_file(file.path);
        }
    }

    /// Kills a member, and deletes its directory.
    pub fn wipe(&mut self, member: usize) {
        self.kill(member);
        fs::remove_dir_all(&self.members[member].dir).unwrap();
    }

    pub fn brokers(&self) -> String {
        self.addresses.join(",")
    }

    pub fn log(&self) -> Log {
        Log::connect(self.brokers()).unwrap()
    }

    /// Runs a command that names every member's broker.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> ProcessOutput {
        client(&self.brokers(), arguments).wait()
    }

    #[track_caller]
    pub fn publish(&self, input: &[u8]) {
        let file = self.members[0].file(input);
        self.run(&["publish", file.to_str().unwrap()]).ok();
    }

    #[track_caller]
    pub fn await_line(&mut self, member: usize, phrase: &str) {
        self.members[member].await_line(phrase);
    }

    fn running(&self) -> Vec<usize> {
        (0..self.members.len())
            .filter(|&it| self.members[it].server.is_some())
            .collect()
    }

    /// Waits for a status that `holds`, through any member that runs.
    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut found = None;
        wait_until(what, || {
            let status_of =
                |member: usize| Log::attach(&self.members[member].dir).ok()?.status().ok();
            let statuses = self.running().into_iter().filter_map(status_of);
            found = statuses
                .map(|status| serde_json::to_value(status).unwrap())
                .find(&holds);
            found.is_some()
        });
        found.unwrap()
    }

    /// Waits until each running member leads or is a standby, and returns the leader.
    #[track_caller]
    pub fn settle(&mut self) -> usize {
        let running = self.running();
        for &member in &running {
            self.await_line(member, "serving");
        }
        let status = self.await_status("every member has caught up", |status| {
            let is_in = |&it: &usize| ["active", "standby"].contains(&state_of(status, it));
            status["durable_waits"].is_null()
                && running.iter().all(is_in)
                && running.iter().any(|&it| state_of(status, it) == "active")
        });
        NAMES
            .iter()
            .position(|&name| status["active"] == name)
            .unwrap()
    }

    /// Stops every running member once it has every durable entry, and compares their journals.
    #[track_caller]
    pub fn stop_and_compare(&mut self) {
        self.settle();
        let running = self.running();
        for &member in &running {
            // A read waits until its member has caught up.
            self.members[member].run(&["read", "--last", "1"]).ok();
        }
        for &member in &running {
            self.members[member].stop();
        }
        assert_same_journals(running.iter().map(|&member| &self.members[member]));
    }
}

impl Drop for ClusterProcesses {
    fn drop(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
        }
    }
}

/// A member's state in a status, or an empty text if the status does not list the member.
pub fn state_of(status: &Value, member: usize) -> &str {
    let members = status["members"].as_array().unwrap();
    let listed = members.iter().find(|it| it["name"] == NAMES[member]);
    listed.map_or("", |it| it["state"].as_str().unwrap())
}
