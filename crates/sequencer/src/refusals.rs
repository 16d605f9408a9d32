//! The batches that the streams' rules have not appended.
//!
//! Shards run ahead of those rules and never hear of a refusal. So this remembers refusals, and corrects
//! what a shard says about a batch that it took for committed.

use std::collections::{HashMap, VecDeque};

use embarcadero_protocol::{BUCKETS, BatchHeader, ClientSeq, Entry, Refusal, SessionId, Verdict};
use serde::{Deserialize, Serialize};

use crate::SequencerLimits;

/// Refusals that can be repeated. A resend of an older one is answered `Forgotten`.
pub(super) const KEPT: usize = 1 << 16;

/// What refusals have done to one session.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SessionRefusalState {
    /// The refused batch after which the session commits nothing, or zero.
    pub stopped_at: u64,
    /// The highest number whose refusal is forgotten.
    horizon: u64,
    /// Whether the session is among [`RefusalHistory::stopped`].
    counted: bool,
}

pub(super) struct RefusalHistory {
    /// For each session slot, the id and the [`SessionRefusalState`] of the last session there that had one. Plain
    /// words, so that the array costs no memory until it is written.
    scars: Vec<[u64; 4]>,
    /// Live sessions that have stopped. While there is none, a batch needs no look at `scars`.
    stopped: u32,
    recent: HashMap<(SessionId, ClientSeq), Refusal>,
    order: VecDeque<(SessionId, ClientSeq)>,
}

/// As a snapshot stores them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedRefusals {
    pub scars: Vec<(SessionId, SessionRefusalState)>,
    /// Oldest first.
    pub recent: Vec<(SessionId, ClientSeq, Refusal)>,
}

impl RefusalHistory {
    /// With all the memory that it will need.
    pub fn restore(limits: &SequencerLimits, saved: &SavedRefusals) -> Self {
        let mut refusals = Self {
            scars: vec![[0; 4]; limits.bucket_slots() * BUCKETS],
            stopped: 0,
            // At half load or less, the table clears its tombstones in place and never grows.
            recent: HashMap::with_capacity(2 * KEPT + 2),
            order: VecDeque::with_capacity(KEPT),
        };
        for &(session, scar) in &saved.scars {
            refusals.stopped += u32::from(scar.counted);
            refusals.set_scar(session, scar);
        }
        for &(session, client_seq, refusal) in &saved.recent {
            refusals.recent.insert((session, client_seq), refusal);
            refusals.order.push_back((session, client_seq));
        }
        refusals
    }

    pub fn save(&self) -> SavedRefusals {
        // Reading the array would fault all of it in.
        let scars = if self.order.is_empty() {
            &[]
        } else {
            &self.scars[..]
        };
        let scarred = scars
            .iter()
            .filter(|scar| scar[0] != 0)
            .map(|scar| SessionId(scar[0]));
        let recent = self
            .order
            .iter()
            .filter_map(|key| Some((key.0, key.1, *self.recent.get(key)?)));
        SavedRefusals {
            scars: scarred
                .map(|session| (session, self.scar(session)))
                .collect(),
            recent: recent.collect(),
        }
    }

    /// Whether any live session has stopped at a refusal.
    #[inline]
    pub fn have_stopped_any(&self) -> bool {
        self.stopped > 0
    }

    #[inline]
    pub fn have_stopped(&self, session: SessionId) -> bool {
        self.have_stopped_any() && self.scar(session).stopped_at > 0
    }

    /// Corrects a shard's entry.
    pub fn amend(&self, mut entry: Entry) -> Entry {
        if self.recent.is_empty() {
            return entry;
        }
        match &mut entry {
            Entry::Answered {
                session,
                client_seq,
                verdict: verdict @ Verdict::Duplicate,
                ..
            } => {
                if let Some(&refusal) = self.recent.get(&(*session, *client_seq)) {
                    *verdict = Verdict::Refused(refusal, ClientSeq(0));
                } else if client_seq.0 <= self.scar(*session).horizon {
                    *verdict = Verdict::Forgotten;
                }
            }
            Entry::Answered {
                session,
                verdict: Verdict::Refused(_, last),
                ..
            }
            | Entry::Answered {
                session,
                client_seq: last,
                verdict: Verdict::NameTaken(_),
                ..
            }
            | Entry::Ended { session, last, .. } => *last = self.reached(*session, *last),
            Entry::Opened {
                session, previous, ..
            } => {
                let earlier = SessionId::new(session.index() as u32, session.generation() - 1);
                *previous = self.reached(earlier, *previous);
            }
            _ => {}
        }
        entry
    }

    /// How far a session really got, given how far its shard took it.
    pub fn reached(&self, session: SessionId, last: ClientSeq) -> ClientSeq {
        match self.scar(session).stopped_at {
            0 => last,
            stopped_at => last.min(ClientSeq(stopped_at - 1)),
        }
    }

    /// Folds in one entry.
    pub fn apply(&mut self, entry: &Entry) {
        match entry {
            Entry::Refused { batch, refusal } => self.remember(batch, *refusal),
            Entry::Ended { session, cause, .. } if self.stopped > 0 && cause.is_final() => {
                let scar = self.scar(*session);
                if scar.counted {
                    self.stopped -= 1;
                    self.set_scar(
                        *session,
                        SessionRefusalState {
                            counted: false,
                            ..scar
                        },
                    );
                }
            }
            _ => {}
        }
    }

    fn remember(&mut self, batch: &BatchHeader, refusal: Refusal) {
        let mut scar = self.scar(batch.session());
        if batch.has_any_flag(BatchHeader::STOP_ON_REFUSAL)
            && refusal.is_from_stream_rules()
            && scar.stopped_at == 0
        {
            scar = SessionRefusalState {
                stopped_at: batch.client_seq().0,
                counted: true,
                ..scar
            };
            self.stopped += 1;
        }
        self.set_scar(batch.session(), scar);
        if self.order.len() == KEPT
            && let Some((session, client_seq)) = self.order.pop_front()
        {
            self.recent.remove(&(session, client_seq));
            if self.scars[session.index()][0] == session.0 {
                let scar = self.scar(session);
                self.set_scar(
                    session,
                    SessionRefusalState {
                        horizon: scar.horizon.max(client_seq.0),
                        ..scar
                    },
                );
            }
        }
        self.recent
            .insert((batch.session(), batch.client_seq()), refusal);
        self.order.push_back((batch.session(), batch.client_seq()));
    }

    fn scar(&self, session: SessionId) -> SessionRefusalState {
        match self.scars.get(session.index()) {
            Some(&[id, stopped_at, horizon, counted]) if id == session.0 => SessionRefusalState {
                stopped_at,
                horizon,
                counted: counted != 0,
            },
            _ => SessionRefusalState::default(),
        }
    }

    fn set_scar(&mut self, session: SessionId, scar: SessionRefusalState) {
        // A session may date from a time when `sessions.max` was higher.
        if self.scars.len() <= session.index() {
            self.scars.resize(session.index() + 1, [0; 4]);
        }
        self.scars[session.index()] = [
            session.0,
            scar.stopped_at,
            scar.horizon,
            scar.counted.into(),
        ];
    }
}
