//! One verified run of one of the systems that Embarcadero is compared with.

#![forbid(unsafe_code)]

mod aeron;
mod iceoryx;
mod ipc;
mod measure;
mod nats;
mod nats_worker;
#[path = "../../src/targets/reader_loop.rs"]
mod reader_loop;
mod record;
mod redis;
mod server;
mod stop;
#[path = "../../src/targets/worker_loop.rs"]
mod worker_loop;
#[path = "../../src/targets/writer_loop.rs"]
mod writer_loop;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use measure::Figures;
use record::Records;

/// Measures a peer once, checks every record, and prints the figures as JSON.
#[derive(Parser)]
struct Run {
    peer: Peer,
    work: Work,
    /// Bytes in each record
    #[arg(long, value_name = "BYTES", value_parser = sizes())]
    size: usize,
    /// Records in each message
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pack: u16,
    /// The most bytes of records that a stream to a server has in flight
    #[arg(long, value_name = "BYTES", default_value_t = 4 << 20)]
    in_flight: usize,
    /// The JetStream servers, each with a replica of the stream
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=5))]
    replicas: u16,
    /// How long to measure, such as 2s
    #[arg(long, value_name = "T", value_parser = duration)]
    duration: Duration,
    /// Where a server keeps its files during the run
    #[arg(long, default_value_os_t = std::env::temp_dir())]
    dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    /// Aeron IPC, with terms of 64 MiB
    Aeron,
    /// Aeron IPC, with terms of 4 MiB
    AeronSmallTerms,
    /// iceoryx2 publish-subscribe, without loss
    Iceoryx2,
    /// Redis Streams, with fsync before each acknowledgement
    Redis,
    /// NATS JetStream on files, with its default sync
    Nats,
    /// NATS JetStream on files, with fsync before each acknowledgement
    NatsFsync,
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    /// As many records as the peer takes
    Stream,
    /// One record at a time, each waiting for its answer
    RoundTrip,
    /// 1,000 connections to a server, each with one record at a time
    ManyWriters,
    /// One publisher to 1,000 subscribers of core NATS, which stores nothing
    FanOut,
    /// Eight workers of a JetStream pull consumer, which acknowledge each record of a backlog
    Group,
}

impl Run {
    fn records(&self) -> Records {
        Records::new(self.size, self.pack.into())
    }
}

fn sizes() -> RangedU64ValueParser<usize> {
    (record::MIN_SIZE as u64..=aeron::MAX_SIZE as u64).into()
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    let range = Duration::from_millis(1)..=Duration::from_secs(3600);
    anyhow::ensure!(range.contains(&duration), "it must be from 1ms to 1h");
    Ok(duration)
}

fn measure(run: &Run) -> anyhow::Result<Figures> {
    stop::on_signals()?;
    writer_loop::raise_descriptor_limit()?;
    let message_size = run.records().message_size();
    // A server takes a message of this size with its default settings.
    let most = match run.peer {
        Peer::Aeron | Peer::AeronSmallTerms => aeron::MAX_SIZE,
        _ => 1 << 20,
    };
    anyhow::ensure!(
        message_size <= most,
        "a message has at most {most} bytes, and not {message_size}"
    );
    if let Work::FanOut = run.work {
        anyhow::ensure!(matches!(run.peer, Peer::Nats), "only nats runs fan-out");
        return nats::Nats::start(run, nats::Fsync::Default)?.fan_out(run);
    }
    if let Work::Group = run.work {
        anyhow::ensure!(matches!(run.peer, Peer::Nats), "only nats runs group");
        return nats::Nats::start(run, nats::Fsync::Default)?.group(run);
    }
    match run.peer {
        Peer::Aeron => ipc::measure(&aeron::Driver::start(aeron::TermTuning::LARGE)?, run),
        Peer::AeronSmallTerms => {
            ipc::measure(&aeron::Driver::start(aeron::TermTuning::SMALL)?, run)
        }
        Peer::Iceoryx2 => ipc::measure(&iceoryx::Domain::create(message_size)?, run),
        Peer::Redis => server::measure(redis::Redis::start(&run.dir)?, run),
        Peer::Nats => server::measure(nats::Nats::start(run, nats::Fsync::Default)?, run),
        Peer::NatsFsync => server::measure(nats::Nats::start(run, nats::Fsync::Always)?, run),
    }
}

fn main() -> ExitCode {
    match measure(&Run::parse()) {
        Ok(figures) => {
            println!("{figures}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
