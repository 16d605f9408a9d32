//! Random schedules through a shard and the ledger, against the plain model, with limits so small
//! that every one of them is reached.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use embarcadero::unstable::protocol::{
    Batch, Entry, Header, LaneId, LogTime, Notice, Now, Origin, Request, StreamId, Terms, Tick,
};
use embarcadero::unstable::sequencer::{
    Effects, Input, Ledger, Limits, Mark, Model, Sessions, Shard,
};
use embarcadero::{ClientSeq, Order, SessionId, StreamSeq};
use embarcadero_shm::Slot;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const LIMITS: Limits = Limits {
    first_retry: Tick::EPOCH,
    order4_hold: Duration::from_micros(1500),
    order5_deadline: Duration::from_millis(15),
    held_per_shard: 7,
    held_per_session: 4,
    max_window: 8,
    ban_gaps: 4,
    ban_batches: 9,
    ban_seconds: 20,
    ttl_seconds: 90,
    orphan_seconds: 40,
    max_sessions: 6,
    lanes: 2,
    lane_slots: 32,
    lane_bytes: 1 << 20,
};

#[derive(Clone, Debug)]
enum Step {
    Open {
        name: Option<&'static str>,
        order: Order,
        window: u16,
        owned: bool,
    },
    Join {
        name: Option<&'static str>,
        broken: bool,
    },
    /// A batch this far from the one that its session expects.
    Send {
        offset: i64,
        is_refused: bool,
        stops: bool,
    },
    CannotRetry {
        offset: i64,
    },
    Close,
    Skip,
    Delete,
    Vacate,
    Mark,
    Wait(Duration),
}

fn steps() -> impl Strategy<Value = Vec<(Step, Index, u16)>> {
    let orders = [
        Order::AtMostOnce,
        Order::Unordered,
        Order::Gapped,
        Order::Gapped,
        Order::Strict,
        Order::Strict,
    ];
    let rarely = || prop::bool::weighted(0.04);
    let open = (select(&[None, Some("a"), Some("b")]), select(orders.to_vec()), 1..10u16, rarely());
    let step = prop_oneof![
        6 => open.prop_map(|(name, order, window, owned)| Step::Open { name, order, window, owned }),
        80 => (prop_oneof![Just(0), -3..9i64, 1..4i64], rarely(), any::<bool>())
            .prop_map(|(offset, is_refused, stops)| Step::Send { offset, is_refused, stops }),
        2 => (select(&[None, Some("a"), Some("b")]), any::<bool>()).prop_map(|(name, broken)| Step::Join { name, broken }),
        3 => (-1..3i64).prop_map(|offset| Step::CannotRetry { offset }),
        3 => select(&[Step::Close, Step::Skip, Step::Skip, Step::Delete, Step::Vacate]),
        8 => Just(Step::Mark),
        16 => select(&[1, 1, 1, 2, 3, 20]).prop_map(|epochs| Step::Wait(Tick::EPOCH * epochs)),
        1 => (1..70u64).prop_map(|seconds| Step::Wait(Duration::from_secs(seconds))),
    ];
    prop::collection::vec((step, any::<Index>(), 0..LIMITS.lanes), 1..400)
}

/// What the GOI writer does with a shard's effects. It has room for only so many in each call.
struct Output {
    ledger: Ledger,
    entries: Vec<Entry>,
    room: usize,
}

impl Effects for Output {
    fn room(&self) -> usize {
        self.room
    }

    fn batches(&mut self, batches: &[Batch]) {
        for &batch in batches {
            let committed = Entry::Committed { batch, first: StreamSeq(0) };
            let refused = |refusal| Entry::Refused { batch, refusal };
            self.entry(self.ledger.refusal(&batch).map_or(committed, refused));
        }
    }

    fn entry(&mut self, entry: Entry) {
        let entry = self.ledger.amend(entry);
        self.ledger.apply(&entry);
        assert_eq!(Entry::decode(entry.encode(LogTime(7))), Some((entry, LogTime(7))));
        self.entries.push(entry);
        self.room = self.room.saturating_sub(1);
    }

    fn notice(&mut self, notice: Notice) {
        assert_eq!(Notice::decode(notice.encode(embarcadero::GlobalSeq(7))), Some(notice));
    }
}

