//! Three members of a committee, each a process with a broker.

use std::fs;
use std::process::Command;

use embarcadero::Log;
use serde_json::Value;

use super::journals::assert_same_journals;
use super::network::private_address;
use super::process::{ChildProcess, TestServer};
use super::wait_until;

pub const NAMES: [&str; 3] = ["a", "b", "c"];

pub struct CommitteeProcesses {
    pub members: [TestServer; 3],
    pub addresses: [String; 3],
    pub settings: Vec<String>,
}

impl CommitteeProcesses {
    /// A committee whose members have yet to be started.
    pub fn new(changes: &[&str]) -> Self {
        let members = [(); 3].map(|()| TestServer::new());
        let addresses = [(); 3].map(|()| private_address());
        let endpoints = NAMES
            .iter()
            .zip(&addresses)
            .map(|(name, address)| format!("committee.members.{name}={address}"));
        let region = [
            format!("region.path={}", members[0].memory.path().display()),
            "region.lanes=18".into(),
        ];
        let settings = endpoints
            .chain(region)
            .chain(changes.iter().map(|&it| it.into()))
            .collect();
        Self {
            members,
            addresses,
            settings,
        }
    }

    pub fn serving(changes: &[&str]) -> Self {
        let mut committee = Self::new(changes);
        committee.start_all();
        committee
    }

    pub fn command(&self, member: usize, changes: &[&str]) -> Command {
        let settings = self
            .settings
            .iter()
            .map(String::as_str)
            .chain(changes.iter().copied());
        let mut command = self.members[member].serve_command(&settings.collect::<Vec<_>>());
        command.args([
            "--member",
            NAMES[member],
            "--listen",
            &self.addresses[member],
        ]);
        command
    }

    /// Starts a member, and first kills it if it runs.
    pub fn start(&mut self, member: usize, arguments: &[&str]) {
        self.kill(member);
        self.members[member].server = Some(ChildProcess::start(
            self.command(member, &[]).args(arguments),
        ));
    }

    pub fn start_all(&mut self) {
        for member in 0..3 {
            self.start(member, &[]);
        }
        self.settle();
    }

    pub fn kill(&mut self, member: usize) {
        self.members[member].server = None;
    }

    /// Kills every member, and deletes the region.
    pub fn lose_region(&mut self) {
        for member in 0..3 {
            self.kill(member);
        }
        self.members[0].lose_region();
    }

    pub fn brokers(&self) -> String {
        self.addresses.join(",")
    }

    #[track_caller]
    pub fn await_line(&mut self, member: usize, phrase: &str) {
        self.members[member].await_line(phrase);
    }

    /// Waits for a status that `holds`, through any member that runs.
    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let mut found = Value::Null;
        wait_until(what, || {
            let running = self.members.iter().filter(|test_server| {
                test_server.server.is_some() && test_server.dir.join("region").exists()
            });
            let status = running
                .into_iter()
                .find_map(|test_server| Log::attach(&test_server.dir).ok()?.status().ok());
            found = serde_json::to_value(status).unwrap();
            !found.is_null() && holds(&found)
        });
        found
    }

    /// Waits until each started member is active or a standby, and returns the active member.
    #[track_caller]
    pub fn settle(&mut self) -> usize {
        let running: Vec<_> = (0..3)
            .filter(|&it| self.members[it].server.is_some())
            .collect();
        for &member in running.iter() {
            self.await_line(member, "serving");
        }
        let status = self.await_status("every member has caught up", |status| {
            let is_in = |&it: &usize| {
                ["active", "standby"]
                    .map(Value::from)
                    .contains(&status["members"][it]["state"])
            };
            running.iter().all(is_in) && running.iter().any(|&it| status["active"] == NAMES[it])
        });
        NAMES
            .iter()
            .position(|&name| status["active"] == name)
            .unwrap()
    }

    /// Stops every member once each has every ordered entry, and checks that their journals are the
    /// same.
    #[track_caller]
    pub fn stop_and_compare(&mut self) {
        self.settle();
        self.await_status("every journal has it all", |status| {
            (0..3).all(|it| status["members"][it]["synced_seq"] == status["committed_seq"])
        });
        for test_server in &mut self.members {
            test_server.stop();
        }
        assert_eq!(
            fs::read_dir(&self.members[0].memory).unwrap().count(),
            0,
            "the region is left"
        );
        assert_same_journals(self.members.iter());
    }
}
