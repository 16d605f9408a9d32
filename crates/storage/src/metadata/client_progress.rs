//! How far each named client has got in each stream, and its checkpoints there.

use std::collections::{BTreeMap, HashSet};

use embarcadero_protocol::{
    BatchHeader, BatchPayload, Checkpoint, ClientIdentity, Entry, SessionEndCause, SessionId,
    StreamId, StreamSeq, crc32c,
};
use serde::{Deserialize, Serialize};

/// The slot that a named client keeps through all of its sessions, and a stream.
type SlotAndStream = (u32, StreamId);

/// A checksum of a client's name and actor. It shows that a slot has passed to another client, even
/// if a repair has given up the entry that recorded this.
type OriginChecksum = u32;

/// What one named client has appended to one stream.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ClientStreamProgress {
    owner: OriginChecksum,
    pub records: u64,
    pub last_seq: StreamSeq,
}

/// The record counts and checkpoints of all named clients, by stream.
#[derive(Default, Serialize, Deserialize)]
pub struct ClientProgressTable {
    counts: BTreeMap<SlotAndStream, ClientStreamProgress>,
    /// A map of its own, since most clients have no checkpoint in most streams.
    checkpoints: BTreeMap<SlotAndStream, (OriginChecksum, Checkpoint)>,
}

fn all_streams_of(session: SessionId) -> std::ops::RangeInclusive<SlotAndStream> {
    (session.index() as u32, StreamId::DEFAULT)..=(session.index() as u32, StreamId(u32::MAX))
}

fn origin_checksum(payload: &[u8]) -> OriginChecksum {
    ClientIdentity::parse(payload).map_or(0, |origin| crc32c(origin.as_bytes()))
}

impl From<BTreeMap<u32, (OriginChecksum, Checkpoint)>> for ClientProgressTable {
    /// The checkpoints of a log that had only the default stream.
    fn from(checkpoints: BTreeMap<u32, (OriginChecksum, Checkpoint)>) -> Self {
        let checkpoints = checkpoints
            .into_iter()
            .map(|(slot, checkpoint)| ((slot, StreamId::DEFAULT), checkpoint))
            .collect();
        Self {
            checkpoints,
            ..Self::default()
        }
    }
}

impl ClientProgressTable {
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        self.checkpoints
            .get(&(session.index() as u32, stream))
            .map(|&(_, checkpoint)| checkpoint)
    }

    /// The first stream at or after `from` in which a session's client has records or a checkpoint.
    pub fn next_stream_of(
        &self,
        session: SessionId,
        from: StreamId,
    ) -> Option<(StreamId, ClientStreamProgress, Option<Checkpoint>)> {
        let rest = (session.index() as u32, from)..=*all_streams_of(session).end();
        let with_records = self.counts.range(rest.clone()).next().map(|(key, _)| *key);
        let with_checkpoint = self.checkpoints.range(rest).next().map(|(key, _)| *key);
        let key = with_records.into_iter().chain(with_checkpoint).min()?;
        let (_, stream) = key;
        let progress = self.counts.get(&key).copied().unwrap_or_default();
        Some((stream, progress, self.checkpoint(session, stream)))
    }

    pub(super) fn row_count(&self) -> usize {
        self.counts.len() + self.checkpoints.len()
    }

    pub(super) fn drop_streams(&mut self, deleted: &HashSet<StreamId>) {
        self.counts
            .retain(|(_, stream), _| !deleted.contains(stream));
        self.checkpoints
            .retain(|(_, stream), _| !deleted.contains(stream));
    }

    /// Applies a committed batch whose first record is `first`.
    #[inline]
    pub(super) fn apply_batch(&mut self, batch: &BatchHeader, first: StreamSeq, payload: &[u8]) {
        // A payload begins with the length of its client's name.
        let is_named = payload.first().is_some_and(|&name_len| name_len > 0);
        if !is_named || batch.records() == 0 {
            return;
        }
        let key = (batch.session().index() as u32, batch.stream());
        let progress = self
            .counts
            .entry(key)
            .or_insert_with(|| ClientStreamProgress {
                owner: origin_checksum(payload),
                ..ClientStreamProgress::default()
            });
        progress.records += u64::from(batch.records());
        progress.last_seq = first.last_of(batch.records());
        if batch.has_any_flag(BatchHeader::CHECKPOINT)
            && let Some(parsed) = BatchPayload::parse(batch.flags(), payload)
            && let Some(checkpoint) = parsed.checkpoint
        {
            self.checkpoints
                .insert(key, (origin_checksum(payload), checkpoint));
        }
    }

    /// Applies an entry that is not a committed batch. A checkpoint for a stream after
    /// `last_stream` is dropped.
    pub(super) fn apply(&mut self, entry: &Entry, payload: &[u8], last_stream: StreamId) {
        match *entry {
            Entry::Opened { session, .. } => self.apply_open(session, payload, last_stream),
            Entry::Ended {
                session,
                cause: SessionEndCause::Deleted,
                ..
            } => self.forget(session),
            _ => {}
        }
    }

    /// After its client's identity, an open's payload may have a checkpoint, and then a stream.
    fn apply_open(&mut self, session: SessionId, payload: &[u8], last_stream: StreamId) {
        let Some((client, _, rest)) = ClientIdentity::split(payload) else {
            return;
        };
        let owner = origin_checksum(payload);
        if self.has_other_owner(session, owner) {
            self.forget(session);
        }
        if client.is_some()
            && let Some((checkpoint, rest)) = rest.split_first_chunk()
        {
            let stream = match rest.first_chunk() {
                Some(bytes) => StreamId(u32::from_le_bytes(*bytes)),
                None => StreamId::DEFAULT,
            };
            if stream.index() <= last_stream.index() {
                let key = (session.index() as u32, stream);
                self.checkpoints.insert(key, (owner, *checkpoint));
            }
        }
    }

    /// Whether the session's slot has the counts or checkpoints of a client other than `owner`.
    fn has_other_owner(&self, session: SessionId, owner: OriginChecksum) -> bool {
        let count = self.counts.range(all_streams_of(session)).next();
        let checkpoint = self.checkpoints.range(all_streams_of(session)).next();
        count.is_some_and(|(_, progress)| progress.owner != owner)
            || checkpoint.is_some_and(|(_, (saved_by, _))| *saved_by != owner)
    }

    fn forget(&mut self, session: SessionId) {
        self.counts
            .extract_if(all_streams_of(session), |_, _| true)
            .for_each(drop);
        self.checkpoints
            .extract_if(all_streams_of(session), |_, _| true)
            .for_each(drop);
    }
}
