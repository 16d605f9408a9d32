//! The load harness. It drives the production sequencer as brokers would, injects faults, and
//! checks every entry that comes out.

#![forbid(unsafe_code)]

mod catch_up;
mod checker;
mod contention;
mod core_distance;
mod counters;
mod curve;
mod durable;
mod failover;
mod ideal;
mod keys;
mod members;
mod misbehaving;
mod namespaces;
mod numbered;
mod producer;
mod ratio;
mod report;
mod resends;
mod run;
mod stages;
mod tables;
mod targets;
mod tcp;
mod wire_client;
mod workload;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::filter::{self, LevelFilter};
use tracing_subscriber::prelude::*;
use workload::Workload;

/// Embarcadero's load harness. Run it with --release, on a machine that is doing nothing else.
#[derive(Parser)]
#[command(max_term_width = 100)]
struct BenchArgs {
    #[command(subcommand)]
    command: BenchCommand,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum BenchCommand {
    /// Run each speed target beside its baseline, and say whether it is met
    Targets(targets::TargetsBench),
    /// Run one workload, check its output, and report rate, latency and counters
    Run(Workload),
    /// Offer a workload at rising rates, and report its latency at each
    Curve(curve::LatencyCurveBench),
    /// Time each stage on its own, and model the sharded topology from that
    Stages {
        /// Runs of each
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        #[command(flatten)]
        workload: Workload,
    },
    /// Alternate a workload with a baseline, and compare runs that had the same core placement
    Ratio {
        /// Runs of each
        #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
        rounds: u32,
        /// The baseline
        #[arg(long, default_value = "ideal")]
        against: ratio::BaselineWorkload,
        #[command(flatten)]
        workload: Workload,
    },
    /// Alternate durable publishing with plain writes and fsync to the same disk, and compare them
    Durable(durable::DurableBench),
    /// Alternate publishing through a broker with a bare TCP stream on loopback, and compare them
    Tcp(tcp::TcpBench),
    /// Alternate reading a page of one stream from a log, and from a larger one, and compare the
    /// times
    CatchUp(catch_up::CatchUpBench),
    /// Kill, freeze and relieve the active member of a committee or a cluster, and report how long
    /// a publisher pauses
    Failover(failover::FailoverBench),
    /// Have senders update one state at once, and report the rate and the refusals
    Contention(contention::ContentionBench),
    /// Fill the tables of streams and keys, let the keys expire, and report memory and the longest
    /// steps
    Tables(tables::TablesBench),
    /// Give a server very many live keys, and report its memory, its rate and its restart
    Keys(keys::KeysBench),
    /// The reader's process of the row ipc-served
    #[command(hide = true)]
    ServedReader { dir: PathBuf },
}

/// Under this name, the program is the `embarcadero` command.
const COMMAND: &str = "embarcadero";

/// The real command, which is linked into this program.
fn embarcadero(verb: &str, dir: &Path) -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0(COMMAND).args([verb, "--dir"]).arg(dir);
    command
}

fn main() -> anyhow::Result<ExitCode> {
    if std::env::args_os()
        .next()
        .is_some_and(|name| name == COMMAND)
    {
        return Ok(embarcadero::cli::main());
    }
    let BenchArgs { command, json } = BenchArgs::parse();
    // What shadow mode finds is only logged.
    let shadow = filter::Targets::new()
        .with_target("embarcadero_server::pipeline::shadow", LevelFilter::ERROR);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(lines.with_filter(shadow))
        .init();
    match command {
        BenchCommand::Targets(targets) => targets.run(json)?,
        BenchCommand::Run(workload) => report::print(&run::run(&workload)?, json),
        BenchCommand::Curve(curve) => curve.measure(json)?,
        BenchCommand::Stages { rounds, workload } => stages::measure(&workload, rounds, json)?,
        BenchCommand::Durable(durable) => durable.compare(json)?,
        BenchCommand::Tcp(tcp) => tcp.compare(json)?,
        BenchCommand::CatchUp(catch_up) => catch_up.compare(json)?,
        BenchCommand::Failover(failover) => failover.measure(json)?,
        BenchCommand::Contention(contention) => contention.report(json)?,
        BenchCommand::Tables(tables) => tables.measure(json)?,
        BenchCommand::Keys(keys) => keys.measure(json)?,
        BenchCommand::ServedReader { dir } => targets::served::read(&dir)?,
        BenchCommand::Ratio {
            rounds,
            against,
            workload,
        } => ratio::compare(&workload, against, rounds, json)?,
    }
    Ok(ExitCode::SUCCESS)
}
