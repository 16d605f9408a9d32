//! A member's copy of a coordinator's chain, and the speculative state at the chain's end. The
//! member endorses links as they arrive, and assembles its own intents on that state.
//!
//! The state comes from the member's own reading of the log, followed by the links beyond that
//! point. If the coordinator had different links for the part that the member read, nothing later
//! in its chain can be committed, so the difference does no harm.

use std::collections::{HashSet, VecDeque};

use super::chain::{ChainLink, ChainMatch, RecordChain};
use super::message::{ChainEpoch, GroupMessage};
use super::{Key, call_guarded};
use crate::State;

/// What a coordinator has asked of a sender.
#[derive(Default)]
pub struct CoordinatorRequests {
    /// Intents to assemble after a position.
    pub turn: Option<(u64, Vec<Key>)>,
    /// The first and the last link to be confirmed.
    pub confirmation: Option<(u64, u64)>,
}

pub struct ChainMirror<S> {
    pub epoch: ChainEpoch,
    /// The last record that the coordinator has read.
    pub height: u64,
    pub chain: RecordChain,
    /// The requests wait until this member has read the log up to the chain's base.
    pub requests: CoordinatorRequests,
    /// The state after the checked links, and the last link's position. Cloned when first needed.
    speculative: Option<(S, u64)>,
    objections: VecDeque<(u64, String)>,
    /// The position of a link on which `apply` panicked. No state exists after that link.
    panicked_at: Option<u64>,
    /// This member's intents in the chain, as far as it has been checked.
    own_intents: HashSet<Key>,
    owes_endorsement: bool,
}

impl<S: State> ChainMirror<S> {
    pub fn new(epoch: ChainEpoch, height: u64, chain: RecordChain) -> Self {
        let ((requests, view, objections, dead_end, own), owes_endorsement) =
            (Default::default(), true);
        Self {
            epoch,
            height,
            chain,
            requests,
            speculative: view,
            objections,
            panicked_at: dead_end,
            own_intents: own,
            owes_endorsement,
        }
    }

    /// Appends more links of the same epoch.
    pub fn extend(&mut self, height: u64, chain: RecordChain) {
        self.chain.merge(chain);
        self.height = height;
        self.owes_endorsement = true;
    }

    /// Handles a record from the log. Returns false if the chain has diverged from the log.
    pub fn on_record(&mut self, position: u64, key: Option<Key>, record: &[u8]) -> bool {
        self.objections.pop_front_if(|(at, _)| *at == position);
        self.speculative.take_if(|(_, through)| *through < position);
        self.panicked_at.take_if(|at| *at <= position);
        match self.chain.match_record(position, key, record) {
            ChainMatch::Committed(link) => _ = self.own_intents.remove(&link.intent),
            ChainMatch::BeforeChain => {}
            ChainMatch::Diverged => return false,
        }
        true
    }

    /// Checks and applies the new links. The chain must begin where `confirmed` ends.
    pub fn catch_up(&mut self, confirmed: &S, me: usize) {
        let base = self.chain.base();
        if self.chain.tip() == base || self.is_stuck() {
            return;
        }
        let (state, through) = self
            .speculative
            .get_or_insert_with(|| (confirmed.clone(), base));
        for (position, link) in self.chain.links_after(*through) {
            self.own_intents
                .extend((link.sender == me).then_some(link.intent));
            *through = position;
            self.owes_endorsement = true;
            let Ok(record) = &link.result else { continue };
            let objection = call_guarded("endorse", || state.endorse(record)).err();
            let panic = call_guarded("apply", || {
                state.apply(record);
                Ok(())
            });
            self.panicked_at = panic.is_err().then_some(position);
            self.objections
                .extend(objection.or(panic.err()).map(|why| (position, why)));
            if self.panicked_at.is_some() {
                return self.speculative = None;
            }
        }
    }

    /// Whether `apply` has panicked, so that there is no state at the chain's end to assemble on.
    pub fn is_stuck(&self) -> bool {
        self.panicked_at.is_some()
    }

    pub fn has_own(&self, intent: &Key) -> bool {
        self.own_intents.contains(intent)
    }

    /// Appends one of this member's own links, which `make` builds from the state at the chain's end.
    pub fn assemble_link(
        &mut self,
        confirmed: &S,
        me: usize,
        make: impl FnOnce(&S) -> ChainLink,
    ) -> ChainLink {
        let link = make(
            self.speculative
                .as_ref()
                .map_or(confirmed, |(state, _)| state),
        );
        self.chain.push(link.clone());
        self.catch_up(confirmed, me);
        link
    }

    pub fn take_endorsement(&mut self) -> Option<GroupMessage> {
        std::mem::take(&mut self.owes_endorsement).then(|| GroupMessage::Endorsed {
            epoch: self.epoch,
            through: self.panicked_at.unwrap_or(self.chain.tip()),
            objections: self.objections.iter().cloned().collect(),
        })
    }
}
