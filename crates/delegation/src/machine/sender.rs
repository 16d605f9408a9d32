//! The sender's role. It keeps each of the member's own intents delegated to one coordinator until
//! the intent's record appears in the log.

use std::collections::BTreeMap;

use embarcadero_protocol::{Key, MonotonicTime, StreamSeq};

use super::chain::PlannedRecord;
use super::group_view::DelegationGroupView;
use super::message::DelegationMessage;
use super::mirror::{AssembleIntentsRequest, CoordinatorChainMirror};
use super::{DelegationEffect, call_guarded};
use crate::{End, Outcome, State};

/// An intent is delegated again when this many heartbeats should have listed it, and none has.
const MISSED_HEARTBEATS: u32 = 3;
/// A turn ends once its links have this many bytes.
const TURN_BYTES: usize = 1 << 20;

struct PendingIntent {
    bytes: Vec<u8>,
    coordinator: Option<usize>,
    /// When the intent is next delegated, unless a heartbeat lists it first.
    due: MonotonicTime,
    /// The coordinator may have dispatched the intent, so it is not moved to a new coordinator.
    is_granted: bool,
    /// The reason for the revert, from the last granted link that reverted this intent.
    reason: Option<String>,
}

impl PendingIntent {
    /// Takes the intent back from its coordinator, to be delegated again at `due`.
    fn recall(&mut self, due: MonotonicTime) {
        self.coordinator = None;
        self.due = due;
        self.is_granted = false;
    }
}

/// One member's state as the sender of its own intents.
pub struct IntentSender {
    intents: BTreeMap<Key, PendingIntent>,
    max_record: usize,
    coordinator: usize,
    /// When the coordinator was sent a delegation, if it has sent nothing since.
    unanswered_since: Option<MonotonicTime>,
    /// The height of a member that turned intents away. The ranking may differ there, so nothing is
    /// delegated until this member has read as far.
    required_height: u64,
    /// No intent is due before this.
    next_due: MonotonicTime,
}

impl IntentSender {
    pub fn new(view: &DelegationGroupView, max_record: usize) -> Self {
        Self {
            intents: BTreeMap::new(),
            max_record,
            coordinator: view.chosen_coordinator(),
            unanswered_since: None,
            required_height: 0,
            next_due: MonotonicTime::default(),
        }
    }

    pub fn pending(&self) -> usize {
        self.intents.len()
    }

    pub fn submit(&mut self, id: Key, bytes: Vec<u8>) {
        let due = MonotonicTime::default();
        let intent = PendingIntent {
            bytes,
            coordinator: None,
            due,
            is_granted: false,
            reason: None,
        };
        self.intents.insert(id, intent);
        self.next_due = due;
    }

    pub fn note_message(&mut self, from: usize) {
        if from == self.coordinator {
            self.unanswered_since = None;
        }
    }

    fn update_delegated_to(
        &mut self,
        member: usize,
        ids: &[Key],
        mut change: impl FnMut(&mut PendingIntent),
    ) {
        for id in ids {
            if let Some(intent) = self.intents.get_mut(id)
                && intent.coordinator == Some(member)
            {
                change(intent);
            }
        }
    }

    /// Postpones delegating again the intents that a coordinator's heartbeat lists.
    pub fn on_heartbeat(&mut self, from: usize, ids: &[Key], view: &DelegationGroupView) {
        let due = view.now + MISSED_HEARTBEATS * view.heartbeat_interval();
        self.update_delegated_to(from, ids, |intent| intent.due = due);
    }

    /// Takes back intents that a member, which has read up to `height`, has rejected or returned.
    pub fn take_back(&mut self, from: usize, height: u64, ids: &[Key], view: &DelegationGroupView) {
        // Pause only if the intents would go straight back to the member that refused them.
        let may_retry_at_once = from != self.coordinator || height > view.height;
        let due = if may_retry_at_once {
            view.now
        } else {
            view.now + view.retry_interval()
        };
        self.update_delegated_to(from, ids, |intent| intent.recall(due));
        self.required_height = self.required_height.max(height);
        self.next_due = self.next_due.min(due);
    }

    /// Takes back all intents from a coordinator that has resigned.
    pub fn on_resignation(&mut self, from: usize, view: &DelegationGroupView) {
        let due = view.now + view.retry_interval();
        for intent in self.intents.values_mut() {
            if intent.coordinator == Some(from) {
                intent.recall(due);
            }
        }
        self.next_due = self.next_due.min(due);
    }

    /// Ends the pending intent that a record belongs to, if there is one. `state` is the state just
    /// before the record, if that is known.
    pub fn on_record(
        &mut self,
        stream_seq: StreamSeq,
        id: Key,
        record: &[u8],
        state: Option<&impl State>,
    ) -> Option<End> {
        let intent = self.intents.remove(&id)?;
        let outcome = if record.is_empty() {
            // The log does not hold the reason. Assembling again finds it, unless it was an
            // objection.
            let reason = state
                .and_then(|state| assemble(state, &intent.bytes, self.max_record).err())
                .or(intent.reason)
                .unwrap_or_else(|| "the reason was lost as its sender restarted".into());
            Outcome::Reverted(reason)
        } else {
            Outcome::Confirmed(stream_seq)
        };
        Some(End {
            id,
            intent: intent.bytes,
            outcome,
        })
    }

