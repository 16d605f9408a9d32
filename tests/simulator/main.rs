//! The production sequencer, journal, recovery, broker, publisher and reader, on one thread, a virtual
//! clock, and a simulated disk and network. One seed decides every step and every fault.
//!
//! `EMBARCADERO_SEED` replays a seed. With `EMBARCADERO_SIMULATE=20m` it tries new ones for that long.

mod broker;
#[cfg(feature = "delegation")]
mod delegation;
mod deployment;
mod disk;
mod network;
mod oracle;
mod publisher;
mod reader;
mod server;
mod simulation;
mod streams;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use deployment::DeploymentKind;
use embarcadero_shm::Coherence;
use embarcadero_test_skip::skip;
use simulation::Simulation;

/// What the fixed seeds must come across, or they would show little.
const LONE_EVENTS: &[&str] = &[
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
    "clocks set by years",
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
    "sessions invalidated",
];
const COMMITTEE_EVENTS: &[&str] = &[
    "batches committed through brokers",
    "batches deduplicated",
    "batches read from all streams",
    "cold starts",
    "cold starts without a member",
    "disks wiped",
    "entries lost with a region",
    "hosts lost",
    "journals seeded",
    "kills in the middle of a step",
    "members deposed",
    "tails set aside",
];

/// How often each kind of thing has happened.
#[derive(Debug, Default, PartialEq)]
pub struct EventCounts(BTreeMap<&'static str, u64>);

impl EventCounts {
    fn add(&mut self, kind: &'static str, count: u64) {
        *self.0.entry(kind).or_default() += count;
    }

    fn count(&mut self, kind: &'static str) {
        self.add(kind, 1);
    }
}

/// Runs seeds on every core, until they run out or one fails.
fn simulate(
    run: impl Fn(u64, &mut EventCounts) + Sync,
    seeds: impl Iterator<Item = u64> + Send,
) -> EventCounts {
    let shared = Mutex::new((seeds, EventCounts::default(), None));
    let next = || match &mut *shared.lock().unwrap() {
        (seeds, _, None) => seeds.next(),
        _ => None,
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let mut tally = EventCounts::default();
                    let result = catch_unwind(AssertUnwindSafe(|| run(seed, &mut tally)));
                    let (_, total, failed) = &mut *shared.lock().unwrap();
                    total.count("seeds");
                    tally
                        .0
                        .into_iter()
                        .for_each(|(kind, count)| total.add(kind, count));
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

/// Runs the seeds below `fixed`, which must come across these kinds, unless the environment names others.
fn check(run: impl Fn(u64, &mut EventCounts) + Sync, fixed: u64, kinds: &[&[&str]]) {
    if let Ok(time) = std::env::var("EMBARCADERO_SIMULATE") {
        let time = humantime::parse_duration(&time).unwrap();
        let since = Instant::now();
        let first = fastrand::u64(..1 << 48);
        println!("seeds from {first} on");
        simulate(run, (first..).take_while(|_| since.elapsed() < time));
    } else if let Ok(seed) = std::env::var("EMBARCADERO_SEED") {
        simulate(run, [seed.parse().unwrap()].into_iter());
    } else {
        println!("seeds 0..{fixed}");
        let tally = simulate(run, 0..fixed);
        // Without debug assertions, nothing is killed between two stores to the region.
        let is_expected =
            |kind: &&str| cfg!(debug_assertions) || !kind.ends_with("killed while writing");
        for kind in kinds.concat().into_iter().filter(is_expected) {
            assert!(tally.0.get(kind) > Some(&0), "there were no {kind}");
        }
    }
}

fn world(shape: DeploymentKind) -> impl Fn(u64, &mut EventCounts) + Sync {
    move |seed, tally| Simulation::run(shape, seed, tally)
}

fn has_stale_caches() -> bool {
    if !cfg!(debug_assertions) {
        skip("debug-assertions", "this build has no simulated caches");
        return false;
    }
    if !Coherence::Flush.is_available() {
        skip("cache-flush", "this processor cannot flush cache lines");
        return false;
    }
    true
}

#[test]
fn lone_server_keeps_every_guarantee_through_every_fault() {
    check(
        world(DeploymentKind::Lone),
        350,
        &[LONE_EVENTS, &["regions adopted"]],
    );
}

/// Under this seed, a publisher hears of its session's end, and is then left with one broker, which has stalled.
#[test]
fn stalled_broker_does_not_make_outcomes_unknown() {
    Simulation::run(
        DeploymentKind::Lone,
        161_397_113_583_965,
        &mut EventCounts::default(),
    );
}

#[test]
fn committee_keeps_every_guarantee_through_every_fault() {
    check(world(DeploymentKind::Committee), 100, &[COMMITTEE_EVENTS]);
}

/// Under this seed, a reader asks a member whose snapshot is ahead of what it says it has synced.
#[test]
fn stream_in_a_members_snapshot_is_not_called_unknown() {
    Simulation::run(
        DeploymentKind::Committee,
        130_976_616_690_632,
        &mut EventCounts::default(),
    );
}

/// Under this seed, a member is killed while it replaces its segments, which a reader then needs.
#[test]
fn journal_that_is_being_replaced_is_not_called_damaged() {
    Simulation::run(
        DeploymentKind::Committee,
        150_288_920_295_643,
        &mut EventCounts::default(),
    );
}

#[test]
fn flush_mode_keeps_them_on_hosts_with_stale_caches() {
    if has_stale_caches() {
        check(
            world(DeploymentKind::IncoherentHosts("flush")),
            12,
            &[&["entries", "cold starts", "hosts lost", "members deposed"]],
        );
    }
}

#[test]
fn coherent_mode_breaks_them_on_hosts_with_stale_caches() {
    for seed in (0..3).filter(|_| has_stale_caches()) {
        let run = || {
            Simulation::run(
                DeploymentKind::IncoherentHosts("coherent"),
                seed,
                &mut EventCounts::default(),
            )
        };
        let failure = catch_unwind(run).expect_err("the model of stale caches has no effect");
        let message = failure.downcast_ref::<String>().map_or("", String::as_str);
        println!("seed {seed}: {message}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for shape in [DeploymentKind::Lone, DeploymentKind::Committee] {
        assert_eq!(simulate(world(shape), 0..6), simulate(world(shape), 0..6));
    }
}
