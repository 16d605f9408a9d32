//! `publish`: one record for each line of the input.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::lines::{self, Lines};
use super::{Target, output, require_stream, wrong_usage};
use crate::protocol::{StreamId, StreamSeq, records};
use crate::{Ack, Batch, Order, Publisher, Result};

const BATCH_SIZE: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum AckFlag {
    None,
    Ordered,
    Durable,
}

#[derive(Args)]
#[command(after_help = "Exits 0 only when every record has its acknowledgement.\n\n\
    Example:\n  echo 'buy 100 ACME' | embarcadero publish --dir /tmp/log --client gateway-1 --json")]
pub struct Publish {
    #[command(flatten)]
    target: Target,
    /// The stream to publish to
    #[arg(long, value_name = "S", default_value = StreamId::DEFAULT_NAME)]
    stream: String,
    /// 0: at most once. 2: once, in any order. 4: in order, gaps declared. 5: in order, no gaps
    #[arg(long, value_name = "0|2|4|5", default_value = "5", value_parser = order)]
    order: Order,
    /// What counts as an acknowledgement [default: ordered, and none for Order 0]
    #[arg(long)]
    ack: Option<AckFlag>,
    /// The client's lasting name. Using it fences any publisher that still does
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// How long to wait for a free lane, or for a server that shows no sign of life
    #[arg(long, value_name = "T", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Publish the whole input as one record
    #[arg(long, conflicts_with = "null")]
    whole: bool,
    /// Records end with NUL, not newline
    #[arg(short = 'z')]
    null: bool,
    /// Print the number of records, and their first and last stream numbers
    #[arg(long)]
    json: bool,
    /// The input; `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

fn order(text: &str) -> Result<Order, &'static str> {
    Order::try_from(text.parse().unwrap_or(u8::MAX))
}

#[derive(serde::Serialize)]
struct Summary {
    records: u64,
    first_seq: Option<StreamSeq>,
    last_seq: Option<StreamSeq>,
    deduplicated: bool,
}

impl Publish {
    pub fn run(self) -> Result<()> {
        if self.order == Order::AtMostOnce && self.ack.is_some_and(|ack| ack != AckFlag::None) {
            wrong_usage("--order 0 has no acknowledgements, so --ack can only be none");
        }
        let log = self.target.attach()?;
        log.require_server()?;
        require_stream(&self.stream)?;
        // Before the session opens: a mistyped file name must not fence a running publisher.
        let input = lines::open(&self.file)?;
        let mut builder = log.publisher().order(self.order).timeout(self.timeout);
        if let Some(client) = self.client {
            builder = builder.client(client);
        }
        builder = match self.ack {
            Some(AckFlag::None) => builder.ack(Ack::None),
            Some(AckFlag::Ordered) => builder.ack(Ack::Ordered),
            Some(AckFlag::Durable) => builder.ack(Ack::Durable),
            None => builder,
        };
        let mut publisher = builder.open()?;

        let delimiter = (!self.whole).then_some(if self.null { b'\0' } else { b'\n' });
        let (policy, mut sent) = (log.policy(), 0);
        let lines = Lines::new(input, delimiter, policy.max_record as usize);
        let copied = copy(lines, &mut publisher, BATCH_SIZE.min(policy.max_batch()), &mut sent);
        // Even after bad input, what came before it gets its outcome.
        let settled = publisher.settle();
        let totals = publisher.totals();
        copied.and(settled).map_err(|error| {
            error.and_so(format_args!(
                "{} of the {sent} records read were committed",
                totals.records
            ))
        })?;
        publisher.close()?;
        if !self.json {
            return Ok(());
        }
        let (records, first_seq, last_seq) = (totals.records, totals.first_seq, totals.last_seq);
        output::print_json(&Summary { records, first_seq, last_seq, deduplicated: false })
    }
}

/// Sends what each read brings at once, so that a line from a slow pipe does not wait for others.
fn copy(
    mut lines: Lines,
    publisher: &mut Publisher,
    batch_size: usize,
    read: &mut u64,
) -> Result<()> {
    let mut send = |batch: &mut Batch| {
        if !batch.is_empty() {
            publisher.send_batch(batch)?;
            batch.clear();
        }
        Ok(())
    };
    let mut batch = Batch::new();
    loop {
        let more = lines.read(|record| {
            if batch.size() + records::MAX_PREFIX + record.len() > batch_size {
                send(&mut batch)?;
            }
            batch.push(record);
            *read += 1;
            Ok(())
        });
        send(&mut batch)?;
        if !more? {
            return Ok(());
        }
    }
}
