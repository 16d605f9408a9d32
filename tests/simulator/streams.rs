//! An oracle for the streams' rules, and an operator who creates streams and changes their members.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use embarcadero::{Log, Stream};
use embarcadero_protocol::{
    AppendConditions, BatchHeader, BatchPayload, Entry, FirstAppendOfKey, Key, LogAge,
    OutgoingLaneHeader, Refusal, StreamAdminChange, StreamAdminChangeKind, StreamId, crc32c,
};
use embarcadero_shm::Region;
use fastrand::Rng;

const NAMES: [(&str, StreamAdminChangeKind); 3] = [
    ("open", StreamAdminChangeKind::CreatePublic),
    ("private", StreamAdminChangeKind::CreatePrivate),
    ("rare", StreamAdminChangeKind::CreatePublic),
];

/// One use of a key.
struct KeyUse {
    original: FirstAppendOfKey,
    age: LogAge,
    /// The batch's records, and the sequence number that it expected.
    contents: (Vec<Vec<u8>>, Option<u64>),
}

/// A grant or a revocation of access to a stream.
struct MembershipEvent {
    entry: u64,
    actor: String,
    is_grant: bool,
}

#[derive(Default)]
pub struct ExpectedStream {
    pub name: String,
    pub is_private: bool,
    created: u64,
    /// The entry of each of the stream's records.
    pub records: Vec<u64>,
    /// Every grant and revocation, in the order of the log.
    changes: Vec<MembershipEvent>,
    keys: HashMap<Key, Vec<KeyUse>>,
}

impl ExpectedStream {
    /// True if an actor's access has equalled `is_allowed` at any time from entry `from` on.
    pub fn has_been(&self, is_allowed: bool, actor: &str, from: u64) -> bool {
        let own = || self.changes.iter().filter(|change| change.actor == actor);
        let then = !self.is_private
            || own()
                .rfind(|change| change.entry <= from)
                .is_some_and(|change| change.is_grant);
        then == is_allowed
            || own().any(|change| change.entry > from && change.is_grant == is_allowed)
    }
}

/// Applies the streams' rules to the log independently of the sequencer.
pub struct StreamOracle {
    pub streams: Vec<ExpectedStream>,
    /// The actors that have committed a batch.
    pub actors: BTreeSet<String>,
    key_ttl: Duration,
}

impl StreamOracle {
    pub fn new(key_ttl: Duration) -> Self {
        Self {
            streams: vec![ExpectedStream {
                name: "default".into(),
                ..ExpectedStream::default()
            }],
            actors: BTreeSet::new(),
            key_ttl,
        }
    }

    /// Checks and records entry `seq`. The payload of a deduplicated batch is not available.
    pub fn observe(&mut self, entry: &Entry, seq: u64, age: LogAge, payload: &[u8]) {
        match *entry {
            Entry::Committed { batch, first } => self.check_batch(
                &batch,
                Ok(FirstAppendOfKey {
                    entry: embarcadero::GlobalSeq(seq),
                    first,
                }),
                age,
                payload,
            ),
            Entry::Refused {
                batch,
                refusal: Refusal::Repeat(original),
            } => {
                let mut uses = self.streams[batch.stream().index()]
                    .keys
                    .values()
                    .filter_map(|uses| uses.last());
                let is_live = uses.any(|it| it.original == original && self.is_live(it, age));
                assert!(
                    is_live,
                    "a batch repeats {original:?}, which has no live key"
                );
            }
            Entry::Refused {
                refusal: Refusal::AfterRefusal,
                ..
            } => {}
            Entry::Refused { batch, refusal } => {
                self.check_batch(&batch, Err(refusal), age, payload)
            }
            Entry::StreamChanged(StreamAdminChange { kind, stream, .. }) => {
                let text = String::from_utf8(payload.into()).unwrap();
                if kind.creates() {
                    assert!(
                        stream.index() == self.streams.len()
                            && self.streams.iter().all(|it| it.name != text),
                        "{text} is not new"
                    );
                    self.streams.push(ExpectedStream {
                        name: text,
                        is_private: kind == StreamAdminChangeKind::CreatePrivate,
                        created: seq,
                        ..ExpectedStream::default()
                    });
                } else {
                    self.streams[stream.index()].changes.push(MembershipEvent {
                        entry: seq,
                        actor: text,
                        is_grant: kind == StreamAdminChangeKind::Grant,
                    });
                }
            }
            _ => {}
        }
    }

    fn is_live(&self, used: &KeyUse, now: LogAge) -> bool {
        Duration::from_nanos(now.0 - used.age.0) < self.key_ttl
    }

