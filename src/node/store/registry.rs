//! The state that lies in payloads, which the sequencer never reads: checkpoints, cursors and tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::{
    Batch, Checkpoint, Contents, EndCause, Entry, Origin, SessionId, Token, Words,
};

/// The payload of an [`Entry::Memo`], in `postcard`'s encoding. New kinds go at the end.
#[derive(Serialize, Deserialize)]
pub enum Memo {
    SetCursor { name: String, position: u64 },
    DeleteCursor { name: String },
    CreateToken(Token),
    RevokeToken { name: String },
}

/// A fold of the journal.
#[derive(Default, Serialize, Deserialize)]
pub struct Registry {
    /// The records so far.
    pub records: u64,
    /// By the slot that a named client keeps through all of its sessions. With each is a checksum of its
    /// owner, in case a repair has given up the entry at which the slot changed hands.
    checkpoints: BTreeMap<usize, (u32, Checkpoint)>,
    pub cursors: BTreeMap<String, u64>,
    pub tokens: Tokens,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Tokens {
    pub by_name: BTreeMap<String, Token>,
    /// The sum of some bits of each hash, which changes with any of them.
    pub digest: u64,
}

impl Tokens {
    /// The encoding of none.
    pub const NONE: [u8; 2] = [0, 0];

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

    pub fn checkpoint(&self, session: SessionId) -> Option<Checkpoint> {
        self.checkpoints.get(&session.index()).map(|&(_, checkpoint)| checkpoint)
    }

    /// Folds in one entry. A void one has an empty payload.
    #[inline]
    pub fn apply(&mut self, words: &Words, payload: &[u8]) {
        self.records += Entry::extent(words).1;
        if Entry::committed(words).is_none_or(|(batch, _)| batch.has(Batch::CHECKPOINT)) {
            self.interpret(words, payload);
        }
    }

    fn interpret(&mut self, words: &Words, payload: &[u8]) -> Option<()> {
        let (entry, _) = Entry::decode(*words)?;
        let slot = entry.session().index();
        let owner = || Origin::parse(payload).map(|origin| crc32c::crc32c(origin.as_bytes()));
        match entry {
            Entry::Committed { batch, .. } => {
                let contents = Contents::parse(&batch, payload).filter(|it| it.client.is_some())?;
                self.checkpoints.insert(slot, (owner()?, contents.checkpoint?));
            }
            Entry::Opened { .. } => {
                let ((client, _, rest), owner) = (Origin::split(payload)?, owner()?);
                if self.checkpoints.get(&slot).is_some_and(|it| it.0 != owner) {
                    self.checkpoints.remove(&slot);
                }
                self.checkpoints.insert(slot, (owner, *client.and(rest.first_chunk())?));
            }
            Entry::Ended { cause: EndCause::Deleted, .. } => drop(self.checkpoints.remove(&slot)),
            Entry::Memo { .. } => self.note(postcard::from_bytes(payload).ok()?),
            _ => {}
        }
        Some(())
    }

    pub fn note(&mut self, memo: Memo) {
        match memo {
            Memo::SetCursor { name, position } => drop(self.cursors.insert(name, position)),
            Memo::DeleteCursor { name } => drop(self.cursors.remove(&name)),
            Memo::CreateToken(token) => self.tokens.set(token.name.clone(), Some(token)),
            Memo::RevokeToken { name } => self.tokens.set(name, None),
        }
    }
}
