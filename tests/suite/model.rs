//! Runs random schedules through a shard and the `StreamRuleEnforcer`, and compares the results
//! with the plain model. The limits are so small that every one of them is reached.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use embarcadero::{ClientSeq, GlobalSeq, Order, SessionId, StreamSeq};
use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, Entry, IncomingLaneHeader, LaneId, LogAge,
    LogTimestamp, MonotonicTime, OutgoingLaneHeader, RawHeader, Refusal, SessionNotice,
    SessionOpenParameters, ShardTime, StreamAdminChangeKind, StreamId, crc32c,
};
use embarcadero_sequencer::{
    EntrySeqAndAge, LaneDrainProgress, PayloadReader, SequencerLimits, SessionTable, Shard,
    ShardInput, ShardModel, ShardOutput, StreamRuleEnforcer, StreamRulesModel,
};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

const LIMITS: SequencerLimits = SequencerLimits {
    max_erased_ranges: 3,
    first_retry: MonotonicTime::EPOCH,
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
    max_streams: 2,
    max_members: 2,
    max_keys: 5,
    key_ttl: Duration::from_millis(30),
    lanes: 2,
    lane_slots: 32,
    lane_bytes: 1 << 20,
};

const ACTORS: [&str; 3] = ["user:a", "user:b", TENANT];
const TENANT: &str = "user:c";

/// The stream that a generated batch appends to, and the conditions of the append.
#[derive(Clone, Debug)]
struct GeneratedAppend {
    stream: u32,
    actor: &'static str,
    record: u8,
    key: Option<u8>,
    expect: Option<u64>,
}

