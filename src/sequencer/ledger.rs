//! The streams' rules, which the GOI writer applies at commit: a batch is numbered or refused.
//!
//! Shards run ahead of this and never hear of a refusal. So it is the ledger that remembers refusals,
//! and corrects what a shard says about a batch that it took for committed.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Limits;
use crate::protocol::{
    BUCKETS, Batch, ClientSeq, Entry, Refusal, SessionId, StreamId, StreamSeq, Verdict,
};

/// Refusals that can be repeated. A resend of an older one is answered `Forgotten`.
pub(super) const REFUSALS_KEPT: usize = 1 << 16;

/// What refusals have done to one session.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Scar {
    /// The refused batch after which the session commits nothing, or zero.
    pub stopped_at: u64,
    /// The highest number whose refusal is forgotten.
    horizon: u64,
    /// Whether the session is among [`Ledger::stopped`].
    counted: bool,
}

/// One stream's count of records.
#[derive(Clone, Copy, Default)]
pub struct Stream {
    last: u64,
}

impl Stream {
    /// Counts a batch's records in, and returns the number of the first.
    #[inline]
    pub fn number(&mut self, batch: &Batch) -> StreamSeq {
        let first = StreamSeq(self.last + 1);
        self.last += u64::from(batch.records());
        first
    }

    /// The records so far.
    pub fn records(self) -> u64 {
        self.last
    }
}

/// The streams, and the refusals that they have made.
pub struct Ledger {
    stream: Stream,
    /// For each session slot, the id and the [`Scar`] of the last session there that had one. Plain
    /// words, so that the array costs no memory until it is written.
    scars: Vec<[u64; 4]>,
    /// Live sessions that have stopped. While there is none, a batch needs no look at `scars`.
    stopped: u32,
    refusals: HashMap<(SessionId, ClientSeq), Refusal>,
    refusal_order: VecDeque<(SessionId, ClientSeq)>,
}

/// The ledger as a snapshot stores it.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedLedger {
    pub records: u64,
    pub scars: Vec<(SessionId, Scar)>,
    /// Oldest first.
    pub refusals: Vec<(SessionId, ClientSeq, Refusal)>,
}

impl Ledger {
    pub(super) fn save(&self) -> SavedLedger {
        // Reading the array would fault all of it in.
        let scars = if self.refusal_order.is_empty() { &[] } else { &self.scars[..] };
        let scarred = scars.iter().filter(|scar| scar[0] != 0).map(|scar| SessionId(scar[0]));
        let refusals = self
            .refusal_order
            .iter()
            .filter_map(|key| Some((key.0, key.1, *self.refusals.get(key)?)));
        SavedLedger {
            records: self.stream.last,
            scars: scarred.map(|session| (session, self.scar(session))).collect(),
            refusals: refusals.collect(),
        }
    }

    pub(super) fn restore(limits: &Limits, saved: &SavedLedger) -> Self {
        let mut ledger = Self { stream: Stream { last: saved.records }, ..Self::new(limits) };
        for &(session, scar) in &saved.scars {
            ledger.stopped += u32::from(scar.counted);
            ledger.set_scar(session, scar);
        }
        for &(session, client_seq, refusal) in &saved.refusals {
            ledger.refusals.insert((session, client_seq), refusal);
            ledger.refusal_order.push_back((session, client_seq));
        }
        ledger
    }

    /// An empty ledger, with all the memory that it will need.
    pub fn new(limits: &Limits) -> Self {
        Self {
            stream: Stream::default(),
            scars: vec![[0; 4]; limits.bucket_slots() * BUCKETS],
            stopped: 0,
            // At half load or less, the table clears its tombstones in place and never grows.
            refusals: HashMap::with_capacity(2 * REFUSALS_KEPT + 2),
            refusal_order: VecDeque::with_capacity(REFUSALS_KEPT),
        }
    }

