//! The shards' decisions that the GOI writer has taken and cannot write yet: a batch whose key must
//! be looked up or has no room, an atomic batch that needs room for its parts, and whatever has
//! come after one of those in its bucket.
//!
//! Sessions in different buckets are independent, as they are on different shards. So the decisions
//! of the other buckets pass the queue, and no client waits for another's lookup, unless the two
//! share a bucket, both must queue, or the queue is full.

use std::collections::VecDeque;

use embarcadero_protocol::{BUCKETS, BatchHeader, Entry, SessionId};
use embarcadero_sequencer::keys::StoredKeyAnswer;
use embarcadero_sequencer::{PayloadReader, StreamRuleEnforcer};

use super::key_lookup::KeyLookupClient;
use super::query::ShardQuery;

/// The shards are told of no more room once this many decisions wait.
const MAX_WAITING: usize = 1 << 15;
/// The most batches whose keys are examined in one step.
const EXAMINED_PER_STEP: usize = 1024;

pub(super) enum ShardDecision {
    Batch(BatchHeader),
    Entry(Entry),
    /// An answered query, which must not be returned before every earlier decision is committed.
    Reply(Box<ShardQuery>),
}

impl ShardDecision {
    fn session(&self) -> Option<SessionId> {
        match self {
            Self::Batch(batch) => Some(batch.session()),
            Self::Entry(entry) => Some(entry.session()),
            Self::Reply(_) => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum KeyLookup {
    NotRequested,
    Requested,
    Answered(StoredKeyAnswer),
}

impl KeyLookup {
    pub fn answer(self) -> Option<StoredKeyAnswer> {
        match self {
            Self::Answered(answer) => Some(answer),
            _ => None,
        }
    }
}

pub(super) struct WaitingDecision {
    pub decision: ShardDecision,
    pub lookup: KeyLookup,
}

/// A queue of decisions, in the order in which they came.
pub(super) struct WaitingDecisions {
    queue: VecDeque<WaitingDecision>,
    count_by_bucket: [u32; BUCKETS],
    /// The number of decisions that have ever left the queue. With its index, this gives each
    /// decision a ticket.
    removed: u64,
    /// The number of leading decisions for which any lookup has been requested.
    examined: usize,
    /// `None` without a journal, when there are no key files.
    lookups: Option<KeyLookupClient>,
}

impl WaitingDecisions {
    /// `max_outputs_per_input` is the most that a shard can output beyond the room that it is told
    /// of.
    pub fn new(max_outputs_per_input: usize, lookups: Option<KeyLookupClient>) -> Self {
        Self {
            queue: VecDeque::with_capacity(MAX_WAITING + max_outputs_per_input),
            count_by_bucket: [0; BUCKETS],
            removed: 0,
            examined: 0,
            lookups,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn room(&self) -> usize {
        MAX_WAITING.saturating_sub(self.queue.len())
    }

    /// True if a decision about this session must join the queue.
    #[inline]
    pub fn holds_back(&self, session: SessionId) -> bool {
        self.count_by_bucket[session.bucket()] > 0
    }

    pub fn push(&mut self, decision: ShardDecision) {
        if let Some(session) = decision.session() {
            self.count_by_bucket[session.bucket()] += 1;
        }
        self.queue.push_back(WaitingDecision {
            decision,
            lookup: KeyLookup::NotRequested,
        });
    }

    pub fn front(&self) -> Option<&WaitingDecision> {
        self.queue.front()
    }

    /// The leading batches that have no lookup.
    pub fn leading_plain_batches(&self) -> impl Iterator<Item = BatchHeader> {
        self.queue
            .iter()
            .map_while(|it| match (&it.decision, it.lookup) {
                (ShardDecision::Batch(batch), KeyLookup::NotRequested) => Some(*batch),
                _ => None,
            })
    }

    pub fn pop(&mut self) -> Option<ShardDecision> {
        let decision = self.queue.pop_front()?.decision;
        if let Some(session) = decision.session() {
            self.count_by_bucket[session.bucket()] -= 1;
        }
        self.removed += 1;
        self.examined = self.examined.saturating_sub(1);
        if self.queue.is_empty() {
            // This moves the queue back to the start of its memory, which is in the cache.
            self.queue.clear();
        }
        Some(decision)
    }

    pub fn collect_answers(&mut self) {
        while let Some((ticket, answer)) = self.lookups.as_mut().and_then(|it| it.next_answer()) {
            self.queue[(ticket - self.removed) as usize].lookup = KeyLookup::Answered(answer);
        }
    }

    /// Has every batch examined again, because more keys have moved into files since.
    pub fn examine_again(&mut self) {
        self.examined = 0;
    }

    /// Requests the lookups that the waiting batches need, so that these overlap.
    pub fn request_lookups(
        &mut self,
        rules: &mut StreamRuleEnforcer,
        payloads: &impl PayloadReader,
    ) {
        let Some(lookups) = &mut self.lookups else {
            return;
        };
        let end = self.queue.len().min(self.examined + EXAMINED_PER_STEP);
        while self.examined < end && lookups.has_room() {
            let waiting = &mut self.queue[self.examined];
            if let ShardDecision::Batch(batch) = &waiting.decision
                && !matches!(waiting.lookup, KeyLookup::Requested)
                && let Some(request) = rules.lookup_for(batch, waiting.lookup.answer(), payloads)
            {
                waiting.lookup = KeyLookup::Requested;
                lookups.request(self.removed + self.examined as u64, request);
            }
            self.examined += 1;
        }
    }
}
