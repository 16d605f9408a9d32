//! The rows `kafka-produce` and `kafka-consume`: librdkafka's `rdkafka_performance`, against our
//! Kafka listener and against librdkafka's mock cluster.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::TargetsBench;
use super::compare::Measurement;
use super::peers;
use super::remote::RECORD_SIZE;
use super::served::StoppedOnDrop;
use crate::embarcadero;

const TOPIC: &str = "t";
/// The mock cluster keeps only the last 5 MiB of a partition, so a backlog needs many partitions.
const BACKLOG_PARTITIONS: u64 = 64;
const BACKLOG_PER_PARTITION: u64 = 40_000;
/// The records to produce for each second of `--duration`, since the client stops only by count.
const RECORDS_PER_SECOND: f64 = 2e6;

/// A process that serves Kafka's clients until this is dropped.
pub struct KafkaServer {
    pub address: String,
    _process: StoppedOnDrop,
    _dir: Option<TempDir>,
}

/// Starts a server whose topic has this many partitions.
type StartServer = fn(&TargetsBench, u64) -> Result<KafkaServer>;

impl KafkaServer {
    pub fn ours(options: &TargetsBench, partitions: u64) -> Result<Self> {
        let dir = options.scratch()?;
        let mut serve = embarcadero("serve", dir.path());
        serve
            .args(["--kafka=127.0.0.1:0", "--set=kafka.auto_create=true"])
            .arg(format!("--set=kafka.partitions={partitions}"))
            .args(options.set.iter().map(|it| format!("--set={it}")));
        let mut process = StoppedOnDrop(serve.stderr(Stdio::piped()).spawn()?);
        let mut log = BufReader::new(process.0.stderr.take().expect("it is piped"));
        let address = (&mut log)
            .lines()
            .map_while(Result::ok)
            .find_map(|line| Some(line.split_once("advertised as ")?.1.to_owned()))
            .context("the server has not started")?;
        std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
        Ok(Self {
            address,
            _process: process,
            _dir: Some(dir),
        })
    }

    pub fn mock(_: &TargetsBench, partitions: u64) -> Result<Self> {
        let process = Command::new(peers::program("mock-cluster")?)
            .args([TOPIC, &partitions.to_string()])
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()?;
        let mut process = StoppedOnDrop(process);
        let output = BufReader::new(process.0.stdout.take().expect("it is piped"));
        let address = output.lines().next();
        Ok(Self {
            address: address.context("the mock cluster has not started")??,
            _process: process,
            _dir: None,
        })
    }

    /// Runs the client for `count` records, and returns the rate by the client's own clock.
    fn run_client(&self, arguments: &str, count: u64) -> Result<f64> {
        let output = Command::new(peers::program("rdkafka_performance")?)
            .args(["-b", &self.address, "-t", TOPIC, "-c", &count.to_string()])
            .args(arguments.split_whitespace())
            .output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        ensure!(output.status.success(), "the client has failed: {report}");
        let summary = report.lines().rfind(|line| line.contains(" msgs/s"));
        let words = Vec::from_iter(summary.context("the client has no summary")?.split(' '));
        let number_before = |word: &str| {
            let pair = words.windows(2).find(|pair| pair[1].starts_with(word))?;
            pair[0].trim_start_matches('(').parse::<u64>().ok()
        };
        ensure!(
            number_before("messages") >= Some(count),
            "the client has not had {count} records: {report}"
        );
        Ok(number_before("msgs/s").context("the client has no rate")? as f64)
    }

    fn produce(&self, partition: u64, count: u64) -> Result<f64> {
        let arguments = format!("-P -p {partition} -s {RECORD_SIZE} -X acks=all");
        self.run_client(&arguments, count)
    }
}

pub fn produce(options: &TargetsBench, start: StartServer) -> Result<Measurement> {
    let server = start(options, 1)?;
    // The first record creates the topic, before the clock starts.
    server.produce(0, 1)?;
    let count = RECORDS_PER_SECOND * options.duration.as_secs_f64();
    server.produce(0, count as u64).map(Measurement::Rate)
}

pub fn consume(options: &TargetsBench, start: StartServer) -> Result<Measurement> {
    let server = start(options, BACKLOG_PARTITIONS)?;
    // By default, the client sleeps for a second whenever it has fetched 100,000 records ahead.
    let mut arguments = String::from("-C -o beginning -X fetch.queue.backoff.ms=1");
    for partition in 0..BACKLOG_PARTITIONS {
        arguments += &format!(" -p {partition}");
    }
    // The first run creates the topic. The others go together, since each idles for a second.
    server.produce(0, BACKLOG_PER_PARTITION)?;
    std::thread::scope(|scope| {
        let server = &server;
        let start =
            |partition| scope.spawn(move || server.produce(partition, BACKLOG_PER_PARTITION));
        let runs = Vec::from_iter((1..BACKLOG_PARTITIONS).map(start));
        runs.into_iter()
            .try_for_each(|run| run.join().expect("it does not panic").map(drop))
    })?;
    let count = BACKLOG_PARTITIONS * BACKLOG_PER_PARTITION;
    server.run_client(&arguments, count).map(Measurement::Rate)
}
