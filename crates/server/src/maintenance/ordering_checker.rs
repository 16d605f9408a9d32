//! The ordering guarantees, as checks on a sequence of entries. The checks deliberately share no
//! code with the sequencer.

use std::collections::{BTreeMap, HashMap};

use embarcadero_protocol::{
    BatchHeader, BatchPayload, Entry, LaneHeaderPosition, LaneId, LogTimestamp, Order, SessionId,
};
use embarcadero_storage::journal::LogPosition;

/// At least the number of header slots in a lane. A second entry for one header would come before
/// that header's slot is reused, so remembering this many headers is enough to find it.
const WINDOW: usize = 1 << 14;

const NOT_CLEANED: &str = "it stands for removed records, and its segment has not been cleaned";

/// What the checker has seen of one session.
struct OrderingCheckerSession {
    id: SessionId,
    order: Order,
    /// The ranges of batch numbers that have an outcome, as a map from first to last.
    settled: BTreeMap<u64, u64>,
    has_ended: bool,
}

/// Checks timestamps, sessions and order levels, one entry after another.
#[derive(Default)]
pub struct OrderingChecker {
    /// The latest session of each slot.
    sessions: HashMap<usize, OrderingCheckerSession>,
    /// For each lane and slot, the position of the latest header that an entry has answered.
    answered: HashMap<LaneId, Vec<Option<u32>>>,
    time: LogTimestamp,
    incarnation: u64,
    /// The last entry, if that is a part of an atomic batch and not its last.
    unfinished_batch: Option<BatchHeader>,
    /// Some entries have not been seen, so a session may have been opened unnoticed.
    is_partial: bool,
}

/// Fails with the message from `otherwise` unless the rule `holds`.
pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

fn check_record_count(batch: &BatchHeader, payload: &[u8]) -> Result<(), String> {
    let count = batch.records();
    let parsed = BatchPayload::parse(batch.flags(), payload);
    let is_whole = parsed
        .is_some_and(|parsed| parsed.has_valid_attributes() && parsed.records.has_exactly(count));
    require(payload.is_empty() || is_whole, || {
        format!("its publisher did not write the {count} records that it counted")
    })
}

impl OrderingChecker {
    /// Notes that some entries will not be checked, and forgets what they may have changed.
    pub fn skip(&mut self) {
        *self = Self {
            incarnation: self.incarnation,
            is_partial: true,
            ..Self::default()
        };
    }

    /// Checks the entry that ends at this position. The payload is empty if it is damaged or void.
    pub fn check(&mut self, entry: &Entry, end: LogPosition, payload: &[u8]) -> Result<(), String> {
        let earliest = std::mem::replace(&mut self.time, end.time);
        let time_before_step = match *entry {
            Entry::Clock { before, .. } => before,
            Entry::IncarnationBegan { .. } | Entry::Hole { .. } => earliest,
            _ => end.time,
        };
        require(earliest <= time_before_step, || {
            "the timestamps go back, and no entry records a correction".into()
        })?;
        if let Some((header, _)) = entry.verdict() {
            self.check_header_is_new(header)?;
        }
        if let Some(part) = self.unfinished_batch.take() {
            let is_next_part = matches!(entry, Entry::Committed { batch, .. }
                if (batch.session(), batch.client_seq()) == (part.session(), part.client_seq()));
            require(is_next_part, || {
                "the atomic batch before it lacks its last part".into()
            })?;
        }
        match *entry {
            Entry::Committed { batch, .. } if batch.has_any_flag(BatchHeader::SPARSE) => {
                Err(NOT_CLEANED.into())
            }
            Entry::Removed { .. } | Entry::Expired { .. } => Err(NOT_CLEANED.into()),
            Entry::Committed { batch, .. } if batch.has_any_flag(BatchHeader::ATOMIC) => {
                self.unfinished_batch = Some(batch);
                check_record_count(&batch, payload)
            }
            Entry::Committed { batch, .. } => {
                self.settle_batch(&batch)?;
                check_record_count(&batch, payload)
            }
            Entry::Refused { batch, .. } => self.settle_batch(&batch),
            Entry::Gap {
                session,
                first,
                last,
                ..
            } => self.settle(session, first.0, last.0, true),
            Entry::Opened { open, session, .. } => self.open_session(session, open.terms.order),
            Entry::Ended { session, last, .. } => self.end_session(session, last.0),
            Entry::IncarnationBegan { incarnation } => {
                self.answered.clear();
                let previous = std::mem::replace(&mut self.incarnation, incarnation);
                require(previous < incarnation, || {
                    format!("incarnation {incarnation} is not new")
                })
            }
            Entry::Hole { .. } => {
                self.skip();
                Ok(())
            }
            Entry::Answered { .. }
            | Entry::Resumed { .. }
            | Entry::Metadata { .. }
            | Entry::Acknowledged { .. }
            | Entry::StreamChanged(_)
            | Entry::Clock { .. } => Ok(()),
        }
    }

    fn check_header_is_new(
        &mut self,
        LaneHeaderPosition { lane, position }: LaneHeaderPosition,
    ) -> Result<(), String> {
        let slots = self
            .answered
            .entry(lane)
            .or_insert_with(|| vec![None; WINDOW]);
        let previous = slots[position as usize % WINDOW].replace(position);
        require(previous != Some(position), || {
            format!("header {position} of lane {lane} has an entry already")
        })
    }

    fn open_session(&mut self, id: SessionId, order: Order) -> Result<(), String> {
        let session = OrderingCheckerSession {
            id,
            order,
            settled: BTreeMap::new(),
            has_ended: false,
        };
        let previous = self.sessions.insert(id.index(), session);
        let was_free = previous.is_none_or(|previous| previous.id < id && previous.has_ended);
        require(was_free, || {
            format!("the id or the slot of session {id} is in use")
        })
    }

