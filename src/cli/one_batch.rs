//! Gathers the whole of `publish`'s input into one batch, for --key, --expect and --atomic.

use embarcadero_client::TOO_LARGE_HELP;
use embarcadero_protocol::{ServerPolicyForClients, atomic};

use super::lines::{InputLine, LineSplitter};
use super::record_input::{RecordParser, checked_len};
use crate::{Batch, Error, ErrorCode, Log, Result};

const IS_ONE_BATCH: &str = "with --key, --expect or --atomic the input is one batch";

/// The records of the input, by stream.
pub struct OneBatchInput<'a> {
    own_stream: &'a str,
    allows_other_streams: bool,
    policy: ServerPolicyForClients,
    /// In the order in which the input first names each stream.
    parts: Vec<(String, Batch)>,
}

impl<'a> OneBatchInput<'a> {
    pub fn new(
        own_stream: &'a str,
        allows_other_streams: bool,
        policy: ServerPolicyForClients,
    ) -> Self {
        Self {
            own_stream,
            allows_other_streams,
            policy,
            parts: Vec::new(),
        }
    }

    pub fn read(
        &mut self,
        mut lines: LineSplitter,
        mut parser: Option<RecordParser>,
    ) -> Result<()> {
        while lines.read(|line| self.add(line, parser.as_mut()))? {}
        if self.parts.is_empty() {
            return Err(Error::invalid(format!(
                "{IS_ONE_BATCH}, and it has no record"
            )));
        }
        Ok(())
    }

    fn add(&mut self, line: InputLine, parser: Option<&mut RecordParser>) -> Result<()> {
        match parser {
            None => line.add_to(self.part_for(None)?),
            Some(parser) => {
                parser.parse(line.bytes(), |record, stream| {
                    checked_len(record, self.policy)?;
                    self.part_for(stream)?.push_record(record)
                })?;
            }
        }
        let size: usize = self.parts.iter().map(|(_, part)| part.size()).sum();
        if size > self.policy.max_batch() {
            let why = format!(
                "{IS_ONE_BATCH}, and it is over the limit of {} bytes",
                self.policy.max_record
            );
            return Err(Error::new(ErrorCode::TooLarge, why).with_help(TOO_LARGE_HELP));
        }
        Ok(())
    }

    fn part_for(&mut self, stream: Option<&str>) -> Result<&mut Batch> {
        let name = stream.unwrap_or(self.own_stream);
        if name != self.own_stream && !self.allows_other_streams {
            let why = format!(
                "it is for the stream {name:?}, but with --key or --expect the input is one batch for \
                 --stream {:?}",
                self.own_stream
            );
            return Err(
                Error::invalid(why).with_help("with --atomic the batch can have several streams")
            );
        }
        let found = self.parts.iter().position(|(other, _)| other == name);
        let index = found.unwrap_or(self.parts.len());
        if index == atomic::MAX_PARTS {
            let why = format!("an atomic append can have at most {index} streams");
            return Err(Error::new(ErrorCode::TooLarge, why));
        }
        if found.is_none() {
            self.parts.push((name.into(), Batch::new()));
        }
        Ok(&mut self.parts[index].1)
    }

    pub fn has_other_streams(&self) -> bool {
        self.parts.iter().any(|(name, _)| name != self.own_stream)
    }

    /// An idempotency key belongs to the last part's stream. In this order, a retry finds its key
    /// however its lines are ordered.
    pub fn sort_by_stream(&mut self) {
        self.parts.sort_by(|ours, theirs| ours.0.cmp(&theirs.0));
    }

    /// `expect` is for the publisher's own stream.
    pub fn into_batch(mut self, log: &Log, expect: Option<u64>) -> Result<Batch> {
        if let Some(last) = expect {
            let own = self
                .parts
                .iter_mut()
                .find(|(name, _)| name == self.own_stream);
            let why = format!(
                "--expect is for --stream {:?}, and no line is",
                self.own_stream
            );
            own.ok_or_else(|| Error::invalid(why))?.1.set_expect(last);
        }
        if !self.has_other_streams() {
            return Ok(self.parts.remove(0).1);
        }
        let mut parts = Vec::new();
        for (name, mut part) in self.parts {
            part.set_stream(&log.stream(&name)?);
            parts.push(part);
        }
        Batch::atomic(&parts)
    }
}
