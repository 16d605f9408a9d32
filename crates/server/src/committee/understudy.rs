//! A standby's fold of the log, which it keeps up with so that a takeover has almost nothing to replay.

use std::sync::Arc;

use embarcadero_io::Shared;
use embarcadero_protocol::{Batch, Entry, ErrorCode, GlobalSeq, Result};
use embarcadero_sequencer::{Limits, State};
use embarcadero_shm::Region;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::read::feed::{Feed, Flaw};

use crate::persistence::Refold;
use crate::pipeline::Wiring;

/// About the most bytes of entries and payloads that one step folds.
const STRIDE: usize = 1 << 20;

pub struct Understudy {
    /// None while the sequencer has it, or the archivist makes another.
    state: Option<State>,
    feed: Feed,
    /// The next entry is neither in the region nor in this member's journal.
    is_stranded: bool,
    refold: Shared<Refold>,
    region: Region,
    limits: Limits,
    shards: usize,
}

impl Understudy {
    /// `state` is the fold up to the entry `end`.
    pub fn new(
        (state, end): (State, u64),
        disk: Arc<dyn Disk>,
        region: &Region,
        limits: Limits,
        refold: Shared<Refold>,
    ) -> Result<Self> {
        let (mut feed, shards) = (Feed::new(Some(disk), 0, false), state.shards.len());
        feed.switch(Some(region), u64::MAX);
        let mut understudy = Self {
            state: None,
            feed,
            is_stranded: false,
            refold,
            region: region.clone(),
            limits,
            shards,
        };
        understudy.adopt(state, end).map(|()| understudy)
    }

    fn adopt(&mut self, state: State, end: u64) -> Result<()> {
        self.feed.go_to(end);
        Wiring::prepare(self.state.insert(state), self.limits)
    }

    /// The last entry that it has folded, unless it has no state or cannot go on.
    pub fn position(&self) -> Option<u64> {
        (self.state.is_some() && !self.is_stranded).then(|| self.feed.position())
    }

    /// Gives its state to a sequencer, if that is the fold up to this entry.
    pub fn take_at(&mut self, end: u64) -> Option<State> {
        self.state.take_if(|_| self.feed.position() == end)
    }

    /// Asks for a new state. A sequencer's runs ahead of the log, so it is never taken back.
    pub fn start_over(&mut self) {
        (self.state, *self.refold.lock()) = (None, Refold::Wanted(self.shards));
    }

    /// Folds some entries, and says whether there are more.
    pub fn step(&mut self) -> Result<bool> {
        if self.state.is_none() {
            let mut refold = self.refold.lock();
            let Refold::Done(state, end) =
                std::mem::replace(&mut *refold, Refold::Wanted(self.shards))
            else {
                return Ok(false);
            };
            *refold = Refold::Unwanted;
            drop(refold);
            self.adopt(*state, end)?;
        }
        let mut bytes = 0;
        while bytes < STRIDE {
            let position = self.feed.position();
            match self.fold_next() {
                Ok(Some(len)) => bytes += 64 + len,
                Ok(None) => break,
                Err(Flaw::Lapped | Flaw::Garbled) => self.feed.fall_back(position),
                Err(Flaw::Journal(error)) if error.code() == ErrorCode::Trimmed => {
                    self.start_over();
                    return Ok(false);
                }
                Err(Flaw::Journal(error)) => return Err(error),
            }
        }
        self.is_stranded = bytes < STRIDE && self.feed.is_stranded();
        self.feed.slim(STRIDE);
        Ok(bytes >= STRIDE)
    }

    /// Returns the bytes of the payload that it has looked at.
    fn fold_next(&mut self) -> Result<Option<usize>, Flaw> {
        let Some((entry, time)) = self.feed.advance()? else {
            return Ok(None);
        };
        let is_plain = matches!(entry, Entry::Committed { batch, .. } if !batch.has(Batch::KEY));
        let (seq, mut payload) = (self.feed.position(), &[][..]);
        if !(is_plain && self.feed.is_in_region())
            && let Some((lane, place)) = Entry::payload(&entry.encode(time))
        {
            match self.feed.load(lane, place) {
                Ok(()) => payload = self.feed.payload(),
                // A broken publisher has overwritten it, so the journals have it void.
                Err(Flaw::Lapped | Flaw::Garbled) if self.region.seat().durable_in_any() < seq => {}
                Err(flaw) => return Err(flaw),
            }
        }
        let state = self.state.as_mut().expect("it steps only with one");
        state.apply(&entry, payload, GlobalSeq(seq), time);
        Ok(Some(payload.len()))
    }
}
