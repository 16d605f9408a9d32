//! Simulates a lone server whose log loses records on purpose: by deletion, trimming, erasure,
//! retention and compaction. Segments are tiny, so that the cleaner is always at work, and most
//! kills and power cuts are aimed at the cleaner. The batches have attributes, and many are atomic.

mod oracle;
mod readers;
mod workload;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero::{Log, Settings, Stream, StreamSettings};
use embarcadero_io::MonotonicClock;
use embarcadero_protocol::{
    ClockReading, LogTimestamp, MetadataRecord, MonotonicTime, OutgoingLaneHeader,
    StreamAdminChange, StreamAdminChangeKind, StreamId,
};
use embarcadero_server::maintenance::verify;
use embarcadero_shm::Region;
use embarcadero_storage::journal::file_format::VersionedFileCodec;
use embarcadero_storage::journal::{CLEANER_FILE, JournalManifest, MERGE_FILE, ReadOnlyJournal};
use fastrand::Rng;
use tempfile::TempDir;

use self::oracle::{RemovalOracle, ServerRetention};
use self::readers::FollowingReader;
use self::workload::{AppendingClient, WorkloadShape};
use crate::deployment::survivor_of;
use crate::server::{AGENTS, NO_CRASH, SettingChoices, SimulatedServer, choose};
use crate::streams::submit_to_server_lane;
use crate::{EventCounts, check, simulate};

const FIXED_SEEDS: u64 = 48;
/// The events that the fixed seeds must produce.
const EVENTS: &[&str] = &[
    "atomic batches",
    "atomic batches refused",
    "audits",
    "audits of the journal alone",
    "batches deduplicated",
    "deliveries to followers",
    "entries lost with a region",
    "expired records missed",
    "failed syncs",
    "full disks",
    "kills during a rewrite",
    "names used again",
    "null values missed",
    "power cuts",
    "readers of deleted streams",
    "readers trimmed",
    "superseded records missed",
    "sweeps",
];

const CHOICES: SettingChoices = &[
    ("region.lanes", &["12"]),
    ("sessions.max", &["4096"]),
    ("streams.max", &["8"]),
    ("streams.max_members", &["8"]),
    ("keys.max", &["2000"]),
    ("sequencer.shadow", &["false", "true"]),
];
const CHOICES_AT_EVERY_START: SettingChoices = &[
    ("sequencer.shards", &["1", "1", "2"]),
    ("journal.segment_size", &["2KiB", "2KiB", "8KiB", "50KiB"]),
    ("region.size", &["1408KiB", "1408KiB", "3MiB"]),
    ("cleaner.max_delay", &["1s", "1d"]),
    ("cleaner.memory", &["1KiB", "1MiB"]),
];
const STREAM_NAMES: [&str; 3] = ["a", "b", "c"];
const CLIENTS: usize = 2;
const READERS: usize = 3;

/// The indexes of two of the server's agents. The snapshot agent steps the cleaner.
const JOURNAL_AGENT: usize = 0;
const SNAPSHOT_AGENT: usize = 1;
const PROGRESS_FORMAT: VersionedFileCodec = VersionedFileCodec::new(*b"EMBRCCLN");

const WALL_CLOCK_LEAD: u64 = 1_800_000_000_000_000_000;
const LONGEST_STEP: Duration = Duration::from_millis(2);
/// The steps within which an awaited condition must hold, once faults have stopped.
const PROGRESS_STEPS: u32 = 100_000;

/// The first fields of the cleaner's file. A stepped server has no admin socket to ask.
#[derive(Clone, Copy, Default)]
struct CleanerProgress {
    swept_through: u64,
    answered: u64,
}

#[derive(Clone, Copy)]
enum Fault {
    KillServer,
    StopServer,
    LoseRegion,
    CutPower,
    FillDisk,
    FailSync,
    KillClient,
    KillReader,
}

const FAULTS: [Fault; 8] = [
    Fault::KillServer,
    Fault::StopServer,
    Fault::LoseRegion,
    Fault::CutPower,
    Fault::FillDisk,
    Fault::FailSync,
    Fault::KillClient,
    Fault::KillReader,
];

