//! Judges which of a committee's members are alive, whether one is active, and which should take
//! over. It has no clock or I/O of its own. A wrong judgement costs time, and never an entry.

use std::time::Duration;

use embarcadero_protocol::MonotonicTime;
use embarcadero_shm::committee::{MemberReadinessPhase, MemberStatusWord};

/// The extra time that a new term has for its first heartbeat. If takeovers took longer than a
/// member may be silent, they would cut each other short for ever.
const TAKEOVER_GRACE: Duration = Duration::from_millis(250);

/// What one member has published, as read at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct MemberObservation {
    /// The last term that the member has claimed, or zero.
    pub claim: u64,
    pub process_heartbeat: u64,
    pub sequencer_heartbeat: u64,
    pub status: MemberStatusWord,
    /// The member's process is known to be gone.
    pub is_vacant: bool,
}

/// For how long each of one member's heartbeats has stood still.
#[derive(Clone, Copy, Default)]
struct HeartbeatSilenceTimers {
    last: MemberObservation,
    /// `None` until the process's heartbeat has been seen to advance. Until then, the member's
    /// status may be left over from an earlier process.
    process_silence: Option<Duration>,
    sequencer_silence: Duration,
    /// True if the member's sequencer has been heard since the member's last claim.
    has_led: bool,
}

impl HeartbeatSilenceTimers {
    fn update(&mut self, observed: MemberObservation, elapsed: Duration, is_first: bool) {
        let last = std::mem::replace(&mut self.last, observed);
        if !is_first && observed.process_heartbeat != last.process_heartbeat {
            self.process_silence = Some(Duration::ZERO);
        } else if observed.is_vacant {
            self.process_silence = None;
        } else if let Some(silence) = &mut self.process_silence {
            *silence += elapsed;
        }

        if observed.claim != last.claim {
            self.sequencer_silence = Duration::ZERO;
            self.has_led = false;
        } else if observed.sequencer_heartbeat != last.sequencer_heartbeat {
            self.sequencer_silence = Duration::ZERO;
            self.has_led |= last.status.phase == MemberReadinessPhase::Leading;
        } else {
            self.sequencer_silence += elapsed;
        }
    }

    fn is_gone(&self) -> bool {
        self.last.is_vacant || self.last.status.phase == MemberReadinessPhase::Absent
    }

    fn status_if_alive(&self, dead_after: Duration) -> Option<MemberStatusWord> {
        let is_heard = self
            .process_silence
            .is_some_and(|silence| silence < dead_after);
        (is_heard && !self.is_gone()).then_some(self.last.status)
    }

    /// True if the member is taking over or ordering, and its sequencer has not timed out.
    fn upholds_claim(&self, dead_after: Duration) -> bool {
        let timeout = if self.has_led {
            dead_after
        } else {
            dead_after + TAKEOVER_GRACE
        };
        !self.is_gone()
            && self.last.status.phase >= MemberReadinessPhase::Claiming
            && self.sequencer_silence < timeout
    }
}

/// Times the members' heartbeats by one observer's clock.
pub(super) struct FailureDetector {
    members: Vec<HeartbeatSilenceTimers>,
    dead_after: Duration,
    observed_at: Option<MonotonicTime>,
}

impl FailureDetector {
    pub fn new(members: usize, dead_after: Duration) -> Self {
        Self {
            members: vec![HeartbeatSilenceTimers::default(); members],
            dead_after,
            observed_at: None,
        }
    }

    /// Takes in one observation for each member, in the order of their slots.
    pub fn observe(
        &mut self,
        observations: impl Iterator<Item = MemberObservation>,
        now: MonotonicTime,
    ) -> CommitteeView {
        let dead_after = self.dead_after;
        let previous = self.observed_at.replace(now);
        // If the observer was paused too, that time is not held against the other members.
        let elapsed = now.since(previous.unwrap_or(now)).min(dead_after / 2);
        for (member, observed) in self.members.iter_mut().zip(observations) {
            member.update(observed, elapsed, previous.is_none());
        }

        let members = self.members.iter();
        let claimant = members
            .clone()
            .enumerate()
            .filter(|(_, member)| member.last.claim > 0)
            .max_by_key(|(_, member)| member.last.claim)
            .map(|(slot, member)| TermClaimant {
                slot,
                upholds_claim: member.upholds_claim(dead_after),
            });
        CommitteeView {
            alive: members
                .clone()
                .map(|member| member.status_if_alive(dead_after))
                .collect(),
            gone: members.map(HeartbeatSilenceTimers::is_gone).collect(),
            claimant,
        }
    }
}

/// The member that has claimed the highest term.
#[derive(Clone, Copy)]
pub(super) struct TermClaimant {
    pub slot: usize,
    /// False if the member has gone, has given up, or has timed out.
    upholds_claim: bool,
}

/// One observer's judgement of the committee at one moment. Its lists are indexed by member slot.
#[derive(Clone, Default)]
pub(super) struct CommitteeView {
    /// The status of each member that is alive.
    pub alive: Vec<Option<MemberStatusWord>>,
    /// True for each member that is known to have left or died, and is not merely silent.
    gone: Vec<bool>,
    pub claimant: Option<TermClaimant>,
}

impl CommitteeView {
    /// The member that is ordering or taking over, if there is one.
    pub fn active_member(&self) -> Option<usize> {
        let claimant = self.claimant?;
        claimant.upholds_claim.then_some(claimant.slot)
    }

    /// True if some live member has not been asked to stop.
    pub fn has_staying_member(&self) -> bool {
        self.alive.iter().flatten().any(|status| !status.is_leaving)
    }

