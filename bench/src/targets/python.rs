//! The row `python`: our Python package through a broker, and `confluent-kafka` through our Kafka
//! listener. `bench/peers/python_clients.py` has both.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use embarcadero::{Broker, Sequencer};

use super::TargetsBench;
use super::compare::Measurement;
use super::kafka::KafkaServer;
use super::peers;
use super::remote::RECORD_SIZE;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers/python_clients.py");
/// The records for each second of `--duration`.
const RECORDS_PER_SECOND: f64 = 1e6;

/// The rate counts each record once, over the time to write all and then to read all.
fn run_client(options: &TargetsBench, client: &str, address: &str) -> Result<Measurement> {
    let count = (RECORDS_PER_SECOND * options.duration.as_secs_f64()).ceil();
    let output = Command::new(peers::program("../venv/bin/python")?)
        .args([
            SCRIPT,
            client,
            address,
            &count.to_string(),
            &RECORD_SIZE.to_string(),
        ])
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report = String::from_utf8(output.stdout)?;
    let (writing, reading) = report
        .trim()
        .split_once(' ')
        .context("the script has no report")?;
    let (writing, reading) = (writing.parse::<f64>()?, reading.parse::<f64>()?);
    eprintln!(
        "  {client} writes {:.0} records/s, and reads {:.0}",
        count / writing,
        count / reading
    );
    Ok(Measurement::Rate(count / (writing + reading)))
}

pub fn native(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings)?;
    run_client(options, "embarcadero", &broker.address().to_string())
}

pub fn through_kafka(options: &TargetsBench) -> Result<Measurement> {
    let server = KafkaServer::ours(options, 1)?;
    run_client(options, "kafka", &server.address)
}