/// A schedule as it is played: it needs to know the sessions and how far each has got.
#[derive(Default)]
struct Player {
    sessions: Vec<SessionId>,
    reached: HashMap<SessionId, u64>,
    positions: [u32; LIMITS.lanes as usize],
    now: Now,
}

impl Player {
    fn input(&mut self, step: Step, who: Index, lane: LaneId) -> Input {
        let recent = &self.sessions[self.sessions.len().saturating_sub(3)..];
        let session = if recent.is_empty() { SessionId(1 << 40) } else { *who.get(recent) };
        let next = self.reached.get(&session).map_or(1, |last| last + 1);
        let number = |offset| ClientSeq(next.saturating_add_signed(offset));
        let position = &mut self.positions[lane.index()];
        let mut origin = None;
        let request = match step {
            Step::Open { name, order, window, owned } => {
                origin = Origin::new(name, "user:test");
                let terms = Terms { order, window, window_bytes: 0, owner: owned.then_some(1) };
                let (bucket, replaces) =
                    (name.map_or(0, Origin::bucket_of) as u8, (window % 3 == 0).then_some(session));
                Request::Open { bucket, terms, replaces, crc: 0 }
            }
            Step::Join { name, broken } => {
                origin = Origin::new(name, "user:test");
                Request::Join { session, broken, crc: 0 }
            }
            Step::Send { offset, is_refused, stops } => {
                let (stream, flags) = (StreamId(is_refused.into()), u8::from(stops));
                let client_seq = number(offset);
                Request::Batch { session, client_seq, crc: 0, records: 0, stream, flags }
            }
            Step::CannotRetry { offset } => {
                Request::CannotRetry { session, client_seq: number(offset) }
            }
            Step::Close => Request::Close { session },
            Step::Skip => return Input::Skip(session),
            Step::Delete => return Input::Delete(session),
            Step::Vacate => return Input::Vacated(lane, 1),
            Step::Mark => {
                let mark = Mark { lane, position: *position, payload_end: 0, quarantined: false };
                return Input::Mark(mark);
            }
            Step::Wait(time) => {
                let tick = self.now.tick + time;
                self.now = Now { tick, time: LogTime(tick.0) };
                return Input::Tick;
            }
        };
        let slot = Slot { position: *position, payload_at: 0, len: 0, words: request.encode() };
        *position += 1;
        Input::Header(Header::decode(lane, slot).unwrap(), origin)
    }

    fn observe(&mut self, entry: &Entry) {
        let last = match *entry {
            Entry::Opened { session, .. } => return self.sessions.push(session),
            Entry::Committed { batch, .. } | Entry::Refused { batch, .. } => batch.client_seq(),
            Entry::Gap { last, .. } => last,
            _ => return,
        };
        let reached = self.reached.entry(entry.session()).or_default();
        *reached = last.0.max(*reached);
    }
}

fn by_session(entries: &[Entry]) -> BTreeMap<SessionId, Vec<Entry>> {
    let mut sessions = BTreeMap::<_, Vec<_>>::new();
    entries.iter().for_each(|&entry| sessions.entry(entry.session()).or_default().push(entry));
    sessions
}

#[test]
fn shard_and_ledger_agree_with_the_plain_model_on_random_schedules() {
    let rng_seed = RngSeed::Fixed(crate::support::seed());
    let config = Config { failure_persistence: None, rng_seed, ..Config::default() };
    let config = Config { cases: config.cases * 4, ..config };
    let result = TestRunner::new(config).run(&(steps(), 1..4usize), |(steps, room)| {
        let (mut shard, mut model) = (Shard::new(Sessions::new(LIMITS, 0, 1)), Model::new(LIMITS));
        let mut out = Output { ledger: Ledger::new(&LIMITS), entries: Vec::new(), room };
        let mut player = Player::default();
        for (step, who, lane) in steps {
            let input = player.input(step, who, LaneId(lane));
            out.room = room;
            while !shard.handle(&input, player.now, &mut out) {
                out.room = room;
            }
            let expected = model.handle(&input, player.now, shard.opened());
            prop_assert_eq!(by_session(&out.entries), by_session(&expected), "after {:?}", input);
            prop_assert!(out.entries.len() <= LIMITS.burst() || matches!(input, Input::Tick));
            out.entries.drain(..).for_each(|entry| player.observe(&entry));
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}
