//! The streams' guarantees, as checks on a sequence of entries. The checks deliberately share no
//! code with the sequencer.

use std::collections::{HashMap, HashSet, VecDeque};

use embarcadero_protocol::sparse::StoredRecords;
use embarcadero_protocol::tenant::Confinement;
use embarcadero_protocol::{
    ActorName, AppendConditions, BatchContentHash, BatchHeader, BatchPayload, Entry,
    FirstAppendOfKey, GlobalSeq, Refusal, StreamAdminChange, StreamAdminChangeKind, StreamId,
    StreamSeq,
};
use embarcadero_sequencer::streams::StreamTable;

use super::ordering_checker::require;

/// The number of keyed batches that are remembered, to check their repeats against.
const MAX_KEYED_BATCHES: usize = 1 << 22;

/// What the checker has seen of one stream. After retention or a repair, unknown facts are `None`.
#[derive(Default)]
struct StreamCheckerState {
    /// Empty if it is not known.
    name: Vec<u8>,
    last: Option<u64>,
    /// The stream has certainly reached this record.
    at_least: u64,
    is_private: Option<bool>,
    /// For each actor that the log mentions, whether the actor is a member that may write.
    members: HashMap<String, bool>,
    /// Whether `members` covers the stream's whole history.
    has_every_member: bool,
}

/// Checks record numbers, membership, expectations and keys, one entry after another.
pub struct StreamChecker {
    streams: HashMap<StreamId, StreamCheckerState>,
    names: HashSet<Vec<u8>>,
    /// The first slot that has had no stream, unless one may have been created unseen.
    next: Option<StreamId>,
    /// For each slot, the last of its streams that has been deleted.
    deleted: HashMap<usize, StreamId>,
    /// False if a stream may have been deleted unseen.
    has_every_deletion: bool,
    /// Each tenant's prefix, by its actor. `None` if an actor may have become a tenant unseen.
    tenants: Option<HashMap<String, String>>,
    /// True if the last entry was a part of an atomic batch, and not its last.
    is_within_batch: bool,
    keyed: VecDeque<(FirstAppendOfKey, StreamId)>,
    /// Every keyed batch after this entry is in `keyed`.
    keyed_after: GlobalSeq,
}

impl Default for StreamChecker {
    fn default() -> Self {
        let default = StreamCheckerState {
            last: Some(0),
            is_private: Some(false),
            ..StreamCheckerState::default()
        };
        let streams = [(StreamId::DEFAULT, default)].into();
        let names = [StreamId::DEFAULT_NAME.into()].into();
        Self {
            streams,
            names,
            next: Some(StreamId(1)),
            deleted: HashMap::new(),
            has_every_deletion: true,
            tenants: Some(HashMap::new()),
            is_within_batch: false,
            keyed: VecDeque::new(),
            keyed_after: GlobalSeq(0),
        }
    }
}

impl StreamChecker {
    /// Notes that the entries up to `through` will not be checked.
    pub fn skip(&mut self, through: u64) {
        self.next = None;
        self.has_every_deletion = false;
        self.tenants = None;
        self.names.clear();
        self.keyed_after = GlobalSeq(through);
        for stream in self.streams.values_mut() {
            *stream = StreamCheckerState {
                at_least: stream.at_least,
                is_private: stream.is_private,
                ..StreamCheckerState::default()
            };
        }
    }

