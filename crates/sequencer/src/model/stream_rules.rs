//! The reference model of the [`StreamRuleEnforcer`]. It keeps streams, members and keys in
//! ordinary maps.

use std::collections::{HashMap, HashSet, VecDeque};

use embarcadero_protocol::tenant::Confinement;
use embarcadero_protocol::{
    ActorName, AppendConditions, BatchContentHash, BatchHeader, ClientIdentity, ClientSeq, Entry,
    FirstAppendOfKey, GlobalSeq, Key, LaneId, LogAge, PayloadRef, Refusal, SessionId,
    StreamAdminChange, StreamAdminChangeKind, StreamId, StreamSeq, StreamSettings, Verdict,
};

use crate::atomic_rules::read_parts;
use crate::keys::{IdempotencyKeyRow, KeyExpiry, KeyLifetime};
use crate::limits::SequencerLimits;
use crate::refusals::MAX_REMEMBERED_REFUSALS;
use crate::stream_rules::{EntrySeqAndAge, PayloadReader, StreamRuleEnforcer};

const MAX_REMEMBERED_KEYS: usize = 1 << 22;

/// One stream in the model.
#[derive(Default)]
struct ModelStream {
    /// The number of the stream's last record.
    last: u64,
    name: String,
    is_private: bool,
    /// For each member, whether it may write.
    members: HashMap<String, bool>,
    trimmed_through: u64,
    /// Ranges that neither overlap nor touch, as their first and last records.
    erased: Vec<(u64, u64)>,
    settings: StreamSettings,
}

/// A slow and simple implementation of the stream rules, against which the real one is checked.
pub struct StreamRulesModel {
    limits: SequencerLimits,
    names: HashMap<String, StreamId>,
    streams: HashMap<StreamId, ModelStream>,
    /// The ids of the next streams, as a stack. After them come the slots that have not been used.
    free_ids: Vec<StreamId>,
    slot_count: u32,
    /// The entries before the last one of the atomic batch that has just been decided.
    earlier_parts: Vec<Entry>,
    erased_range_count: usize,
    /// The number of members in all streams.
    member_count: usize,
    suspended: HashSet<(StreamId, String)>,
    /// Each tenant's prefix, by its actor.
    tenants: HashMap<String, String>,
    keys: HashMap<(StreamId, Key), IdempotencyKeyRow>,
    keys_by_age: VecDeque<IdempotencyKeyRow>,
    expiry: KeyExpiry,
    /// Set if the real rules have key files. The model then lacks the keys of the entries up to
    /// this one, and takes the log's word for those.
    keys_unknown_through: Option<GlobalSeq>,
    /// The refusal that the log has for the batch that is being decided, if any.
    pub logged_refusal: Option<Refusal>,
    refused: HashMap<(SessionId, ClientSeq), Refusal>,
    /// The refused batch at which each stopped session stopped.
    stopped_at: HashMap<SessionId, u64>,
}

impl StreamRulesModel {
    /// Creates a model with a copy of the current state of `real`.
    pub fn new(limits: SequencerLimits, real: &StreamRuleEnforcer) -> Self {
        let mut model = Self {
            limits,
            names: HashMap::new(),
            streams: HashMap::new(),
            free_ids: real.streams.free_ids().to_vec(),
            slot_count: real.streams.slot_count() as u32,
            earlier_parts: Vec::new(),
            erased_range_count: real.streams.erasures().range_count(),
            member_count: real.streams.grants().len(),
            suspended: HashSet::new(),
            tenants: real.streams.tenants().clone().into_iter().collect(),
            keys: real
                .keys
                .recent_rows()
                .map(|row| ((row.stream, row.key), row))
                .collect(),
            keys_by_age: real.keys.recent_rows().collect(),
            expiry: real.keys.expiry(),
            keys_unknown_through: real.keys.files().map(|files| files.through()),
            logged_refusal: None,
            refused: HashMap::new(),
            stopped_at: HashMap::new(),
        };
        for row in real
            .streams
            .ids()
            .filter_map(|id| real.streams.row(id, None))
        {
            let erased = real.streams.erasures().overlapping(row.id, 0..=u64::MAX);
            let stream = ModelStream {
                last: row.last_seq.0,
                name: row.name.clone(),
                is_private: row.private,
                members: HashMap::new(),
                trimmed_through: row.trimmed_through.0,
                erased: erased.map(|range| (range.first, range.last)).collect(),
                settings: row.settings,
            };
            model.streams.insert(row.id, stream);
            model.names.insert(row.name, row.id);
        }
        for (id, actor) in real.streams.grants() {
            if let Some(stream) = model.streams.get_mut(id) {
                let may_write = !real.streams.is_read_only(*id, actor.as_str());
                stream.members.insert(actor.as_str().into(), may_write);
            }
        }
        for (stream, actor) in real.streams.suspended_grants() {
            model.suspended.insert((*stream, actor.as_str().into()));
        }
        let refusals = real.refusals.save();
        for (session, client_seq, refusal) in refusals.recent {
            model.refused.insert((session, client_seq), refusal);
        }
        for (session, state) in refusals.session_states {
            if state.stopped_at > 0 {
                model.stopped_at.insert(session, state.stopped_at);
            }
        }
        model
    }

