//! What the demo prints.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use embarcadero_protocol::{Counter, CounterValues};
use embarcadero_server::Topology;
use embarcadero_shm::Region;
use hdrhistogram::Histogram;

use super::clients::{BROKERS, CLIENTS};
use super::input::DemoInput;
use super::publisher::DemoPublisherReport;
use super::reader::DemoReaderReport;
use crate::cli::output::{counted, grouped, print, table};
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

fn print_section(rows: &[(&str, String)]) -> Result<()> {
    rows.iter()
        .try_for_each(|(title, text)| print(format_args!("{title:<13}{text}")))
}

pub fn print_setup(
    region: &Region,
    topology: &Topology,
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
    print_section(&[
        ("Region", describe_region(region)),
        ("Sequencer", topology.to_string()),
        ("Input", format!("{part}{lines} ({size}) of {source}")),
        (
            "Processes",
            format!(
                "{} clients, each striping the input over {BROKERS} TCP brokers, and a reader\n",
                CLIENTS.len()
            ),
        ),
    ])
}

pub fn print_results(
    input: &DemoInput,
    sent: &[DemoPublisherReport],
    received: &DemoReaderReport,
    counters: &CounterValues,
    crash: Option<&SequencerCrashReport>,
    latencies: &[(String, Histogram<u64>)],
) -> Result<()> {
    let clients = || CLIENTS.iter().zip(sent).zip(&received.clients);
    let titles = [
        "client",
        "order",
        "batches",
        "delayed",
        "dropped",
        "resent",
        "lost",
        "lines read",
    ]
    .map(String::from);
    let rows = clients().map(|((role, sent), seen)| {
        let numbers = [
            sent.batches,
            sent.delayed,
            sent.dropped,
            sent.resent,
            sent.lost,
            seen.lines,
        ];
        let [a, b, c, d, e, f] = numbers.map(grouped);
        [
            role.name.into(),
            u8::from(role.order).to_string(),
            a,
            b,
            c,
            d,
            e,
            f,
        ]
    });
    print(table(&[titles].into_iter().chain(rows).collect::<Vec<_>>()) + "\n")?;

    let count = |counter, thing| counted(counters[counter], thing);
    let early = grouped(counters[Counter::OutOfOrder]);
    let batches = count(Counter::Batches, "batch");
    let requests = count(Counter::Order5RetryRequests, "retry request");
    let retried = count(Counter::Order5RetriesSucceeded, "missing batch");
    let gaps = count(Counter::Gaps, "gap");
    let lost = count(Counter::Lost, "batch");
    let mut rows = vec![
        (
            "Disorder",
            format!("{early} of {batches} arrived out of order"),
        ),
        ("Order 5", format!("{requests}; {retried} came again")),
        ("Order 4", format!("{gaps} declared in the log, for {lost}")),
    ];
    for ((role, sent), _) in clients() {
        if let Some((last_valid, handed_back)) = sent.invalidated {
            let name = role.name;
            let last_valid = grouped(last_valid);
            let handed_back = counted(handed_back, "batch");
            rows.push((
                "Invalidated",
                format!("{name} could not resend a batch; its last valid batch was {last_valid}"),
            ));
            rows.push((
                "",
                format!("it was handed back {handed_back}, and went on in a new session"),
            ));
        }
    }
    rows.push((
        "Broker",
        "SIGKILL hit one of the three, and what it had not answered went through the others".into(),
    ));
    if let Some(&SequencerCrashReport {
        committed,
        durable,
        outage,
        ..
    }) = crash
    {
        let at = grouped(committed);
        let unsynced = grouped(committed - durable);
        rows.push((
            "Crash",
            format!(
                "SIGKILL hit the sequencer at entry {at}, with {unsynced} of them not yet on disk"
            ),
        ));
        rows.push((
            "",
            format!("another took over in {outage:.0?}, and the clients and the reader went on"),
        ));
    }
    let records = received.clients.iter().map(|seen| seen.lines).sum::<u64>();
    let seconds = received.time.as_secs_f64();
    let rate = grouped((records as f64 / seconds) as u64);
    let bytes = ByteSize((received.bytes as f64 / seconds) as u64);
    rows.push((
        "Rate",
        format!("{rate} records/s ({bytes}/s) at the reader, waits for all these faults included"),
    ));
    for ((goal, latency), title) in latencies.iter().zip(["Latency", "", "", ""]) {
        let [p50, p99] =
            [0.5, 0.99].map(|quantile| Duration::from_nanos(latency.value_at_quantile(quantile)));
        rows.push((
            title,
            format!("p50 {p50:.1?}, p99 {p99:.1?} from send to {goal}"),
        ));
    }
    print_section(&rows)?;
    print("")?;

    let lines = counted(input.lines().count() as u64, "line");
    let mut passed = true;
    for ((role, sent), seen) in clients() {
        let agree = seen.lost_batches == sent.lost
            && seen.invalidations == u64::from(sent.invalidated.is_some());
        passed &= seen.is_exact && agree;
        let finding = match role.order {
            _ if !seen.is_exact => "FAILED: the reader's lines differ from the input".into(),
            _ if !agree => "FAILED: the log and the client disagree about its outcomes".into(),
            Order::Gapped => {
                format!(
                    "ok: in order, and nothing is missing outside its {}",
                    counted(seen.gaps, "gap")
                )
            }
            _ => format!("ok: its {lines} came back exactly once, in order"),
        };
        print_section(&[("Check", format!("{} {finding}", role.name))])?;
    }
    passed
        .then_some(())
        .ok_or_else(|| Error::system("vouch for this run")("a check has failed"))
}
