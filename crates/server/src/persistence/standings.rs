//! How far each named client has got in each stream, and its checkpoints there.

use std::collections::BTreeMap;

use embarcadero_protocol::{
    Batch, Checkpoint, Contents, EndCause, Entry, Origin, SessionId, StreamId, StreamSeq, crc32c,
};
use serde::{Deserialize, Serialize};

/// The slot that a named client keeps through all of its sessions, and a stream.
type Pair = (u32, StreamId);

/// A checksum of a client's name and actor. It shows that a slot has passed to another client, even
/// if a repair has given up the entry that recorded this.
type Owner = u32;

/// What one named client has appended to one stream.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Standing {
    owner: Owner,
    pub records: u64,
    pub last_seq: StreamSeq,
}

/// The record counts and checkpoints of all named clients, by stream.
#[derive(Default, Serialize, Deserialize)]
pub struct Standings {
    standings: BTreeMap<Pair, Standing>,
    /// A map of its own, since most clients have no checkpoint in most streams.
    checkpoints: BTreeMap<Pair, (Owner, Checkpoint)>,
}

fn pairs_of(session: SessionId) -> std::ops::RangeInclusive<Pair> {
    (session.index() as u32, StreamId::DEFAULT)..=(session.index() as u32, StreamId(u32::MAX))
}

fn owner_of(payload: &[u8]) -> Owner {
    Origin::parse(payload).map_or(0, |origin| crc32c(origin.as_bytes()))
}

impl From<BTreeMap<u32, (Owner, Checkpoint)>> for Standings {
    /// The checkpoints of a log that had only the default stream.
    fn from(checkpoints: BTreeMap<u32, (Owner, Checkpoint)>) -> Self {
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

impl Standings {
    pub fn checkpoint(&self, session: SessionId, stream: StreamId) -> Option<Checkpoint> {
        self.checkpoints
            .get(&(session.index() as u32, stream))
            .map(|&(_, checkpoint)| checkpoint)
    }

    /// The first stream at or after `from` in which a session's client has records or a checkpoint.
    pub fn next_of(
        &self,
        session: SessionId,
        from: StreamId,
    ) -> Option<(StreamId, Standing, Option<Checkpoint>)> {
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
    pub fn commit(&mut self, batch: &Batch, first: StreamSeq, payload: &[u8]) {
        let is_named = payload.first().is_some_and(|&name| name > 0);
        if is_named && batch.records() > 0 {
            let pair = (batch.session().index() as u32, batch.stream());
            let standing = self.standings.entry(pair).or_insert_with(|| Standing {
                owner: owner_of(payload),
                ..Standing::default()
            });
            standing.records += u64::from(batch.records());
            standing.last_seq = first.last_of(batch.records());
            if batch.has(Batch::CHECKPOINT) {
                let checkpoint =
                    Contents::parse(batch.flags(), payload).and_then(|it| it.checkpoint);
                self.checkpoints
                    .extend(checkpoint.map(|it| (pair, (owner_of(payload), it))));
            }
        }
    }

    /// Applies an entry that is not a committed batch. A checkpoint for a stream after
    /// `last_stream` is dropped.
    pub fn apply(&mut self, entry: &Entry, payload: &[u8], last_stream: StreamId) {
        let session = entry.session();
        match (entry, Origin::split(payload)) {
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
                    cause: EndCause::Deleted,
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
