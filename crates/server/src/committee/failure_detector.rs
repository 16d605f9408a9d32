//! Who is alive, whether anyone is in charge, and who should try to be. A mistake here costs time, and never an entry.

use std::time::Duration;

use embarcadero_protocol::MonotonicTime;
use embarcadero_shm::committee::{MemberPhase, MemberStatusWord};

/// How much longer a new term may take over its first heartbeat. If takeovers took longer than a member may be
/// silent, they would cut each other short for ever.
const TAKEOVER_GRACE: Duration = Duration::from_millis(250);

/// One look at a member.
#[derive(Clone, Copy, Default)]
pub struct MemberObservation {
    pub claim: u64,
    /// That of its process, and that of its sequencer.
    pub pulse: u64,
    pub heartbeat: u64,
    pub status: MemberStatusWord,
    /// Its process is known to be gone.
    pub is_vacant: bool,
}

#[derive(Clone, Copy, Default)]
struct MemberTimers {
    last: MemberObservation,
    /// For how long each of its two counters has stood still. Until its pulse has been seen to move, what a
    /// member says may be left from an earlier process.
    pulse_silence: Option<Duration>,
    heartbeat_silence: Duration,
    /// Whether its sequencer has been heard since its last claim.
    has_led: bool,
}

/// Times the members' counters by one observer's clock.
pub struct FailureDetector {
    members: Vec<MemberTimers>,
    dead_after: Duration,
    observed_at: Option<MonotonicTime>,
}

/// The committee at one moment.
#[derive(Clone, Default)]
pub struct CommitteeView {
    /// What each member says, if it is alive.
    pub alive: Vec<Option<MemberStatusWord>>,
    /// Whether each is known to have left, or to have died.
    pub gone: Vec<bool>,
    /// The member with the highest claim, if there is one, and whether it is making good on that.
    pub claimant: Option<(usize, bool)>,
}

impl FailureDetector {
    pub fn new(members: usize, dead_after: Duration) -> Self {
        Self {
            members: vec![MemberTimers::default(); members],
            dead_after,
            observed_at: None,
        }
    }

    pub fn observe(
        &mut self,
        sightings: impl Iterator<Item = MemberObservation>,
        now: MonotonicTime,
    ) -> CommitteeView {
        // If the observer was paused too, that time is not held against the others.
        let before = self.observed_at.replace(now);
        let elapsed = now.since(before.unwrap_or(now)).min(self.dead_after / 2);
        let count = |timer: Duration, has_moved| {
            if has_moved {
                Duration::ZERO
            } else {
                timer + elapsed
            }
        };
        for (record, seen) in self.members.iter_mut().zip(sightings) {
            let last = std::mem::replace(&mut record.last, seen);
            let has_claimed = seen.claim != last.claim;
            let has_beaten = seen.heartbeat != last.heartbeat;
            record.pulse_silence = if before.is_some() && seen.pulse != last.pulse {
                Some(Duration::ZERO)
            } else {
                record
                    .pulse_silence
                    .map(|timer| timer + elapsed)
                    .filter(|_| !seen.is_vacant)
            };
            record.heartbeat_silence = count(record.heartbeat_silence, has_claimed || has_beaten);
            record.has_led = !has_claimed
                && (record.has_led || has_beaten && last.status.phase == MemberPhase::Leading);
        }
        let is_gone =
            |it: &MemberTimers| it.last.is_vacant || it.last.status.phase == MemberPhase::Absent;
        let is_in_charge = |it: &MemberTimers| {
            let patience = self.dead_after
                + if it.has_led {
                    Duration::ZERO
                } else {
                    TAKEOVER_GRACE
                };
            !is_gone(it)
                && it.last.status.phase >= MemberPhase::Claiming
                && it.heartbeat_silence < patience
        };
        let living = |it: &MemberTimers| {
            (!is_gone(it)
                && it
                    .pulse_silence
                    .is_some_and(|timer| timer < self.dead_after))
            .then_some(it.last.status)
        };
        let claimants = self
            .members
            .iter()
            .enumerate()
            .filter(|(_, it)| it.last.claim > 0);
        CommitteeView {
            alive: self.members.iter().map(living).collect(),
            gone: self.members.iter().map(is_gone).collect(),
            claimant: claimants
                .max_by_key(|(_, it)| it.last.claim)
                .map(|(member, record)| (member, is_in_charge(record))),
        }
    }
}

impl CommitteeView {
    pub fn active_member(&self) -> Option<usize> {
        self.claimant
            .and_then(|(member, is_in_charge)| is_in_charge.then_some(member))
    }

    /// Whether a member could take over, and would stay.
    pub fn is_eligible(&self, member: usize) -> bool {
        self.alive[member].is_some_and(|it| {
            it.phase == MemberPhase::Ready && !it.is_leaving && it.has_working_disk()
        })
    }

