//! `publish`: publishes one record for each line of the input.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use embarcadero_protocol::{ServerPolicyForClients, StreamId, records};

use super::lines::{self, InputLine, LineSplitter};
use super::one_batch::OneBatchInput;
use super::record_input::{RecordInputFlags, RecordParser, checked_len};
use super::resume::{self, ResumeInputChecker};
use super::target::find_stream;
use super::{TargetLogFlags, exit_with_usage_error, output};
use crate::{
    Ack, Batch, ErrorCode, Log, NewRecord, Order, Publisher, PublisherBuilder, Result, Stream,
    StreamSeq,
};

const BATCH_SIZE: usize = 64 << 10;
/// How soon a failure is reported while no input comes.
const IDLE_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum AckFlag {
    None,
    Ordered,
    Durable,
}

#[derive(Args)]
#[command(
    after_help = "publish exits 0 only when every record has been acknowledged.\n\n\
    Example:\n  echo 'buy 100 ACME' | embarcadero publish --dir /tmp/log --client gateway-1 --json"
)]
pub struct PublishCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// The stream to publish to
    #[arg(long, value_name = "S", default_value = StreamId::DEFAULT_NAME)]
    stream: String,
    /// 0: at most once. 2: once, in any order. 4: in order, gaps declared. 5: in order, no gaps
    #[arg(long, value_name = "0|2|4|5", default_value = "5", value_parser = parse_order)]
    order: Order,
    /// What counts as an acknowledgement [default: durable; ordered with the journal off; none for
    /// Order 0]
    #[arg(long)]
    ack: Option<AckFlag>,
    /// Publish as this named client. Any other publisher that is using the name is fenced
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
    /// Skip the records that this client has committed already. The input must begin with them
    #[arg(long, requires = "client")]
    resume: bool,
    /// An idempotency key: a UUID, or any text. A retry with the same key returns the first result.
    /// The input is sent as one batch
    #[arg(long, value_name = "K", conflicts_with = "resume")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    key: Option<String>,
    /// Append only if the stream's last stream_seq is N, where 0 means that the stream is empty.
    /// The input is sent as one batch
    #[arg(long, value_name = "N", conflicts_with = "resume")]
    expect: Option<u64>,
    /// Append all of the input or none of it, to up to 256 streams. --expect applies to --stream
    #[arg(long, conflicts_with = "resume")]
    atomic: bool,
    /// How long to wait for a free lane, or for a server that is down or does not respond
    #[arg(long, value_name = "T", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    records: RecordInputFlags,
    /// Publish the whole input as one record
    #[arg(long, conflicts_with = "null")]
    whole: bool,
    /// Records end with NUL, not newline
    #[arg(short = 'z')]
    null: bool,
    /// Print the number of records, and their first and last stream_seq, as JSON
    #[arg(long)]
    json: bool,
    /// The input; `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

fn parse_order(text: &str) -> Result<Order, &'static str> {
    Order::try_from(text.parse().unwrap_or(u8::MAX))
}

#[derive(serde::Serialize)]
struct PublishSummary {
    records: u64,
    first_seq: Option<StreamSeq>,
    last_seq: Option<StreamSeq>,
    deduplicated: bool,
    /// The records that `--resume` skipped. Absent without that flag.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<u64>,
}

impl PublishCommandArgs {
    pub fn run(self) -> Result<()> {
        super::logging::init_progress_only();
        if self.order == Order::AtMostOnce && self.ack.is_some_and(|ack| ack != AckFlag::None) {
            exit_with_usage_error("--order 0 has no acknowledgements, so --ack can only be none");
        }
        if self.order == Order::AtMostOnce && self.is_one_batch() {
            exit_with_usage_error(
                "--order 0 has no acknowledgements, so it cannot report the outcome of --key, \
                 --expect or --atomic",
            );
        }
        if self.resume && self.order != Order::Strict {
            exit_with_usage_error(
                "--resume needs Order 5, in which the log holds a prefix of the input",
            );
        }
        if self.records.is_json() && self.records.sets_attributes() {
            exit_with_usage_error(
                "with --input json, each line has its own record key and headers",
            );
        }
        if self.records.is_json() && self.resume {
            exit_with_usage_error("--resume is for one stream, and JSON lines may name several");
        }
        let log = self.target.open_within(self.timeout)?;
        let policy = log.policy()?;
        if self.resume && !policy.has_journal {
            return Err(embarcadero_protocol::admin::no_journal(
                "it keeps no checkpoints to resume from",
            ));
        }
        // Look the stream up before the session opens, so that a mistyped name does not fence a
        // running publisher.
        let stream = find_stream(&log, &self.stream)?;
        let delimiter = if self.whole {
            None
        } else if self.null {
            Some(b'\0')
        } else {
            Some(b'\n')
        };
        let max_record = policy.max_record as usize;
        let mut lines = LineSplitter::new(lines::open(&self.file)?, delimiter, max_record);
        lines.max_line = self.records.max_line(max_record);
        let mut builder = log.publisher().order(self.order).timeout(self.timeout);
        if let Some(stream) = &stream {
            builder = builder.stream(stream);
        }
        if let Some(client) = &self.client {
            builder = builder.client(client);
        }
        builder = match self.ack {
            Some(AckFlag::None) => builder.ack(Ack::None),
            Some(AckFlag::Ordered) => builder.ack(Ack::Ordered),
            Some(AckFlag::Durable) => builder.ack(Ack::Durable),
            None => builder,
        };
        let summary = if self.is_one_batch() {
            self.publish_one_batch(&log, builder, lines, policy)?
        } else {
            self.publish_streaming(&log, builder, lines, policy)?
        };
        if self.json {
            output::print_json(&summary)?;
        }
        Ok(())
    }

