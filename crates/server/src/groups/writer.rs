//! Appends a coordinator's acknowledgements and dead letters through the server's lane.

use embarcadero_protocol::atomic::{self, AtomicPartHeader};
use embarcadero_protocol::attributes::{NewRecord, RecordHeader, RecordView};
use embarcadero_protocol::group::{GroupDefinition, GroupId, GroupProgress, Lease};
use embarcadero_protocol::{
    ActorName, BatchHeader, ClientIdentity, ClientSeq, MetadataRecord, Order, OutgoingLaneHeader,
    Result, SessionOpenParameters, StreamId, Verdict, records,
};

use super::coordinator::CoordinatorAppends;
use super::queue::{LeaseFailure, QueuedRecord};
use crate::admin::AdminEntryAppender;

/// The most ranges, and the most failures, in one entry. That many fit the smallest lane.
const ITEMS_PER_ENTRY: usize = 128;
/// More than the bytes of a dead letter's batch beside its record.
const BATCH_OVERHEAD: usize = 256;

/// A record for a dead-letter stream. It is appended in one atomic batch with the acknowledgement
/// of its original, so that it is appended once at most.
pub struct DeadLetter {
    pub stream: StreamId,
    pub lease: Lease,
    /// The original's attributes and value, with the headers that say where it came from and why.
    pub record: Vec<u8>,
}

impl DeadLetter {
    /// The letter has only its own headers if the original would not fit in `max_batch` with them,
    /// or if the original is private and the dead-letter stream is public.
    pub(super) fn new(
        stream: StreamId,
        lease: Lease,
        group: &GroupDefinition,
        original: &QueuedRecord,
        failure: &LeaseFailure,
        max_batch: usize,
    ) -> Self {
        let is_exposed = original.origin.is_private && !group.is_dead_letter_private;
        let reason = match failure {
            LeaseFailure::Rejected { reason, .. } if reason.is_empty() || is_exposed => {
                "rejected".into()
            }
            LeaseFailure::Rejected { reason, .. } => format!("rejected: {reason}"),
            LeaseFailure::Expired => "not acknowledged in time".into(),
            LeaseFailure::WorkerGone => "its worker went away".into(),
        };
        let added = [
            ("embarcadero.group", group.name.clone()),
            ("embarcadero.stream", original.origin.names.stream.clone()),
            ("embarcadero.stream_seq", original.number.to_string()),
            ("embarcadero.global_seq", original.origin.entry.to_string()),
            ("embarcadero.attempts", original.failures.to_string()),
            ("embarcadero.reason", reason),
        ];
        let view = RecordView::of(&original.bytes, original.origin.has_attributes);
        let added = added
            .iter()
            .map(|(name, value)| RecordHeader::new(name, value.as_bytes()));
        let mut added: Vec<_> = added.collect();
        let headers: Vec<_> = view.headers.chain(added.iter().copied()).collect();
        let mut letter = view
            .data
            .map_or_else(NewRecord::null, NewRecord::new)
            .headers(&headers);
        if let Some(key) = view.record_key {
            letter = letter.record_key(key);
        }
        if let Some(timestamp) = view.timestamp {
            letter = letter.timestamp(timestamp);
        }
        let fits = letter
            .checked_len()
            .is_ok_and(|len| len + BATCH_OVERHEAD <= max_batch);
        if is_exposed || !fits {
            let why = if is_exposed { "private" } else { "too large" };
            added.push(RecordHeader::new("embarcadero.omitted", why.as_bytes()));
            letter = NewRecord::new(&[]).headers(&added);
        }
        let mut record = Vec::new();
        letter.encode(&mut record);
        Self {
            stream,
            lease,
            record,
        }
    }

    /// The payload of the atomic batch.
    fn payload(&self, identity: &[u8]) -> Vec<u8> {
        let mut payload = identity.to_vec();
        let leases = self.lease.encode();
        atomic::append_part(
            &mut payload,
            AtomicPartHeader::ACKNOWLEDGEMENTS,
            identity,
            &leases,
        );
        let header = AtomicPartHeader {
            stream: self.stream,
            records: 1,
            flags: BatchHeader::ATTRIBUTES,
            ..AtomicPartHeader::default()
        };
        let mut framed = Vec::new();
        records::append(&mut framed, &self.record);
        atomic::append_part(&mut payload, header, identity, &framed);
        payload
    }
}

impl CoordinatorAppends {
    /// The payloads of the metadata entries that record the progress.
    pub fn progress_payloads(&self) -> Vec<Vec<u8>> {
        let mut payloads = Vec::new();
        for (group, progress) in &self.progress {
            let mut done = progress.done.chunks(ITEMS_PER_ENTRY);
            let mut failures = progress.failures.chunks(ITEMS_PER_ENTRY);
            for _ in 0..done.len().max(failures.len()).max(1) {
                let part = GroupProgress {
                    done_through_entry: progress.done_through_entry,
                    done: done.next().unwrap_or_default().to_vec(),
                    failures: failures.next().unwrap_or_default().to_vec(),
                };
                payloads.push(encode_progress(*group, part));
            }
        }
        payloads
    }

    /// Blocks until everything is durable, or has been refused.
    pub(crate) fn append(&self, writer: &AdminEntryAppender) -> Result<()> {
        let payloads = self.progress_payloads();
        if !payloads.is_empty() {
            writer.submit(&payloads, |crc| OutgoingLaneHeader::Metadata { crc })?;
        }
        let window = usize::from(writer.region.policy().max_window);
        for letters in self.dead_letters.chunks(window) {
            append_dead_letters(writer, letters)?;
        }
        Ok(())
    }
}

fn encode_progress(group: GroupId, progress: GroupProgress) -> Vec<u8> {
    let record = MetadataRecord::AdvanceGroup { group, progress };
    postcard::to_allocvec(&record).expect("a vector takes any value")
}

/// A letter that is refused, as when there is no room for the session, keeps its lease until that
/// expires. Its record then goes back to the workers.
fn append_dead_letters(writer: &AdminEntryAppender, letters: &[DeadLetter]) -> Result<()> {
    let identity = ClientIdentity::new(None, ActorName::GROUPS).expect("the actor is short");
    let open = |crc| OutgoingLaneHeader::Open {
        bucket: 0,
        terms: SessionOpenParameters {
            order: Order::Unordered,
            window: letters.len() as u16,
            window_bytes: 0,
            owner: None,
            is_tenant: false,
        },
        replaces: None,
        crc,
    };
    let [Verdict::Opened(session)] = writer.submit(&[identity.as_bytes()], open)?[..] else {
        return Ok(());
    };
    let (streams, mut payloads): (Vec<_>, Vec<_>) = letters
        .iter()
        .map(|letter| (letter.stream, letter.payload(identity.as_bytes())))
        .unzip();
    payloads.push(Vec::new());
    writer.submit_each(&payloads, |index, crc| match streams.get(index) {
        Some(&stream) => OutgoingLaneHeader::Batch {
            session,
            client_seq: ClientSeq(index as u64 + 1),
            crc,
            records: 1,
            stream,
            flags: BatchHeader::ATOMIC,
        },
        None => OutgoingLaneHeader::Close { session },
    })?;
    Ok(())
}