struct RemovalSimulation<'a> {
    seed: u64,
    random: Rng,
    clock: Arc<AtomicU64>,
    clients: Vec<AppendingClient>,
    readers: Vec<FollowingReader>,
    /// The streams that clients know of. Some may have been deleted since the lookup.
    handles: Vec<Stream>,
    server: SimulatedServer,
    /// The last region that clients could enter.
    region: Option<Region>,
    /// The most that the cleaner has claimed to have done.
    cleaned: CleanerProgress,
    /// While this is false there are no faults, no new batches and no changes to streams.
    is_busy: bool,
    /// One in this many steps of a rewrite is a chance for a kill. Other steps have fewer.
    kill_interval: u32,
    oracle: RemovalOracle,
    events: &'a mut EventCounts,
    memory: TempDir,
}

fn run_seed(seed: u64, events: &mut EventCounts) {
    let mut simulation = RemovalSimulation::new(seed, events);
    simulation.run_with_faults();
    simulation.check_progress();
    simulation.audit_after_stop();
}

impl<'a> RemovalSimulation<'a> {
    fn new(seed: u64, events: &'a mut EventCounts) -> Self {
        let mut random = Rng::with_seed(seed);
        let memory = TempDir::new_in("/dev/shm").unwrap();
        let mut settings = choose(Settings::default(), CHOICES, &mut random)
            .with("region.path", memory.path().to_str().unwrap())
            .unwrap();
        let retention = ServerRetention {
            age: (random.u8(..6) == 0).then_some(Duration::from_secs(2)),
            has_size: random.u8(..6) == 0,
        };
        if retention.age.is_some() {
            settings = settings.with("journal.retain_age", "2s").unwrap();
        }
        if retention.has_size {
            settings = settings.with("journal.retain_size", "20KiB").unwrap();
        }
        let mut server = SimulatedServer::new(settings, None, &mut random);
        server.chosen_at_start = CHOICES_AT_EVERY_START;

        let clock = Arc::<AtomicU64>::default();
        let log = || Log::on_disk(server.disk(), MonotonicClock::Virtual(clock.clone()));
        let shape = WorkloadShape::random(&mut random);
        Self {
            seed,
            clients: (0..CLIENTS)
                .map(|_| AppendingClient::new(log(), shape))
                .collect(),
            readers: (0..READERS)
                .map(|_| FollowingReader::new(log(), &mut random))
                .collect(),
            handles: Vec::new(),
            region: None,
            cleaned: CleanerProgress::default(),
            is_busy: true,
            kill_interval: random.choice([3, 10, 100]).unwrap(),
            oracle: RemovalOracle::new(retention),
            server,
            clock,
            random,
            events,
            memory,
        }
    }

    /// A handle that has cached nothing, like that of a new process.
    fn new_log(&self) -> Log {
        let clock = MonotonicClock::Virtual(self.clock.clone());
        Log::on_disk(self.server.disk(), clock)
    }

    fn now(&self) -> ClockReading {
        let tick = self.clock.load(Relaxed);
        ClockReading {
            monotonic: MonotonicTime(tick),
            wall: LogTimestamp(tick + WALL_CLOCK_LEAD),
        }
    }

    fn run_with_faults(&mut self) {
        // Each seed leaves some kinds of fault out, so that the other kinds can reach deep states.
        let mut faults = FAULTS.to_vec();
        faults.retain(|_| self.random.u8(..3) > 0);
        let fault_interval = self.random.choice([200, 1000]).unwrap();
        let operator_interval = self.random.choice([30, 100]).unwrap();
        for _ in 0..self.random.choice([3_000, 8_000]).unwrap() {
            if self.random.u32(..fault_interval) == 0
                && let Some(&fault) = self.random.choice(&faults)
            {
                self.inject(fault);
            }
            if self.random.u32(..operator_interval) == 0 {
                self.step_operator();
            }
            if self.random.u32(..500) == 0 {
                self.audit_if_running();
            }
            self.step();
        }
    }