    /// Checks the entry `seq`. The payload is empty if it is damaged or void.
    pub fn check(&mut self, entry: &Entry, seq: u64, payload: &[u8]) -> Result<(), String> {
        match *entry {
            Entry::Committed { batch, first } => self.check_commit(
                &batch,
                FirstAppendOfKey {
                    entry: GlobalSeq(seq),
                    first,
                },
                payload,
            ),
            Entry::Refused {
                batch,
                refusal: Refusal::Repeat(original),
            } => self.check_repeat(batch.stream(), original),
            Entry::Refused {
                batch,
                refusal: Refusal::Mismatch(StreamSeq(said)),
            } => {
                let last = self.stream(batch.stream())?.last.unwrap_or(said);
                require(said == last, || {
                    format!("its stream is said to end with record {said}, and ends with {last}")
                })
            }
            Entry::StreamChanged(change) => self.check_change(change, payload),
            Entry::Acknowledged { .. } => {
                self.is_within_batch = true;
                Ok(())
            }
            Entry::Hole { .. } => {
                self.skip(seq);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Checks an entry of a cleaned segment. [`skip`](Self::skip) must come before and after these.
    pub fn check_cleaned(&mut self, entry: &Entry, payload: &[u8]) -> Result<(), String> {
        let (stream, first, records) = match *entry {
            Entry::Committed { batch, first } => {
                require(
                    payload.is_empty() || StoredRecords::parse(&batch, payload).is_some(),
                    || "it does not have the records that it counts".into(),
                )?;
                (batch.stream(), first, batch.records())
            }
            Entry::Expired {
                stream,
                first,
                records,
            } => (stream, first, records),
            _ => return Ok(()),
        };
        let last = first.last_of(records).0;
        let reached = std::mem::replace(&mut self.stream(stream)?.at_least, last);
        require(first.0 > reached, || {
            format!("its records begin with {first}, and its stream has reached {reached}")
        })
    }

    /// Checks a snapshot's counts against the entries before it.
    pub fn compare(&self, saved: &StreamTable) -> Result<(), String> {
        require(
            self.next
                .is_none_or(|next| next.index() == saved.slot_count()),
            || "it has other streams than the log".into(),
        )?;
        for (&id, stream) in &self.streams {
            let counted = saved.count(id).map(|count| count.last().0);
            let may_be_deleted =
                counted.is_none() && stream.last.is_none() && id.index() < saved.slot_count();
            let agrees = may_be_deleted
                || (counted >= Some(stream.at_least)
                    && stream.last.is_none_or(|last| counted == Some(last)));
            require(agrees, || {
                format!(
                    "its count of stream {} is {counted:?}, and the log has reached {}",
                    id.0, stream.at_least
                )
            })?;
        }
        Ok(())
    }

    /// Checks that a deduplicated batch names a keyed batch of its stream.
    fn check_repeat(&self, stream: StreamId, original: FirstAppendOfKey) -> Result<(), String> {
        let found = self
            .keyed
            .binary_search_by_key(&original.entry, |(append, _)| append.entry);
        let may_exist = match found {
            Ok(index) => self.keyed[index] == (original, stream),
            Err(_) => original.entry <= self.keyed_after,
        };
        require(may_exist, || {
            format!(
                "no keyed batch of its stream begins with record {} in entry {}",
                original.first, original.entry
            )
        })
    }

    fn stream(&mut self, id: StreamId) -> Result<&mut StreamCheckerState, String> {
        let may_exist = self.streams.contains_key(&id)
            || (!self.has_every_deletion
                && self.next.is_none_or(|next| id.index() < next.index())
                && self
                    .deleted
                    .get(&id.index())
                    .is_none_or(|&deleted| deleted < id));
        require(may_exist, || format!("there is no stream {}", id.0))?;
        Ok(self.streams.entry(id).or_default())
    }

    fn check_commit(
        &mut self,
        batch: &BatchHeader,
        append: FirstAppendOfKey,
        payload: &[u8],
    ) -> Result<(), String> {
        let is_continued = batch.has_any_flag(BatchHeader::ATOMIC);
        // The fingerprint in the last part of an atomic batch is that of all the parts.
        let is_later_part = std::mem::replace(&mut self.is_within_batch, is_continued);
        if batch.has_any_flag(BatchHeader::KEY) {
            self.keyed.push_back((append, batch.stream()));
        }
        if self.keyed.len() > MAX_KEYED_BATCHES
            && let Some((forgotten, _)) = self.keyed.pop_front()
        {
            self.keyed_after = self.keyed_after.max(forgotten.entry);
        }
        let stream = self.stream(batch.stream())?;
        let first = append.first.0;
        let last = (first + u64::from(batch.records())).saturating_sub(1);
        let before = stream.last.replace(last);
        let reached = std::mem::replace(&mut stream.at_least, last);
        require(
            first > reached && before.is_none_or(|before| before + 1 == first),
            || {
                format!(
                    "its records begin with {first}, and {} is next",
                    reached + 1
                )
            },
        )?;
        let Some((contents, AppendConditions { expect, key, .. })) =
            BatchPayload::parse(batch.flags(), payload)
                .zip(AppendConditions::parse(batch.flags(), payload))
        else {
            return Ok(());
        };
        let stream = &self.streams[&batch.stream()];
        let is_member = stream
            .members
            .get(contents.actor)
            .copied()
            .unwrap_or(!stream.has_every_member);
        let needs_grant = match self.tenants.as_ref().map(|it| it.get(contents.actor)) {
            // Only a token's actor can be a tenant.
            None if contents.actor.starts_with("client:") => false,
            Some(Some(prefix)) => {
                !stream.name.is_empty()
                    && !stream.name.starts_with(prefix.as_bytes())
                    && stream.is_private == Some(true)
            }
            _ => stream.is_private == Some(true),
        };
        require(
            is_member || !needs_grant || contents.actor == ActorName::GROUPS,
            || format!("{:?} is not a member of its stream", contents.actor),
        )?;
        require(
            expect.is_none_or(|last| last.0.checked_add(1) == Some(first)),
            || format!("it expected another record than {}", first - 1),
        )?;
        require(
            is_later_part
                || key.is_none_or(|(_, fingerprint)| {
                    fingerprint == BatchContentHash::of(batch.flags(), contents.records.0, expect)
                }),
            || "its fingerprint is not that of its records".into(),
        )
    }

    fn check_creation(
        &mut self,
        id: StreamId,
        is_private: bool,
        name: &[u8],
    ) -> Result<(), String> {
        let is_next = match id.previous_generation() {
            None => self
                .next
                .replace(StreamId(id.0 + 1))
                .is_none_or(|next| next == id),
            Some(previous) => {
                !self.has_every_deletion || self.deleted.get(&id.index()) == Some(&previous)
            }
        };
        let stream = StreamCheckerState {
            name: name.into(),
            last: Some(0),
            is_private: Some(is_private),
            has_every_member: true,
            ..StreamCheckerState::default()
        };
        require(self.streams.insert(id, stream).is_none() && is_next, || {
            format!("stream {} is not the next", id.0)
        })?;
        require(name.is_empty() || self.names.insert(name.into()), || {
            "it gives a name out again".into()
        })
    }

    /// A former tenant's grants on public streams outlast its confinement. So the checker then
    /// stops relying on its list of tenants.
    fn note_confinement(&mut self, payload: &[u8]) {
        match (Confinement::decode(payload), &mut self.tenants) {
            (
                Some(Confinement {
                    actor,
                    prefix: Some(prefix),
                }),
                Some(tenants),
            ) => {
                tenants.insert(actor.into(), prefix.into());
            }
            _ => self.tenants = None,
        }
    }

    fn check_change(&mut self, change: StreamAdminChange, text: &[u8]) -> Result<(), String> {
        let StreamAdminChange {
            kind, stream: id, ..
        } = change;
        if kind.creates() {
            return self.check_creation(id, kind == StreamAdminChangeKind::CreatePrivate, text);
        }
        if kind == StreamAdminChangeKind::Confine {
            self.note_confinement(text);
            return Ok(());
        }
        let has_had_tenant = self.tenants.as_ref().is_none_or(|it| !it.is_empty());
        let stream = self.stream(id)?;
        if kind == StreamAdminChangeKind::Delete {
            let name = std::mem::take(&mut stream.name);
            self.names.remove(&name);
            self.streams.remove(&id);
            self.deleted.insert(id.index(), id);
            return Ok(());
        }
        if !kind.changes_members() {
            return require(stream.last.is_none_or(|last| change.last.0 <= last), || {
                format!(
                    "it removes record {}, which its stream has not reached",
                    change.last
                )
            });
        }
        match str::from_utf8(text).unwrap_or_default() {
            // The entry is void, so any actor's membership may have changed.
            "" => {
                stream.members.clear();
                stream.has_every_member = false;
            }
            actor => {
                let is_member = kind == StreamAdminChangeKind::Grant;
                stream.members.insert(actor.into(), is_member);
            }
        }
        require(stream.is_private != Some(false) || has_had_tenant, || {
            format!("stream {} is not private", id.0)
        })
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::RawHeader;
    use embarcadero_protocol::{
        ClientIdentity, ClientSeq, LaneHeaderPosition, LaneId, OutgoingLaneHeader, PayloadRef,
        SessionId,
    };

    use super::*;

    /// A batch of one record from `user:a`. With `Batch::EXPECT`, it expects the record `expect`.
    fn batch(stream: u32, flags: u8, expect: u64) -> (BatchHeader, Vec<u8>) {
        let mut payload = [
            ClientIdentity::new(None, "user:a").unwrap().as_bytes(),
            b"\x01x",
        ]
        .concat();
        let framed = payload.len() - 2;
        payload.extend(
            expect
                .to_le_bytes()
                .into_iter()
                .filter(|_| flags & BatchHeader::EXPECT != 0),
        );
        payload.resize(
            payload.len() + AppendConditions::encoded_len(flags & BatchHeader::KEY),
            7,
        );
        AppendConditions::write_fingerprint(flags, &mut payload[framed..]);
        let session = SessionId(0);
        let client_seq = ClientSeq(1);
        let stream = StreamId(stream);
        let words = OutgoingLaneHeader::Batch {
            session,
            client_seq,
            crc: 0,
            records: 1,
            stream,
            flags,
        }
        .encode();
        (
            BatchHeader::decode(
                LaneId(0),
                RawHeader {
                    position: 0,
                    payload_at: 0,
                    len: 1,
                    words,
                },
            )
            .unwrap(),
            payload,
        )
    }

    /// The first broken rule in entries that are each given as a verb, a stream and a number.
    fn first_broken_rule(story: &str) -> Option<String> {
        let mut checker = StreamChecker::default();
        story.split(", ").zip(1..).find_map(|(step, seq)| {
            let [verb, stream, number] = step.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{step}")
            };
            let id = stream.parse().unwrap();
            let first = StreamSeq(number.parse().unwrap_or(0));
            let source = LaneHeaderPosition {
                lane: LaneId(0),
                position: 0,
            };
            let change = |kind| {
                (
                    Entry::StreamChanged(StreamAdminChange {
                        last: first,
                        ..StreamAdminChange::requested(
                            source,
                            kind,
                            StreamId(id),
                            PayloadRef::default(),
                        )
                    }),
                    number.into(),
                )
            };
            let commit = |(batch, payload)| (Entry::Committed { batch, first }, payload);
            let refuse = |refusal| (Entry::refused(batch(id, 0, 0).0, refusal), Vec::new());
            let (entry, payload) = match verb {
                "public" => change(StreamAdminChangeKind::CreatePublic),
                "private" => change(StreamAdminChangeKind::CreatePrivate),
                "grant" => change(StreamAdminChangeKind::Grant),
                "revoke" => change(StreamAdminChangeKind::Revoke),
                "delete" => change(StreamAdminChangeKind::Delete),
                "erase" => change(StreamAdminChangeKind::Erase),
                "append" => commit(batch(id, 0, 0)),
                "keyed" => commit(batch(id, BatchHeader::KEY, 0)),
                "expecting-0" => commit(batch(id, BatchHeader::EXPECT, 0)),
                "repeat-1" => refuse(Refusal::Repeat(FirstAppendOfKey {
                    entry: GlobalSeq(1),
                    first,
                })),
                "mismatch" => refuse(Refusal::Mismatch(first)),
                _ => (
                    Entry::Hole {
                        entries: 1,
                        records: first.0,
                    },
                    Vec::new(),
                ),
            };
            checker.check(&entry, seq, &payload).err()
        })
    }

    #[test]
    fn each_broken_rule_is_named() {
        for (story, expected) in [
            (
                "public 1 a, append 1 1, append 0 1, append 1 2, mismatch 1 2",
                None,
            ),
            ("append 1 1", Some("no stream 1")),
            ("append 0 0", Some("1 is next")),
            ("append 0 1, append 0 1", Some("2 is next")),
            ("append 0 1, append 0 3", Some("2 is next")),
            ("append 0 1, hole 0 5, append 0 4", None),
            ("append 0 1, hole 0 5, append 0 1", Some("2 is next")),
            (
                "public 1 a, delete 1 a, public 33554433 a, append 33554433 1",
                None,
            ),
            ("public 1 a, delete 1 a, append 1 1", Some("no stream 1")),
            ("public 1 a, public 33554433 b", Some("not the next")),
            ("append 0 1, erase 0 1", None),
            ("append 0 1, erase 0 2", Some("has not reached")),
            ("public 2 a", Some("not the next")),
            ("public 1 a, public 2 a", Some("a name out again")),
            ("private 1 a, grant 1 user:a, append 1 1", None),
            (
                "private 1 a, grant 1 user:b, append 1 1",
                Some("not a member"),
            ),
            (
                "private 1 a, grant 1 user:a, revoke 1 user:a, append 1 1",
                Some("not a member"),
            ),
            ("grant 0 user:a", Some("not private")),
            ("expecting-0 0 1, expecting-0 0 2", Some("expected another")),
            ("append 0 1, mismatch 0 2", Some("ends with 1")),
            ("keyed 0 1, repeat-1 0 1", None),
            ("keyed 0 1, repeat-1 0 2", Some("no keyed batch")),
            ("append 0 1, repeat-1 0 1", Some("no keyed batch")),
        ] {
            let found = first_broken_rule(story);
            let agrees = found.as_ref().map_or(expected.is_none(), |message| {
                expected.is_some_and(|text| message.contains(text))
            });
            assert!(agrees, "{story}: {found:?}");
        }
    }

    #[test]
    fn snapshot_must_count_what_the_log_does() {
        let mut checker = StreamChecker::default();
        let (batch, payload) = batch(0, 0, 0);
        checker
            .check(
                &Entry::Committed {
                    batch,
                    first: StreamSeq(1),
                },
                1,
                &payload,
            )
            .unwrap();
        assert_eq!(
            [0, 1, 2].map(|count| checker
                .compare(&StreamTable::with_default_stream(count))
                .is_ok()),
            [false, true, false]
        );
    }
}
