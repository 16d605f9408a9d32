//! A member's copy of a coordinator's chain, and the speculative state at the chain's end. The
//! member endorses links as they arrive, and assembles its own intents on that state.
//!
//! The state comes from the member's own reading of the log, followed by the links beyond that
//! point. If the coordinator had different links for the part that the member read, nothing later
//! in its chain can be committed, so the difference does no harm.

use std::collections::{HashSet, VecDeque};

use super::chain::{Chain, Fit, Link};
use super::message::{Epoch, Message};
use super::{Key, consult};
use crate::State;

/// What a coordinator has asked of a sender.
#[derive(Default)]
pub struct Requests {
    /// Intents to assemble after a position.
    pub turn: Option<(u64, Vec<Key>)>,
    /// The first and the last link to be confirmed.
    pub confirmation: Option<(u64, u64)>,
}

pub struct Mirror<S> {
    pub epoch: Epoch,
    /// The last record that the coordinator has read.
    pub height: u64,
    pub chain: Chain,
    /// The requests wait until this member has read the log up to the chain's base.
    pub requests: Requests,
    /// The state after the checked links, and the last link's position. Cloned when first needed.
    view: Option<(S, u64)>,
    objections: VecDeque<(u64, String)>,
    /// The position of a link on which `apply` panicked. No state exists after that link.
    dead_end: Option<u64>,
    /// This member's intents in the chain, as far as it has been checked.
    own: HashSet<Key>,
    owes_endorsement: bool,
}

impl<S: State> Mirror<S> {
    pub fn new(epoch: Epoch, height: u64, chain: Chain) -> Self {
        let ((requests, view, objections, dead_end, own), owes_endorsement) =
            (Default::default(), true);
        Self {
            epoch,
            height,
            chain,
            requests,
            view,
            objections,
            dead_end,
            own,
            owes_endorsement,
        }
    }

    /// Appends more links of the same epoch.
    pub fn extend(&mut self, height: u64, chain: Chain) {
        self.chain.merge(chain);
        (self.height, self.owes_endorsement) = (height, true);
    }

    /// Handles a record from the log. Returns false if the chain has diverged from the log.
    pub fn read(&mut self, position: u64, key: Option<Key>, record: &[u8]) -> bool {
        self.objections.pop_front_if(|(at, _)| *at == position);
        self.view.take_if(|(_, through)| *through < position);
        self.dead_end.take_if(|at| *at <= position);
        match self.chain.meet(position, key, record) {
            Fit::Same(link) => _ = self.own.remove(&link.intent),
            Fit::Earlier => {}
            Fit::Other => return false,
        }
        true
    }

    /// Checks and applies the new links. The chain must begin where `confirmed` ends.
    pub fn catch_up(&mut self, confirmed: &S, me: usize) {
        let base = self.chain.base();
        if self.chain.tip() == base || self.is_stuck() {
            return;
        }
        let (state, through) = self.view.get_or_insert_with(|| (confirmed.clone(), base));
        for (position, link) in self.chain.after(*through) {
            self.own.extend((link.sender == me).then_some(link.intent));
            (*through, self.owes_endorsement) = (position, true);
            let Ok(record) = &link.result else { continue };
            let objection = consult("endorse", || state.endorse(record)).err();
            let panic = consult("apply", || {
                state.apply(record);
                Ok(())
            });
            self.dead_end = panic.is_err().then_some(position);
            self.objections
                .extend(objection.or(panic.err()).map(|why| (position, why)));
            if self.dead_end.is_some() {
                return self.view = None;
            }
        }
    }

    /// Whether `apply` has panicked, so that there is no state at the chain's end to assemble on.
    pub fn is_stuck(&self) -> bool {
        self.dead_end.is_some()
    }

    pub fn has_own(&self, intent: &Key) -> bool {
        self.own.contains(intent)
    }

    /// Appends one of this member's own links, which `make` builds from the state at the chain's end.
    pub fn add(&mut self, confirmed: &S, me: usize, make: impl FnOnce(&S) -> Link) -> Link {
        let link = make(self.view.as_ref().map_or(confirmed, |(state, _)| state));
        self.chain.push(link.clone());
        self.catch_up(confirmed, me);
        link
    }

    pub fn endorsement(&mut self) -> Option<Message> {
        std::mem::take(&mut self.owes_endorsement).then(|| Message::Endorsed {
            epoch: self.epoch,
            through: self.dead_end.unwrap_or(self.chain.tip()),
            objections: self.objections.iter().cloned().collect(),
        })
    }
}
