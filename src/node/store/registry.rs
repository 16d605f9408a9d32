//! The state that lies in payloads, and that the sequencer does not need: clients' standings, cursors and tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::standings::Standings;
use crate::protocol::{Checkpoint, Entry, Scope, StreamId, Token, Words};

/// The payload of an [`Entry::Memo`], in `postcard`'s encoding. New kinds go at the end.
#[derive(Serialize, Deserialize)]
pub enum Memo {
    /// As logs without streams have it.
    SetDefaultCursor {
        name: String,
        position: u64,
    },
    /// All of that name.
    DeleteCursors {
        name: String,
    },
    CreateToken(Token),
    RevokeToken {
        name: String,
    },
    SetCursor {
        name: String,
        scope: Scope,
        position: u64,
    },
    DeleteCursor {
        name: String,
        scope: Scope,
    },
}

/// A fold of the journal.
#[derive(Default, Serialize, Deserialize)]
pub struct Registry {
    /// The records so far, in all streams.
    pub records: u64,
    last_stream: StreamId,
    pub standings: Standings,
    pub cursors: BTreeMap<(String, Scope), u64>,
    pub tokens: Tokens,
}

/// The same in snapshots of versions 1 and 2: the records, checkpoints, cursors and tokens.
#[derive(Deserialize)]
pub struct RegistryV2(u64, BTreeMap<u32, (u32, Checkpoint)>, BTreeMap<String, u64>, Tokens);

impl From<RegistryV2> for Registry {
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

#[derive(Default, Serialize, Deserialize)]
pub struct Tokens {
    pub by_name: BTreeMap<String, Token>,
    /// The sum of some bits of each hash, which changes with any of them.
    pub digest: u64,
}

impl Tokens {
    fn set(&mut self, name: String, token: Option<Token>) {
        let bits = |it: &Token| u64::from_le_bytes(*it.hash.0.first_chunk().expect("it has 32"));
        self.digest ^=
            self.by_name.remove(&name).iter().chain(&token).fold(0, |sum, it| sum ^ bits(it));
        self.by_name.extend(token.map(|token| (name, token)));
    }
}

impl Registry {
    /// That of a log of which only this is known.
    pub fn forgotten(records: u64) -> Self {
        Self { records, ..Self::default() }
    }

    /// Whether there is any stream beside the default one.
    pub fn has_streams(&self) -> bool {
        self.last_stream != StreamId::DEFAULT
    }

    /// The cursors of one name.
    pub fn cursors_named(&self, name: &str) -> impl Iterator<Item = (Scope, u64)> {
        let named = self.cursors.range((name.into(), Scope::DEFAULT)..=(name.into(), Scope::All));
        named.map(|((_, scope), &position)| (*scope, position))
    }

    /// Folds in one entry. A void one has an empty payload.
    #[inline]
    pub fn apply(&mut self, words: &Words, payload: &[u8]) {
        match Entry::committed(words) {
            Some((batch, first)) => {
                self.last_stream = self.last_stream.max(batch.stream());
                self.standings.commit(&batch, first, payload);
            }
            None => self.interpret(words, payload),
        }
        self.records += Entry::extent(words).1;
    }

    fn interpret(&mut self, words: &Words, payload: &[u8]) {
        match Entry::decode(*words) {
            Some((Entry::Memo { .. }, _)) => {
                postcard::from_bytes(payload).into_iter().for_each(|memo| self.note(memo))
            }
            Some((Entry::Changed(change), _)) => {
                self.last_stream = self.last_stream.max(change.stream)
            }
            Some((entry, _)) => self.standings.apply(&entry, payload, self.last_stream),
            None => {}
        }
    }

    pub fn note(&mut self, memo: Memo) {
        match memo {
            Memo::SetDefaultCursor { name, position } => {
                self.cursors.insert((name, Scope::DEFAULT), position);
            }
            // A repair has given that stream up, and the next to have its number must not inherit this.
            Memo::SetCursor { scope: Scope::Stream(stream), .. } if stream > self.last_stream => {}
            Memo::SetCursor { name, scope, position } => {
                self.cursors.insert((name, scope), position);
            }
            Memo::DeleteCursors { name } => self.cursors.retain(|(it, _), _| *it != name),
            Memo::DeleteCursor { name, scope } => _ = self.cursors.remove(&(name, scope)),
            Memo::CreateToken(token) => self.tokens.set(token.name.clone(), Some(token)),
            Memo::RevokeToken { name } => self.tokens.set(name, None),
        }
    }
}
