//! One member's view of the group: how far it has read the log, and who should coordinate.

use std::time::Duration;

use embarcadero_protocol::Tick;
use embarcadero_protocol::ranking::Ring;

use super::Charter;

/// A member that has resigned is passed over for this many times `dead_after`.
const RESPITE: u32 = 5;

#[derive(Clone, Copy, Default)]
struct Impression {
    /// The peer has left a delegation unanswered, and has sent nothing since.
    is_suspected: bool,
    last_heartbeat: Option<Tick>,
    resigned_until: Tick,
}

pub struct Outlook {
    pub me: usize,
    pub now: Tick,
    /// The last record that has been read.
    pub height: u64,
    pub dead_after: Duration,
    ring: Ring,
    ranking: Vec<usize>,
    impressions: Vec<Impression>,
}

impl Outlook {
    pub fn new(charter: &Charter, me: usize, height: u64) -> Self {
        let ring = Ring::new(&charter.names, charter.range);
        Self {
            me,
            now: Tick::default(),
            height,
            dead_after: charter.dead_after,
            ranking: ring.ranking(height),
            ring,
            impressions: vec![Impression::default(); charter.names.len()],
        }
    }

    /// The time between two heartbeats.
    pub fn beat(&self) -> Duration {
        self.dead_after / 10
    }

    /// How long a member waits before it retries, for example when others have read further.
    pub fn lag(&self) -> Duration {
        self.dead_after / 100
    }

    pub fn range(&self) -> u64 {
        self.ring.range_of(self.height)
    }

    pub fn shares_range(&self, height: u64) -> bool {
        self.ring.range_of(height) == self.range()
    }

    pub fn rise(&mut self, height: u64) {
        if !self.shares_range(height) {
            self.ranking = self.ring.ranking(height);
        }
        self.height = height;
    }

    pub fn hear(&mut self, member: usize) {
        self.impressions[member].is_suspected = false;
    }

    pub fn hear_heartbeat(&mut self, member: usize) {
        self.impressions[member].last_heartbeat = Some(self.now);
    }

    pub fn hear_resignation(&mut self, member: usize) {
        let Impression {
            last_heartbeat,
            resigned_until,
            ..
        } = &mut self.impressions[member];
        *last_heartbeat = None;
        if self.now >= *resigned_until {
            *resigned_until = self.now + RESPITE * self.dead_after;
        }
    }

    pub fn has_resigned(&self, member: usize) -> bool {
        self.now < self.impressions[member].resigned_until
    }

    pub fn suspect(&mut self, member: usize) {
        self.impressions[member].is_suspected = member != self.me;
    }

    /// The best-ranked member that is not suspected. A member that has resigned is chosen only if
    /// all the candidates have.
    pub fn choice(&self) -> usize {
        let available = self
            .ranking
            .iter()
            .copied()
            .filter(|&it| !self.impressions[it].is_suspected);
        available
            .min_by_key(|&it| self.has_resigned(it))
            .expect("no member suspects itself")
    }

    /// Whether another member may be fit to coordinate.
    pub fn has_alternative(&self) -> bool {
        let is_fit = |it: usize| !(self.impressions[it].is_suspected || self.has_resigned(it));
        (0..self.impressions.len()).any(|it| it != self.me && is_fit(it))
    }

    fn betters(&self, member: usize) -> impl Iterator<Item = usize> {
        self.ranking
            .iter()
            .copied()
            .take_while(move |&other| other != member)
    }

    /// Whether this member should coordinate rather than `member`.
    pub fn outranks(&self, member: usize) -> bool {
        !self.has_resigned(self.me) && self.betters(member).any(|other| other == self.me)
    }

    /// The best-ranked peer above `member` that has sent a heartbeat within `dead_after`.
    pub fn rival_of(&self, member: usize) -> Option<usize> {
        let is_fresh = |at: Tick| self.now.since(at) <= self.dead_after;
        self.betters(member).find(|&other| {
            other != self.me && self.impressions[other].last_heartbeat.is_some_and(is_fresh)
        })
    }

    /// Whether `member`, which has read up to `height`, is the right coordinator in this view.
    pub fn recognises(&self, member: usize, height: u64) -> bool {
        self.rival_of(member).is_none() && (self.shares_range(height) || self.choice() == member)
    }
}