    /// Switches to another coordinator if necessary, and delegates the intents that are due.
    pub fn step(&mut self, view: &mut DelegationGroupView, effects: &mut Vec<DelegationEffect>) {
        let now = view.now;
        if self
            .unanswered_since
            .is_some_and(|since| now.since(since) > view.dead_after)
        {
            view.suspect(self.coordinator);
        }
        let chosen = view.chosen_coordinator();
        if chosen != self.coordinator {
            self.coordinator = chosen;
            for intent in self.intents.values_mut() {
                if !intent.is_granted {
                    intent.recall(now);
                }
            }
            self.unanswered_since = None;
            self.next_due = now;
        }
        if now < self.next_due || view.height < self.required_height {
            return;
        }
        let mut intents = Vec::new();
        let due = now + MISSED_HEARTBEATS * view.heartbeat_interval();
        self.next_due = due;
        for (&id, intent) in &mut self.intents {
            if intent.due <= now {
                intent.coordinator = Some(self.coordinator);
                intent.due = due;
                intent.is_granted = false;
                intents.push(id);
            }
            self.next_due = self.next_due.min(intent.due);
        }
        if !intents.is_empty() {
            let delegation = DelegationMessage::Delegate {
                height: view.height,
                intents,
            };
            effects.push(DelegationEffect::Send(self.coordinator, delegation));
            self.unanswered_since.get_or_insert(now);
        }
    }

    /// Assembles the intents that `coordinator` has asked for, if any, and returns the answer. The
    /// mirror must have caught up.
    pub fn assemble_turn<S: State>(
        &mut self,
        coordinator: usize,
        mirror: &mut CoordinatorChainMirror<S>,
        confirmed: &S,
        me: usize,
    ) -> Option<DelegationMessage> {
        let AssembleIntentsRequest { after, intents } = mirror.requests.assemble.take()?;
        if after != mirror.chain.tip() || mirror.is_stuck() {
            return None;
        }
        let mut links = Vec::new();
        let mut size = 0;
        for id in intents {
            let Some(intent) = self.intents.get_mut(&id) else {
                continue;
            };
            if intent.coordinator != Some(coordinator) || mirror.has_own(&id) {
                continue;
            }
            if size >= TURN_BYTES || mirror.is_stuck() {
                intent.recall(MonotonicTime::default());
                self.next_due = intent.due;
                continue;
            }
            let link = mirror.assemble_link(confirmed, me, |state| PlannedRecord {
                intent: id,
                sender: me,
                result: assemble(state, &intent.bytes, self.max_record),
            });
            size += link.size();
            intent.is_granted = false;
            links.push(link);
        }
        Some(DelegationMessage::Assembled {
            epoch: mirror.epoch,
            after,
            links,
        })
    }

    /// Grants or denies the links that `coordinator` has asked about, once the mirror has them all,
    /// and returns the answer. `tip` is the chain's end before this step's turn added to it.
    pub fn confirm_links<S>(
        &mut self,
        coordinator: usize,
        mirror: &mut CoordinatorChainMirror<S>,
        tip: u64,
        me: usize,
    ) -> Option<DelegationMessage> {
        let asked = mirror
            .requests
            .confirm
            .take_if(|asked| *asked.end() <= tip)?;
        let epoch = mirror.epoch;
        let through = *asked.end();
        for (position, link) in mirror.chain.links_after(asked.start().saturating_sub(1)) {
            if position > through {
                break;
            }
            if link.sender == me && !self.grant(coordinator, link) {
                return Some(DelegationMessage::Denied { epoch, position });
            }
        }
        Some(DelegationMessage::Granted { epoch, through })
    }

    /// Lets `coordinator` dispatch a link. Returns false if the intent is no longer with it.
    fn grant(&mut self, coordinator: usize, link: &PlannedRecord) -> bool {
        let Some(intent) = self.intents.get_mut(&link.intent) else {
            return false;
        };
        if intent.coordinator != Some(coordinator) {
            return false;
        }
        intent.is_granted = true;
        if let Err(reason) = &link.result {
            intent.reason = Some(reason.clone());
        }
        true
    }
}

fn assemble(state: &impl State, intent: &[u8], max_record: usize) -> Result<Vec<u8>, String> {
    let record = call_guarded("assemble", || state.assemble(intent))?;
    if !(1..=max_record).contains(&record.len()) {
        return Err(format!(
            "a record has 1 to {max_record} bytes, and the assembled one has {}",
            record.len()
        ));
    }
    Ok(record)
}
