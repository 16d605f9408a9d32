//! `read`: prints records, as lines or as JSON.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use base64::Engine;
use clap::{Args, ValueEnum};
use serde::Serialize;

use super::output::{self, Printable};
use super::{Target, require_stream};
use crate::protocol::{LogTime, StreamId};
use crate::{
    ClientSeq, Delivery, Error, ErrorCode, Event, EventKind, GlobalSeq, Item, Reader, Result,
    SessionId, sys,
};

/// How soon an idle follower notices that its pipe has been closed.
const HANGUP_POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Level {
    Ordered,
    Durable,
}

#[derive(Args)]
#[command(
    after_help = "On a terminal, control characters in records are shown as escapes. A pipe or a file gets \
    every byte.\n\nExample:\n  embarcadero read --dir /tmp/log --last 10 --follow --json"
)]
pub struct Read {
    #[command(flatten)]
    target: Target,
    /// The stream to read
    #[arg(long, value_name = "S", default_value = StreamId::DEFAULT_NAME)]
    stream: String,
    /// Read every stream; --from then counts entries (global_seq)
    #[arg(long, conflicts_with = "stream")]
    all: bool,
    /// Start at this stream_seq [default: the first that is kept]
    #[arg(long, value_name = "N", group = "start")]
    from: Option<u64>,
    /// Start at this time (RFC 3339), or this long ago (such as 5m)
    #[arg(long, value_name = "TIME", group = "start", value_parser = time)]
    since: Option<SystemTime>,
    /// Start this many records before the end
    #[arg(long, value_name = "N", group = "start")]
    last: Option<u64>,
    /// Stop after this many records
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Wait for more at the end of the log
    #[arg(long)]
    follow: bool,
    /// Read what is ordered, or only what is on disk
    #[arg(long, default_value = "ordered")]
    level: Level,
    /// Make publishers wait rather than overwrite what this has yet to read
    #[arg(long)]
    reliable: bool,
    /// Add gaps and invalidations; without --json they go to standard error
    #[arg(long)]
    events: bool,
    /// End records with NUL, not newline
    #[arg(short = 'z', conflicts_with = "json")]
    null: bool,
    /// Print one object for each record
    #[arg(long)]
    json: bool,
}

fn time(text: &str) -> Result<SystemTime, &'static str> {
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let time = text.parse::<jiff::Timestamp>().ok().map(SystemTime::from).or_else(ago);
    time.ok_or("write a time such as 2026-01-31T09:30:00Z, with its offset, or an age such as 5m")
}

impl Read {
    pub fn run(self) -> Result<()> {
        let mut reader = self.open()?;
        let stdout = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::system("use standard output"))?;
        let mut printer = Printer {
            format: match self.json {
                true => Format::Json,
                false if stdout.is_terminal() => Format::Escaped,
                false => Format::Raw,
            },
            end: if self.null { b'\0' } else { b'\n' },
            left: self.count.unwrap_or(u64::MAX),
            mention_trim: self.from.is_none() && self.since.is_none() && self.last.is_none(),
            out: BufWriter::with_capacity(256 << 10, File::from(stdout)),
        };
        let mut failure = None;
        output::quietly(printer.print_all(&mut reader, &mut failure))?;
        failure.map_or(Ok(()), Err)
    }

    fn open(&self) -> Result<Reader> {
        let log = self.target.attach()?;
        require_stream(&self.stream)?;
        if self.level == Level::Durable {
            return Err(crate::client::no_journal());
        }
        let mut builder = match (self.from, self.since, self.last) {
            (Some(entry), ..) if self.all => log.reader().from_entry(entry),
            (Some(record), ..) => log.reader().from(record),
            (_, Some(time), _) => log.reader().since(time),
            (.., Some(records)) => log.reader().last(records),
            _ => log.reader(),
        };
        if self.follow {
            builder = builder.follow();
        }
        if self.reliable {
            builder = builder.reliable();
        }
        if self.events {
            builder = builder.events();
        }
        builder.open()
    }
}

#[derive(Clone, Copy)]
enum Format {
    Raw,
    Escaped,
    Json,
}

struct Printer {
    format: Format,
    end: u8,
    /// Records still to print.
    left: u64,
    /// Whether to say so if the first record printed is not the log's first.
    mention_trim: bool,
    out: BufWriter<File>,
}

#[derive(Serialize)]
struct RecordLine<'a> {
    global_seq: GlobalSeq,
    stream: &'a str,
    stream_seq: u64,
    client: Option<&'a str>,
    session: SessionId,
    client_seq: ClientSeq,
    actor: &'a str,
    time: &'a str,
    #[serde(flatten)]
    data: Data<'a>,
}