    /// Who should take over, if nobody is in charge. One that is leaving does only if no other stays, to close
    /// the region. One whose disk is full or stalled does only if no other can.
    pub fn successor(&self, ranking: &[usize]) -> Option<usize> {
        let anyone_stays = self.alive.iter().flatten().any(|it| !it.is_leaving);
        let has_failed = |member| self.claimant == Some((member, false));
        let is_candidate = |&member: &usize| {
            self.alive[member].is_some_and(|it| {
                (it.phase == MemberPhase::Ready
                    || it.phase == MemberPhase::Claiming && !has_failed(member))
                    && !(it.is_leaving && anyone_stays)
            })
        };
        let has_working_disk =
            |&member: &usize| self.alive[member].is_some_and(|it| it.has_working_disk());
        let mut candidates = ranking.iter().copied().filter(is_candidate);
        let best = candidates
            .clone()
            .find(has_working_disk)
            .or_else(|| candidates.next());
        best.filter(|_| self.active_member().is_none())
    }

    /// Whether every other member is on its way out. One that is only silent may wake, and would need the region.
    pub fn is_last(&self, me: usize) -> bool {
        (0..self.gone.len())
            .all(|it| it == me || self.gone[it] || self.alive[it].is_some_and(|it| it.is_leaving))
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
            let member = |role, claim| MemberObservation {
                claim,
                status: MemberStatusWord {
                    phase: role,
                    ..MemberStatusWord::default()
                },
                ..MemberObservation::default()
            };
            let members = [
                member(MemberPhase::Leading, 3),
                member(MemberPhase::Ready, 0),
                member(MemberPhase::Ready, 0),
            ];
            let lookout = FailureDetector::new(3, DEAD_AFTER);
            let mut scene = Self {
                members,
                running: [true; 3],
                detector: lookout,
                now: MonotonicTime(0),
            };
            scene.advance(3, 1);
            scene
        }

        fn advance(&mut self, looks: u32, milliseconds: u64) -> CommitteeView {
            let look = |_| {
                self.now = self.now + Duration::from_millis(milliseconds);
                for (member, _) in self.members.iter_mut().zip(self.running).filter(|it| it.1) {
                    member.pulse += 1;
                    member.heartbeat += u64::from(member.status.phase == MemberPhase::Leading);
                }
                self.detector.observe(self.members.into_iter(), self.now)
            };
            (0..looks).map(look).last().unwrap()
        }
    }

    #[test]
    fn best_ranked_member_that_is_alive_and_caught_up_succeeds_a_silent_one() {
        let mut scene = TestCommittee::new();
        scene.running[0] = false;
        assert_eq!(scene.advance(99, 1).successor(&[0, 2, 1]), None);
        assert_eq!(scene.advance(1, 1).successor(&[0, 2, 1]), Some(2));
        scene.members[2].status.phase = MemberPhase::Behind;
        assert_eq!(scene.advance(1, 1).successor(&[0, 2, 1]), Some(1));
        scene.running[1] = false;
        assert_eq!(scene.advance(100, 1).successor(&[0, 2, 1]), None);
    }

    #[test]
    fn member_with_a_stalled_disk_succeeds_only_if_no_other_can() {
        let mut scene = TestCommittee::new();
        scene.running[0] = false;
        scene.members[2].status.is_stalled = true;
        let outlook = scene.advance(100, 1);
        assert_eq!(outlook.successor(&[0, 2, 1]), Some(1));
        assert!(!outlook.is_eligible(2));
        scene.running[1] = false;
        assert_eq!(scene.advance(100, 1).successor(&[0, 2, 1]), Some(2));
    }

    #[test]
    fn pause_of_the_observer_is_held_against_nobody() {
        let mut scene = TestCommittee::new();
        scene.running = [false; 3];
        assert_eq!(scene.advance(1, 60_000).active_member(), Some(0));
    }

    #[test]
    fn takeover_has_time_to_finish_and_then_must_show_a_heartbeat() {
        let mut scene = TestCommittee::new();
        (scene.members[1].claim, scene.members[1].status.phase) = (7, MemberPhase::Claiming);
        assert_eq!(scene.advance(300, 1).active_member(), Some(1));
        assert_eq!(scene.advance(100, 1).successor(&[1, 0, 2]), Some(2));
    }

    #[test]
    fn member_is_last_only_if_no_other_can_wake() {
        let mut scene = TestCommittee::new();
        (scene.members[1].is_vacant, scene.running[2]) = (true, false);
        assert!(!scene.advance(200, 1).is_last(0));
        scene.members[2].status.phase = MemberPhase::Absent;
        assert!(scene.advance(1, 1).is_last(0));
    }
}
