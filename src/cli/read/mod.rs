//! `read`: prints records, as lines or as JSON.

mod printer;

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant, SystemTime};

use clap::{Args, ValueEnum};
use embarcadero_protocol::StreamId;
use printer::{RecordOutputFormat, RecordPrinter};

use super::target::find_stream;
use super::{TargetLogFlags, output};
use crate::{Error, ErrorCode, Item, Level, Log, Reader, Result};

/// How soon an idle `read --follow` notices that its pipe has been closed.
const HANGUP_POLL: Duration = Duration::from_millis(200);
/// How often a cursor is saved while records come.
const SAVE_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ReadLevelFlag {
    Ordered,
    Durable,
}

#[derive(Args)]
#[command(
    after_help = "On a terminal, control characters in records are shown as escapes. A pipe or a \
    file gets every byte.\n\n\
    Example:\n  embarcadero read --dir /tmp/log --last 10 --follow --json\n  \
    embarcadero read --dir /tmp/log --stream lobby --to 119 --reverse -n 50"
)]
pub struct ReadCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// The stream to read; repeat the flag to read several, in the order of the log [default:
    /// default]
    #[arg(long, value_name = "S")]
    stream: Vec<String>,
    /// Read the streams whose names begin with P, including those that are created later
    #[arg(long, value_name = "P")]
    prefix: Vec<String>,
    /// Read every stream that you are allowed to
    #[arg(long, conflicts_with_all = ["stream", "prefix"])]
    all: bool,
    /// Start at this stream_seq, or for several streams at this global_seq [default: the first
    /// record that is kept]
    #[arg(long, value_name = "N", group = "start")]
    from: Option<u64>,
    /// Start this long ago (5m), or at a time that `date -d` takes ('2026-01-31 09:30', yesterday,
    /// @1769851800); a time without a zone is local
    #[arg(long, value_name = "TIME", group = "start", allow_hyphen_values = true)]
    #[arg(value_parser = parse_time)]
    since: Option<SystemTime>,
    /// Start this many records before the end
    #[arg(long, value_name = "N", group = "start")]
    last: Option<u64>,
    /// End with this stream_seq, or for several streams with this global_seq; --last then counts
    /// back from there
    #[arg(long, value_name = "N", group = "bound")]
    to: Option<u64>,
    /// End with the last record of this time or earlier, written as for --since
    #[arg(long, value_name = "TIME", group = "bound", allow_hyphen_values = true)]
    #[arg(value_parser = parse_time)]
    until: Option<SystemTime>,
    /// Print the same records newest first
    #[arg(long, conflicts_with_all = ["follow", "cursor", "reliable", "events"])]
    reverse: bool,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// At the end of the log, wait for more records
    #[arg(short, long)]
    follow: bool,
    /// Start after this cursor's position if it exists, and move the cursor past the printed
    /// records
    #[arg(long, value_name = "NAME")]
    cursor: Option<String>,
    /// Read all ordered records, or only those on disk [default: durable; ordered with the journal
    /// off]
    #[arg(long)]
    level: Option<ReadLevelFlag>,
    /// How long to wait for a server that is down or does not respond
    #[arg(long, value_name = "T", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Make publishers wait instead of overwriting records that this reader has not read yet
    #[arg(long)]
    reliable: bool,
    /// Also print gaps, invalidations and removals; without --json they go to standard error
    #[arg(long)]
    events: bool,
    /// End records with NUL, not newline
    #[arg(short = 'z', conflicts_with = "json")]
    null: bool,
    /// Print one JSON object for each record
    #[arg(long)]
    json: bool,
}

pub(super) fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    const HELP: &str = "write an age such as 5m, or a time such as '2026-01-31 09:30', \
        2026-01-31T09:30:00Z, '2 hours ago' or @1769851800";
    // An age comes first, because `date` reads "10m" as ten o'clock in the military zone M, and
    // "1 day" as tomorrow.
    if let Ok(age) = humantime::parse_duration(text) {
        return SystemTime::now().checked_sub(age).ok_or(HELP);
    }
    // This takes the ISO 8601 forms that `date` lacks, such as a zone's name in brackets.
    if let Ok(timestamp) = text.parse::<jiff::Timestamp>() {
        return timestamp.try_into().map_err(|_| HELP);
    }
    // `date` reads an empty text as midnight, but here it is most likely an unset shell variable.
    if text.trim().is_empty() {
        return Err(HELP);
    }
    let parsed = parse_datetime::parse_datetime(text).map_err(|_| HELP)?;
    let zoned = parsed
        .into_zoned()
        .ok_or("the year must be 9999 or earlier")?;
    zoned.timestamp().try_into().map_err(|_| HELP)
}