    /// Advances time and steps one random actor.
    fn step(&mut self) {
        let elapsed = self.random.u64(..LONGEST_STEP.as_nanos() as u64);
        self.clock.fetch_add(elapsed, Relaxed);
        self.oracle.pass_time(Duration::from_nanos(elapsed));
        if self.server.running.is_none() && self.random.u8(..20) == 0 {
            self.start_server();
        }
        if self.random.u8(..200) == 0 {
            self.server.disk.state().is_full = false;
        }
        let Self {
            oracle,
            random,
            events,
            ..
        } = self;
        match random.usize(..AGENTS + CLIENTS + READERS) {
            // The cleaner works in bursts, in which little time passes.
            SNAPSHOT_AGENT => {
                for _ in 0..random.choice([1, 3, 20]).unwrap() {
                    self.step_agent(SNAPSHOT_AGENT);
                }
            }
            agent @ ..AGENTS => self.step_agent(agent),
            actor if actor < AGENTS + CLIENTS => {
                let offers = self.is_busy && random.bool();
                let streams = if offers { &self.handles[..] } else { &[] };
                self.clients[actor - AGENTS].step(streams, oracle, random, events);
            }
            actor if self.server.has_started => {
                self.readers[actor - AGENTS - CLIENTS].step(&self.handles, oracle, random, events);
            }
            _ => {}
        }
    }

    fn is_rewriting(&self) -> bool {
        self.server.disk().open(MERGE_FILE, false).is_ok()
    }

    fn step_agent(&mut self, agent: usize) {
        if self.server.running.is_none() {
            return;
        }
        let (interval, crash_points) = match agent {
            SNAPSHOT_AGENT if self.is_rewriting() => (self.kill_interval, 30),
            SNAPSHOT_AGENT => (4 * self.kill_interval, 20),
            JOURNAL_AGENT => (10 * self.kill_interval, 8),
            _ => (40 * self.kill_interval, 8),
        };
        let crash_after = if self.is_busy && self.random.u32(..interval) == 0 {
            self.random.u32(..crash_points)
        } else {
            NO_CRASH
        };
        self.server
            .step(agent, crash_after, self.now(), self.events);
        self.observe();
        if self.server.running.is_none() {
            let was_rewriting = agent == SNAPSHOT_AGENT && self.is_rewriting();
            self.events
                .add("kills during a rewrite", was_rewriting.into());
            if self.random.bool() {
                self.inject(Fault::CutPower);
            }
        } else if agent == SNAPSHOT_AGENT {
            self.check_cleaner_progress();
        }
    }

    fn observe(&mut self) {
        if let Some(region) = &self.region {
            self.oracle.observe(region, self.events);
        }
    }

    fn start_server(&mut self) {
        let crash_after = if self.is_busy && self.random.u8(..5) == 0 {
            self.random.u32(..40)
        } else {
            NO_CRASH
        };
        self.oracle.note_server_start();
        self.server
            .start(crash_after, self.now(), &mut self.random, self.events);
        self.observe();
        // Clients learn that their region is closed even from a start that then fails.
        if let Some(region) = &self.region
            && let Some(base) = survivor_of(&self.server.disk, region.identity().incarnation)
        {
            self.oracle.cut(base, self.events);
            self.region = None;
        }
        let Some(server) = &self.server.running else {
            return;
        };
        if self.region.replace(server.region().clone()).is_none() {
            self.oracle.durable_by_region.push(0);
        }
        self.observe();
        self.check_files();
        self.audit_if_running();
    }

    fn check_files(&self) {
        let CleanerProgress {
            swept_through,
            answered,
        } = self.cleaned;
        self.oracle
            .check_files(&self.server.disk, swept_through, answered);
    }

    /// Checks the files if the cleaner has finished a sweep since the last call.
    fn check_cleaner_progress(&mut self) {
        // After a failed sync the file may be damaged, and the cleaner then ignores it too.
        let stored = PROGRESS_FORMAT.read(&self.server.disk, CLEANER_FILE);
        if let Ok(Some((swept_through, answered))) = stored
            && (swept_through > self.cleaned.swept_through || answered > self.cleaned.answered)
        {
            self.cleaned = CleanerProgress {
                swept_through,
                answered,
            };
            self.check_files();
            self.events.count("sweeps");
        }
    }

