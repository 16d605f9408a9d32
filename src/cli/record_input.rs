//! Makes records with attributes of `publish`'s input: of lines and flags, or of JSON objects.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use embarcadero_client::TOO_LARGE_HELP;
use embarcadero_protocol::{ServerPolicyForClients, records};

use super::record_json::InputObject;
use crate::{Error, ErrorCode, NewRecord, RecordHeader, Result};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum InputFormat {
    /// Each line is a record's value
    Lines,
    /// Each line is an object as `read --json` prints it, and goes to its own `stream`
    Json,
}

#[derive(Args)]
pub struct RecordInputFlags {
    /// The format of the input
    #[arg(long, value_name = "FORMAT", default_value = "lines")]
    input: InputFormat,
    /// The record key of every record. This is not the idempotency key, which is --key
    #[arg(long, value_name = "K", conflicts_with = "key_delimiter")]
    record_key: Option<OsString>,
    /// Take each line's text before its first D as the record key. A line without D has no key
    #[arg(long, value_name = "D", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    key_delimiter: Option<String>,
    /// A header for every record. Can be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl RecordInputFlags {
    pub fn is_json(&self) -> bool {
        self.input == InputFormat::Json
    }

    pub fn sets_attributes(&self) -> bool {
        self.record_key.is_some() || self.key_delimiter.is_some() || !self.headers.is_empty()
    }

    /// The longest line that can hold a record of `max_record` bytes.
    pub fn max_line(&self, max_record: usize) -> usize {
        if self.is_json() {
            // A control character takes six bytes, and each header has field names.
            6 * max_record + 64 * NewRecord::MAX_HEADERS
        } else {
            max_record
        }
    }

    /// Returns `None` if each line is a plain record.
    pub fn parser(&self) -> Option<RecordParser<'_>> {
        let headers = self.headers.iter();
        let headers = headers.map(|(name, value)| RecordHeader::new(name, value.as_bytes()));
        (self.is_json() || self.sets_attributes()).then(|| RecordParser {
            flags: self,
            headers: headers.collect(),
            line_number: 0,
        })
    }
}

/// Turns a line of input into a record.
pub struct RecordParser<'a> {
    flags: &'a RecordInputFlags,
    headers: Vec<RecordHeader<'a>>,
    line_number: u64,
}

impl RecordParser<'_> {
    /// Calls `take` with the next line's record, if it has one, and with the stream that the line
    /// names. Any error gets the line's number.
    pub fn parse<T>(
        &mut self,
        line: &[u8],
        take: impl FnOnce(&NewRecord, Option<&str>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.line_number += 1;
        let outcome = if self.flags.is_json() {
            Self::parse_json(line, take)
        } else {
            take(&self.with_flags(line), None).map(Some)
        };
        outcome.map_err(|error| error.with_context(format_args!("line {}", self.line_number)))
    }

    fn parse_json<T>(
        line: &[u8],
        take: impl FnOnce(&NewRecord, Option<&str>) -> Result<T>,
    ) -> Result<Option<T>> {
        let Some(object) = InputObject::parse(line)? else {
            return Ok(None);
        };
        let stream = object.stream.as_deref();
        object.with_record(|record| take(record, stream)).map(Some)
    }

    fn with_flags<'a>(&'a self, line: &'a [u8]) -> NewRecord<'a> {
        let mut record = NewRecord::new(line);
        if let Some(key) = &self.flags.record_key {
            record = record.record_key(key.as_bytes());
        }
        if let Some(delimiter) = &self.flags.key_delimiter
            && let Some(at) = memchr::memmem::find(line, delimiter.as_bytes())
        {
            record = NewRecord::new(&line[at + delimiter.len()..]).record_key(&line[..at]);
        }
        record.headers(&self.headers)
    }
}

/// Returns a record's length. Fails unless the record fits into a batch of its own, as every record
/// of a log with the same limit does.
pub fn checked_len(record: &NewRecord, policy: ServerPolicyForClients) -> Result<usize> {
    let len = match record.plain_data() {
        Some(data) => data.len(),
        None => record.checked_len()?,
    };
    if records::prefixed_len(len) > policy.max_batch() {
        let limit = policy.max_record;
        let why = format!("its record has {len} bytes, and the limit is {limit}");
        return Err(Error::new(ErrorCode::TooLarge, why).with_help(TOO_LARGE_HELP));
    }
    Ok(len)
}