impl ReadCommandArgs {
    pub fn run(self) -> Result<()> {
        if let (Some(from), Some(to)) = (self.from, self.to)
            && from > to.saturating_add(1)
        {
            return Err(
                Error::invalid(format!("--from {from} lies after --to {to}"))
                    .with_help("--from is the older end of the range, also with --reverse"),
            );
        }
        self.print()
            .map_err(|error| self.explain_trimmed_cursor(error))
    }

    /// If retention has removed the records at the cursor, adds the command that moves the cursor.
    fn explain_trimmed_cursor(&self, error: Error) -> Error {
        if error.code() != ErrorCode::Trimmed {
            return error;
        }
        let (Some(first_kept), Some(name)) = (error.number(), &self.cursor) else {
            return error;
        };
        let scope = match &self.stream[..] {
            _ if self.all => "--all".into(),
            _ if !self.prefix.is_empty() => {
                let flags: Vec<_> = self
                    .prefix
                    .iter()
                    .map(|it| format!("--prefix {it:?}"))
                    .collect();
                flags.join(" ")
            }
            _ if self.reads_several() => "--several".into(),
            [stream, ..] => format!("--stream {stream:?}"),
            [] => format!("--stream {:?}", StreamId::DEFAULT_NAME),
        };
        error.with_help(format!(
            "to continue from the first kept record: `embarcadero cursor set {name:?} {} {scope}`",
            first_kept - 1
        ))
    }

    /// True for a list of streams or a prefix.
    fn reads_several(&self) -> bool {
        !self.prefix.is_empty() || self.stream.iter().any(|name| *name != self.stream[0])
    }

