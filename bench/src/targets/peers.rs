//! Running the peers, which are a program of their own so that nothing else has to build them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::TargetsBench;
use super::compare::Measurement;

/// A program that `bench/peers/install.sh` has installed.
pub fn program(name: &str) -> Result<PathBuf> {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/peers/bin");
    let path = Path::new(directory).join(name);
    ensure!(
        path.exists(),
        "the peers are not installed; run bench/peers/install.sh"
    );
    Ok(path)
}

pub fn measure(options: &TargetsBench, arguments: &str) -> Result<Measurement> {
    let mut command = Command::new(program("embarcadero-peers")?);
    let dir = options.scratch()?;
    command
        .args(arguments.split(' '))
        .arg(format!("--duration={}ns", options.duration.as_nanos()))
        .arg("--dir")
        .arg(dir.path());
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{arguments}: {}",
        String::from_utf8_lossy(&output.stderr).trim_end()
    );
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let [rate, p50, p99] = ["per_second", "p50_ns", "p99_ns"].map(|field| report[field].as_f64());
    rate.map(Measurement::Rate)
        .or(p50
            .zip(p99)
            .map(|(p50, p99)| Measurement::Nanoseconds(p50, p99)))
        .context("a peer has reported nothing")
}