    fn check_batch(
        &mut self,
        batch: &BatchHeader,
        result: Result<FirstAppendOfKey, Refusal>,
        age: LogAge,
        payload: &[u8],
    ) {
        let BatchPayload { actor, records, .. } =
            BatchPayload::parse(batch.flags(), payload).unwrap();
        let AppendConditions { expect, key, .. } =
            AppendConditions::parse(batch.flags(), payload).unwrap();
        let stream = &self.streams[batch.stream().index()];
        let contents = (records.map(Vec::from).collect(), expect.map(|it| it.0));
        let last = stream.records.len() as u64;
        let earlier = key.and_then(|(key, _)| stream.keys.get(&key)?.last());
        let due = match earlier.filter(|it| self.is_live(it, age)) {
            _ if !stream.has_been(true, actor, u64::MAX) => Some(Refusal::NotAMember),
            Some(earlier) if earlier.contents == contents => {
                Some(Refusal::Repeat(earlier.original))
            }
            Some(_) => Some(Refusal::KeyReused),
            None if expect.is_some_and(|it| it.0 != last) => {
                Some(Refusal::Mismatch(embarcadero::StreamSeq(last)))
            }
            // Whether a full disk has kept keys in memory is not known here.
            None => result
                .err()
                .filter(|it| *it == Refusal::KeysFull && key.is_some()),
        };
        assert_eq!(
            result.err(),
            due,
            "the streams' rules say otherwise of {batch:?}"
        );
        let (Ok(original), stream) = (result, &mut self.streams[batch.stream().index()]) else {
            return;
        };
        assert_eq!(
            original.first.0,
            last + 1,
            "G1: a stream's records are numbered without holes"
        );
        stream
            .records
            .extend((0..batch.records()).map(|_| original.entry.0));
        if let Some((key, _)) = key {
            stream.keys.entry(key).or_default().push(KeyUse {
                original,
                age,
                contents,
            });
        }
        if !self.actors.contains(actor) {
            self.actors.insert(actor.into());
        }
    }

    /// Forgets the entries after `base`, which were lost with a region.
    pub fn cut(&mut self, base: u64) {
        self.streams.retain(|stream| stream.created <= base);
        for ExpectedStream {
            records,
            changes,
            keys,
            ..
        } in &mut self.streams
        {
            records.truncate(records.partition_point(|&entry| entry <= base));
            changes.retain(|change| change.entry <= base);
            for uses in keys.values_mut() {
                uses.retain(|it| it.original.entry.0 <= base);
            }
        }
    }
}

/// Creates streams and changes members by writing to the server's lane, as the admin thread would.
#[derive(Default)]
pub struct SimulatedOperator {
    /// The streams that clients can know of, by id. Empty until the first stream is created.
    pub handles: Vec<Stream>,
}

impl SimulatedOperator {
    /// Makes one random change. `log` and `region` are the active server's.
    pub fn step(&mut self, log: &Log, region: &Region, oracle: &StreamOracle, random: &mut Rng) {
        let durable = region.active_slot().durable();
        let known = oracle
            .streams
            .iter()
            .filter(|it| it.created <= durable)
            .count();
        if known > self.handles.len().max(1) {
            self.handles = log.streams().unwrap();
            assert!(
                self.handles
                    .iter()
                    .map(|it| &it.name)
                    .eq(oracle.streams[..known].iter().map(|it| &it.name))
            );
        }
        let private = self
            .handles
            .iter()
            .position(|it| it.private)
            .zip(random.choice(&oracle.actors));
        let (kind, stream, text) = match (private, random.choice(NAMES).unwrap()) {
            (Some((stream, actor)), _) if random.bool() => {
                let kind = if random.u8(..4) == 0 {
                    StreamAdminChangeKind::Revoke
                } else {
                    StreamAdminChangeKind::Grant
                };
                (kind, StreamId(stream as u32), actor.as_str())
            }
            (_, (name, kind)) => (kind, StreamId::DEFAULT, name),
        };
        submit_stream_change(region, kind, stream, text);
    }
}

/// Writes a change to the active server's own lane, unless the lane is full. `text` is the name of
/// a new stream, or the actor of a grant or revocation.
pub fn submit_stream_change(
    region: &Region,
    kind: StreamAdminChangeKind,
    stream: StreamId,
    text: &str,
) {
    submit_to_server_lane(region, text.as_bytes(), |crc| {
        OutgoingLaneHeader::ChangeStream { kind, stream, crc }
    });
}

/// Writes a request to the active server's own lane, unless the lane is full. `header` is given the
/// payload's checksum.
pub fn submit_to_server_lane(
    region: &Region,
    payload: &[u8],
    header: impl FnOnce(u32) -> OutgoingLaneHeader,
) {
    let mut lane = region.claim_server_lane().unwrap().unwrap();
    lane.poll(region.active_slot().durable(), |_, _| {});
    if lane.reserve(payload.len()) {
        lane.payload().copy_from_slice(payload);
        lane.push(header(crc32c(payload)).encode());
        lane.publish();
    }
}