    fn is_one_batch(&self) -> bool {
        self.atomic || self.key.is_some() || self.expect.is_some()
    }

    /// Publishes the input as one batch.
    fn publish_one_batch(
        &self,
        log: &Log,
        builder: PublisherBuilder,
        lines: LineSplitter,
        policy: ServerPolicyForClients,
    ) -> Result<PublishSummary> {
        let mut input = OneBatchInput::new(&self.stream, self.atomic, policy);
        input.read(lines, self.records.parser())?;
        if self.key.is_some() {
            input.sort_by_stream();
        }
        let has_other_streams = input.has_other_streams();
        let mut batch = input.into_batch(log, self.expect)?;
        if let Some(key) = &self.key {
            batch.set_key(key.as_str());
        }
        let mut publisher = builder.stop_on_refusal(false).open()?;
        let receipt = match publisher.append(&batch) {
            Err(error) if has_other_streams && error.code() != ErrorCode::SequenceMismatch => {
                return Err(error);
            }
            appended => appended
                .map_err(|error| error.with_context(format_args!("stream {:?}", self.stream)))?,
        };
        publisher.close()?;
        let records = batch.len() as u64;
        let first_seq = Some(receipt.stream_seq).filter(|_| !has_other_streams);
        Ok(PublishSummary {
            records,
            first_seq,
            last_seq: first_seq.map(|first| StreamSeq(first.0 + records - 1)),
            deduplicated: receipt.deduplicated,
            skipped: None,
        })
    }

    /// Publishes the input as it comes.
    fn publish_streaming(
        &self,
        log: &Log,
        mut builder: PublisherBuilder,
        lines: LineSplitter,
        policy: ServerPolicyForClients,
    ) -> Result<PublishSummary> {
        let has_checkpoint = self.client.is_some() && policy.has_journal;
        let is_resumable = self.order == Order::Strict && !self.records.is_json();
        if has_checkpoint && !self.resume {
            builder = builder.checkpoint(ResumeInputChecker::initial_checkpoint(is_resumable));
        }
        let mut publisher = builder.open()?;
        let progress = if self.resume {
            let checkpoint = publisher.checkpoint()?;
            if let (None, Some(name)) = (checkpoint, &self.client) {
                resume::check_no_other_actor_published(log, name, &self.stream)?;
                // A broker may hide other actors' clients, so finding none proves nothing.
                if log.local().is_err() {
                    output::note(format_args!(
                        "note: nothing is skipped, since this actor has no earlier run as client \
                         {name:?} in this stream"
                    ));
                }
            }
            Some(ResumeInputChecker::from_checkpoint(checkpoint)?)
        } else if has_checkpoint && is_resumable {
            Some(ResumeInputChecker::default())
        } else {
            None
        };
        let skipped = match &progress {
            Some(progress) if self.resume => Some(progress.skipped()),
            _ => None,
        };
        let mut line_publisher = LinePublisher {
            publisher,
            progress,
            batch: Batch::new(),
            batch_size: BATCH_SIZE.min(policy.max_batch()),
            policy,
            sent: 0,
            streams: InputStreams {
                log: log.clone(),
                own: self.stream.clone(),
                others: HashMap::new(),
            },
            batch_stream: None,
        };
        let published = line_publisher.publish_all(lines, self.records.parser());
        let LinePublisher {
            mut publisher,
            sent,
            streams,
            ..
        } = line_publisher;
        // Wait even after bad input, so that the error can say how many records were committed.
        let acknowledged = publisher.wait_for_outcomes();
        let records = publisher.totals().records;
        if let Err(error) = published.and(acknowledged) {
            let earlier = match skipped {
                Some(count) => format!(", beside the {count} of earlier runs"),
                None => String::new(),
            };
            return Err(error.with_consequence(format_args!(
                "{records} of the {sent} records read were committed{earlier}"
            )));
        }
        let (first_seq, last_seq) = if self.json && streams.others.is_empty() {
            publisher.stream_seq_range()
        } else {
            (None, None)
        };
        publisher.close()?;
        Ok(PublishSummary {
            records,
            first_seq,
            last_seq,
            deduplicated: false,
            skipped,
        })
    }
}

