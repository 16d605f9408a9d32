//! Prints records and events: as their bytes, as their bytes with escapes, or as JSON.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use embarcadero_protocol::StreamId;
use serde::Serialize;

use crate::cli::output::{self, EscapedBytes};
use crate::cli::record_json::{PrintedRecord, rfc3339};
use crate::{ClientSeq, Delivery, Event, EventKind, GlobalSeq, SessionId, StreamSeq};

#[derive(Clone, Copy)]
pub enum RecordOutputFormat {
    Raw,
    Escaped,
    Json,
}

pub struct RecordPrinter {
    pub format: RecordOutputFormat,
    pub terminator: u8,
    /// Records still to print.
    pub remaining: u64,
    /// Whether to print a note if the first record printed is not its stream's first.
    pub note_trimmed_start: bool,
    /// The position of the last record printed.
    pub last_printed: Option<StreamSeq>,
    pub out: BufWriter<File>,
}

#[derive(Serialize)]
struct RecordJson<'a> {
    global_seq: GlobalSeq,
    stream: &'a str,
    stream_seq: u64,
    client: Option<&'a str>,
    session: SessionId,
    client_seq: ClientSeq,
    actor: &'a str,
    time: &'a str,
    #[serde(flatten)]
    record: PrintedRecord<'a>,
}

#[derive(Serialize)]
struct EventJson<'a> {
    global_seq: GlobalSeq,
    #[serde(flatten)]
    kind: EventKindJson,
    #[serde(flatten)]
    subject: EventSubjectJson<'a>,
    time: String,
}

#[derive(Serialize)]
#[serde(untagged)]
enum EventSubjectJson<'a> {
    Session {
        client: Option<&'a str>,
        session: SessionId,
    },
    Stream {
        stream: &'a str,
    },
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum EventKindJson {
    Gap {
        first_client_seq: ClientSeq,
        last_client_seq: ClientSeq,
    },
    Invalidated {
        last_valid_client_seq: ClientSeq,
    },
    Banned,
    Deleted,
    Trimmed {
        before: StreamSeq,
    },
    Erased {
        first_seq: StreamSeq,
        last_seq: StreamSeq,
    },
}

impl RecordPrinter {
    pub fn print_batch(&mut self, batch: &Delivery) -> io::Result<()> {
        if std::mem::take(&mut self.note_trimmed_start) && batch.stream_seq.0 > 1 {
            let of_stream =
                if batch.stream == StreamId::DEFAULT_NAME && batch.position == batch.stream_seq {
                    String::new()
                } else {
                    format!(" of {:?}", batch.stream)
                };
            output::note(format_args!(
                "note: the records{of_stream} before {} are no longer kept",
                batch.stream_seq
            ));
        }
        // If the reader has joined the batch into lines, and all are wanted, write them at once.
        if let Some(lines) = batch.lines
            && (1..=self.remaining).contains(&lines.count())
        {
            self.out.write_all(lines.bytes())?;
            self.remaining -= lines.count();
            self.last_printed = Some(StreamSeq(batch.position.0 + lines.count() - 1));
            return Ok(());
        }
        let time = match self.format {
            RecordOutputFormat::Json => rfc3339(batch.time),
            RecordOutputFormat::Raw | RecordOutputFormat::Escaped => String::new(),
        };
        let wanted = batch
            .records_with_attributes()
            .take(self.remaining.try_into().unwrap_or(usize::MAX));
        for (record, index) in wanted.zip(0..) {
            let data = record.data.unwrap_or_default();
            match self.format {
                RecordOutputFormat::Raw => self.out.write_all(data)?,
                RecordOutputFormat::Escaped => write!(self.out, "{}", EscapedBytes(data))?,
                RecordOutputFormat::Json => {
                    let line = RecordJson {
                        global_seq: batch.global_seq,
                        stream: batch.stream,
                        stream_seq: batch.stream_seq.0 + index,
                        client: batch.client,
                        session: batch.session,
                        client_seq: batch.client_seq,
                        actor: batch.actor,
                        time: &time,
                        record: PrintedRecord(record),
                    };
                    serde_json::to_writer(&mut self.out, &line)?;
                }
            }
            self.out.write_all(&[self.terminator])?;
            self.remaining -= 1;
            self.last_printed = Some(StreamSeq(batch.position.0 + index));
        }
        Ok(())
    }

    pub fn print_event(&mut self, event: &Event) -> io::Result<()> {
        let Event {
            global_seq,
            client,
            session,
            time,
            ..
        } = *event;
        let (kind, text) = match event.kind {
            EventKind::Gap { first, last } => (
                EventKindJson::Gap {
                    first_client_seq: first,
                    last_client_seq: last,
                },
                format!("gap: batches {first} to {last} are lost"),
            ),
            EventKind::Invalidated { last_valid } => (
                EventKindJson::Invalidated {
                    last_valid_client_seq: last_valid,
                },
                format!("invalidated after batch {last_valid}"),
            ),
            EventKind::Banned => (EventKindJson::Banned, "banned".into()),
            EventKind::Deleted => (EventKindJson::Deleted, "deleted".into()),
            EventKind::Trimmed { before } => (
                EventKindJson::Trimmed { before },
                format!("trimmed before record {before}"),
            ),
            EventKind::Erased { first, last } => (
                EventKindJson::Erased {
                    first_seq: first,
                    last_seq: last,
                },
                if first == last {
                    format!("erased record {first}")
                } else {
                    format!("erased records {first} to {last}")
                },
            ),
            _ => unreachable!("every kind of event is listed"),
        };
        if let RecordOutputFormat::Json = self.format {
            serde_json::to_writer(
                &mut self.out,
                &EventJson {
                    global_seq,
                    kind,
                    subject: match event.stream {
                        Some(stream) => EventSubjectJson::Stream { stream },
                        None => EventSubjectJson::Session { client, session },
                    },
                    time: rfc3339(time),
                },
            )?;
            return self.out.write_all(b"\n");
        }
        self.out.flush()?;
        let who = match (event.stream, client) {
            (Some(name), _) => format!("stream {name:?}"),
            (None, Some(name)) => format!("client {name:?}"),
            (None, None) => format!("session {session}"),
        };
        output::note(format_args!("entry {global_seq}: {who}: {text}"));
        Ok(())
    }
}
