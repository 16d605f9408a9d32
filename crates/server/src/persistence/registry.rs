//! The state that is stored in payloads, and that the sequencer does not need: clients' progress,
//! cursors and tokens. The timeline is kept with them.

use std::collections::BTreeMap;

use embarcadero_protocol::{ChangeKind, Checkpoint, Entry, Memo, Scope, StreamId, Words};
use embarcadero_sequencer::streams::Streams;
use embarcadero_storage::journal::{Point, Timeline};
use serde::{Deserialize, Serialize};

use super::cursors::Cursors;
use super::standings::Standings;
use super::tokens::{TokenHistory, Tokens, TokensV3};

/// The metadata of a log, as the result of applying its entries in order.
#[derive(Default, Serialize, Deserialize)]
pub struct Registry {
    /// The records so far, in all streams.
    pub records: u64,
    last_stream: StreamId,
    pub standings: Standings,
    pub cursors: Cursors,
    pub tokens: Tokens,
    /// Also set once entries are lost, since a stream whose creation is lost becomes private.
    pub may_have_private_stream: bool,
    pub timeline: Timeline,
}

/// [`MetadataState`] as snapshots of version 3 store it.
#[derive(Deserialize)]
pub struct RegistryV3 {
    records: u64,
    last_stream: StreamId,
    standings: Standings,
    cursors: BTreeMap<(String, Scope), u64>,
    tokens: TokensV3,
}

/// [`MetadataState`] as snapshots of versions 1 and 2 store it.
#[derive(Deserialize)]
pub struct RegistryV2(
    u64,
    BTreeMap<u32, (u32, Checkpoint)>,
    BTreeMap<String, u64>,
    TokensV3,
);

impl From<RegistryV2> for RegistryV3 {
    fn from(RegistryV2(records, checkpoints, cursors, tokens): RegistryV2) -> Self {
        let cursors = cursors
            .into_iter()
            .map(|(name, position)| ((name, Scope::DEFAULT), position))
            .collect();
        Self {
            records,
            last_stream: StreamId::DEFAULT,
            standings: checkpoints.into(),
            cursors,
            tokens,
        }
    }
}

impl RegistryV3 {
    /// The result's highest token privilege covers only the tokens that still exist.
    pub fn upgrade(self, streams: &Streams, timeline: Timeline) -> Registry {
        let tokens = Tokens::from(self.tokens);
        let mut cursors = Cursors::default();
        for ((name, scope), position) in self.cursors {
            cursors.set_unowned(name, scope, position, &tokens);
        }
        Registry {
            records: self.records,
            last_stream: self.last_stream,
            standings: self.standings,
            cursors,
            tokens,
            may_have_private_stream: streams.has_private(),
            timeline,
        }
    }
}

impl Registry {
    /// The metadata of a log whose entries up to this position are all lost.
    pub fn forgotten(point: Point) -> Self {
        let mut registry = Self {
            records: point.records,
            timeline: Timeline::starting_at(point, 0),
            ..Self::default()
        };
        registry.note_lost_entries();
        registry
    }

    /// Whether the log is known never to have had a token or a private stream.
    pub fn is_public(&self) -> bool {
        self.tokens.history == TokenHistory::None && !self.may_have_private_stream
    }

    /// Whether there is any stream beside the default one.
    pub fn has_streams(&self) -> bool {
        self.last_stream != StreamId::DEFAULT
    }

    /// Applies one entry. A void entry has an empty payload.
    #[inline]
    pub fn apply(&mut self, words: &Words, payload: &[u8]) {
        match Entry::committed(words) {
            Some((batch, first)) => {
                self.last_stream = self.last_stream.max(batch.stream());
                self.timeline.apply_batch(words);
                self.standings.commit(&batch, first, payload);
            }
            None => self.interpret(words, payload),
        }
        self.records += Entry::extent(words).1;
    }

    fn interpret(&mut self, words: &Words, payload: &[u8]) {
        let Some((entry, time)) = Entry::decode(*words) else {
            return;
        };
        self.timeline.apply(&entry, time);
        match entry {
            Entry::Memo { .. } if payload.is_empty() => self.tokens.suspend_all(),
            Entry::Memo { .. } => {
                if let Some(memo) = Memo::decode(payload) {
                    self.note(memo);
                }
            }
            Entry::Hole { .. } => self.note_lost_entries(),
            Entry::Changed(change) => {
                self.last_stream = self.last_stream.max(change.stream);
                self.may_have_private_stream |= change.kind == ChangeKind::CreatePrivate;
            }
            _ => self.standings.apply(&entry, payload, self.last_stream),
        }
    }

    fn note_lost_entries(&mut self) {
        self.tokens.suspend_all();
        self.may_have_private_stream = true;
    }

    /// Whether a repair has given up the scope's stream. The next stream to get its number must not
    /// inherit its cursors.
    fn is_lost(&self, scope: Scope) -> bool {
        matches!(scope, Scope::Stream(stream) if stream > self.last_stream)
    }

    pub fn note(&mut self, memo: Memo) {
        match memo {
            Memo::SetOwnedCursor { key, .. } if self.is_lost(key.scope) => {}
            Memo::SetOwnedCursor { key, position } => self.cursors.set(key, position),
            Memo::DeleteOwnedCursors(keys) => {
                for key in &keys {
                    self.cursors.delete(key);
                }
            }
            Memo::CreateToken(token) => self.tokens.create(token),
            Memo::RevokeToken { name } => self.tokens.revoke(&name),
            Memo::ResumeToken { name } => self.tokens.resume(&name),
            Memo::SetDefaultCursor { name, position } => {
                self.cursors
                    .set_unowned(name, Scope::DEFAULT, position, &self.tokens);
            }
            Memo::SetCursor { scope, .. } if self.is_lost(scope) => {}
            Memo::SetCursor {
                name,
                scope,
                position,
            } => {
                self.cursors
                    .set_unowned(name, scope, position, &self.tokens);
            }
            Memo::DeleteCursors { name } => self.cursors.unowned.retain(|(it, _), _| *it != name),
            Memo::DeleteCursor { name, scope } => {
                self.cursors.unowned.remove(&(name, scope));
            }
        }
    }
}
