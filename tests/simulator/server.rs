//! The production server on a simulated disk, with new settings at each start.

use std::sync::Arc;

use embarcadero::{Error, ErrorCode, Log, Settings};
use embarcadero_protocol::{ClockReading, Counter};
use embarcadero_server::{AgentStopCause, ServerRole, ServerWithoutThreads, Startup};
use embarcadero_shm::crash;
use embarcadero_storage::journal::Disk;
use fastrand::Rng;

use crate::EventCounts;
use crate::disk::{DeferredWriteBackend, SimulatedDisk};

/// For each setting, the values that a seed chooses from.
pub type SettingChoices = &'static [(&'static str, &'static [&'static str])];

/// The settings of a simulated log. The first `CHOSEN_AT_EVERY_START` change at every start.
pub const CHOICES: SettingChoices = &[
    ("sequencer.shards", &["1", "1", "2", "5"]),
    ("sequencer.collectors", &["1", "1", "2"]),
    ("journal.segment_size", &["2KiB", "50KiB", "1MiB"]),
    ("region.size", &["1408KiB", "1408KiB", "3MiB"]),
    ("journal.retain_size", &["off", "off", "off", "100KiB"]),
    ("journal.retain_age", &["off", "off", "off", "off", "1s"]),
    ("sequencer.shadow", &["false", "true"]),
    ("region.lanes", &["12"]),
    ("sessions.max", &["4096"]),
    ("sessions.ttl", &["7d", "7d", "5s"]),
    ("sessions.anonymous_ttl", &["10m", "10m", "2s"]),
    ("streams.max", &["8"]),
    ("streams.max_members", &["8"]),
    ("keys.max", &["24", "24", "1000"]),
    ("keys.ttl", &["300ms", "7d"]),
    ("hold.per_session", &["3", "1000"]),
    ("retry.first_request", &["2ms"]),
    ("retry.resend_after", &["20ms"]),
    ("order4.hold", &["30ms"]),
    ("order4.ban", &["1s"]),
    ("order5.deadline", &["200ms"]),
];
/// The most agents that a server has.
pub const AGENTS: usize = 15;
/// A number of crash points that no step reaches.
pub const NO_CRASH: u32 = u32::MAX;
const CHOSEN_AT_EVERY_START: usize = 4;

/// One server's disk and settings, and its process while that runs.
pub struct SimulatedServer {
    pub running: Option<ServerWithoutThreads>,
    joining: Option<Box<Startup>>,
    pub disk: SimulatedDisk,
    pub has_started: bool,
    pub restart_at: u64,
    pub settings: Settings,
    /// The settings that get a random value at every start.
    pub chosen_at_start: SettingChoices,
    /// The brokers through which a committee member reaches the other members.
    peers: Option<Log>,
}

pub fn choose(settings: Settings, choices: SettingChoices, random: &mut Rng) -> Settings {
    choices.iter().fold(settings, |it, (key, values)| {
        it.with(key, random.choice(*values).unwrap()).unwrap()
    })
}

impl SimulatedServer {
    pub fn new(settings: Settings, peers: Option<Log>, random: &mut Rng) -> Self {
        let disk = SimulatedDisk::new(random.fork());
        // A committee's region has a size of its own.
        let chosen_at_start = &CHOICES[..CHOSEN_AT_EVERY_START - usize::from(peers.is_some())];
        Self {
            running: None,
            joining: None,
            disk,
            has_started: false,
            restart_at: 0,
            settings,
            chosen_at_start,
            peers,
        }
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }

    pub fn is_joining(&self) -> bool {
        self.joining.is_some()
    }

    /// Starts the server, or advances a start that is under way. The server is killed after
    /// `crash_after` crash points.
    pub fn start(
        &mut self,
        crash_after: u32,
        now: ClockReading,
        random: &mut Rng,
        events: &mut EventCounts,
    ) {
        let disk = self.disk();
        let mut random = random.fork();
        let started = crash::kill_after(crash_after, || {
            if let Some(joining) = &mut self.joining {
                return joining.step(now);
            }
            let settings = choose(self.settings.clone(), self.chosen_at_start, &mut random);
            let backend = Box::new(DeferredWriteBackend::new(random));
            let role = match &self.peers {
                Some(peers) => ServerRole::CommitteeMember {
                    peers: peers.remote(),
                },
                None => ServerRole::Lone,
            };
            let mut startup = Startup::begin(&role, role.configure(&settings)?, disk, backend)?;
            if self.peers.is_none() {
                return startup.step(now);
            }
            self.joining = Some(Box::new(startup));
            Ok(None)
        });
        match started {
            Some(Ok(None)) => return,
            Some(Ok(running)) => {
                self.running = running;
                self.has_started = true;
            }
            None => events.count("kills during start-up"),
            // A member may need room for a new journal at any start.
            Some(Err(error))
                if error.code() == ErrorCode::DiskFull
                    && (!self.has_started || self.peers.is_some()) => {}
            Some(Err(error)) => assert_injected(&error, events),
        }
        crash::drop_as_killed(self.joining.take());
    }

    /// Steps one of the server's agents. The whole server is killed after `crash_after` crash
    /// points.
    pub fn step(
        &mut self,
        agent: usize,
        crash_after: u32,
        now: ClockReading,
        events: &mut EventCounts,
    ) {
        let Some(server) = &mut self.running else {
            return;
        };
        let ordered = server.has_sequencer();
        match crash::kill_after(crash_after, || server.step(agent, now)) {
            Some(Ok(_)) if server.has_exited() => {
                return self.stop(crash_after, events);
            }
            Some(Ok(_)) => {
                return events.add(
                    "members deposed",
                    (ordered && !server.has_sequencer()).into(),
                );
            }
            Some(Err(AgentStopCause::Restart(_))) => events.count("snapshots installed"),
            Some(Err(AgentStopCause::Failed(error))) => assert_injected(&error, events),
            None => events.count("kills in the middle of a step"),
        }
        self.kill();
    }

    /// Asks the server to stop, as SIGTERM does.
    pub fn leave(&mut self, crash_after: u32, events: &mut EventCounts) {
        if let Some(joining) = self.joining.take() {
            crash::kill_after(crash_after, || joining.abandon().unwrap());
        }
        match &mut self.running {
            Some(member) if self.peers.is_some() => member.controller().request_stop(),
            _ => self.stop(crash_after, events),
        }
    }

    fn stop(&mut self, crash_after: u32, events: &mut EventCounts) {
        let Some(server) = self.running.take() else {
            return;
        };
        check_shadow(&server);
        match crash::kill_after(crash_after, || server.stop()) {
            Some(Ok(())) => events.count("clean stops"),
            Some(Err(error)) => assert_injected(&error, events),
            None => events.count("kills during a stop"),
        }
    }

    pub fn kill(&mut self) {
        if let Some(server) = &self.running {
            check_shadow(server);
        }
        crash::drop_as_killed((self.joining.take(), self.running.take()));
    }
}

fn check_shadow(server: &ServerWithoutThreads) {
    let slot = server
        .region()
        .member_slot(server.region().member().unwrap_or(0));
    assert_eq!(
        slot.total_counters()[Counter::ShadowDifferences],
        0,
        "the plain model disagrees"
    );
}

/// Only an injected sync failure may stop a server, or keep it from starting.
fn assert_injected(error: &Error, events: &mut EventCounts) {
    assert!(
        error.to_string().ends_with("injected"),
        "the server has failed: {error}"
    );
    events.count("failed syncs");
}
