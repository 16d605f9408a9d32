//! Prints the demo's setup and its results, and checks the reader's report against the clients'.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use embarcadero_protocol::{Counter, CounterValues};
use embarcadero_server::SequencerTopology;
use embarcadero_shm::Region;
use hdrhistogram::Histogram;

use super::clients::{BROKERS, CLIENTS};
use super::cluster::DemoClusterReport;
use super::input::DemoInput;
use super::publisher::DemoPublisherReport;
use super::reader::DemoReaderReport;
use crate::cli::output::{counted, grouped, print, print_table};
use crate::cli::service::describe_region;
use crate::{Error, Order, Result};

/// The state of the log when the first sequencer was killed.
pub struct SequencerCrashReport {
    pub committed: u64,
    pub durable: u64,
    pub counters: CounterValues,
    /// The time until the replacement had started.
    pub outage: Duration,
}

/// The times from `send` until one kind of acknowledgement, over one transport.
pub struct DemoLatencyReport {
    pub goal: &'static str,
    pub transport: &'static str,
    pub nanoseconds: Histogram<u64>,
}

fn print_line(title: &str, text: impl Display) -> Result<()> {
    print(format_args!("{title:<13}{text}"))
}

pub fn print_setup(
    region: &Region,
    topology: &SequencerTopology,
    input: &DemoInput,
    file: Option<&Path>,
) -> Result<()> {
    let source = match file {
        None => "a generated order flow".into(),
        Some(file) if file == "-" => "standard input".into(),
        Some(file) => format!("{file:?}"),
    };
    let part = if input.is_truncated { "the first " } else { "" };
    let lines = counted(input.lines().count() as u64, "line");
    let size = ByteSize(input.text().len() as u64);
    let clients = CLIENTS.len();
    print_line("Region", describe_region(region))?;
    print_line("Sequencer", topology)?;
    print_line("Input", format!("{part}{lines} ({size}) of {source}"))?;
    print_line(
        "Processes",
        format!(
            "{clients} clients, each striping the input over {BROKERS} TCP brokers, and a reader"
        ),
    )?;
    print("")
}

/// Prints the results, and fails if a client's records did not come back as promised.
pub fn print_results(
    input: &DemoInput,
    sent: &[DemoPublisherReport],
    received: &DemoReaderReport,
    counters: &CounterValues,
    crash: Option<&SequencerCrashReport>,
    latencies: &[DemoLatencyReport],
) -> Result<()> {
    print_clients(sent, received)?;
    print("")?;
    print_ordering(sent, counters)?;
    print_kills(crash)?;
    print_speed(received, latencies)?;
    print("")?;
    print_checks(input, sent, received)
}

fn print_clients(sent: &[DemoPublisherReport], received: &DemoReaderReport) -> Result<()> {
    let titles = [
        "client",
        "order",
        "batches",
        "delayed",
        "dropped",
        "resent",
        "lost",
        "lines read",
    ];
    let mut rows = Vec::new();
    for ((client, sent), audit) in CLIENTS.iter().zip(sent).zip(&received.clients) {
        rows.push([
            client.name.into(),
            u8::from(client.order).to_string(),
            grouped(sent.batches),
            grouped(sent.delayed),
            grouped(sent.dropped),
            grouped(sent.resent),
            grouped(sent.lost),
            grouped(audit.lines),
        ]);
    }
    print_table(titles, rows)
}

fn print_ordering(sent: &[DemoPublisherReport], counters: &CounterValues) -> Result<()> {
    let count = |counter, noun| counted(counters[counter], noun);
    let early = grouped(counters[Counter::OutOfOrder]);
    let batches = count(Counter::Batches, "batch");
    print_line(
        "Disorder",
        format!("{early} of {batches} arrived out of order"),
    )?;
    let requests = count(Counter::Order5RetryRequests, "retry request");
    let retried = count(Counter::Order5RetriesSucceeded, "missing batch");
    print_line("Order 5", format!("{requests}; {retried} came again"))?;
    let gaps = count(Counter::Gaps, "gap");
    let lost = count(Counter::Lost, "batch");
    print_line("Order 4", format!("{gaps} declared in the log, for {lost}"))?;
    for (client, sent) in CLIENTS.iter().zip(sent) {
        if let Some(invalidation) = &sent.invalidation {
            let name = client.name;
            let last_valid = grouped(invalidation.last_valid_batch);
            let handed_back = counted(invalidation.batches_handed_back, "batch");
            print_line(
                "Invalidated",
                format!("{name} could not resend a batch; its last valid batch was {last_valid}"),
            )?;
            print_line(
                "",
                format!("it was handed back {handed_back}, and went on in a new session"),
            )?;
        }
    }
    Ok(())
}

