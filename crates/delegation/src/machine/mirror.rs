//! A member's copy of a coordinator's chain, and the speculative state at the chain's end. The
//! member endorses links as they arrive, and assembles its own intents on that state.
//!
//! The state comes from the member's own reading of the log, followed by the links beyond that
//! point. If the coordinator had different links for the part that the member read, nothing later
//! in its chain can be committed, so the difference does no harm.

use std::collections::{HashSet, VecDeque};
use std::ops::RangeInclusive;

use embarcadero_protocol::Key;

use super::call_guarded;
use super::chain::{PlannedRecord, PlannedRecordChain, PlannedRecordMatch};
use super::message::{ChainEpoch, DelegationMessage, EndorsementObjection};
use crate::State;

/// A coordinator's request to assemble intents into the links that follow the position `after`.
pub struct AssembleIntentsRequest {
    pub after: u64,
    pub intents: Vec<Key>,
}

/// What a coordinator has asked of this member as a sender.
#[derive(Default)]
pub struct RequestsFromCoordinator {
    pub assemble: Option<AssembleIntentsRequest>,
    /// The positions in which this member is to confirm its own links.
    pub confirm: Option<RangeInclusive<u64>>,
}

/// The program's state after the links up to the position `through`.
struct SpeculativeState<S> {
    state: S,
    through: u64,
}

pub struct CoordinatorChainMirror<S> {
    pub epoch: ChainEpoch,
    /// The last record that the coordinator has read.
    pub height: u64,
    pub chain: PlannedRecordChain,
    /// The requests wait until this member has read the log up to the chain's base.
    pub requests: RequestsFromCoordinator,
    /// Cloned from the confirmed state when it is first needed.
    speculative: Option<SpeculativeState<S>>,
    objections: VecDeque<EndorsementObjection>,
    /// The position of a link on which `apply` panicked. No state exists after that link.
    panicked_at: Option<u64>,
    /// This member's intents in the chain, as far as it has been checked.
    own_intents: HashSet<Key>,
    owes_endorsement: bool,
}

impl<S: State> CoordinatorChainMirror<S> {
    pub fn new(epoch: ChainEpoch, height: u64, chain: PlannedRecordChain) -> Self {
        Self {
            epoch,
            height,
            chain,
            requests: RequestsFromCoordinator::default(),
            speculative: None,
            objections: VecDeque::new(),
            panicked_at: None,
            own_intents: HashSet::new(),
            owes_endorsement: true,
        }
    }

    /// Appends more links of the same epoch.
    pub fn extend(&mut self, height: u64, chain: PlannedRecordChain) {
        self.chain.merge(chain);
        self.height = height;
        self.owes_endorsement = true;
    }

    /// Handles a record from the log. Returns false if the chain has diverged from the log.
    pub fn on_record(&mut self, position: u64, key: Option<Key>, record: &[u8]) -> bool {
        self.objections
            .pop_front_if(|objection| objection.position == position);
        if self
            .speculative
            .as_ref()
            .is_some_and(|speculative| speculative.through < position)
        {
            self.speculative = None;
        }
        if self
            .panicked_at
            .is_some_and(|panicked_at| panicked_at <= position)
        {
            self.panicked_at = None;
        }
        match self.chain.match_record(position, key, record) {
            PlannedRecordMatch::Committed(link) => {
                self.own_intents.remove(&link.intent);
                true
            }
            PlannedRecordMatch::BeforeChain => true,
            PlannedRecordMatch::Diverged => false,
        }
    }

    /// Checks and applies the new links. The chain must begin where `confirmed` ends.
    pub fn catch_up(&mut self, confirmed: &S, me: usize) {
        let base = self.chain.base();
        if self.chain.tip() == base || self.is_stuck() {
            return;
        }
        let speculative = self.speculative.get_or_insert_with(|| SpeculativeState {
            state: confirmed.clone(),
            through: base,
        });
        for (position, link) in self.chain.links_after(speculative.through) {
            if link.sender == me {
                self.own_intents.insert(link.intent);
            }
            speculative.through = position;
            self.owes_endorsement = true;
            let Ok(record) = &link.result else { continue };
            let endorsed = call_guarded("endorse", || speculative.state.endorse(record));
            let applied = call_guarded("apply", || {
                speculative.state.apply(record);
                Ok(())
            });
            let has_panicked = applied.is_err();
            if let Err(reason) = endorsed.and(applied) {
                self.objections
                    .push_back(EndorsementObjection { position, reason });
            }
            if has_panicked {
                self.panicked_at = Some(position);
                self.speculative = None;
                return;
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

    /// Appends a link of this member's, which `make` builds from the state at the chain's end.
    pub fn assemble_link(
        &mut self,
        confirmed: &S,
        me: usize,
        make: impl FnOnce(&S) -> PlannedRecord,
    ) -> PlannedRecord {
        let link = match &self.speculative {
            Some(speculative) => make(&speculative.state),
            None => make(confirmed),
        };
        self.chain.push(link.clone());
        self.catch_up(confirmed, me);
        link
    }

    /// The `Endorsed` message for the coordinator, if anything has changed since the last one.
    pub fn take_endorsement(&mut self) -> Option<DelegationMessage> {
        if !self.owes_endorsement {
            return None;
        }
        self.owes_endorsement = false;
        Some(DelegationMessage::Endorsed {
            epoch: self.epoch,
            through: self.panicked_at.unwrap_or(self.chain.tip()),
            objections: self.objections.iter().cloned().collect(),
        })
    }
}