    fn audit_if_running(&mut self) {
        if self.server.running.is_some() {
            self.audit();
        }
    }

    fn has_leftover_segments(&self) -> bool {
        let journal = ReadOnlyJournal::open(&self.server.disk()).unwrap().unwrap();
        let mut found = JournalManifest::segments_in(journal.disk()).unwrap();
        found.retain(|&number| number <= journal.manifest.last_segment);
        found != journal.segment_numbers().unwrap()
    }

    fn audit(&mut self) -> bool {
        let log = self.new_log();
        let last_record = self.oracle.records.last().map_or(0, |it| it.entry);
        let server = self.server.running.as_ref();
        let is_in_region =
            server.is_some_and(|it| it.region().active_slot().goi().oldest() < last_record);
        let has_leftovers = self.has_leftover_segments();
        self.events
            .add("audits beside a merge's leftovers", has_leftovers.into());
        readers::audit(
            &log,
            &self.handles,
            !is_in_region,
            &self.oracle,
            &mut self.random,
            self.events,
        )
    }

    /// Looks the streams up, and checks the list against the durable log.
    fn refresh_handles(&mut self) {
        self.handles = self.new_log().streams().unwrap();
        let mut listed: Vec<_> = self.handles.iter().map(|it| (it.id(), &it.name)).collect();
        listed.sort_unstable();
        let durable = self.oracle.durable;
        let mut expected = Vec::new();
        for (&id, stream) in &self.oracle.streams {
            if stream.created <= durable && stream.deleted_by.is_none_or(|entry| entry > durable) {
                expected.push((id, &stream.name));
            }
        }
        assert_eq!(listed, expected, "the list of streams is wrong");
    }

    fn request_clean(&self) {
        if let Some(server) = &self.server.running {
            let payload = postcard::to_allocvec(&MetadataRecord::Clean).unwrap();
            submit_to_server_lane(server.region(), &payload, |crc| {
                OutgoingLaneHeader::Metadata { crc }
            });
        }
    }

    /// Makes one random change through the server's lane, as the admin thread would.
    fn step_operator(&mut self) {
        if self.server.running.is_none() {
            return;
        }
        self.refresh_handles();
        let random = &mut self.random;
        let handle = random.choice(&self.handles).unwrap();
        let mut stream = StreamId(handle.id());
        let last = self.oracle.stream(stream).last();
        let record = random.u64(1..=last.max(1));
        let name = random.choice(STREAM_NAMES).unwrap();
        let is_missing = self.handles.iter().all(|it| it.name != name);
        let is_unconfigured = handle.settings == StreamSettings::default();
        let (kind, payload) = match random.u8(..20) {
            _ if is_missing => {
                stream = StreamId::DEFAULT;
                (StreamAdminChangeKind::CreatePublic, name.into())
            }
            0 => {
                stream = StreamId::DEFAULT;
                (StreamAdminChangeKind::Delete, name.into())
            }
            1..3 => {
                let records = StreamAdminChange::encode_range(1..=random.u64(1..=record));
                (StreamAdminChangeKind::Trim, records)
            }
            3..8 => {
                let end = (record + random.choice([0, 0, 3]).unwrap()).min(last.max(1));
                let records = StreamAdminChange::encode_range(record..=end);
                (StreamAdminChangeKind::Erase, records)
            }
            choice if choice == 8 || (choice < 16 && is_unconfigured) => (
                StreamAdminChangeKind::Configure,
                random_settings(random).encode(),
            ),
            8..16 => return,
            _ => return self.request_clean(),
        };
        submit_to_server_lane(self.region.as_ref().unwrap(), &payload, |crc| {
            OutgoingLaneHeader::ChangeStream { kind, stream, crc }
        });
    }

    fn lose_region(&mut self) {
        self.server.kill();
        for file in std::fs::read_dir(&self.memory).unwrap() {
            std::fs::remove_file(file.unwrap().path()).unwrap();
        }
    }

