//! The rows of a cluster: three processes with default settings, and a publisher that names all
//! three brokers.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embarcadero::{Log, Publisher};
use nix::sys::signal::Signal;

use super::TargetsBench;
use super::compare::Measurement;
use super::remote::RECORD_SIZE;
use crate::members::{KilledOnDrop, MemberProcesses, NAMES};
use crate::numbered::NumberedRecords;

/// A slow follower runs for the first of these times, and is then frozen for the second.
const SLOW_CYCLE: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(45)];

#[derive(Clone, Copy, PartialEq)]
pub enum FollowerCondition {
    Healthy,
    Slow,
    Frozen,
}

/// Runs some work on a new cluster, and then checks the records of each member.
fn in_cluster(
    options: &TargetsBench,
    condition: FollowerCondition,
    work: impl FnOnce(&mut NumberedRecords, &mut Publisher) -> Result<Measurement>,
) -> Result<Measurement> {
    let mut cluster = MemberProcesses::on_loopback("cluster", options.scratch()?, &options.set)?;
    let (term, leader) = cluster.await_term(0, true)?;
    let mut publisher = Log::connect(cluster.addresses.join(","))?
        .publisher()
        .open()?;
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let follower = &cluster.members[(leader + 1) % NAMES.len()];
    let is_done = AtomicBool::new(false);
    let figure = std::thread::scope(|scope| {
        let hindrance = scope.spawn(|| hinder(follower, condition, &is_done));
        let figure = work(&mut records, &mut publisher);
        is_done.store(true, Relaxed);
        hindrance.join().expect("it does not panic").and(figure)
    })?;
    publisher.close()?;
    ensure!(
        cluster.await_term(0, true)?.0 == term,
        "there has been an election"
    );
    for member in 0..NAMES.len() {
        records.check_log(&Log::attach(cluster.dir(member))?)?;
    }
    Ok(figure)
}

fn hinder(
    follower: &KilledOnDrop,
    condition: FollowerCondition,
    is_done: &AtomicBool,
) -> Result<()> {
    while condition != FollowerCondition::Healthy && !is_done.load(Relaxed) {
        if condition == FollowerCondition::Slow {
            follower.signal(Signal::SIGCONT)?;
            sleep(SLOW_CYCLE[0]);
        }
        follower.signal(Signal::SIGSTOP)?;
        sleep(SLOW_CYCLE[1]);
    }
    follower.signal(Signal::SIGCONT)
}

pub fn stream(options: &TargetsBench, condition: FollowerCondition) -> Result<Measurement> {
    in_cluster(options, condition, |records, publisher| {
        let since = Instant::now();
        records.send_for(publisher, options.duration)?;
        options.note_packing(&publisher.flush()?);
        Ok(Measurement::Rate(
            records.count as f64 / since.elapsed().as_secs_f64(),
        ))
    })
}

pub fn round_trip(options: &TargetsBench) -> Result<Measurement> {
    in_cluster(options, FollowerCondition::Healthy, |records, publisher| {
        Ok(Measurement::of(&records.time_each(
            publisher,
            options.duration,
            || Ok(()),
        )?))
    })
}
