//! Tracks how far `publish` has got through its input, for `--resume`. The progress is stored as
//! the client's checkpoint: a count of records, and a hash of them.

use embarcadero_protocol::Checkpoint;
use embarcadero_protocol::attributes::NO_ATTRIBUTES;
use embarcadero_protocol::records::{RecordIter, RecordLengthPrefix};
use xxhash_rust::xxh3::Xxh3Default;

use crate::{Batch, Error, ErrorCode, Log, Result};

/// The record count that marks a run whose committed records may not be a prefix of its input.
const NOT_RESUMABLE: u64 = u64::MAX;

/// Counts and hashes the input, and compares it with what earlier runs have committed.
#[derive(Default)]
pub struct ResumeInputChecker {
    records: u64,
    hash: Xxh3Default,
    /// The number of records that earlier runs have committed.
    committed_records: u64,
    committed_hash: u64,
}

fn encode(records: u64, hash: u64) -> Checkpoint {
    (u128::from(hash) << 64 | u128::from(records)).to_le_bytes()
}

fn cannot_resume(why: String) -> Error {
    Error::invalid(format!("cannot resume: {why}"))
        .with_help("publish the same input as before, or leave --resume out to publish all of it")
}

/// Fails if another actor's client of this name has published to the stream, since publishing from
/// the start would repeat those records. The caller's own client has an open session, and no
/// checkpoint in the stream.
///
/// The broker shows other actors' clients only to a caller who may administer them.
pub fn check_no_other_actor_published(log: &Log, name: &str, stream: &str) -> Result<()> {
    match log.client(name, None) {
        // Several actors have a client of this name.
        Err(error) if error.code() == ErrorCode::Invalid => {}
        only_client => return only_client.map(drop),
    }
    for client in log.clients()?.iter().filter(|client| client.name == name) {
        let actor = &client.actor;
        let streams = log.client(name, Some(actor))?.streams;
        let checkpoint = streams
            .iter()
            .find(|progress| progress.stream == stream)
            .and_then(|progress| progress.checkpoint);
        if checkpoint
            .is_some_and(|checkpoint| checkpoint != ResumeInputChecker::initial_checkpoint(true))
        {
            return Err(Error::invalid(format!(
                "cannot resume: client {name:?} has published to stream {stream:?} as the actor \
                 {actor:?}, and each actor resumes only its own runs"
            ))
            .with_help(
                "resume with the same --dir or --brokers and the same login or token as that run, \
                 or leave --resume out once to publish all of this input",
            ));
        }
    }
    Ok(())
}

impl ResumeInputChecker {
    /// The checkpoint that starts the count from zero.
    pub fn initial_checkpoint(is_resumable: bool) -> Checkpoint {
        encode(if is_resumable { 0 } else { NOT_RESUMABLE }, 0)
    }

    pub fn from_checkpoint(checkpoint: Option<Checkpoint>) -> Result<Self> {
        let both = u128::from_le_bytes(checkpoint.unwrap_or_default());
        let committed_records = both as u64;
        if committed_records == NOT_RESUMABLE {
            return Err(cannot_resume(
                "this client's last run did not use Order 5, or had --input json".into(),
            ));
        }
        Ok(Self {
            committed_records,
            committed_hash: (both >> 64) as u64,
            ..Self::default()
        })
    }

    pub fn skipped(&self) -> u64 {
        self.committed_records
    }

    /// Whether the batch must end here, because the next record is the first that is not skipped.
    pub fn is_at_resume_point(&self, batch: &Batch) -> bool {
        self.records + batch.len() as u64 == self.committed_records
    }

    /// Counts the next batch and sets its checkpoint. Returns false if the batch is to be skipped.
    pub fn advance(&mut self, batch: &mut Batch) -> Result<bool> {
        self.records += batch.len() as u64;
        self.add_to_hash(batch);
        let count = self.committed_records;
        if self.records == count && self.hash.digest() != self.committed_hash {
            return Err(cannot_resume(format!(
                "the first {count} records of the input differ from those that this client has \
                 committed"
            )));
        }
        batch.set_checkpoint(encode(self.records, self.hash.digest()));
        Ok(self.records > count)
    }

    /// The hash must not depend on where batches end. So a record without attributes counts the same
    /// in a batch in which other records have some.
    fn add_to_hash(&mut self, batch: &Batch) {
        if !batch.has_attributes() {
            return self.hash.update(&batch.framed);
        }
        for record in RecordIter(&batch.framed) {
            let bytes = record.strip_prefix(NO_ATTRIBUTES).unwrap_or(record);
            self.hash
                .update(RecordLengthPrefix::new(bytes.len() as u32).as_bytes());
            self.hash.update(bytes);
        }
    }

    /// Checks, at the end of the input, that the input had all the records committed earlier.
    pub fn finish(&self) -> Result<()> {
        if self.records < self.committed_records {
            return Err(cannot_resume(format!(
                "the input has {} records, and this client has committed {}",
                self.records, self.committed_records
            )));
        }
        Ok(())
    }
}
