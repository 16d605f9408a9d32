//! How far each named client has got in each stream, and its checkpoints there.

use std::collections::BTreeMap;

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
pub struct ClientProgress {
    standings: BTreeMap<SlotAndStream, ClientStreamProgress>,
    /// A map of its own, since most clients have no checkpoint in most streams.
    checkpoints: BTreeMap<SlotAndStream, (OriginChecksum, Checkpoint)>,
}

fn pairs_of(session: SessionId) -> std::ops::RangeInclusive<SlotAndStream> {
    (session.index() as u32, StreamId::DEFAULT)..=(session.index() as u32, StreamId(u32::MAX))
}

fn owner_of(payload: &[u8]) -> OriginChecksum {
    ClientIdentity::parse(payload).map_or(0, |origin| crc32c(origin.as_bytes()))
}

impl From<BTreeMap<u32, (OriginChecksum, Checkpoint)>> for ClientProgress {
    /// The checkpoints of a log that had only the default stream.
    fn from(checkpoints: BTreeMap<u32, (OriginChecksum, Checkpoint)>) -> Self {
        let checkpoints = checkpoints
            .into_iter()
            .map(|(slot, it)| ((slot, StreamId::DEFAULT), it))
            .collect();
        Self {
            checkpoints,
            ..Self::default()
        }
    }
}

impl ClientProgress {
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
        let rest = (session.index() as u32, from)..=*pairs_of(session).end();
        let with_records = self
            .standings
            .range(rest.clone())
            .map(|(&pair, _)| pair)
            .next();
        let with_checkpoint = self.checkpoints.range(rest).map(|(&pair, _)| pair).next();
        let pair @ (_, stream) = with_records.into_iter().chain(with_checkpoint).min()?;
        Some((
            stream,
            self.standings.get(&pair).copied().unwrap_or_default(),
            self.checkpoint(session, stream),
        ))
    }

    /// Applies a committed batch whose first record is `first`.
    #[inline]
    pub fn apply_batch(&mut self, batch: &BatchHeader, first: StreamSeq, payload: &[u8]) {
        let is_named = payload.first().is_some_and(|&name| name > 0);
        if is_named && batch.records() > 0 {
            let pair = (batch.session().index() as u32, batch.stream());
            let standing = self
                .standings
                .entry(pair)
                .or_insert_with(|| ClientStreamProgress {
                    owner: owner_of(payload),
                    ..ClientStreamProgress::default()
                });
            standing.records += u64::from(batch.records());
            standing.last_seq = first.last_of(batch.records());
            if batch.has_any_flag(BatchHeader::CHECKPOINT) {
                let checkpoint =
                    BatchPayload::parse(batch.flags(), payload).and_then(|it| it.checkpoint);
                self.checkpoints
                    .extend(checkpoint.map(|it| (pair, (owner_of(payload), it))));
            }
        }
    }

    /// Applies an entry that is not a committed batch. A checkpoint for a stream after
    /// `last_stream` is dropped.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], last_stream: StreamId) {
        let session = entry.session();
        match (entry, ClientIdentity::split(payload)) {
            (Entry::Opened { .. }, Some((client, _, rest))) => {
                let owner = owner_of(payload);
                let standing = self
                    .standings
                    .range(pairs_of(session))
                    .next()
                    .map(|it| it.1.owner);
                let checkpoint = self
                    .checkpoints
                    .range(pairs_of(session))
                    .next()
                    .map(|it| it.1.0);
                if standing.into_iter().chain(checkpoint).any(|it| it != owner) {
                    self.forget(session);
                }
                if let Some((checkpoint, stream)) = client.and(rest.split_first_chunk()) {
                    let stream = stream
                        .first_chunk()
                        .map_or(StreamId::DEFAULT, |it| StreamId(u32::from_le_bytes(*it)));
                    if stream <= last_stream {
                        self.checkpoints
                            .insert((session.index() as u32, stream), (owner, *checkpoint));
                    }
                }
            }
            (
                Entry::Ended {
                    cause: SessionEndCause::Deleted,
                    ..
                },
                _,
            ) => self.forget(session),
            _ => {}
        }
    }

    fn forget(&mut self, session: SessionId) {
        self.standings
            .extract_if(pairs_of(session), |_, _| true)
            .for_each(drop);
        self.checkpoints
            .extract_if(pairs_of(session), |_, _| true)
            .for_each(drop);
    }
}