    fn inject(&mut self, fault: Fault) {
        match fault {
            Fault::KillServer => self.server.kill(),
            Fault::StopServer => {
                let crash_after = self.random.choice([NO_CRASH, 1, 4, 8]).unwrap();
                self.server.leave(crash_after, self.events);
            }
            Fault::LoseRegion => self.lose_region(),
            Fault::CutPower => {
                self.lose_region();
                for client in &mut self.clients {
                    client.kill();
                }
                for reader in &mut self.readers {
                    reader.kill();
                }
                self.server.disk.state().cut_power();
                self.events.count("power cuts");
            }
            Fault::FillDisk => {
                self.server.disk.state().is_full = true;
                self.events.count("full disks");
            }
            Fault::FailSync => self.server.disk.state().fails_next_sync = true,
            Fault::KillClient => self.clients[self.random.usize(..CLIENTS)].kill(),
            Fault::KillReader => self.readers[self.random.usize(..READERS)].kill(),
        }
        self.observe();
    }

    fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        for _ in 0..PROGRESS_STEPS {
            if holds(self) {
                return;
            }
            self.step();
        }
        panic!("no progress: it never came true that {what}");
    }

    fn check_progress(&mut self) {
        self.is_busy = false;
        self.server.disk.state().is_full = false;
        self.server.disk.state().fails_next_sync = false;
        self.until("every batch has its outcome", |it| {
            it.server.running.is_some() && it.clients.iter().all(AppendingClient::is_idle)
        });
        let end = self.oracle.end();
        self.request_clean();
        self.until("the server has cleaned its journal", |it| {
            let request = it.oracle.clean_requests.last();
            let is_answered =
                |&request| it.cleaned.answered >= request || !it.oracle.has_removals();
            request.is_some_and(|request| *request > end && is_answered(request))
        });
        self.until("all is durable", |it| it.oracle.durable == it.oracle.end());
        for index in 0..READERS {
            self.until("every reader has it all", |it| {
                it.readers[index].catch_up(&mut it.oracle, it.events)
            });
        }
        self.refresh_handles();
        self.until("an audit can read the whole log", Self::audit);
    }

    /// Checks the journal after a clean stop and a power cut.
    fn audit_after_stop(&mut self) {
        self.server.leave(NO_CRASH, self.events);
        self.inject(Fault::CutPower);
        let report = verify(&self.server.disk(), |problem| {
            panic!("verify has found: {problem}")
        })
        .unwrap();
        assert_eq!((report.void_records, report.torn_bytes), (0, 0));
        assert_eq!(report.last_global_seq, self.oracle.end());
        self.check_files();
        assert!(self.audit(), "a reader waits for a server that has stopped");
        self.events.add("entries", self.oracle.end());
    }
}

impl Drop for RemovalSimulation<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "seed {}: {} entries, {} durable; requests to clean: {:?}; files: {:?}",
                self.seed,
                self.oracle.end(),
                self.oracle.durable,
                self.oracle.clean_requests,
                self.server.disk().list()
            );
        }
    }
}

fn random_settings(random: &mut Rng) -> StreamSettings {
    let mut settings = StreamSettings::default();
    if random.u8(..3) > 0 {
        settings = settings.compact();
        if let Some(delay) = random.choice([None, Some(0), Some(0), Some(500)]).unwrap() {
            settings = settings.tombstone_delay(Duration::from_millis(delay));
        }
    }
    match random.u8(..8) {
        0 => settings.retain_age(Duration::from_millis(random.u64(200..3000))),
        1 => settings.retain_size(random.u64(1..10_000)),
        2 => settings.retain_forever(),
        _ => settings,
    }
}

#[test]
fn removal_and_cleaning_lose_only_what_they_may_through_every_fault() {
    check(run_seed, FIXED_SEEDS, &[EVENTS]);
}

#[test]
fn a_seed_with_removals_replays_exactly() {
    let run = || simulate(run_seed, 0..2);
    assert_eq!(run(), run());
}
