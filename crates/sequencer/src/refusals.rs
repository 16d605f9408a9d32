//! Remembers the batches that the stream rules refused.
//!
//! Shards run ahead of the stream rules and never learn of a refusal, so a shard takes every batch
//! that it passed on for committed. [`RefusalHistory::correct`] fixes the entries that a shard
//! produces on that assumption.

use std::collections::{HashMap, VecDeque};

use embarcadero_protocol::{BUCKETS, BatchHeader, ClientSeq, Entry, Refusal, SessionId, Verdict};
use serde::{Deserialize, Serialize};

use crate::limits::SequencerLimits;

/// The number of recent refusals that can be repeated. A resend of an older refused batch gets the
/// verdict `Forgotten`.
pub(crate) const MAX_REMEMBERED_REFUSALS: usize = 1 << 16;

/// The lasting effects of refusals on one session.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SessionRefusalState {
    /// The refused batch after which the session commits nothing, or zero.
    pub stopped_at: u64,
    /// The highest `client_seq` whose refusal has been forgotten.
    forgotten_through: u64,
    /// True if [`RefusalHistory::stopped_sessions`] counts this session.
    is_counted: bool,
}

/// The recent refusals of all sessions, and the sessions that have stopped at a refusal.
pub(crate) struct RefusalHistory {
    /// For each session index, the id of the last session there that had a refusal, followed by its
    /// [`SessionRefusalState`]. Plain words are allocated as zero pages, which use no memory until
    /// they are written.
    session_states: Vec<[u64; 4]>,
    /// The number of live sessions that have stopped. While this is zero, a batch needs no lookup
    /// in `session_states`.
    stopped_sessions: u32,
    recent: HashMap<(SessionId, ClientSeq), Refusal>,
    /// The keys of `recent`, oldest first.
    recent_order: VecDeque<(SessionId, ClientSeq)>,
}

/// A [`RefusalHistory`] as a snapshot stores it.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedRefusalHistory {
    pub session_states: Vec<(SessionId, SessionRefusalState)>,
    /// Oldest first.
    pub recent: Vec<(SessionId, ClientSeq, Refusal)>,
}

impl RefusalHistory {
    /// Restores a saved history, and reserves all the memory that it will need.
    pub fn restore(limits: &SequencerLimits, saved: &SavedRefusalHistory) -> Self {
        let mut history = Self {
            session_states: vec![[0; 4]; limits.bucket_slots() * BUCKETS],
            stopped_sessions: 0,
            // At half load or less, the table clears its tombstones in place and never grows.
            recent: HashMap::with_capacity(2 * MAX_REMEMBERED_REFUSALS + 2),
            recent_order: VecDeque::with_capacity(MAX_REMEMBERED_REFUSALS),
        };
        for &(session, state) in &saved.session_states {
            history.stopped_sessions += u32::from(state.is_counted);
            history.set_state(session, state);
        }
        for &(session, client_seq, refusal) in &saved.recent {
            history.recent.insert((session, client_seq), refusal);
            history.recent_order.push_back((session, client_seq));
        }
        history
    }

    pub fn save(&self) -> SavedRefusalHistory {
        let mut saved = SavedRefusalHistory::default();
        // Without any refusal the array is untouched, and reading it would fault all of it in.
        if self.recent_order.is_empty() {
            return saved;
        }
        for &[id, ..] in &self.session_states {
            if id != 0 {
                let session = SessionId(id);
                saved.session_states.push((session, self.state(session)));
            }
        }
        for &(session, client_seq) in &self.recent_order {
            if let Some(&refusal) = self.recent.get(&(session, client_seq)) {
                saved.recent.push((session, client_seq, refusal));
            }
        }
        saved
    }

    /// True if any live session has stopped at a refusal.
    #[inline]
    pub fn has_any_stopped(&self) -> bool {
        self.stopped_sessions > 0
    }

    /// True if the session has stopped at a refusal.
    #[inline]
    pub fn has_stopped(&self, session: SessionId) -> bool {
        self.has_any_stopped() && self.state(session).stopped_at > 0
    }

