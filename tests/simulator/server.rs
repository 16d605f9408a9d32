//! The production server on a simulated disk, with new settings at each start.

use std::sync::Arc;

use embarcadero::{Error, ErrorCode, Log, Settings};
use embarcadero_protocol::{ClockReading, Counter};
use embarcadero_server::{ServerCore, ServerRole, Startup, StopCause};
use embarcadero_shm::crash;
use embarcadero_storage::journal::Disk;
use fastrand::Rng;

use crate::EventCounts;
use crate::disk::{DeferredWriteBackend, SimulatedDisk};

/// For each setting, the values that a seed chooses from.
pub type SettingChoices = &'static [(&'static str, &'static [&'static str])];

/// The first few are chosen at every start.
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
    ("keys.max", &["24"]),
    ("keys.ttl", &["300ms", "7d"]),
    ("hold.per_session", &["3", "1000"]),
    ("retry.first_request", &["2ms"]),
    ("retry.resend_after", &["20ms"]),
    ("order4.hold", &["30ms"]),
    ("order4.ban", &["1s"]),
    ("order5.deadline", &["200ms"]),
];
pub const MAX_KEYS: usize = 24;
const CHOSEN_AT_EVERY_START: usize = 4;

pub struct SimulatedServer {
    pub running: Option<ServerCore>,
    joining: Option<Box<Startup>>,
    pub disk: SimulatedDisk,
    pub has_started: bool,
    pub restart_at: u64,
    pub settings: Settings,
    /// The brokers through which a member reaches the others.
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
        Self {
            running: None,
            joining: None,
            disk,
            has_started: false,
            restart_at: 0,
            settings,
            peers,
        }
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }

    pub fn is_joining(&self) -> bool {
        self.joining.is_some()
    }

    /// Starts it, or lets a member go on joining. It is killed if it comes to more than `life` points.
    pub fn start(
        &mut self,
        life: u32,
        now: ClockReading,
        random: &mut Rng,
        tally: &mut EventCounts,
    ) {
        // A committee's region has a size of its own.
        let choices = &CHOICES[..CHOSEN_AT_EVERY_START - usize::from(self.peers.is_some())];
        let disk = self.disk();
        let mut random = random.fork();
        let started = crash::kill_after(life, || {
            if let Some(joining) = &mut self.joining {
                return joining.step(now);
            }
            let settings = choose(self.settings.clone(), choices, &mut random);
            let spool = Box::new(DeferredWriteBackend::new(random));
            let role = match &self.peers {
                Some(peers) => ServerRole::Member {
                    peers: peers.remote(),
                },
                None => ServerRole::Lone,
            };
            let mut startup = Startup::begin(&role, role.configure(&settings)?, disk, spool)?;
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
            None => tally.count("kills during start-up"),
            // A member may need room for a new journal at any start.
            Some(Err(error))
                if error.code() == ErrorCode::DiskFull
                    && (!self.has_started || self.peers.is_some()) => {}
            Some(Err(error)) => assert_injected(&error, tally),
        }
        crash::drop_as_killed(self.joining.take());
    }

    /// Steps one of its parts, which is killed, and the rest with it, if it comes to more than `life` points.
    pub fn step(&mut self, part: usize, life: u32, now: ClockReading, tally: &mut EventCounts) {
        let Some(server) = &mut self.running else {
            return;
        };
        let ordered = server.has_sequencer();
        match crash::kill_after(life, || server.step(part, now)) {
            Some(Ok(_)) if server.has_exited() => {
                return self.stop(life, tally);
            }
            Some(Ok(_)) => {
                return tally.add(
                    "members deposed",
                    (ordered && !server.has_sequencer()).into(),
                );
            }
            Some(Err(StopCause::Restart(_))) => tally.count("journals seeded"),
            Some(Err(StopCause::Failed(error))) => assert_injected(&error, tally),
            None => tally.count("kills in the middle of a step"),
        }
        self.kill();
    }

    /// As SIGTERM does.
    pub fn leave(&mut self, life: u32, tally: &mut EventCounts) {
        if let Some(joining) = self.joining.take() {
            crash::kill_after(life, || joining.abandon().unwrap());
        }
        match &mut self.running {
            Some(member) if self.peers.is_some() => member.controller().request_stop(),
            _ => self.stop(life, tally),
        }
    }

    fn stop(&mut self, life: u32, tally: &mut EventCounts) {
        let Some(server) = self.running.take().inspect(check_shadow) else {
            return;
        };
        match crash::kill_after(life, || server.stop()) {
            Some(Ok(())) => tally.count("clean stops"),
            Some(Err(error)) => assert_injected(&error, tally),
            None => tally.count("kills during a stop"),
        }
    }

    pub fn kill(&mut self) {
        crash::drop_as_killed((
            self.joining.take(),
            self.running.take().inspect(check_shadow),
        ));
    }
}

fn check_shadow(server: &ServerCore) {
    let seat = server
        .region()
        .member_slot(server.region().member().unwrap_or(0));
    assert_eq!(
        seat.total_counters()[Counter::ShadowDifferences],
        0,
        "the plain model disagrees"
    );
}

/// Nothing but a failed sync may stop a server, or keep it from starting.
fn assert_injected(error: &Error, tally: &mut EventCounts) {
    assert!(
        error.to_string().ends_with("injected"),
        "the server has failed: {error}"
    );
    tally.count("failed syncs");
}
