//! Which broker gets the next batch: each in turn, but for those that do not keep up.

use std::ops::Range;
use std::time::Duration;

use embarcadero_protocol::MonotonicTime;

use super::TcpTransport;

/// A broker gets no new batch while this many bytes wait for its socket.
const BACKLOG: usize = 64 << 10;
/// How long a broker that was slow is passed over. It doubles if that happens again soon.
const PENALTY: Range<Duration> = Duration::from_millis(50)..Duration::from_secs(2);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Away,
    /// It is connected, and knows nothing of the session.
    Greeted,
    /// It has been asked to open or join that.
    Asking,
    Joined,
    /// It has found that the session is not there to be joined.
    Shunned,
}

/// What a publisher knows of one broker.
#[derive(Default)]
pub struct Stripe {
    pub standing: Standing,
    /// The answers that it owes.
    pub owed: u32,
    /// It owes some, and has been silent for so long that its batches have gone another way.
    pub is_stalled: bool,
    benched_until: MonotonicTime,
    penalty: Duration,
    /// Once it has been benched: how many answers it may owe. Each outcome through it adds one.
    allowance: Option<u32>,
}

impl Stripe {
    pub fn is_usable(&self) -> bool {
        self.standing == Standing::Joined && !self.is_stalled
    }

    fn keeps_up(&self, now: MonotonicTime) -> bool {
        now >= self.benched_until && self.allowance.is_none_or(|most| self.owed < most)
    }

    /// A batch has had its outcome through it.
    pub fn credit(&mut self) {
        self.allowance = self.allowance.and_then(|most| most.checked_add(1));
    }

    /// The sequencer has had to wait for a batch that this broker carries.
    pub fn bench(&mut self, now: MonotonicTime) {
        self.allowance = Some(1);
        if now >= self.benched_until {
            let is_relapse = now.since(self.benched_until) < PENALTY.end;
            self.penalty = (self.penalty * 2 * is_relapse.into()).clamp(PENALTY.start, PENALTY.end);
            self.benched_until = now + self.penalty;
        }
    }
}

impl TcpTransport {
    pub(super) fn has_room(&self, index: usize) -> bool {
        self.fleet.backlog(index) < BACKLOG
    }

    /// As bits, the usable stripes that are not `shunned` and are `wanted`, or with none of those, that
    /// have been slow least often.
    fn candidates(&self, shunned: u64, wanted: impl Fn(&Stripe) -> bool) -> u64 {
        let usable = || {
            let all = self.stripes.iter().enumerate();
            all.filter(|(index, stripe)| stripe.is_usable() && shunned >> index & 1 == 0)
        };
        let bits = |wanted: &dyn Fn(&Stripe) -> bool| {
            usable().fold(0, |bits, (index, stripe)| {
                bits | u64::from(wanted(stripe)) << index
            })
        };
        Some(bits(&wanted))
            .filter(|&bits| bits != 0)
            .unwrap_or_else(|| {
                let least = usable().map(|(_, stripe)| stripe.penalty).min();
                bits(&|stripe| Some(stripe.penalty) == least)
            })
    }

    /// Moves on to the stripe for a new batch, if any has room. The `laggards` carry the batch that all
    /// the others wait for, so they come last.
    pub(super) fn route_anew(&mut self, laggards: u64, now: MonotonicTime) -> bool {
        let candidates = self.candidates(0, |it| it.keeps_up(now));
        let count = self.stripes.len();
        let in_turn = (1..=count).map(|step| (self.current + step) % count);
        let found = in_turn
            .filter(|&it| candidates >> it & 1 == 1 && self.has_room(it))
            .min_by_key(|it| laggards >> it & 1);
        found.map(|index| self.current = index).is_some()
    }

    /// Stays on the current stripe if it can, and returns the one that it is then on.
    pub(super) fn route_again(&mut self, shunned: u64, now: MonotonicTime) -> Option<usize> {
        let candidates = self.candidates(shunned, |it| now >= it.benched_until);
        let count = self.stripes.len();
        self.current = (0..count)
            .map(|step| (self.current + step) % count)
            .find(|it| candidates >> it & 1 == 1)?;
        Some(self.current)
    }
}