    /// Why a batch is refused, if it is.
    #[inline]
    pub fn refusal(&self, batch: &Batch) -> Option<Refusal> {
        if self.stopped > 0 && self.scar(batch.session()).stopped_at > 0 {
            Some(Refusal::AfterRefusal)
        } else {
            (batch.stream() != StreamId::DEFAULT).then_some(Refusal::UnknownStream)
        }
    }

    /// How many batches at the start are from the first one's lane, and are not refused.
    #[inline]
    pub fn accepts(&self, batches: &[Batch]) -> usize {
        let Some(first) = batches.first().filter(|first| self.refusal(first).is_none()) else {
            return 0;
        };
        match self.stopped {
            0 => batches.iter().take_while(|batch| batch.goes_with(first)).count(),
            _ => batches
                .iter()
                .take_while(|it| it.goes_with(first) && self.refusal(it).is_none())
                .count(),
        }
    }

    /// The stream, for numbering a run of batches that are not refused.
    #[inline]
    pub fn stream(&mut self) -> &mut Stream {
        &mut self.stream
    }

    /// Corrects a shard's entry for the refusals that the shard does not know of.
    pub fn amend(&self, mut entry: Entry) -> Entry {
        if self.refusals.is_empty() {
            return entry;
        }
        match &mut entry {
            Entry::Answered {
                session, client_seq, verdict: verdict @ Verdict::Duplicate, ..
            } => {
                if let Some(&refusal) = self.refusals.get(&(*session, *client_seq)) {
                    *verdict = Verdict::Refused(refusal, ClientSeq(0));
                } else if client_seq.0 <= self.scar(*session).horizon {
                    *verdict = Verdict::Forgotten;
                }
            }
            Entry::Answered { session, verdict: Verdict::Refused(_, last), .. }
            | Entry::Answered { session, client_seq: last, verdict: Verdict::Taken(_), .. }
            | Entry::Ended { session, last, .. } => *last = self.reached(*session, *last),
            Entry::Opened { session, previous, .. } => {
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
            Entry::Committed { batch, .. } => _ = self.stream.number(batch),
            Entry::Hole { records, .. } => self.stream.last += records,
            Entry::Refused { batch, refusal } => self.remember(batch, *refusal),
            Entry::Ended { session, cause, .. } if self.stopped > 0 && cause.is_final() => {
                let scar = self.scar(*session);
                if scar.counted {
                    self.stopped -= 1;
                    self.set_scar(*session, Scar { counted: false, ..scar });
                }
            }
            _ => {}
        }
    }

    fn remember(&mut self, batch: &Batch, refusal: Refusal) {
        let mut scar = self.scar(batch.session());
        if batch.has(Batch::STOP_ON_REFUSAL) && scar.stopped_at == 0 {
            scar = Scar { stopped_at: batch.client_seq().0, counted: true, ..scar };
            self.stopped += 1;
        }
        self.set_scar(batch.session(), scar);
        if self.refusal_order.len() == REFUSALS_KEPT
            && let Some((session, client_seq)) = self.refusal_order.pop_front()
        {
            self.refusals.remove(&(session, client_seq));
            if self.scars[session.index()][0] == session.0 {
                let scar = self.scar(session);
                self.set_scar(session, Scar { horizon: scar.horizon.max(client_seq.0), ..scar });
            }
        }
        self.refusals.insert((batch.session(), batch.client_seq()), refusal);
        self.refusal_order.push_back((batch.session(), batch.client_seq()));
    }

    fn scar(&self, session: SessionId) -> Scar {
        match self.scars.get(session.index()) {
            Some(&[id, stopped_at, horizon, counted]) if id == session.0 => {
                Scar { stopped_at, horizon, counted: counted != 0 }
            }
            _ => Scar::default(),
        }
    }

    fn set_scar(&mut self, session: SessionId, scar: Scar) {
        // A session may date from a time when `sessions.max` was higher.
        if self.scars.len() <= session.index() {
            self.scars.resize(session.index() + 1, [0; 4]);
        }
        self.scars[session.index()] =
            [session.0, scar.stopped_at, scar.horizon, scar.counted.into()];
    }
}
