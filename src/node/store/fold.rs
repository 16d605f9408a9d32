//! Rebuilding the server's state from the newest good snapshot and the journal after it. Recovery
//! does this to the journal's end, and the archivist to the start of its last segment.

use super::snapshot::{self, Snapshot};
use super::{Digest, Registry};
use crate::journal::{Cursor, Journal, Point};
use crate::protocol::Entry;
use crate::sequencer::{Limits, State};
use crate::{ErrorCode, Result};

pub struct Fold {
    pub state: State,
    pub registry: Registry,
    /// The segment at whose start both copies of the snapshot are good, or zero.
    pub secured: u64,
    cursor: Cursor,
}

impl Fold {
    pub fn begin(journal: &Journal, limits: Limits, shards: usize) -> Result<Self> {
        let mut copies = Vec::new();
        for name in snapshot::FILES {
            match Snapshot::read_for(journal, name) {
                Err(error) if error.code() == ErrorCode::Damaged => {
                    tracing::warn!("not using a snapshot: {error}")
                }
                copy => copies.extend(copy?),
            }
        }
        let secured =
            copies.iter().map(|it| it.segment).min().filter(|_| copies.len() == 2).unwrap_or(0);
        let Snapshot { segment, state, registry, .. } =
            match copies.into_iter().max_by_key(|it| it.segment) {
                Some(newest) => newest,
                None if journal.manifest.first == 1 => {
                    Snapshot::blank(journal.manifest.log, 1, Point::default())
                }
                None => return Err(snapshot::lost(journal.disk())),
            };
        Ok(Self {
            state: State::restore(limits, shards, &state),
            registry,
            secured,
            cursor: journal.at_segment(segment)?,
        })
    }

    /// Folds in entries up to `seq`, but stops after about `bytes`. Says whether it has got there.
    pub fn advance(&mut self, seq: u64, mut bytes: usize) -> Result<bool> {
        while self.cursor.point().seq < seq && bytes > 0 {
            let (entry, time) = self.cursor.advance()?;
            let payload = self.cursor.checked_payload()?;
            self.state.apply(&entry, payload, time);
            self.registry.apply(self.cursor.words(), payload);
            bytes = bytes.saturating_sub(64 + payload.len());
        }
        Ok(self.cursor.point().seq >= seq)
    }

    /// Folds in the rest of a digest, which it has reached, and which ends where this segment starts.
    pub fn into_snapshot(mut self, digest: &Digest, log: u128, segment: u64) -> Snapshot {
        let mut point = self.cursor.point();
        for (words, payload) in digest.entries.iter().skip((point.seq - digest.after) as usize) {
            let (entry, time) = Entry::decode(*words).expect("the sequencer writes valid entries");
            self.state.apply(&entry, payload, time);
            self.registry.apply(words, payload);
            point.pass(words);
        }
        Snapshot { log, segment, point, state: self.state.save(), registry: self.registry }
    }
}