    fn print(&self) -> Result<()> {
        let stdout = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .map_err(Error::system("use standard output"))?;
        let format = if self.json {
            RecordOutputFormat::Json
        } else if stdout.is_terminal() {
            RecordOutputFormat::Escaped
        } else {
            RecordOutputFormat::Raw
        };
        let printer = RecordPrinter {
            format,
            terminator: if self.null { b'\0' } else { b'\n' },
            remaining: self.count.unwrap_or(u64::MAX),
            note_trimmed_start: self.from.is_none()
                && self.since.is_none()
                && self.last.is_none()
                && self.cursor.is_none()
                && !self.reverse,
            last_printed: None,
            // A full batch is larger than this buffer, so it is written without another copy.
            out: BufWriter::with_capacity(32 << 10, File::from(stdout)),
        };
        let log = self.target.open_within(self.timeout)?;
        self.note_records_beyond_durable(&log);
        let line_end = matches!(format, RecordOutputFormat::Raw).then_some(printer.terminator);
        let mut print_loop = ReadCommandLoop {
            reader: self.open(&log, line_end)?,
            printer,
            saved_at: self.cursor.is_some().then(Instant::now),
            failure: None,
        };
        output::ignore_broken_pipe(print_loop.run())?;
        match print_loop.failure {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// Warns about records beyond a stopped member's last known durable position. Publishers may
    /// have had acknowledgements for them.
    fn note_records_beyond_durable(&self, log: &Log) {
        if matches!(self.level, Some(ReadLevelFlag::Ordered)) {
            return;
        }
        if let Ok(records @ 1..) = log.local().and_then(|log| log.records_beyond_durable()) {
            output::note(format_args!(
                "note: this member's journal ends with {} that it does not know to be durable; \
                 start the members to settle that, or read them with --level ordered",
                output::counted(records, "more record")
            ));
        }
    }

    /// With `line_end`, the reader also delivers each batch as one run of lines with that ending.
    fn open(&self, log: &Log, line_end: Option<u8>) -> Result<Reader> {
        let mut builder = log.reader();
        if self.all {
            builder = builder.all();
        } else if self.reads_several() {
            for name in &self.stream {
                builder = builder.streams([&log.stream(name)?]);
            }
            for prefix in &self.prefix {
                builder = builder.prefix(prefix);
            }
        } else if let Some(name) = self.stream.first()
            && let Some(stream) = find_stream(log, name)?
        {
            builder = builder.stream(&stream);
        }
        let counts_entries = self.all || self.reads_several();
        if let Some(to) = self.to {
            builder = if counts_entries {
                builder.to_entry(to)
            } else {
                builder.to(to)
            };
        } else if let Some(time) = self.until {
            builder = builder.until(time);
        }
        if self.reverse {
            builder = builder.reverse();
        }
        if let Some(from) = self.from {
            builder = if counts_entries {
                builder.from_entry(from)
            } else {
                builder.from(from)
            };
        } else if let Some(time) = self.since {
            builder = builder.since(time);
        } else if let Some(records) = self.last {
            builder = builder.last(records);
        }
        builder = match self.level {
            Some(ReadLevelFlag::Ordered) => builder.level(Level::Ordered),
            Some(ReadLevelFlag::Durable) => builder.level(Level::Durable),
            None => builder,
        };
        if let Some(name) = &self.cursor {
            builder = builder.cursor(name);
        }
        if self.follow {
            builder = builder.follow();
        }
        if self.reliable {
            builder = builder.reliable();
        }
        if self.events {
            builder = builder.events();
        }
        if let Some(end) = line_end {
            builder = builder.join_lines(end);
        }
        builder.timeout(self.timeout).open()
    }
}

/// Passes items from the reader to the printer, and saves the cursor now and then.
struct ReadCommandLoop {
    reader: Reader,
    printer: RecordPrinter,
    /// When the cursor was last saved. `None` without `--cursor`.
    saved_at: Option<Instant>,
    /// The reader's last error.
    failure: Option<Error>,
}

impl ReadCommandLoop {
    fn run(&mut self) -> io::Result<()> {
        // The reader waits only once the output has been flushed.
        let mut timeout = Duration::ZERO;
        while self.printer.remaining > 0 && !self.reader.is_finished() {
            let out = &self.printer.out;
            match self.reader.next_item_within(std::mem::take(&mut timeout)) {
                Ok(Some(Item::Batch(batch))) => self.printer.print_batch(&batch)?,
                Ok(Some(Item::Event(event))) => self.printer.print_event(&event)?,
                Ok(Some(_)) => unreachable!("an item is a batch or an event"),
                Ok(None)
                    if out.buffer().is_empty() && embarcadero_io::is_hung_up(out.get_ref()) =>
                {
                    break;
                }
                Ok(None) => {
                    self.printer.out.flush()?;
                    timeout = HANGUP_POLL;
                }
                Err(error) if error.reader_continues() => {
                    output::note(format_args!("warning: {error}"));
                    self.printer.note_trimmed_start = false;
                    let summary = match error.code() {
                        ErrorCode::Trimmed => "records that are no longer kept were left out",
                        _ => "damaged records were left out",
                    };
                    self.failure = Some(Error::new(error.code(), summary));
                }
                Err(error) => self.failure = Some(error),
            }
            let is_save_due = self
                .saved_at
                .is_some_and(|saved_at| saved_at.elapsed() >= SAVE_EVERY);
            if is_save_due && !self.flush_and_save_cursor()? {
                return Ok(());
            }
        }
        self.flush_and_save_cursor()?;
        Ok(())
    }

    /// Flushes the output, and only then moves the cursor. Returns false if the save failed.
    fn flush_and_save_cursor(&mut self) -> io::Result<bool> {
        self.printer.out.flush()?;
        // The cursor cannot be saved without a server, and must not be saved after a rewind.
        let is_cut_off = self
            .failure
            .as_ref()
            .is_some_and(|error| matches!(error.code(), ErrorCode::NoServer | ErrorCode::Rewound));
        if self.saved_at.is_none() || is_cut_off {
            return Ok(true);
        }
        // Everything that the reader has passed is printed, unless --count cut a batch short.
        let passed = self
            .reader
            .last_passed()
            .filter(|_| self.printer.remaining > 0);
        let Some(last) = passed.or(self.printer.last_printed) else {
            return Ok(true);
        };
        let saved = self.reader.save_cursor(last);
        self.saved_at = Some(Instant::now());
        if let Err(error) = saved {
            self.failure = Some(error.with_context("the cursor has not been moved"));
            return Ok(false);
        }
        Ok(true)
    }
}