#[derive(Serialize)]
enum Data<'a> {
    #[serde(rename = "data")]
    Text(&'a str),
    #[serde(rename = "data_base64")]
    Bytes(String),
}

#[derive(Serialize)]
struct EventLine<'a> {
    global_seq: GlobalSeq,
    #[serde(flatten)]
    kind: Kind,
    client: Option<&'a str>,
    session: SessionId,
    time: String,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Kind {
    Gap { first_client_seq: ClientSeq, last_client_seq: ClientSeq },
    Invalidated { last_valid_client_seq: ClientSeq },
    Banned,
}

fn rfc3339(time: SystemTime) -> String {
    let time = jiff::Timestamp::from_nanosecond(LogTime::from(time).0.into());
    format!("{:.9}", time.expect("64 bits of nanoseconds are in range"))
}

impl Printer {
    /// Prints until the end. The reader's last error is left in `failure`.
    fn print_all(&mut self, reader: &mut Reader, failure: &mut Option<Error>) -> io::Result<()> {
        let mut patience = Duration::ZERO;
        while self.left > 0 && !reader.is_finished() {
            match reader.next_item_within(std::mem::take(&mut patience)) {
                Ok(Some(Item::Batch(batch))) => self.print_batch(&batch)?,
                Ok(Some(Item::Event(event))) => self.print_event(&event)?,
                Ok(None) if self.out.buffer().is_empty() && sys::is_hung_up(self.out.get_ref()) => {
                    break;
                }
                Ok(None) => {
                    self.out.flush()?;
                    patience = HANGUP_POLL;
                }
                Err(error) if error.code() == ErrorCode::Corrupt => {
                    output::note(format_args!("warning: {error}"));
                    self.mention_trim = false;
                    *failure =
                        Some(Error::new(ErrorCode::Corrupt, "damaged batches were left out"));
                }
                Err(error) => *failure = Some(error),
            }
        }
        self.out.flush()
    }

    fn print_batch(&mut self, batch: &Delivery) -> io::Result<()> {
        if std::mem::take(&mut self.mention_trim) && batch.stream_seq.0 > 1 {
            output::note(format_args!(
                "note: the records before {} are no longer kept",
                batch.stream_seq
            ));
        }
        let time =
            matches!(self.format, Format::Json).then(|| rfc3339(batch.time)).unwrap_or_default();
        let wanted = batch.records().take(self.left.try_into().unwrap_or(usize::MAX));
        for (record, stream_seq) in wanted.zip(batch.stream_seq.0..) {
            match self.format {
                Format::Raw => self.out.write_all(record)?,
                Format::Escaped => write!(self.out, "{}", Printable(record))?,
                Format::Json => {
                    let Delivery { global_seq, stream, client, session, client_seq, actor, .. } =
                        *batch;
                    let encode =
                        |_| Data::Bytes(base64::engine::general_purpose::STANDARD.encode(record));
                    let (time, data) =
                        (&time, str::from_utf8(record).map_or_else(encode, Data::Text));
                    let line = RecordLine {
                        global_seq,
                        stream,
                        stream_seq,
                        client,
                        session,
                        client_seq,
                        actor,
                        time,
                        data,
                    };
                    serde_json::to_writer(&mut self.out, &line)?;
                }
            }
            self.out.write_all(&[self.end])?;
            self.left -= 1;
        }
        Ok(())
    }

    fn print_event(&mut self, event: &Event) -> io::Result<()> {
        let Event { global_seq, client, session, time, .. } = *event;
        let (kind, text) = match event.kind {
            EventKind::Gap { first, last } => (
                Kind::Gap { first_client_seq: first, last_client_seq: last },
                format!("gap: batches {first} to {last} are lost"),
            ),
            EventKind::Invalidated { last_valid } => (
                Kind::Invalidated { last_valid_client_seq: last_valid },
                format!("invalidated after batch {last_valid}"),
            ),
            EventKind::Banned => (Kind::Banned, "banned".into()),
        };
        if let Format::Json = self.format {
            serde_json::to_writer(
                &mut self.out,
                &EventLine { global_seq, kind, client, session, time: rfc3339(time) },
            )?;
            return self.out.write_all(b"\n");
        }
        self.out.flush()?;
        let who =
            client.map_or_else(|| format!("session {session}"), |name| format!("client {name:?}"));
        output::note(format_args!("entry {global_seq}: {who}: {text}"));
        Ok(())
    }
}
