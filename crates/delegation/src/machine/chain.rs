//! The records that a coordinator means to append next, each assembled on those before it.

use std::collections::VecDeque;

use embarcadero_protocol::Key;
use serde::{Deserialize, Serialize};

/// No turn begins while a chain has this many links.
const FULL_LINKS: usize = 4096;
/// No turn begins while a chain's records have this many bytes.
const FULL_BYTES: usize = 4 << 20;

/// One planned record of a chain: the way in which an intent is to end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedRecord {
    /// The intent's id.
    pub intent: Key,
    /// The member that submitted the intent.
    pub sender: usize,
    /// The intent's record, or the reason why the intent is reverted.
    pub result: Result<Vec<u8>, String>,
}

impl PlannedRecord {
    /// A revert is an empty record, so that the log decides every end.
    pub fn record(&self) -> &[u8] {
        self.result.as_deref().unwrap_or_default()
    }

    pub(super) fn size(&self) -> usize {
        self.result.as_ref().map_or_else(String::len, Vec::len)
    }
}

/// Links at consecutive positions. A link's position is the `stream_seq` that it is meant to get.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(u64, VecDeque<PlannedRecord>)")]
pub struct PlannedRecordChain {
    /// The position before the first link. This member may not have read that far yet.
    base: u64,
    links: VecDeque<PlannedRecord>,
    #[serde(skip)]
    bytes: usize,
}

/// Restores `bytes`, which is not sent, when a chain is deserialized.
impl From<(u64, VecDeque<PlannedRecord>)> for PlannedRecordChain {
    fn from((base, links): (u64, VecDeque<PlannedRecord>)) -> Self {
        Self {
            base,
            bytes: links.iter().map(PlannedRecord::size).sum(),
            links,
        }
    }
}

/// How a record that was read from the log compares with a chain.
pub(super) enum PlannedRecordMatch {
    /// The record lies before the chain.
    BeforeChain,
    /// The record is the chain's first link, which has been removed from the chain.
    Committed(PlannedRecord),
    /// The chain has another record at that position, or none. No more of it can be committed.
    Diverged,
}

impl PlannedRecordChain {
    pub(super) fn empty_at(base: u64) -> Self {
        Self {
            base,
            links: VecDeque::new(),
            bytes: 0,
        }
    }

    pub(super) fn base(&self) -> u64 {
        self.base
    }

    /// The position of the last link, or the base if the chain is empty.
    pub(super) fn tip(&self) -> u64 {
        self.base + self.links.len() as u64
    }

    /// Whether the chain has reached `times` the size at which a coordinator stops adding links.
    pub(super) fn is_full(&self, times: usize) -> bool {
        self.links.len() >= times * FULL_LINKS || self.bytes >= times * FULL_BYTES
    }

    /// The number of links up to this position.
    fn links_up_to(&self, position: u64) -> usize {
        (position.clamp(self.base, self.tip()) - self.base) as usize
    }

    pub(super) fn links_after(&self, position: u64) -> impl Iterator<Item = (u64, &PlannedRecord)> {
        let skipped = self.links_up_to(position);
        (self.base + skipped as u64 + 1..).zip(self.links.range(skipped..))
    }

    pub(super) fn copy_after(&self, position: u64) -> Self {
        let skipped = self.links_up_to(position);
        let base = self.base + skipped as u64;
        Self::from((base, self.links.range(skipped..).cloned().collect()))
    }

    pub(super) fn push(&mut self, link: PlannedRecord) {
        self.bytes += link.size();
        self.links.push_back(link);
    }

    /// Adds what is new in another part of the same chain, which begins at the tip or before it.
    pub(super) fn merge(&mut self, mut other: Self) {
        other.skip_to(self.tip());
        self.bytes += other.bytes;
        self.links.append(&mut other.links);
    }

    /// Drops the links up to this position.
    pub(super) fn skip_to(&mut self, position: u64) {
        for link in self.links.drain(..self.links_up_to(position)) {
            self.bytes -= link.size();
        }
        self.base = self.base.max(position);
    }

    /// Removes the links after this position.
    pub(super) fn split_off_after(&mut self, position: u64) -> VecDeque<PlannedRecord> {
        let removed = self.links.split_off(self.links_up_to(position));
        for link in &removed {
            self.bytes -= link.size();
        }
        removed
    }

    /// Compares the log's record at `position` with the first link, and removes the link if the two
    /// match.
    pub(super) fn match_record(
        &mut self,
        position: u64,
        key: Option<Key>,
        record: &[u8],
    ) -> PlannedRecordMatch {
        if position <= self.base {
            return PlannedRecordMatch::BeforeChain;
        }
        match self
            .links
            .pop_front_if(|link| Some(link.intent) == key && link.record() == record)
        {
            Some(link) => {
                self.base = position;
                self.bytes -= link.size();
                PlannedRecordMatch::Committed(link)
            }
            None => PlannedRecordMatch::Diverged,
        }
    }
}