#[derive(Clone, Debug)]
enum ScheduleStep {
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
    /// Sends the batch whose number is `offset` away from the number that its session expects.
    Send {
        offset: i64,
        append: GeneratedAppend,
        stops: bool,
    },
    Change {
        kind: StreamAdminChangeKind,
        stream: u32,
        text: &'static str,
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

fn steps() -> impl Strategy<Value = Vec<(ScheduleStep, Index, u16)>> {
    let orders = [
        Order::AtMostOnce,
        Order::Unordered,
        Order::Gapped,
        Order::Gapped,
        Order::Strict,
        Order::Strict,
    ];
    let rarely = || prop::bool::weighted(0.04);
    let open = (
        select(&[None, Some("a"), Some("b")]),
        select(orders.to_vec()),
        1..10u16,
        rarely(),
    );
    let stream = || prop_oneof![6 => Just(0), 1 => 0..4u32];
    let key = prop::option::weighted(0.3, 0..8u8);
    let expect = prop::option::weighted(0.05, 0..4u64);
    let append = (
        stream(),
        select(&ACTORS),
        prop::bool::weighted(0.1),
        key,
        expect,
    )
        .prop_map(|(stream, actor, is_odd, key, expect)| GeneratedAppend {
            stream,
            actor,
            record: is_odd.into(),
            key,
            expect,
        });
    let kinds = [
        StreamAdminChangeKind::CreatePublic,
        StreamAdminChangeKind::CreatePrivate,
        StreamAdminChangeKind::Grant,
        StreamAdminChangeKind::Grant,
        StreamAdminChangeKind::GrantReadOnly,
        StreamAdminChangeKind::Revoke,
    ];
    // The streams are named after the actors, so each of these prefixes covers some or none of
    // them.
    let confinements = [
        "\x06user:cuser:a",
        "\x06user:cuser:",
        "\x06user:cx",
        "\x06user:c",
    ];
    let step = prop_oneof![
        8 => (select(kinds.to_vec()), 0..4u32, select([&ACTORS[..], &[""]].concat()))
            .prop_map(|(kind, stream, text)| ScheduleStep::Change { kind, stream, text }),
        1 => select(confinements.to_vec()).prop_map(|text| ScheduleStep::Change { kind: StreamAdminChangeKind::Confine, stream: 0, text }),
        6 => open.prop_map(|(name, order, window, owned)| ScheduleStep::Open { name, order, window, owned }),
        80 => (prop_oneof![Just(0), -3..9i64, 1..4i64], append, prop::bool::weighted(0.2))
            .prop_map(|(offset, append, stops)| ScheduleStep::Send { offset, append, stops }),
        2 => (select(&[None, Some("a"), Some("b")]), any::<bool>()).prop_map(|(name, broken)| ScheduleStep::Join { name, broken }),
        3 => (-1..3i64).prop_map(|offset| ScheduleStep::CannotRetry { offset }),
        3 => select(&[ScheduleStep::Close, ScheduleStep::Skip, ScheduleStep::Skip, ScheduleStep::Delete, ScheduleStep::Vacate]),
        8 => Just(ScheduleStep::Mark),
        16 => select(&[1, 1, 1, 2, 3, 20]).prop_map(|epochs| ScheduleStep::Wait(MonotonicTime::EPOCH * epochs)),
        1 => (1..70u64).prop_map(|seconds| ScheduleStep::Wait(Duration::from_secs(seconds))),
    ];
    prop::collection::vec((step, any::<Index>(), 0..LIMITS.lanes), 1..400)
}

/// All payloads, concatenated.
#[derive(Default)]
struct PayloadArena(Vec<u8>);

impl PayloadReader for PayloadArena {
    fn read(&self, _: LaneId, at: u64, into: &mut [u8]) {
        into.copy_from_slice(&self.0[at as usize..][..into.len()]);
    }
}

/// Handles a shard's output as the GOI writer does. It accepts only `room` entries in each call.
struct RecordedShardOutput {
    rules: StreamRuleEnforcer,
    model: StreamRulesModel,
    payloads: PayloadArena,
    stamp: EntrySeqAndAge,
    /// `entries` holds the entries as the shard emits them, and `log` holds them after the stream
    /// rules have been applied.
    entries: Vec<Entry>,
    log: Vec<Entry>,
    room: usize,
}

impl RecordedShardOutput {
    fn append(&mut self, given: Entry, entered: Entry) {
        // The model does not count a tenant's keys.
        self.model.logged_refusal = match (given, entered) {
            (
                Entry::Committed { batch, .. },
                Entry::Refused {
                    refusal: Refusal::KeysFull,
                    ..
                },
            ) if batch.has_any_flag(BatchHeader::FROM_TENANT) => Some(Refusal::KeysFull),
            _ => None,
        };
        assert_eq!(
            entered,
            self.model.decide_entry(given, self.stamp, &self.payloads)
        );
        assert_eq!(
            Entry::decode(entered.encode(LogTimestamp(7))),
            Some((entered, LogTimestamp(7)))
        );
        self.entries.push(given);
        self.log.push(entered);
        self.stamp.seq.0 += 1;
        self.room = self.room.saturating_sub(1);
    }
}

impl ShardOutput for RecordedShardOutput {
    fn room(&self) -> usize {
        self.room
    }

    fn batches(&mut self, batches: &[BatchHeader]) {
        let mut judged = Vec::new();
        self.rules
            .decide_batches(batches, None, self.stamp, &self.payloads, |entry| {
                judged.push(entry)
            })
            .unwrap();
        for (&batch, entered) in batches.iter().zip(judged) {
            self.append(
                Entry::Committed {
                    batch,
                    first: StreamSeq(0),
                },
                entered,
            );
        }
    }

    fn entry(&mut self, entry: Entry) {
        let entered = self.rules.decide_entry(entry, self.stamp, &self.payloads);
        self.append(entry, entered);
    }

    fn notice(&mut self, notice: SessionNotice) {
        assert_eq!(
            SessionNotice::decode(notice.encode(GlobalSeq(7))),
            Some(notice)
        );
    }
}

/// The state of a running schedule: its sessions, and how far each session has got.
#[derive(Default)]
struct ScheduleRunner {
    sessions: Vec<SessionId>,
    reached: HashMap<SessionId, u64>,
    positions: [u32; LIMITS.lanes as usize],
    now: ShardTime,
}

impl ScheduleRunner {
    fn input(
        &mut self,
        step: ScheduleStep,
        who: Index,
        lane: LaneId,
        PayloadArena(bytes): &mut PayloadArena,
    ) -> ShardInput {
        let recent = &self.sessions[self.sessions.len().saturating_sub(3)..];
        let session = if recent.is_empty() {
            SessionId(1 << 40)
        } else {
            *who.get(recent)
        };
        let next = self.reached.get(&session).map_or(1, |last| last + 1);
        let number = |offset| ClientSeq(next.saturating_add_signed(offset));
        let position = &mut self.positions[lane.index()];
        let mut origin = None;
        let payload_at = bytes.len();
        let request = match step {
            ScheduleStep::Open {
                name,
                order,
                window,
                owned,
            } => {
                origin = ClientIdentity::new(name, "user:test");
                let terms = SessionOpenParameters {
                    order,
                    window,
                    window_bytes: 0,
                    owner: owned.then_some(1),
                    is_tenant: false,
                };
                let bucket = name.map_or(0, ClientIdentity::bucket_of) as u8;
                let replaces = (window % 3 == 0).then_some(session);
                OutgoingLaneHeader::Open {
                    bucket,
                    terms,
                    replaces,
                    crc: 0,
                }
            }
            ScheduleStep::Join { name, broken } => {
                origin = ClientIdentity::new(name, "user:test");
                OutgoingLaneHeader::Join {
                    session,
                    broken,
                    crc: 0,
                }
            }
            ScheduleStep::Send {
                offset,
                append:
                    GeneratedAppend {
                        stream,
                        actor,
                        record,
                        key,
                        expect,
                    },
                stops,
            } => {
                let flags = u8::from(stops)
                    + u8::from(key.is_some()) * BatchHeader::KEY
                    + u8::from(expect.is_some()) * BatchHeader::EXPECT
                    + u8::from(actor == TENANT) * BatchHeader::FROM_TENANT;
                bytes.extend(ClientIdentity::new(None, actor).unwrap().as_bytes());
                let framed = bytes.len();
                bytes.extend(
                    [1, record]
                        .into_iter()
                        .chain(expect.into_iter().flat_map(u64::to_le_bytes)),
                );
                bytes.extend(key.into_iter().flat_map(|key| [key; 24]));
                AppendConditions::write_fingerprint(flags, &mut bytes[framed..]);
                OutgoingLaneHeader::Batch {
                    session,
                    client_seq: number(offset),
                    crc: 0,
                    records: 1,
                    stream: StreamId(stream),
                    flags,
                }
            }
            ScheduleStep::Change { kind, stream, text } => {
                bytes.extend(text.as_bytes());
                OutgoingLaneHeader::ChangeStream {
                    kind,
                    stream: StreamId(stream),
                    crc: crc32c(text.as_bytes()),
                }
            }
            ScheduleStep::CannotRetry { offset } => OutgoingLaneHeader::CannotRetry {
                session,
                client_seq: number(offset),
            },
            ScheduleStep::Close => OutgoingLaneHeader::Close { session },
            ScheduleStep::Skip => return ShardInput::SkipGap(session),
            ScheduleStep::Delete => return ShardInput::DeleteClient(session),
            ScheduleStep::Vacate => return ShardInput::OwnerDied(lane, 1),
            ScheduleStep::Mark => {
                let mark = LaneDrainProgress {
                    lane,
                    position: *position,
                    payload_end: payload_at as u64,
                    quarantined: false,
                };
                return ShardInput::LaneProgress(mark);
            }
            ScheduleStep::Wait(time) => {
                let tick = self.now.hold_time + time;
                self.now = ShardTime {
                    hold_time: tick,
                    age: LogAge(tick.0),
                };
                return ShardInput::Tick;
            }
        };
        let (payload_at, len) = (payload_at as u64, (bytes.len() - payload_at) as u32);
        let slot = RawHeader {
            position: *position,
            payload_at,
            len,
            words: request.encode(),
        };
        *position += 1;
        ShardInput::Header(IncomingLaneHeader::decode(lane, slot).unwrap(), origin)
    }

    fn observe(&mut self, entry: &Entry) {
        let last = match *entry {
            Entry::Opened { session, .. } => return self.sessions.push(session),
            Entry::Committed { batch, .. } => batch.client_seq(),
            Entry::Gap { last, .. } => last,
            _ => return,
        };
        let reached = self.reached.entry(entry.session()).or_default();
        *reached = last.0.max(*reached);
    }
}

fn by_session(entries: &[Entry]) -> BTreeMap<SessionId, Vec<Entry>> {
    let mut sessions = BTreeMap::<_, Vec<_>>::new();
    for &entry in entries.iter() {
        sessions.entry(entry.session()).or_default().push(entry);
    }
    sessions
}

#[test]
fn shard_and_ledger_agree_with_the_plain_model_on_random_schedules() {
    let rng_seed = RngSeed::Fixed(crate::support::seed());
    let config = Config {
        failure_persistence: None,
        rng_seed,
        ..Config::default()
    };
    let config = Config {
        cases: config.cases * 4,
        ..config
    };
    let refusals = Mutex::new(BTreeSet::new());
    let result = TestRunner::new(config).run(&(steps(), 1..4usize), |(steps, room)| {
        let mut shard = Shard::new(SessionTable::new(LIMITS, 0, 1));
        let mut model = ShardModel::new(LIMITS);
        let rules = StreamRuleEnforcer::new(&LIMITS);
        let stamp = EntrySeqAndAge {
            seq: GlobalSeq(1),
            age: LogAge(0),
        };
        let (payloads, entries, log) = Default::default();
        let mut out = RecordedShardOutput {
            model: StreamRulesModel::new(LIMITS, &rules),
            rules,
            payloads,
            stamp,
            entries,
            log,
            room,
        };
        let mut player = ScheduleRunner::default();
        for (step, who, lane) in steps {
            let input = player.input(step, who, LaneId(lane), &mut out.payloads);
            out.room = room;
            out.stamp.age = player.now.age;
            while !shard.handle(&input, player.now, &mut out) {
                out.room = room;
            }
            let expected = model.handle(&input, player.now, shard.last_opened());
            prop_assert_eq!(
                by_session(&out.entries),
                by_session(&expected),
                "after {:?}",
                input
            );
            prop_assert!(
                out.entries.len() <= LIMITS.max_outputs_per_input()
                    || matches!(input, ShardInput::Tick)
            );
            for entry in out.entries.drain(..) {
                player.observe(&entry);
            }
        }
        for entry in out.log {
            if let Entry::Refused { refusal, .. } = entry {
                refusals
                    .lock()
                    .unwrap()
                    .insert(format!("{refusal:?}").split('(').next().unwrap().to_owned());
            }
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    let every = [
        "AfterRefusal",
        "KeyReused",
        "KeysFull",
        "Mismatch",
        "NotAMember",
        "Repeat",
        "UnknownStream",
    ];
    assert!(refusals.lock().unwrap().iter().eq(every), "{refusals:?}");
}
