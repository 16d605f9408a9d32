//! A record that a worker holds a lease on.

use embarcadero_protocol::group::Lease;
use embarcadero_protocol::wire::{JobFrame, LENGTH_BYTES, TrailingBytes, WireFrame};
use embarcadero_protocol::{ClientSeq, SessionId, StreamSeq, attributes};

use crate::{Batch, Name, Record};

/// A record that has been leased to a [`Worker`](super::Worker). Dropping the job does nothing: the
/// record is delivered again when its lease expires, or when the worker leaves.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Job {
    /// The record. Its `position` is its `stream_seq`, and its `session` and `client_seq` are zero.
    pub record: Record,
    /// One more than the number of times that the record has failed. A delivery that a restart of
    /// the server has cut short does not count as a failure.
    pub attempt: u32,
    #[doc(hidden)]
    pub lease: Lease,
}

impl Job {
    /// Returns a part for [`Batch::atomic`] that acknowledges this record. The atomic batch then
    /// fails with `LEASE_LOST` unless the worker still holds the lease, so that the batch is
    /// appended once at most, however often the record is delivered. So the batch needs no
    /// idempotency key. If it has one and is deduplicated, it acknowledges nothing, and the worker
    /// must do that itself.
    ///
    /// ```
    /// use embarcadero::{Batch, GroupSettings, Visibility};
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let log = server.log();
    /// let streams = log.create_streams(["orders", "invoices"], Visibility::Public)?;
    /// log.create_group("billing", GroupSettings::of_streams(["orders"]))?;
    /// let mut publisher = log.publisher().stream(&streams[0]).open()?;
    /// publisher.send(b"two tickets")?;
    ///
    /// let job = log.worker("billing").and_then(|mut worker| {
    ///     let job = worker.next_job()?;
    ///     let mut invoice = Batch::new();
    ///     invoice.set_stream(&streams[1]);
    ///     invoice.push(b"40 euros");
    ///     publisher.append(&Batch::atomic(&[job.acknowledgement(), invoice])?)?;
    ///     Ok(job)
    /// })?;
    /// assert_eq!(job.record.data, b"two tickets");
    /// assert_eq!(log.group("billing")?.lag, 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn acknowledgement(&self) -> Batch {
        Batch::acknowledging(self.lease)
    }

    /// Decodes the frames of a fetch's reply. Returns `None` if they are malformed.
    #[doc(hidden)]
    pub fn decode_all(mut frames: &[u8]) -> Option<Vec<Self>> {
        let mut jobs = Vec::new();
        let mut batch: Option<(Record, bool)> = None;
        while let Some((len, rest)) = frames.split_first_chunk::<LENGTH_BYTES>() {
            let body;
            (body, frames) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            match JobFrame::decode(body).ok()? {
                JobFrame::Batch {
                    entry,
                    time,
                    has_attributes,
                    stream,
                    client,
                    actor,
                } => {
                    let template = Record {
                        global_seq: entry,
                        stream: Name::from(stream),
                        stream_seq: StreamSeq(0),
                        position: StreamSeq(0),
                        client: (!client.is_empty()).then(|| Name::from(client)),
                        actor: Name::from(actor),
                        session: SessionId::NONE,
                        client_seq: ClientSeq(0),
                        time: time.into(),
                        data: Vec::new(),
                        attributes: Box::default(),
                    };
                    batch = Some((template, has_attributes));
                }
                JobFrame::BatchWithSameNames {
                    entry,
                    time,
                    has_attributes,
                } => {
                    let (mut template, _) = batch?;
                    template.global_seq = entry;
                    template.time = time.into();
                    batch = Some((template, has_attributes));
                }
                JobFrame::Job {
                    lease,
                    attempt,
                    record: TrailingBytes(bytes),
                } => {
                    let (template, has_attributes) = batch.as_ref()?;
                    if *has_attributes && !attributes::is_valid(bytes) {
                        return None;
                    }
                    let lease = Lease::decode(lease.try_into().ok()?);
                    let (attributes, data) = attributes::split_off_value(bytes, *has_attributes);
                    let mut record = template.clone();
                    record.stream_seq = StreamSeq(lease.last);
                    record.position = record.stream_seq;
                    record.data = data.into();
                    if attributes != attributes::NO_ATTRIBUTES {
                        record.attributes = attributes.into();
                    }
                    jobs.push(Self {
                        record,
                        attempt,
                        lease,
                    });
                }
            }
        }
        Some(jobs)
    }
}
