//! Runs the production sequencer, journal, recovery, broker, publisher and reader on one thread,
//! with a virtual clock and a simulated disk and network. One seed decides every step and every
//! fault.
//!
//! `EMBARCADERO_SEED` replays a seed. `EMBARCADERO_SIMULATE=20m` tries new seeds for that long.

mod broker;
#[cfg(feature = "delegation")]
mod delegation;
mod deployment;
mod disk;
mod groups;
mod network;
mod oracle;
mod publisher;
mod raft_journal;
mod reader;
mod regressions;
mod removal;
mod selection;
mod server;
mod simulation;
mod streams;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use deployment::DeploymentKind;
use embarcadero_shm::Coherence;
use embarcadero_test_skip::skip;
use simulation::Simulation;

/// The events that the fixed seeds must produce. Without them, a pass would show little.
const LONE_EVENTS: &[&str] = &[
    "batches deduplicated",
    "batches read from all streams",
    "batches read from a private stream",
    "private batches read by readers of several streams",
    "streams added to or removed from readers",
    "readers turned away",
    "refusals for a key",
    "refusals for a member",
    "refusals for an expectation",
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
    "snapshots installed",
    "kills in the middle of a step",
    "members deposed",
    "tails set aside",
];

/// How often each kind of event has happened in a simulation.
#[derive(Debug, Default, PartialEq)]
pub struct EventCounts(BTreeMap<&'static str, u64>);

impl EventCounts {
    fn add(&mut self, kind: &'static str, count: u64) {
        *self.0.entry(kind).or_default() += count;
    }

    fn get(&self, kind: &str) -> u64 {
        self.0.get(kind).copied().unwrap_or(0)
    }

    fn count(&mut self, kind: &'static str) {
        self.add(kind, 1);
    }
}

/// Runs seeds on every core, until the seeds run out or one of them fails.
fn simulate(
    run: impl Fn(u64, &mut EventCounts) + Sync,
    seeds: impl Iterator<Item = u64> + Send,
) -> EventCounts {
    let seeds = Mutex::new(seeds);
    let total = Mutex::new(EventCounts::default());
    let failed_seed = OnceLock::new();
    let next_seed = || match failed_seed.get() {
        None => seeds.lock().unwrap().next(),
        Some(_) => None,
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    let mut events = EventCounts::default();
                    if catch_unwind(AssertUnwindSafe(|| run(seed, &mut events))).is_err() {
                        failed_seed.get_or_init(|| seed);
                    }
                    let mut total = total.lock().unwrap();
                    total.count("seeds");
                    for (kind, count) in events.0 {
                        total.add(kind, count);
                    }
                }
            });
        }
    });
    let total = total.into_inner().unwrap();
    println!("{:#?}", total.0);
    if let Some(seed) = failed_seed.get() {
        panic!("replay the failure with EMBARCADERO_SEED={seed}");
    }
    total
}

/// Runs the seeds below `fixed`, and asserts that they produce the `expected` events. If the
/// environment names other seeds, runs those instead.
fn check(run: impl Fn(u64, &mut EventCounts) + Sync, fixed: u64, expected: &[&[&str]]) {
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
        let events = simulate(run, 0..fixed);
        // Without debug assertions, nothing is killed between two stores to the region.
        let is_expected =
            |kind: &&str| cfg!(debug_assertions) || !kind.ends_with("killed while writing");
        for kind in expected.concat().into_iter().filter(is_expected) {
            assert!(events.get(kind) > 0, "there were no {kind}");
        }
    }
}

fn simulation_of(kind: DeploymentKind) -> impl Fn(u64, &mut EventCounts) + Sync {
    move |seed, events| Simulation::run(kind, seed, events)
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
        simulation_of(DeploymentKind::Lone),
        350,
        &[LONE_EVENTS, &["regions adopted"]],
    );
}

#[test]
fn committee_keeps_every_guarantee_through_every_fault() {
    check(
        simulation_of(DeploymentKind::Committee),
        100,
        &[COMMITTEE_EVENTS],
    );
}

#[test]
fn flush_mode_keeps_every_guarantee_on_hosts_with_stale_caches() {
    if has_stale_caches() {
        check(
            simulation_of(DeploymentKind::IncoherentHosts("flush")),
            12,
            &[&["entries", "cold starts", "hosts lost", "members deposed"]],
        );
    }
}

#[test]
fn coherent_mode_breaks_a_guarantee_on_hosts_with_stale_caches() {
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
    for kind in [DeploymentKind::Lone, DeploymentKind::Committee] {
        assert_eq!(
            simulate(simulation_of(kind), 0..6),
            simulate(simulation_of(kind), 0..6)
        );
    }
}
