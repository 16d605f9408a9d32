//! The sender's role. It keeps each of the member's own intents delegated to one coordinator until
//! the intent's record appears in the log.

use std::collections::BTreeMap;

use embarcadero_protocol::{MonotonicTime, StreamSeq};

use super::chain::ChainLink;
use super::group_view::GroupView;
use super::message::GroupMessage;
use super::mirror::ChainMirror;
use super::{Key, MemberEffect, call_guarded};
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
    fn recall(&mut self, due: MonotonicTime) {
        self.coordinator = None;
        self.due = due;
        self.is_granted = false;
    }
}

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
    pub fn new(outlook: &GroupView, max_record: usize) -> Self {
        let (intents, unanswered, horizon, next_due) = Default::default();
        Self {
            intents,
            max_record,
            coordinator: outlook.chosen_coordinator(),
            unanswered_since: unanswered,
            required_height: horizon,
            next_due,
        }
    }

    pub fn pending(&self) -> usize {
        self.intents.len()
    }

    pub fn submit(&mut self, id: Key, bytes: Vec<u8>) {
        let (coordinator, due, is_granted, reason) = Default::default();
        self.intents.insert(
            id,
            PendingIntent {
                bytes,
                coordinator,
                due,
                is_granted,
                reason,
            },
        );
        self.next_due = due;
    }

    pub fn note_message(&mut self, member: usize) {
        self.unanswered_since
            .take_if(|_| member == self.coordinator);
    }

    fn update_delegated_to(
        &mut self,
        member: usize,
        ids: &[Key],
        mut change: impl FnMut(&mut PendingIntent),
    ) {
        for id in ids {
            let intent = self
                .intents
                .get_mut(id)
                .filter(|it| it.coordinator == Some(member));
            intent.into_iter().for_each(&mut change);
        }
    }

    /// Postpones delegating again the intents that a coordinator's heartbeat lists.
    pub fn on_heartbeat(&mut self, from: usize, ids: &[Key], outlook: &GroupView) {
        let due = outlook.now + MISSED_HEARTBEATS * outlook.heartbeat_interval();
        self.update_delegated_to(from, ids, |intent| intent.due = due);
    }

    /// Takes back intents that a member, which has read up to `height`, has rejected or returned.
    pub fn take_back(&mut self, from: usize, height: u64, ids: &[Key], outlook: &GroupView) {
        let is_settled = from != self.coordinator || height > outlook.height;
        let due = if is_settled {
            outlook.now
        } else {
            outlook.now + outlook.retry_interval()
        };
        self.update_delegated_to(from, ids, |intent| intent.recall(due));
        self.required_height = self.required_height.max(height);
        self.next_due = self.next_due.min(due);
    }

    /// Takes back all intents from a coordinator that has resigned.
    pub fn on_resignation(&mut self, from: usize, outlook: &GroupView) {
        let due = outlook.now + outlook.retry_interval();
        self.intents
            .values_mut()
            .filter(|it| it.coordinator == Some(from))
            .for_each(|it| it.recall(due));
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
        let PendingIntent {
            bytes: intent,
            reason,
            ..
        } = self.intents.remove(&id)?;
        let outcome = match record {
            [] => Outcome::Reverted(
                state
                    .and_then(|state| assemble(state, &intent, self.max_record).err())
                    .or(reason)
                    .unwrap_or_else(|| "the reason was lost as its sender restarted".into()),
            ),
            _ => Outcome::Confirmed(stream_seq),
        };
        Some(End {
            id,
            intent,
            outcome,
        })
    }

    pub fn step(&mut self, outlook: &mut GroupView, effects: &mut Vec<MemberEffect>) {
        let now = outlook.now;
        if self
            .unanswered_since
            .is_some_and(|since| now.since(since) > outlook.dead_after)
        {
            outlook.suspect(self.coordinator);
        }
        if std::mem::replace(&mut self.coordinator, outlook.chosen_coordinator())
            != self.coordinator
        {
            self.intents
                .values_mut()
                .filter(|it| !it.is_granted)
                .for_each(|it| it.recall(now));
            self.unanswered_since = None;
            self.next_due = now;
        }
        if now < self.next_due || outlook.height < self.required_height {
            return;
        }
        let mut intents = Vec::new();
        let due = now + MISSED_HEARTBEATS * outlook.heartbeat_interval();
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
            let delegation = GroupMessage::Delegate {
                height: outlook.height,
                intents,
            };
            effects.push(MemberEffect::Send(self.coordinator, delegation));
            self.unanswered_since.get_or_insert(now);
        }
    }

    /// Assembles and confirms what a coordinator has asked for. The mirror must have caught up.
    pub fn answer_requests<S: State>(
        &mut self,
        to: usize,
        mirror: &mut ChainMirror<S>,
        (confirmed, me): (&S, usize),
        effects: &mut Vec<MemberEffect>,
    ) {
        let epoch = mirror.epoch;
        let tip = mirror.chain.tip();
        let turn = mirror
            .requests
            .turn
            .take()
            .filter(|turn| turn.0 == tip && !mirror.is_stuck());
        if let Some((after, ids)) = turn {
            let mut links = Vec::new();
            let mut size = 0;
            for id in ids {
                let wanted = self
                    .intents
                    .get_mut(&id)
                    .filter(|it| it.coordinator == Some(to));
                let Some(intent) = wanted.filter(|_| !mirror.has_own(&id)) else {
                    continue;
                };
                if size >= TURN_BYTES || mirror.is_stuck() {
                    intent.recall(MonotonicTime::default());
                    self.next_due = intent.due;
                    continue;
                }
                let link = mirror.assemble_link(confirmed, me, |state| ChainLink {
                    intent: id,
                    sender: me,
                    result: assemble(state, &intent.bytes, self.max_record),
                });
                size += link.size();
                intent.is_granted = false;
                links.push(link);
            }
            effects.push(MemberEffect::Send(
                to,
                GroupMessage::Assembled {
                    epoch,
                    after,
                    links,
                },
            ));
        }
        if let Some((first, last)) = mirror.requests.confirmation.take_if(|it| it.1 <= tip) {
            let asked = mirror
                .chain
                .links_after(first.saturating_sub(1))
                .take_while(|it| it.0 <= last);
            let mut own = asked.filter(|(_, link)| link.sender == me);
            let answer = match own.find(|(_, link)| !self.grant(to, link)) {
                Some((position, _)) => GroupMessage::Denied { epoch, position },
                None => GroupMessage::Granted {
                    epoch,
                    through: last,
                },
            };
            effects.push(MemberEffect::Send(to, answer));
        }
    }

    fn grant(&mut self, to: usize, link: &ChainLink) -> bool {
        let intent = self
            .intents
            .get_mut(&link.intent)
            .filter(|it| it.coordinator == Some(to));
        let Some(intent) = intent else { return false };
        intent.is_granted = true;
        if let Err(reason) = &link.result {
            intent.reason = Some(reason.clone());
        }
        true
    }
}

fn assemble(state: &impl State, intent: &[u8], max_record: usize) -> Result<Vec<u8>, String> {
    let record = call_guarded("assemble", || state.assemble(intent))?;
    match record.len() {
        len if (1..=max_record).contains(&len) => Ok(record),
        len => Err(format!(
            "a record has 1 to {max_record} bytes, and its own has {len}"
        )),
    }
}