    /// Corrects an entry of a shard's for the refusals that the shard does not know of.
    pub fn correct(&self, mut entry: Entry) -> Entry {
        if self.recent.is_empty() {
            return entry;
        }
        match &mut entry {
            Entry::Answered {
                session,
                client_seq,
                verdict,
                ..
            } => match verdict {
                Verdict::Duplicate => {
                    if let Some(&refusal) = self.recent.get(&(*session, *client_seq)) {
                        *verdict = Verdict::Refused(refusal, ClientSeq(0));
                    } else if client_seq.0 <= self.state(*session).forgotten_through {
                        *verdict = Verdict::Forgotten;
                    }
                }
                Verdict::Refused(_, last) => *last = self.last_effective_seq(*session, *last),
                Verdict::NameTaken(_) => {
                    *client_seq = self.last_effective_seq(*session, *client_seq)
                }
                _ => {}
            },
            Entry::Ended { session, last, .. } => *last = self.last_effective_seq(*session, *last),
            Entry::Opened {
                session, previous, ..
            } => {
                let previous_session =
                    SessionId::new(session.index() as u32, session.generation() - 1);
                *previous = self.last_effective_seq(previous_session, *previous);
            }
            _ => {}
        }
        entry
    }

    /// Lowers `last`, the session's last batch according to its shard, to the batch before the
    /// refusal at which the session stopped.
    pub fn last_effective_seq(&self, session: SessionId, last: ClientSeq) -> ClientSeq {
        match self.state(session).stopped_at {
            0 => last,
            stopped_at => last.min(ClientSeq(stopped_at - 1)),
        }
    }

    /// Applies one entry of the log.
    pub fn apply(&mut self, entry: &Entry) {
        match *entry {
            Entry::Refused { ref batch, refusal } => self.remember(batch, refusal),
            Entry::Ended { session, cause, .. } if self.has_any_stopped() && cause.is_final() => {
                let mut state = self.state(session);
                if state.is_counted {
                    state.is_counted = false;
                    self.stopped_sessions -= 1;
                    self.set_state(session, state);
                }
            }
            _ => {}
        }
    }

    fn remember(&mut self, batch: &BatchHeader, refusal: Refusal) {
        let mut state = self.state(batch.session());
        if batch.has_any_flag(BatchHeader::STOP_ON_REFUSAL)
            && refusal.is_from_stream_rules()
            && state.stopped_at == 0
        {
            state.stopped_at = batch.client_seq().0;
            state.is_counted = true;
            self.stopped_sessions += 1;
        }
        self.set_state(batch.session(), state);
        if self.recent_order.len() == MAX_REMEMBERED_REFUSALS {
            self.forget_oldest();
        }
        let key = (batch.session(), batch.client_seq());
        self.recent.insert(key, refusal);
        self.recent_order.push_back(key);
    }

    fn forget_oldest(&mut self) {
        let Some((session, client_seq)) = self.recent_order.pop_front() else {
            return;
        };
        self.recent.remove(&(session, client_seq));
        let [latest_in_slot, ..] = self.session_states[session.index()];
        if latest_in_slot == session.0 {
            let mut state = self.state(session);
            state.forgotten_through = state.forgotten_through.max(client_seq.0);
            self.set_state(session, state);
        }
    }

    #[inline]
    fn state(&self, session: SessionId) -> SessionRefusalState {
        match self.session_states.get(session.index()) {
            Some(&[id, stopped_at, forgotten_through, is_counted]) if id == session.0 => {
                SessionRefusalState {
                    stopped_at,
                    forgotten_through,
                    is_counted: is_counted != 0,
                }
            }
            _ => SessionRefusalState::default(),
        }
    }

    fn set_state(&mut self, session: SessionId, state: SessionRefusalState) {
        // The session may have been opened when `sessions.max` was higher.
        if self.session_states.len() <= session.index() {
            self.session_states.resize(session.index() + 1, [0; 4]);
        }
        self.session_states[session.index()] = [
            session.0,
            state.stopped_at,
            state.forgotten_through,
            state.is_counted.into(),
        ];
    }
}