    /// True if the real stream rules still remember every refusal that the model remembers.
    pub fn is_exact(&self) -> bool {
        self.refused.len() < MAX_REMEMBERED_REFUSALS
    }

    /// Takes the entries that must come before the one that [`decide_entry`](Self::decide_entry)
    /// has just returned.
    pub fn take_earlier_parts(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.earlier_parts)
    }

    /// Returns the entry that the log must contain for an entry that a shard has produced. Of an
    /// atomic batch's entries this is the last, which has `stamp`.
    pub fn decide_entry(
        &mut self,
        mut entry: Entry,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Entry {
        match &mut entry {
            Entry::Committed { batch, .. } => {
                let is_tenant = batch.take_tenant_flag();
                let appended = self.try_append(batch, is_tenant, stamp, payloads);
                return appended.unwrap_or_else(|refusal| self.refuse(*batch, refusal));
            }
            Entry::StreamChanged(change) => {
                if let Err(verdict) = self.try_change(change, payloads) {
                    return Entry::Answered {
                        source: change.source,
                        session: SessionId::NONE,
                        client_seq: ClientSeq(0),
                        verdict,
                    };
                }
            }
            Entry::Answered {
                session,
                client_seq,
                verdict,
                ..
            } => match verdict {
                Verdict::Duplicate => {
                    if let Some(&refusal) = self.refused.get(&(*session, *client_seq)) {
                        *verdict = Verdict::Refused(refusal, ClientSeq(0));
                    }
                }
                Verdict::Refused(_, last) => self.lower_to_stop(*session, last),
                Verdict::NameTaken(_) => self.lower_to_stop(*session, client_seq),
                _ => {}
            },
            Entry::Ended { session, last, .. } => self.lower_to_stop(*session, last),
            Entry::Opened {
                session, previous, ..
            } => {
                let previous_session =
                    SessionId::new(session.index() as u32, session.generation() - 1);
                self.lower_to_stop(previous_session, previous);
            }
            _ => {}
        }
        entry
    }

    /// Lowers `last` to the batch before the refusal at which the session stopped, if it stopped.
    fn lower_to_stop(&self, session: SessionId, last: &mut ClientSeq) {
        if let Some(stopped_at) = self.stopped_at.get(&session) {
            last.0 = last.0.min(stopped_at - 1);
        }
    }

    fn refuse(&mut self, batch: BatchHeader, refusal: Refusal) -> Entry {
        self.refused
            .insert((batch.session(), batch.client_seq()), refusal);
        if batch.has_any_flag(BatchHeader::STOP_ON_REFUSAL)
            && !matches!(refusal, Refusal::Repeat(_) | Refusal::Malformed)
        {
            self.stopped_at
                .entry(batch.session())
                .or_insert(batch.client_seq().0);
        }
        Entry::refused(batch, refusal)
    }

    fn expire_keys(&mut self, now: LogAge) {
        self.expiry.now = now;
        if let Some(age) = u128::from(now.0).checked_sub(self.limits.key_ttl.as_nanos()) {
            self.expiry.appended_before = self.expiry.appended_before.max(LogAge(age as u64 + 1));
        }
        while let Some(&row) = self.keys_by_age.front() {
            if !row.lifetime.has_ended(self.expiry) {
                match &mut self.keys_unknown_through {
                    Some(through) if self.keys_by_age.len() > MAX_REMEMBERED_KEYS => {
                        *through = row.original.entry;
                    }
                    _ => break,
                }
            }
            self.keys_by_age.pop_front();
            if self.keys.get(&(row.stream, row.key)) == Some(&row) {
                self.keys.remove(&(row.stream, row.key));
            }
        }
    }

    /// Fails unless the key is new, as far as the model knows.
    fn check_key(
        &self,
        stream: StreamId,
        (key, fingerprint): (Key, BatchContentHash),
    ) -> Result<(), Refusal> {
        match (self.keys.get(&(stream, key)), self.logged_refusal) {
            (Some(row), _) if row.lifetime.has_ended(self.expiry) => Ok(()),
            (_, Some(Refusal::KeyUnreadable)) if self.keys_unknown_through.is_some() => {
                Err(Refusal::KeyUnreadable)
            }
            (Some(row), _) if row.fingerprint == fingerprint => Err(Refusal::Repeat(row.original)),
            (Some(_), _) => Err(Refusal::KeyReused),
            (None, Some(Refusal::Repeat(original)))
                if Some(original.entry) <= self.keys_unknown_through =>
            {
                Err(Refusal::Repeat(original))
            }
            (None, Some(Refusal::KeyReused)) if self.keys_unknown_through > Some(GlobalSeq(0)) => {
                Err(Refusal::KeyReused)
            }
            (None, _) => Ok(()),
        }
    }

    /// With key files, only the state of the disk decides whether there is room.
    fn has_room_for_key(&mut self) -> bool {
        if self.keys_unknown_through.is_some() {
            return self.logged_refusal != Some(Refusal::KeysFull);
        }
        let max_keys = self.limits.max_keys as usize;
        if self.keys_by_age.len() >= max_keys {
            // The real rules drop expired keys from the middle only now and then.
            let keeps_expired = self.logged_refusal == Some(Refusal::KeysFull);
            self.keys_by_age.retain(|row| {
                self.streams.contains_key(&row.stream)
                    && (keeps_expired || !row.lifetime.has_ended(self.expiry))
            });
        }
        self.keys_by_age.len() < max_keys
    }

    fn may_write(&self, stream: &ModelStream, actor: &str) -> bool {
        let needs_no_grant = match self.tenants.get(actor) {
            Some(prefix) => stream.name.starts_with(prefix),
            None => !stream.is_private,
        };
        needs_no_grant || stream.members.get(actor) == Some(&true) || actor == ActorName::GROUPS
    }

    /// Appends a batch if the rules allow it, and returns its last entry. An ordinary batch is its
    /// own only part.
    fn try_append(
        &mut self,
        batch: &BatchHeader,
        is_tenant: bool,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Result<Entry, Refusal> {
        self.expire_keys(stamp.age);
        if self.stopped_at.contains_key(&batch.session()) {
            return Err(Refusal::AfterRefusal);
        }
        let mut parts = Vec::new();
        let mut leases = None;
        if batch.has_any_flag(BatchHeader::ATOMIC) {
            leases = read_parts(batch, &mut parts, payloads).ok_or(Refusal::Malformed)?;
        } else {
            parts.push(*batch);
        }
        if parts
            .iter()
            .any(|it| !self.streams.contains_key(&it.stream()))
        {
            return Err(Refusal::UnknownStream);
        }
        let mut conditions = Vec::new();
        for part in &parts {
            let stream = &self.streams[&part.stream()];
            let checks_actor = stream.is_private || is_tenant;
            let mut payload = Vec::new();
            if checks_actor || part.has_any_flag(BatchHeader::CONDITION_FLAGS) {
                payload = read_payload(part.source().lane, part.payload(), payloads);
            }
            let actor = ClientIdentity::split(&payload).map(|(_, actor, _)| actor);
            if checks_actor && !actor.is_some_and(|actor| self.may_write(stream, actor)) {
                return Err(Refusal::NotAMember);
            }
            conditions.push(AppendConditions::parse(part.flags(), &payload).unwrap_or_default());
        }

        let key_stream = parts[parts.len() - 1].stream();
        let key = conditions[parts.len() - 1].key;
        if let Some(key) = key {
            self.check_key(key_stream, key)?;
        }
        for (index, part) in parts.iter().enumerate() {
            let last = StreamSeq(self.streams[&part.stream()].last);
            let is_from_producer = conditions[index].producer.is_some();
            if conditions[index].expect.is_some_and(|it| it != last)
                || (is_from_producer && batch.has_any_flag(BatchHeader::ATOMIC))
            {
                return Err(if batch.has_any_flag(BatchHeader::ATOMIC) {
                    Refusal::PartMismatch {
                        part: index as u8,
                        last,
                    }
                } else {
                    Refusal::Mismatch(last)
                });
            }
        }
        // Only the real rules know the Kafka producers.
        if conditions[0].producer.is_some()
            && let Some(refusal @ Refusal::Producer(_)) = self.logged_refusal
        {
            return Err(refusal);
        }
        // Only the real rules know the leases.
        if leases.is_some() && self.logged_refusal == Some(Refusal::LeaseLost) {
            return Err(Refusal::LeaseLost);
        }
        // Only the real rules count a tenant's keys.
        let is_over_share = is_tenant && self.logged_refusal == Some(Refusal::KeysFull);
        if key.is_some() && (!self.has_room_for_key() || is_over_share) {
            return Err(Refusal::KeysFull);
        }

        if let Some((key, fingerprint)) = key {
            let stream_ttl = self.streams[&key_stream].settings.key_ttl;
            let row = IdempotencyKeyRow {
                stream: key_stream,
                key,
                fingerprint,
                original: FirstAppendOfKey {
                    entry: stamp.seq,
                    first: StreamSeq(self.streams[&key_stream].last + 1),
                },
                lifetime: KeyLifetime::new(&key, stream_ttl, stamp.age),
            };
            self.keys.insert((row.stream, key), row);
            self.keys_by_age.push_back(row);
        }
        let lane = batch.source().lane;
        self.earlier_parts
            .extend(leases.map(|payload| Entry::Acknowledged { lane, payload }));
        for batch in parts {
            let stream = self.streams.entry(batch.stream()).or_default();
            let first = StreamSeq(stream.last + 1);
            stream.last += u64::from(batch.records());
            self.earlier_parts.push(Entry::Committed { batch, first });
        }
        Ok(self.earlier_parts.pop().expect("a batch has a part"))
    }

    /// Applies a stream change, and fills in the id of a new stream. If the change has no effect,
    /// the error is its verdict.
    fn try_change(
        &mut self,
        change: &mut StreamAdminChange,
        payloads: &impl PayloadReader,
    ) -> Result<(), Verdict> {
        let bytes = read_payload(change.source.lane, change.payload, payloads);
        if !(1..=StreamId::MAX_NAME).contains(&bytes.len()) || !change.payload.crc_matches(&bytes) {
            return Err(refused(Refusal::Malformed));
        }
        let text = || String::from_utf8(bytes.clone()).map_err(|_| refused(Refusal::Malformed));
        match change.kind {
            StreamAdminChangeKind::CreatePublic | StreamAdminChangeKind::CreatePrivate => {
                self.try_create(change, text()?)
            }
            StreamAdminChangeKind::Grant
            | StreamAdminChangeKind::GrantReadOnly
            | StreamAdminChangeKind::Revoke => self.try_change_members(change, text()?),
            StreamAdminChangeKind::Delete => self.try_delete(change, &text()?),
            StreamAdminChangeKind::Trim | StreamAdminChangeKind::Erase => {
                self.try_remove(change, &bytes)
            }
            StreamAdminChangeKind::Confine => {
                let Confinement { actor, prefix } = Confinement::decode(&bytes)
                    .filter(|_| change.stream == StreamId::DEFAULT)
                    .ok_or(refused(Refusal::Malformed))?;
                match prefix {
                    Some(prefix) => self.tenants.insert(actor.into(), prefix.into()),
                    None => self.tenants.remove(actor),
                };
                Ok(())
            }
            StreamAdminChangeKind::Configure => {
                let settings = StreamSettings::decode(&bytes).ok_or(refused(Refusal::Malformed))?;
                let stream = self.streams.get_mut(&change.stream);
                let stream = stream.ok_or(refused(Refusal::UnknownStream))?;
                if std::mem::replace(&mut stream.settings, settings) == settings {
                    return Err(Verdict::Noted);
                }
                Ok(())
            }
        }
    }

    fn try_create(&mut self, change: &mut StreamAdminChange, name: String) -> Result<(), Verdict> {
        if self.names.contains_key(&name) {
            return Err(Verdict::Noted);
        }
        if self.streams.len() > self.limits.max_streams as usize {
            return Err(refused(Refusal::TableFull));
        }
        change.stream = self.free_ids.pop().unwrap_or_else(|| {
            self.slot_count += 1;
            StreamId(self.slot_count - 1)
        });
        let stream = ModelStream {
            name: name.clone(),
            is_private: change.kind == StreamAdminChangeKind::CreatePrivate,
            ..ModelStream::default()
        };
        self.names.insert(name, change.stream);
        self.streams.insert(change.stream, stream);
        Ok(())
    }

    fn try_delete(&mut self, change: &mut StreamAdminChange, name: &str) -> Result<(), Verdict> {
        if name == StreamId::DEFAULT_NAME {
            return Err(refused(Refusal::Malformed));
        }
        let id = self.names.remove(name);
        let id = id.ok_or(refused(Refusal::UnknownStream))?;
        let stream = self.streams.remove(&id).expect("a name has its stream");
        change.stream = id;
        change.was_private = stream.is_private;
        self.member_count -= stream.members.len();
        self.erased_range_count -= stream.erased.len();
        self.free_ids.extend(id.next_generation());
        Ok(())
    }

    fn try_remove(&mut self, change: &mut StreamAdminChange, bytes: &[u8]) -> Result<(), Verdict> {
        let range = StreamAdminChange::decode_range(bytes).ok_or(refused(Refusal::Malformed))?;
        let stream = self.streams.get_mut(&change.stream);
        let stream = stream.ok_or(refused(Refusal::UnknownStream))?;
        let first = (*range.start()).max(stream.trimmed_through + 1);
        let last = *range.end();
        if last > stream.last {
            return Err(refused(Refusal::Mismatch(StreamSeq(stream.last))));
        }
        if first > last {
            return Err(Verdict::Noted);
        }
        let ranges_before = stream.erased.len();
        if change.kind == StreamAdminChangeKind::Trim {
            stream.trimmed_through = last;
            stream.erased.retain(|&(_, end)| end > last);
        } else if stream.erased.iter().any(|it| it.0 <= first && last <= it.1) {
            return Err(Verdict::Noted);
        } else if self.erased_range_count >= self.limits.max_erased_ranges as usize {
            return Err(refused(Refusal::TableFull));
        } else {
            let touches = |it: &mut (u64, u64)| it.0 <= last + 1 && first <= it.1 + 1;
            let touched = stream.erased.extract_if(.., touches);
            let joined = touched.fold((first, last), |a, b| (a.0.min(b.0), a.1.max(b.1)));
            stream.erased.push(joined);
        }
        self.erased_range_count = self.erased_range_count + stream.erased.len() - ranges_before;
        change.first = StreamSeq(first);
        change.last = StreamSeq(last);
        Ok(())
    }

    fn try_change_members(
        &mut self,
        change: &StreamAdminChange,
        text: String,
    ) -> Result<(), Verdict> {
        let grant = (change.stream, text.clone());
        let can_have_member = |stream: &&mut ModelStream| {
            stream.is_private
                || stream.members.contains_key(&text)
                || self.tenants.contains_key(&text)
                || self.suspended.contains(&grant)
        };
        let Some(stream) = self.streams.get_mut(&change.stream).filter(can_have_member) else {
            return Err(refused(Refusal::UnknownStream));
        };
        let members = &mut stream.members;
        if text.len() > ClientIdentity::MAX_ACTOR {
            return Err(refused(Refusal::Malformed));
        }
        if change.kind == StreamAdminChangeKind::Revoke {
            if members.remove(&text).is_some() {
                self.member_count -= 1;
            } else if !self.suspended.contains(&grant) {
                return Err(refused(Refusal::NotAMember));
            }
        } else {
            let may_write = change.kind == StreamAdminChangeKind::Grant;
            match members.get(&text) {
                Some(&before) if before == may_write => return Err(Verdict::Noted),
                Some(_) => {}
                None if self.member_count >= self.limits.max_members as usize => {
                    return Err(refused(Refusal::TableFull));
                }
                None => self.member_count += 1,
            }
            members.insert(text, may_write);
        }
        self.suspended.remove(&grant);
        Ok(())
    }
}

fn refused(refusal: Refusal) -> Verdict {
    Verdict::Refused(refusal, ClientSeq(0))
}

fn read_payload(lane: LaneId, payload: PayloadRef, payloads: &impl PayloadReader) -> Vec<u8> {
    let mut bytes = vec![0; payload.len as usize];
    payloads.read(lane, payload.offset, &mut bytes);
    bytes
}