    fn end_session(&mut self, id: SessionId, last: u64) -> Result<(), String> {
        let Some(session) = self.session(id)? else {
            return Ok(());
        };
        session.has_ended = true;
        let reached = session.settled.get(&1).copied().unwrap_or(0);
        require(
            session.order == Order::AtMostOnce || last <= reached,
            || {
                format!(
                    "session {id} is said to have reached batch {last}, and has reached {reached}"
                )
            },
        )
    }

    /// Returns `None` for a session that may have been opened in entries that were skipped.
    fn session(&mut self, id: SessionId) -> Result<Option<&mut OrderingCheckerSession>, String> {
        let session = self.sessions.get_mut(&id.index());
        let may_be_open = match &session {
            Some(session) => session.id == id,
            None => self.is_partial,
        };
        require(may_be_open, || format!("session {id} is not open"))?;
        Ok(session)
    }

    fn settle_batch(&mut self, batch: &BatchHeader) -> Result<(), String> {
        let number = batch.client_seq().0;
        self.settle(batch.session(), number, number, false)
    }

    /// Records that the batches from `first` to `last` have an outcome, and checks that the
    /// session's order level allows that now.
    fn settle(&mut self, id: SessionId, first: u64, last: u64, is_gap: bool) -> Result<(), String> {
        let Some(OrderingCheckerSession {
            order,
            settled,
            has_ended,
            ..
        }) = self.session(id)?
        else {
            return Ok(());
        };
        require(!*has_ended, || format!("session {id} has ended"))?;
        require(!is_gap || *order != Order::Strict, || {
            format!("session {id} has Order 5, and a gap")
        })?;
        if *order == Order::AtMostOnce {
            return Ok(());
        }
        let below = settled
            .range(..=last)
            .next_back()
            .map(|(&start, &end)| (start, end));
        let reached = below.map_or(0, |(_, end)| end);
        require(reached < first, || {
            format!("batch {first} of session {id} has an outcome already")
        })?;
        let start = below
            .filter(|_| reached + 1 == first)
            .map_or(first, |(start, _)| start);
        let end = settled.remove(&(last + 1)).unwrap_or(last);
        settled.insert(start, end);
        require(*order == Order::Unordered || reached + 1 == first, || {
            format!("batch {first} of session {id} follows batch {reached}")
        })
    }
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::RawHeader;
    use embarcadero_protocol::{
        ClientSeq, GapCause, OutgoingLaneHeader, PayloadRef, SessionEndCause, SessionOpenHeader,
        SessionOpenParameters, StreamId, StreamSeq,
    };

    use super::*;

    /// The first broken rule in a session whose entries are given as words: a number is a batch,
    /// `g` and a number is a gap, and `end` ends the session.
    fn first_broken_rule(order: Order, story: &str) -> Option<String> {
        let session = SessionId::new(0, 1);
        let lane = LaneId(0);
        let terms = SessionOpenParameters {
            order,
            window: 9,
            window_bytes: 9,
            owner: None,
            is_tenant: false,
        };
        let open = SessionOpenHeader {
            source: LaneHeaderPosition { lane, position: 0 },
            bucket: 0,
            terms,
            replaces: None,
            payload: PayloadRef::default(),
        };
        let entries = story.split(' ').zip(1..).map(|(word, position)| {
            let client_seq = ClientSeq(word.trim_start_matches('g').parse().unwrap_or(0));
            let request = OutgoingLaneHeader::Batch {
                session,
                client_seq,
                crc: 0,
                records: 0,
                stream: StreamId::DEFAULT,
                flags: 0,
            };
            let batch = BatchHeader::decode(
                lane,
                RawHeader {
                    position,
                    payload_at: 0,
                    len: 0,
                    words: request.encode(),
                },
            )
            .unwrap();
            match word.as_bytes()[0] {
                b'e' => Entry::Ended {
                    session,
                    last: client_seq,
                    cause: SessionEndCause::Closed,
                },
                b'g' => Entry::Gap {
                    session,
                    first: client_seq,
                    last: client_seq,
                    cause: GapCause::Timeout,
                },
                _ => Entry::Committed {
                    batch,
                    first: StreamSeq(1),
                },
            }
        });
        let mut checker = OrderingChecker::default();
        let mut entries = [Entry::Opened {
            open,
            session,
            previous: ClientSeq(0),
        }]
        .into_iter()
        .chain(entries);
        entries.find_map(|entry| checker.check(&entry, LogPosition::default(), &[]).err())
    }

    #[test]
    fn each_order_allows_what_it_promises_and_no_more() {
        for (order, story, expected) in [
            (Order::Strict, "1 2 3 end", None),
            (Order::Strict, "2", Some("follows batch 0")),
            (Order::Strict, "1 2 2", Some("has an outcome already")),
            (Order::Strict, "1 g2 3", Some("and a gap")),
            (Order::Strict, "1 end 2", Some("has ended")),
            (Order::Gapped, "1 g2 3", None),
            (Order::Gapped, "1 3", Some("follows batch 1")),
            (Order::Gapped, "g1 2 1", Some("has an outcome already")),
            (Order::Unordered, "3 1 g4 2", None),
            (Order::Unordered, "3 1 2 3", Some("has an outcome already")),
        ] {
            let found = first_broken_rule(order, story);
            let agrees = found.as_ref().map_or(expected.is_none(), |message| {
                expected.is_some_and(|text| message.contains(text))
            });
            assert!(agrees, "{order:?} {story}: {found:?}");
        }
    }
}
