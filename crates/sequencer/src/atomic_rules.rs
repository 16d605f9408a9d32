//! The stream rules for an [atomic batch](embarcadero_protocol::atomic). Each rule is checked for
//! every part before the next rule is, and no part is numbered unless all of them can be.

use embarcadero_protocol::atomic::{AtomicPartHeader, MAX_PARTS, PART_FLAGS, leases_in};
use embarcadero_protocol::group::Lease;
use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, Entry, FirstAppendOfKey, GlobalSeq, PayloadRef,
    Refusal, crc32c_append,
};

use crate::keys::StoredKeyAnswer;
use crate::stream_rules::{
    EntrySeqAndAge, KeyWait, NotAppended, PayloadReader, StreamRuleEnforcer, committed,
    read_conditions,
};
use crate::streams::StreamRecordCount;

pub(crate) const MAX_LEASE_PAYLOAD: usize =
    ClientIdentity::MAX_LEN + Lease::MAX_IN_BATCH * Lease::LEN;

impl StreamRuleEnforcer {
    /// Numbers or refuses an atomic batch, and passes up to [`MAX_PARTS`] entries to `emit`. The
    /// first entry gets `stamp`. An error says what the batch waits for.
    pub fn decide_atomic(
        &mut self,
        batch: BatchHeader,
        answer: Option<&StoredKeyAnswer>,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
        mut emit: impl FnMut(Entry),
    ) -> Result<(), KeyWait> {
        self.keys.expire(stamp.age);
        let mut parts = std::mem::take(&mut self.parts);
        parts.clear();
        let mut outcome = Ok(());
        match self.check_atomic(&batch, &mut parts, answer, stamp, payloads) {
            Ok(leases) => {
                if let Some(payload) = leases {
                    let lane = batch.source().lane;
                    emit(Entry::Acknowledged { lane, payload });
                }
                for &part in &parts {
                    let mut count = self.count_of(&part);
                    let first = count.assign_numbers(&part);
                    self.streams.set_count(part.stream(), count);
                    emit(committed(part, first));
                }
            }
            Err(NotAppended::Refused(refusal)) => emit(self.refuse(batch, refusal)),
            Err(NotAppended::Undecided(wait)) => outcome = Err(wait),
        }
        self.parts = parts;
        outcome
    }

    /// Fills `parts` with the headers of the entries, and claims the batch's leases and adds its
    /// key if it passes. Returns the payload that has the leases, if there are any.
    fn check_atomic(
        &mut self,
        batch: &BatchHeader,
        parts: &mut Vec<BatchHeader>,
        answer: Option<&StoredKeyAnswer>,
        stamp: EntrySeqAndAge,
        payloads: &impl PayloadReader,
    ) -> Result<Option<PayloadRef>, NotAppended> {
        if self.refusals.has_stopped(batch.session()) {
            return Err(Refusal::AfterRefusal.into());
        }
        let leases = read_parts(batch, parts, payloads).ok_or(Refusal::Malformed)?;
        self.batch_leases.clear();
        if let Some(payload) = leases {
            self.lease_bytes.resize(payload.len as usize, 0);
            payloads.read(batch.source().lane, payload.offset, &mut self.lease_bytes);
            let intact =
                leases_in(&self.lease_bytes).filter(|_| payload.crc_matches(&self.lease_bytes));
            self.batch_leases.extend(intact.ok_or(Refusal::Malformed)?);
        }
        if !parts.iter().all(|part| self.streams.exists(part.stream())) {
            return Err(Refusal::UnknownStream.into());
        }
        for part in parts.iter() {
            if !self.may_write(part, self.count_of(part), payloads) {
                return Err(Refusal::NotAMember.into());
            }
        }

        let last = parts[parts.len() - 1];
        let key = read_conditions(&last, payloads).key;
        let key = key.map(|key| self.batch_key(last.stream(), key));
        if let Some(key) = &key {
            self.require_new_key(key, answer)?;
        }
        for (part, index) in parts.iter().zip(0..=u8::MAX) {
            let last = self.count_of(part).last();
            let conditions = read_conditions(part, payloads);
            // No stream meets the expectation that marks a producer's sequence.
            if conditions.producer.is_some() || conditions.expect.is_some_and(|it| it != last) {
                return Err(Refusal::PartMismatch { part: index, last }.into());
            }
        }

        if !self.leases.claim(&self.batch_leases) {
            return Err(Refusal::LeaseLost.into());
        }
        if let Some(key) = &key {
            let original = FirstAppendOfKey {
                entry: GlobalSeq(stamp.seq.0 + parts.len() as u64 - u64::from(leases.is_none())),
                first: self.count_of(&last).assign_numbers(&last),
            };
            self.add_key(key, original, stamp, batch, payloads)
                .inspect_err(|_| self.leases.release(&self.batch_leases))?;
        }
        Ok(leases)
    }

    fn count_of(&self, part: &BatchHeader) -> StreamRecordCount {
        let count = self.streams.count(part.stream());
        count.expect("every part's stream has been found")
    }
}

/// Makes the header of each part that has records, and returns the payload of any part with leases.
/// Returns `None` if no correct publisher could have written
/// the payload.
pub(crate) fn read_parts(
    batch: &BatchHeader,
    parts: &mut Vec<BatchHeader>,
    payloads: &impl PayloadReader,
) -> Option<Option<PayloadRef>> {
    let lane = batch.source().lane;
    let whole = batch.payload();
    let read = |at: usize, into: &mut [u8]| {
        let is_inside = at + into.len() <= whole.len as usize;
        is_inside.then(|| payloads.read(lane, whole.offset.wrapping_add(at as u64), into))
    };
    if batch.has_any_flag(PART_FLAGS) {
        return None;
    }
    let mut buffer = [0; AppendConditions::MAX_LEN];
    let key = &mut buffer[..AppendConditions::encoded_len(batch.flags())];
    let end = (whole.len as usize).checked_sub(key.len())?;
    read(end, key)?;

    let mut lengths = [0; 2];
    read(0, &mut lengths)?;
    let mut at = ClientIdentity::encoded_len(lengths);
    let mut leases = None;
    while at < end && parts.len() + usize::from(leases.is_some()) < MAX_PARTS {
        let mut bytes = [0; AtomicPartHeader::LEN];
        read(at, &mut bytes)?;
        let part = AtomicPartHeader::decode(&bytes)?;
        at += AtomicPartHeader::LEN;
        let mut flags = part.flags | batch.flags();
        let mut payload = PayloadRef {
            offset: whole.offset.wrapping_add(at as u64),
            len: part.len,
            crc: part.crc,
        };
        at += part.len as usize;
        if part.has_leases() {
            if leases.replace(payload).is_some()
                || !parts.is_empty()
                || part.len as usize > MAX_LEASE_PAYLOAD
            {
                return None;
            }
            continue;
        }
        if at == end {
            flags &= !BatchHeader::ATOMIC;
            payload.len += key.len() as u32;
            payload.crc = crc32c_append(payload.crc, key);
        } else {
            flags &= !BatchHeader::KEY;
        }
        if parts.iter().any(|earlier| earlier.stream() == part.stream) {
            return None;
        }
        let header = batch.with_contents(flags, part.records, payload);
        parts.push(header.with_stream(part.stream));
    }
    (at == end && parts.len() + usize::from(leases.is_some()) >= 2).then_some(leases)
}