/// The streams that the input has named.
struct InputStreams {
    log: Log,
    own: String,
    others: HashMap<String, Stream>,
}

impl InputStreams {
    /// Looks a stream up, and returns its name unless it is the publisher's own.
    fn find<'a>(&mut self, name: Option<&'a str>) -> Result<Option<&'a str>> {
        let name = name.filter(|&name| name != self.own);
        if let Some(name) = name.filter(|&name| !self.others.contains_key(name)) {
            self.others.insert(name.into(), self.log.stream(name)?);
        }
        Ok(name)
    }
}

/// Packs input lines into batches and sends them.
struct LinePublisher {
    publisher: Publisher,
    progress: Option<ResumeInputChecker>,
    batch: Batch,
    /// The name of the batch's stream, unless that is the publisher's own.
    batch_stream: Option<String>,
    streams: InputStreams,
    batch_size: usize,
    policy: ServerPolicyForClients,
    /// The number of records handed to the publisher, whether or not they were committed.
    sent: u64,
}

impl LinePublisher {
    /// Sends the lines of each read at once, so that a line from a slow pipe waits for no other.
    fn publish_all(
        &mut self,
        mut lines: LineSplitter,
        mut parser: Option<RecordParser>,
    ) -> Result<()> {
        loop {
            while !lines.is_ready_within(IDLE_POLL) {
                self.publisher.require_alive()?;
            }
            let more = match &mut parser {
                Some(parser) => lines.read(|line| self.add_parsed(line, parser)),
                None => lines.read(|line| {
                    if self.must_end_batch_before(line.bytes().len()) {
                        self.send_batch()?;
                    }
                    line.add_to(&mut self.batch);
                    Ok(())
                }),
            };
            // Send the lines that came before an error, too.
            self.send_batch()?;
            if !more? {
                break;
            }
        }
        match &self.progress {
            Some(progress) => progress.finish(),
            None => Ok(()),
        }
    }

    #[inline]
    fn must_end_batch_before(&self, record_len: usize) -> bool {
        let is_at_resume_point =
            |progress: &ResumeInputChecker| progress.is_at_resume_point(&self.batch);
        self.batch.size() + records::MAX_PREFIX + record_len > self.batch_size
            || self.progress.as_ref().is_some_and(is_at_resume_point)
    }

    fn add_parsed(&mut self, line: InputLine, parser: &mut RecordParser) -> Result<()> {
        // A failure to send is no fault of this line, so it is kept apart from the line's errors.
        let sent = parser.parse(line.bytes(), |record, stream| {
            let len = checked_len(record, self.policy)?;
            let stream = self.streams.find(stream)?;
            Ok(self.add_record(record, len, stream))
        })?;
        sent.unwrap_or(Ok(()))
    }

    fn add_record(&mut self, record: &NewRecord, len: usize, stream: Option<&str>) -> Result<()> {
        // A batch's first attributes add up to two bytes to each of its other records.
        let growth = len + 2 * (self.batch.len() + 1);
        if stream != self.batch_stream.as_deref() || self.must_end_batch_before(growth) {
            self.send_batch()?;
            self.batch_stream = stream.map(Into::into);
        }
        if let Some(name) = stream.filter(|_| self.batch.is_empty()) {
            self.batch.set_stream(&self.streams.others[name]);
        }
        self.batch.push_record(record)
    }

    /// Sends the batch unless `--resume` skips it, and empties it even after an error.
    #[inline(never)]
    fn send_batch(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let result = self.send_unless_skipped();
        self.batch.clear();
        result
    }

    fn send_unless_skipped(&mut self) -> Result<()> {
        if let Some(progress) = &mut self.progress
            && !progress.advance(&mut self.batch)?
        {
            return Ok(());
        }
        self.sent += self.batch.len() as u64;
        self.publisher.send_batch(&self.batch)?;
        Ok(())
    }
}
