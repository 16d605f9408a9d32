//! The production sequencer, journal, recovery, broker, publisher and reader, on one thread, a virtual
//! clock, and a simulated disk and network. One seed decides every step and every fault.
//!
//! `EMBARCADERO_SEED` replays a seed. With `EMBARCADERO_SIMULATE=20m` it tries new ones for that long.

mod broker;
mod disk;
mod network;
mod oracle;
mod publisher;
mod reader;
mod server;
mod streams;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use world::World;

const FIXED_SEEDS: Range<u64> = 0..1000;
/// What the fixed seeds must come across, or they would show little.
const KINDS: [&str; 28] = [
    "batches deduplicated",
    "batches read from all streams",
    "batches read from a private stream",
    "readers turned away",
    "refusals for a key",
    "refusals for a member",
    "refusals for an expectation",
    "refusals for room",
    "batches committed through brokers",
    "batches read through brokers",
    "brokers killed",
    "brokers killed while writing",
    "clean stops",
    "connections cut",
    "connections stalled",
    "entries",
    "entries lost with a region",
    "failed syncs",
    "full disks",
    "kills during a stop",
    "kills during start-up",
    "kills in the middle of a step",
    "power cuts",
    "publishers killed while writing",
    "readers rewound",
    "readers trimmed",
    "regions adopted",
    "sessions invalidated",
];

/// How often each kind of thing has happened.
#[derive(Debug, Default, PartialEq)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    fn add(&mut self, kind: &'static str, count: u64) {
        *self.0.entry(kind).or_default() += count;
    }

    fn count(&mut self, kind: &'static str) {
        self.add(kind, 1);
    }
}

/// Runs seeds on every core, until they run out or one fails.
fn simulate(seeds: impl Iterator<Item = u64> + Send) -> Tally {
    let shared = Mutex::new((seeds, Tally::default(), None));
    let next = || match &mut *shared.lock().unwrap() {
        (seeds, _, None) => seeds.next(),
        _ => None,
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let mut tally = Tally::default();
                    let result = catch_unwind(AssertUnwindSafe(|| World::run(seed, &mut tally)));
                    let (_, total, failed) = &mut *shared.lock().unwrap();
                    total.count("seeds");
                    tally.0.into_iter().for_each(|(kind, count)| total.add(kind, count));
                    *failed = failed.or(result.err().map(|_| seed));
                }
            });
        }
    });
    let (_, tally, failed) = shared.into_inner().unwrap();
    println!("{:#?}", tally.0);
    failed.inspect(|seed| panic!("replay it with EMBARCADERO_SEED={seed}"));
    tally
}

#[test]
fn every_guarantee_holds_through_every_fault() {
    if let Ok(time) = std::env::var("EMBARCADERO_SIMULATE") {
        let (time, since, first) =
            (humantime::parse_duration(&time).unwrap(), Instant::now(), fastrand::u64(..1 << 48));
        println!("seeds from {first} on");
        simulate((first..).take_while(|_| since.elapsed() < time));
    } else if let Ok(seed) = std::env::var("EMBARCADERO_SEED") {
        simulate([seed.parse().unwrap()].into_iter());
    } else {
        println!("seeds {FIXED_SEEDS:?}");
        let tally = simulate(FIXED_SEEDS);
        // Without debug assertions, nothing is killed between two stores to the region.
        let is_expected =
            |kind: &&str| cfg!(debug_assertions) || !kind.ends_with("killed while writing");
        KINDS
            .into_iter()
            .filter(is_expected)
            .for_each(|kind| assert!(tally.0.get(kind) > Some(&0), "there were no {kind}"));
    }
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(0..10), simulate(0..10));
}
