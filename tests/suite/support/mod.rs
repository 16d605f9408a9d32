//! Helpers that the integration tests share.

pub mod awaiting;
pub mod cluster;
pub mod committee;
pub mod hang;
pub mod harness;
pub mod http;
pub mod journals;
pub mod lane;
pub mod network;
pub mod process;
pub mod proxy;
pub mod volume;

use std::time::{Duration, Instant};

use embarcadero::{Log, Sequencer, Settings};
use tempfile::TempDir;

/// The limit of every wait. Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(90);

/// Settings that every test starts from.
pub const SMALL_REGION: [&str; 2] = ["region.size=16MiB", "region.lanes=12"];
pub const NO_JOURNAL: &str = "journal.enabled=false";

pub fn settings(changes: &[&str]) -> Settings {
    SMALL_REGION
        .iter()
        .chain(changes)
        .fold(Settings::default(), |settings, change| {
            let (key, value) = change.split_once('=').unwrap();
            settings.with(key, value).unwrap()
        })
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let since = Instant::now();
    while !holds() {
        assert!(
            since.elapsed() < TEST_TIMEOUT,
            "it never came true that {what}"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The seed in `EMBARCADERO_SEED`, or a fixed seed. A failing test's output shows the seed.
pub fn seed() -> u64 {
    let seed = std::env::var("EMBARCADERO_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("EMBARCADERO_SEED={seed}");
    seed
}

/// A sequencer on threads of the test's process.
pub struct EmbeddedSequencer {
    pub log: Log,
    pub sequencer: Option<Sequencer>,
    _dir: TempDir,
}

impl EmbeddedSequencer {
    pub fn start(changes: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let sequencer = Sequencer::start(&dir, &settings(changes)).unwrap();
        Self {
            log: sequencer.log(),
            sequencer: Some(sequencer),
            _dir: dir,
        }
    }
}

pub fn counter(log: &Log, name: &str) -> u64 {
    log.status().unwrap().counter(name).unwrap()
}

/// Every record that the log retains, as text.
pub fn texts(log: &Log) -> Vec<String> {
    log.reader()
        .open()
        .unwrap()
        .map(|it| String::from_utf8(it.unwrap().data).unwrap())
        .collect()
}

pub fn numbers(range: impl IntoIterator<Item = u64>) -> Vec<String> {
    range.into_iter().map(|number| number.to_string()).collect()
}
