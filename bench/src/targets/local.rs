//! The rows that go through shared memory, with the journal off. The publisher has one core.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use embarcadero::{Log, Sequencer, SteppedSequencer};
use embarcadero_io::cores;
use nix::time::{ClockId, clock_gettime};

use super::TargetsBench;
use super::compare::Measurement;
use super::peers;
use crate::core_distance::on_two_cores;
use crate::numbered::NumberedRecords;

/// How many records a publisher has sent, and when it began.
struct Sent {
    count: u64,
    since: Duration,
}

/// A clock that another process can read too.
fn now() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}

pub fn stream(options: &TargetsBench, size: usize) -> Result<Measurement> {
    measure_rate(options, size, |log, _| {
        let mut publisher = log.publisher().open()?;
        let mut records = NumberedRecords::new(size);
        let since = now()?;
        records.send_for(&mut publisher, options.duration)?;
        options.note_packing(&publisher.close()?);
        Ok(Sent {
            count: records.count,
            since,
        })
    })
}

/// Like [`stream`], with a C program as the publisher.
pub fn stream_from_c(options: &TargetsBench, size: usize) -> Result<Measurement> {
    measure_rate(options, size, |_, dir| {
        let mut program = Command::new(peers::program("c-small")?)
            .arg(dir)
            .arg(options.duration.as_nanos().to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let input = program.stdin.as_mut().expect("it is piped");
        input.write_all(NumberedRecords::new(size).next())?;
        let report = String::from_utf8(program.wait_with_output()?.stdout)?;
        let (count, since) = report
            .trim()
            .split_once(' ')
            .context("the C program has failed")?;
        Ok(Sent {
            count: count.parse()?,
            since: Duration::from_nanos(since.parse()?),
        })
    })
}

/// Measures throughput. The other core has both the sequencer and the reader, on one thread. The
/// clock stops when the reader has checked the last record.
fn measure_rate(
    options: &TargetsBench,
    size: usize,
    publish: impl FnOnce(&Log, &Path) -> Result<Sent> + Send,
) -> Result<Measurement> {
    let dir = tempfile::tempdir()?;
    let sequencer = SteppedSequencer::start(
        &dir,
        &options.settings(false)?.with("profile", "dedicated")?,
    )?;
    let log = sequencer.log();
    let sent = OnceLock::<Result<Sent>>::new();
    let reader = log.reader().follow().in_place().start()?;
    let read = || {
        // The sequencer and the reader are dropped with this closure, or after a failure the
        // publisher would wait for them.
        let mut sequencer = sequencer;
        let mut reader = reader;
        let mut records = NumberedRecords::new(size);
        while sent
            .get()
            .is_none_or(|it| it.as_ref().is_ok_and(|sent| records.count < sent.count))
        {
            sequencer.step();
            records.check_available(&mut reader)?;
        }
        now()
    };
    let ended = on_two_cores(|| drop(sent.set(publish(&log, dir.path()))), read)??;
    let Sent { count, since } = sent.into_inner().context("the publisher has not ended")??;
    Ok(Measurement::Rate(
        count as f64 / (ended - since).as_secs_f64(),
    ))
}

/// Measures latency. The region keeps only the latest records, so they are checked between trips.
pub fn round_trip(options: &TargetsBench) -> Result<Measurement> {
    let dir = tempfile::tempdir()?;
    let sequencer = Sequencer::start(
        &dir,
        &options.settings(false)?.with("profile", "dedicated")?,
    )?;
    let log = sequencer.log();
    let mut records = NumberedRecords::new(32);
    let mut checked = NumberedRecords::new(32);
    let mut reader = log.reader().follow().open()?;
    let mut time = || {
        cores::pin(cores::allowed()[0]);
        let check = || checked.check_available(&mut reader);
        records.time_each(&mut log.publisher().open()?, options.duration, check)
    };
    let times =
        std::thread::scope(|scope| scope.spawn(&mut time).join().expect("it does not panic"))?;
    checked.check_available(&mut reader)?;
    checked.require_all_of(&records)?;
    Ok(Measurement::of(&times))
}
