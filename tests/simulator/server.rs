//! The production server on the simulated disk, with new settings at each start.

use std::sync::Arc;

use embarcadero::unstable::journal::Disk;
use embarcadero::unstable::protocol::{Counter, Counters, Now};
use embarcadero::unstable::{self, Assembly};
use embarcadero::{Error, ErrorCode, Settings};
use embarcadero_shm::{Region, crash};
use fastrand::Rng;
use tempfile::TempDir;

use crate::Tally;
use crate::disk::{SimulatedDisk, SlowSpool};
use crate::oracle::Oracle;

/// For each setting, the values that a seed chooses from. The first few are chosen at every start.
const CHOICES: [(&str, &[&str]); 21] = [
    ("sequencer.shards", &["1", "1", "2", "5"]),
    ("sequencer.collectors", &["1", "1", "2"]),
    ("region.size", &["1408KiB", "1408KiB", "3MiB"]),
    ("journal.segment_size", &["2KiB", "50KiB", "1MiB"]),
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

pub struct Server {
    pub running: Option<Assembly>,
    pub disk: SimulatedDisk,
    pub has_started: bool,
    settings: Settings,
    memory: TempDir,
    /// The last that was served.
    region: Option<Region>,
    was_region_lost: bool,
}

fn choose(settings: Settings, choices: &[(&str, &[&str])], random: &mut Rng) -> Settings {
    choices
        .iter()
        .fold(settings, |it, (key, values)| it.with(key, random.choice(*values).unwrap()).unwrap())
}

impl Server {
    pub fn new(random: &mut Rng) -> Self {
        let memory = TempDir::new_in("/dev/shm").unwrap();
        let settings =
            Settings::default().with("region.path", memory.path().to_str().unwrap()).unwrap();
        let (settings, disk) =
            (choose(settings, &CHOICES, random), SimulatedDisk::new(random.fork()));
        Self {
            running: None,
            disk,
            has_started: false,
            settings,
            memory,
            region: None,
            was_region_lost: false,
        }
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        Arc::new(self.disk.clone())
    }

    pub fn has_retention(&self) -> bool {
        self.settings
            .to_string()
            .lines()
            .any(|line| line.starts_with("journal.retain") && !line.contains("= \"off\""))
    }

    pub fn key_ttl(&self) -> std::time::Duration {
        let settings = self.settings.to_string();
        let line = settings.lines().find(|line| line.starts_with("keys.ttl")).unwrap();
        humantime::parse_duration(line.split('"').nth(1).unwrap()).unwrap()
    }

    /// It is killed if it comes to more than `life` points.
    pub fn start(
        &mut self,
        life: u32,
        now: Now,
        oracle: &mut Oracle,
        random: &mut Rng,
        tally: &mut Tally,
    ) {
        let settings = choose(self.settings.clone(), &CHOICES[..CHOSEN_AT_EVERY_START], random);
        let (disk, spool) = (self.disk(), Box::new(SlowSpool::new(random.fork())));
        let started = crash::after(life, || Assembly::start(disk, &settings, spool, now.time));
        self.region.as_ref().inspect(|region| oracle.observe(region));
        // Clients learn that their region is given up even from a start that gets no further.
        let survivor =
            |region: &Region| unstable::survivor_of(&self.disk, region.identity().incarnation);
        if let Some(base) = self.region.as_ref().and_then(survivor) {
            tally.add("entries lost with a region", oracle.end().saturating_sub(base));
            oracle.cut(base, std::mem::take(&mut self.was_region_lost));
            self.region = None;
        }
        match started {
            None => tally.count("kills during start-up"),
            Some(Err(error)) if error.code() == ErrorCode::DiskFull && !self.has_started => {}
            Some(Err(error)) => excuse(&error, tally),
            Some(Ok(server)) => {
                let (identity, seat) = (server.region().identity(), server.region().seat());
                if self
                    .region
                    .replace(server.region().clone())
                    .is_some_and(|it| it.identity() == identity)
                {
                    tally.count("regions adopted");
                } else {
                    oracle.cut(seat.durable(), false);
                    self.was_region_lost = false;
                }
                oracle.observe(server.region());
                (self.running, self.has_started, self.disk.platter().has_phantoms) =
                    (Some(server), true, false);
            }
        }
    }

    /// Steps one of its parts, which is killed, and the rest with it, if it comes to more than `life` points.
    pub fn step(
        &mut self,
        part: usize,
        life: u32,
        now: Now,
        oracle: &mut Oracle,
        tally: &mut Tally,
    ) {
        let Some(server) = self.running.as_mut().filter(|it| part < it.parts()) else { return };
        let stepped = crash::after(life, || server.step(part, now));
        oracle.observe(server.region());
        match stepped {
            Some(Ok(_)) => return,
            Some(Err(error)) => excuse(&error, tally),
            None => tally.count("kills in the middle of a step"),
        }
        self.kill();
    }

    pub fn stop(&mut self, life: u32, oracle: &mut Oracle, tally: &mut Tally) {
        let Some(server) = self.running.take().inspect(check_shadow) else { return };
        let region = server.region().clone();
        match crash::after(life, || server.stop()) {
            Some(Ok(())) => tally.count("clean stops"),
            Some(Err(error)) => excuse(&error, tally),
            None => tally.count("kills during a stop"),
        }
        oracle.observe(&region);
    }

    pub fn kill(&mut self) {
        crash::bury(self.running.take().inspect(check_shadow));
    }

    /// Clients that have it mapped can still read it.
    pub fn lose_region(&mut self) {
        self.kill();
        std::fs::read_dir(&self.memory)
            .unwrap()
            .for_each(|it| std::fs::remove_file(it.unwrap().path()).unwrap());
        self.was_region_lost = true;
    }
}

fn check_shadow(server: &Assembly) {
    assert_eq!(
        Counters::of(&server.region().seat())[Counter::ShadowDifferences],
        0,
        "the plain model disagrees"
    );
}

/// Nothing but a failed sync may stop a server, or keep it from starting.
fn excuse(error: &Error, tally: &mut Tally) {
    assert!(error.to_string().ends_with("injected"), "the server has failed: {error}");
    tally.count("failed syncs");
}