fn print_kills(crash: Option<&SequencerCrashReport>) -> Result<()> {
    print_line(
        "Broker",
        "SIGKILL hit one of the three, and its unanswered batches went through the other two",
    )?;
    let Some(crash) = crash else {
        return Ok(());
    };
    let entry = grouped(crash.committed);
    let unsynced = grouped(crash.committed - crash.durable);
    let outage = crash.outage;
    print_line(
        "Crash",
        format!("SIGKILL hit the sequencer at entry {entry}, with {unsynced} not yet on disk"),
    )?;
    print_line(
        "",
        format!("a new sequencer took over in {outage:.0?}, and the clients and reader went on"),
    )
}

fn print_speed(received: &DemoReaderReport, latencies: &[DemoLatencyReport]) -> Result<()> {
    let records: u64 = received.clients.iter().map(|audit| audit.lines).sum();
    let seconds = received.time.as_secs_f64();
    let rate = grouped((records as f64 / seconds) as u64);
    let bytes = ByteSize((received.bytes as f64 / seconds) as u64);
    print_line(
        "Rate",
        format!("{rate} records/s ({bytes}/s) at the reader, including the waits for these faults"),
    )?;
    let mut title = "Latency";
    for latency in latencies {
        let DemoLatencyReport {
            goal,
            transport,
            nanoseconds,
        } = latency;
        let p50 = Duration::from_nanos(nanoseconds.value_at_quantile(0.5));
        let p99 = Duration::from_nanos(nanoseconds.value_at_quantile(0.99));
        print_line(
            title,
            format!("p50 {p50:.1?}, p99 {p99:.1?} from send to {goal}, through {transport}"),
        )?;
        title = "";
    }
    Ok(())
}

fn print_checks(
    input: &DemoInput,
    sent: &[DemoPublisherReport],
    received: &DemoReaderReport,
) -> Result<()> {
    let lines = counted(input.lines().count() as u64, "line");
    let mut passed = true;
    for ((client, sent), audit) in CLIENTS.iter().zip(sent).zip(&received.clients) {
        let agree = audit.lost_batches == sent.lost
            && audit.invalidations == u64::from(sent.invalidation.is_some());
        passed &= audit.is_exact && agree;
        let finding = if !audit.is_exact {
            "FAILED: the reader's lines differ from the input".into()
        } else if !agree {
            "FAILED: the log and the client disagree about the client's outcomes".into()
        } else if client.order == Order::Gapped {
            let gaps = counted(audit.gaps, "gap");
            format!("ok: in order, and nothing is missing outside its {gaps}")
        } else {
            format!("ok: its {lines} came back exactly once, in order")
        };
        print_line("Check", format!("{} {finding}", client.name))?;
    }
    if !passed {
        return Err(Error::system("verify the demo's results")(
            "a check has failed",
        ));
    }
    Ok(())
}

/// Fails unless the cluster has returned the lines that were sent.
pub fn print_cluster(report: &DemoClusterReport) -> Result<()> {
    let DemoClusterReport {
        killed,
        successor,
        pause,
        ..
    } = report;
    print("")?;
    print_line(
        "Cluster",
        format!("SIGKILL hit {killed}, the leader of three members, while a client was publishing"),
    )?;
    print_line(
        "",
        format!("{successor} took over, and the next record was durable after {pause:.0?}"),
    )?;
    if !report.is_exact {
        print_line("Check", "cluster FAILED: the lines differ from the input")?;
        return Err(Error::system("verify the demo's results")(
            "a check has failed",
        ));
    }
    let lines = counted(report.lines, "line");
    print_line(
        "Check",
        format!("cluster ok: {lines} came back exactly once, in order"),
    )
}
