//! One member's view of the group: how far it has read the log, and who should coordinate.

use std::time::Duration;

use embarcadero_protocol::MonotonicTime;
use embarcadero_protocol::ranking::MemberRankingRing;

use super::DelegationGroupConfig;

/// A member that has resigned is passed over for this many times `dead_after`.
const RESIGNATION_PERIODS: u32 = 5;

/// What this member has lately heard from one member.
#[derive(Clone, Copy, Default)]
struct DelegationPeerView {
    /// The peer has left a delegation unanswered, and has sent nothing since.
    is_suspected: bool,
    last_heartbeat: Option<MonotonicTime>,
    resigned_until: MonotonicTime,
}

pub struct DelegationGroupView {
    pub me: usize,
    pub now: MonotonicTime,
    /// The last record that has been read.
    pub height: u64,
    pub dead_after: Duration,
    ring: MemberRankingRing,
    ranking: Vec<usize>,
    peers: Vec<DelegationPeerView>,
}

impl DelegationGroupView {
    pub fn new(config: &DelegationGroupConfig, me: usize, height: u64) -> Self {
        let ring = MemberRankingRing::new(&config.names, config.range);
        Self {
            me,
            now: MonotonicTime::default(),
            height,
            dead_after: config.dead_after,
            ranking: ring.ranking(height),
            ring,
            peers: vec![DelegationPeerView::default(); config.names.len()],
        }
    }

    /// The time between two heartbeats.
    pub fn heartbeat_interval(&self) -> Duration {
        self.dead_after / 10
    }

    /// How long a member waits before it retries, for example when others have read further.
    pub fn retry_interval(&self) -> Duration {
        self.dead_after / 100
    }

    /// The number of the range that this member's height lies in. Each range has its own ranking.
    pub fn range(&self) -> u64 {
        self.ring.range_of(self.height)
    }

    pub fn shares_range(&self, height: u64) -> bool {
        self.ring.range_of(height) == self.range()
    }

    pub fn advance_to(&mut self, height: u64) {
        if !self.shares_range(height) {
            self.ranking = self.ring.ranking(height);
        }
        self.height = height;
    }

    pub fn note_message(&mut self, member: usize) {
        self.peers[member].is_suspected = false;
    }

    pub fn note_heartbeat(&mut self, member: usize) {
        self.peers[member].last_heartbeat = Some(self.now);
    }

    pub fn note_resignation(&mut self, member: usize) {
        let peer = &mut self.peers[member];
        peer.last_heartbeat = None;
        if self.now >= peer.resigned_until {
            peer.resigned_until = self.now + RESIGNATION_PERIODS * self.dead_after;
        }
    }

    pub fn has_resigned(&self, member: usize) -> bool {
        self.now < self.peers[member].resigned_until
    }

    pub fn suspect(&mut self, member: usize) {
        self.peers[member].is_suspected = member != self.me;
    }

    /// The best-ranked member that is not suspected. A member that has resigned is chosen only if
    /// all the candidates have.
    pub fn chosen_coordinator(&self) -> usize {
        let available = self
            .ranking
            .iter()
            .copied()
            .filter(|&member| !self.peers[member].is_suspected);
        available
            .min_by_key(|&member| self.has_resigned(member))
            .expect("no member suspects itself")
    }

    /// Whether another member may be fit to coordinate.
    pub fn has_alternative(&self) -> bool {
        (0..self.peers.len()).any(|member| {
            member != self.me && !self.peers[member].is_suspected && !self.has_resigned(member)
        })
    }

    fn ranked_above(&self, member: usize) -> impl Iterator<Item = usize> {
        self.ranking
            .iter()
            .copied()
            .take_while(move |&other| other != member)
    }

    /// Whether this member should coordinate rather than `member`.
    pub fn outranks(&self, member: usize) -> bool {
        !self.has_resigned(self.me) && self.ranked_above(member).any(|other| other == self.me)
    }

    /// The best-ranked peer above `member` that has sent a heartbeat within `dead_after`.
    pub fn active_member_above(&self, member: usize) -> Option<usize> {
        let is_fresh = |at: MonotonicTime| self.now.since(at) <= self.dead_after;
        self.ranked_above(member).find(|&other| {
            other != self.me && self.peers[other].last_heartbeat.is_some_and(is_fresh)
        })
    }

    /// Whether `member`, which has read up to `height`, is the right coordinator in this view.
    pub fn recognises(&self, member: usize, height: u64) -> bool {
        self.active_member_above(member).is_none()
            && (self.shares_range(height) || self.chosen_coordinator() == member)
    }
}