    /// True if a member could take over, and would stay.
    pub fn is_eligible(&self, slot: usize) -> bool {
        self.alive[slot].is_some_and(|status| {
            status.phase == MemberReadinessPhase::Ready
                && !status.is_leaving
                && status.has_working_disk()
        })
    }

    /// The member that should take over, if no member is active. A leaving member takes over only
    /// if no member stays, in order to close the region. A member whose disk is full or stalled
    /// takes over only if no other member can.
    pub fn successor(&self, ranking: &[usize]) -> Option<usize> {
        if self.active_member().is_some() {
            return None;
        }
        let failed_claimant = self.claimant.map(|claimant| claimant.slot);
        let has_staying_member = self.has_staying_member();
        let mut fallback = None;
        for &slot in ranking {
            let Some(status) = self.alive[slot] else {
                continue;
            };
            let is_about_to_claim =
                status.phase == MemberReadinessPhase::Claiming && failed_claimant != Some(slot);
            let can_take_over = status.phase == MemberReadinessPhase::Ready || is_about_to_claim;
            if !can_take_over || (status.is_leaving && has_staying_member) {
                continue;
            }
            if status.has_working_disk() {
                return Some(slot);
            }
            fallback = fallback.or(Some(slot));
        }
        fallback
    }

    /// True if every other member has gone or is leaving. A member that is only silent does not
    /// count as gone, since it may wake and would then need the region.
    pub fn is_last(&self, own_slot: usize) -> bool {
        (0..self.gone.len()).all(|slot| {
            slot == own_slot
                || self.gone[slot]
                || self.alive[slot].is_some_and(|status| status.is_leaving)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEAD_AFTER: Duration = Duration::from_millis(100);

    /// Member 0 leads two standbys. All three run until they are told not to.
    struct TestCommittee {
        members: [MemberObservation; 3],
        running: [bool; 3],
        detector: FailureDetector,
        now: MonotonicTime,
    }

    impl TestCommittee {
        fn new() -> Self {
            let member = |phase, claim| MemberObservation {
                claim,
                status: MemberStatusWord {
                    phase,
                    ..MemberStatusWord::default()
                },
                ..MemberObservation::default()
            };
            let members = [
                member(MemberReadinessPhase::Leading, 3),
                member(MemberReadinessPhase::Ready, 0),
                member(MemberReadinessPhase::Ready, 0),
            ];
            let detector = FailureDetector::new(3, DEAD_AFTER);
            let mut committee = Self {
                members,
                running: [true; 3],
                detector,
                now: MonotonicTime(0),
            };
            committee.advance(3, 1);
            committee
        }

        /// Observes the committee `times` times, `milliseconds` apart, and returns the last view.
        fn advance(&mut self, times: u32, milliseconds: u64) -> CommitteeView {
            let mut view = CommitteeView::default();
            for _ in 0..times {
                self.now = self.now + Duration::from_millis(milliseconds);
                for (member, is_running) in self.members.iter_mut().zip(self.running) {
                    if is_running {
                        member.process_heartbeat += 1;
                        member.sequencer_heartbeat +=
                            u64::from(member.status.phase == MemberReadinessPhase::Leading);
                    }
                }
                view = self.detector.observe(self.members.into_iter(), self.now);
            }
            view
        }
    }

    #[test]
    fn best_ranked_member_that_is_alive_and_caught_up_succeeds_a_silent_one() {
        let mut committee = TestCommittee::new();
        committee.running[0] = false;
        assert_eq!(committee.advance(99, 1).successor(&[0, 2, 1]), None);
        assert_eq!(committee.advance(1, 1).successor(&[0, 2, 1]), Some(2));
        committee.members[2].status.phase = MemberReadinessPhase::Behind;
        assert_eq!(committee.advance(1, 1).successor(&[0, 2, 1]), Some(1));
        committee.running[1] = false;
        assert_eq!(committee.advance(100, 1).successor(&[0, 2, 1]), None);
    }

    #[test]
    fn member_with_a_stalled_disk_succeeds_only_if_no_other_can() {
        let mut committee = TestCommittee::new();
        committee.running[0] = false;
        committee.members[2].status.is_stalled = true;
        let view = committee.advance(100, 1);
        assert_eq!(view.successor(&[0, 2, 1]), Some(1));
        assert!(!view.is_eligible(2));
        committee.running[1] = false;
        assert_eq!(committee.advance(100, 1).successor(&[0, 2, 1]), Some(2));
    }

    #[test]
    fn pause_of_the_observer_is_held_against_nobody() {
        let mut committee = TestCommittee::new();
        committee.running = [false; 3];
        assert_eq!(committee.advance(1, 60_000).active_member(), Some(0));
    }

    #[test]
    fn takeover_has_time_to_finish_and_then_must_show_a_heartbeat() {
        let mut committee = TestCommittee::new();
        committee.members[1].claim = 7;
        committee.members[1].status.phase = MemberReadinessPhase::Claiming;
        assert_eq!(committee.advance(300, 1).active_member(), Some(1));
        assert_eq!(committee.advance(100, 1).successor(&[1, 0, 2]), Some(2));
    }

    #[test]
    fn member_is_last_only_if_no_other_can_wake() {
        let mut committee = TestCommittee::new();
        committee.members[1].is_vacant = true;
        committee.running[2] = false;
        assert!(!committee.advance(200, 1).is_last(0));
        committee.members[2].status.phase = MemberReadinessPhase::Absent;
        assert!(committee.advance(1, 1).is_last(0));
    }
}
