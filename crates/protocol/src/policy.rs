//! The server's settings that clients must follow. The sequencer publishes them in its member slot.

use std::time::Duration;

use crate::{BatchPayload, records};

/// The limits and settings that a server imposes on its clients.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerPolicyForClients {
    /// The most bytes in one record.
    pub max_record: u32,
    /// The largest window, in batches.
    pub max_window: u16,
    /// How long a publisher waits before it sends an unanswered batch again.
    pub resend_after: Duration,
    /// True if waiting clients spin and never sleep.
    pub spin_only: bool,
    /// True if the log has a journal, so that entries become durable.
    pub has_journal: bool,
    /// True if every broker must require a token.
    pub needs_tokens: bool,
    /// True if nothing is ordered in the region, because its server copies the log from another.
    pub is_follower: bool,
    /// True if the server is a cluster's member.
    pub is_cluster: bool,
}

impl ServerPolicyForClients {
    /// The size of the largest record that fits in a payload with its length prefix and the
    /// payload's other fields.
    pub fn largest_record(max_payload: u32) -> u32 {
        max_payload.saturating_sub((BatchPayload::MAX_OVERHEAD + records::MAX_PREFIX) as u32)
    }

    /// The most bytes in one batch, including length prefixes. The largest record just fits.
    pub fn max_batch(&self) -> usize {
        self.max_record as usize + records::MAX_PREFIX
    }

    /// Encodes the policy for the member slot.
    pub fn encode(self) -> [u64; POLICY_WORDS] {
        let Self {
            max_record,
            max_window,
            resend_after,
            spin_only,
            has_journal,
            needs_tokens,
            is_follower,
            is_cluster,
        } = self;
        let resend_after = resend_after.as_nanos() as u64;
        [
            max_record.into(),
            max_window.into(),
            resend_after,
            spin_only.into(),
            has_journal.into(),
            needs_tokens.into(),
            is_follower.into(),
            is_cluster.into(),
        ]
    }

    /// The inverse of [`encode`](Self::encode).
    pub fn decode(words: [u64; POLICY_WORDS]) -> Self {
        let [
            max_record,
            max_window,
            resend_after,
            spin_only,
            has_journal,
            needs_tokens,
            is_follower,
            is_cluster,
        ] = words;
        Self {
            max_record: max_record as u32,
            max_window: max_window as u16,
            resend_after: Duration::from_nanos(resend_after),
            spin_only: spin_only != 0,
            has_journal: has_journal != 0,
            needs_tokens: needs_tokens != 0,
            is_follower: is_follower != 0,
            is_cluster: is_cluster != 0,
        }
    }
}

/// The number of words in which a sequencer publishes its settings to clients.
pub const POLICY_WORDS: usize = 8;
