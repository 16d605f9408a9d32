//! The ordering guarantees, as checks on a sequence of entries. The checks deliberately share no
//! code with the sequencer.

use std::collections::{BTreeMap, HashMap};

use embarcadero_protocol::{
    BatchHeader, BatchPayload, Entry, HeaderId, LaneId, LogTime, Order, SessionId,
};
use embarcadero_storage::journal::LogPosition;

/// At least the number of header slots in a lane. A second entry for one header would come before
/// that header's slot is reused, so remembering this many headers is enough to find it.
const WINDOW: usize = 1 << 14;

/// What the checker has seen of one session.
struct CheckedSession {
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
    sessions: HashMap<usize, CheckedSession>,
    /// For each lane and slot, the position of the latest header that an entry has answered.
    named: HashMap<LaneId, Vec<Option<u32>>>,
    time: LogTime,
    incarnation: u64,
    /// Some entries have not been seen, so a session may have been opened unnoticed.
    is_partial: bool,
}

/// Fails with the message from `otherwise` unless the rule `holds`.
pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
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
    pub fn check(
        &mut self,
        entry: &Entry,
        point: LogPosition,
        payload: &[u8],
    ) -> Result<(), String> {
        let earliest = std::mem::replace(&mut self.time, point.time);
        let time_before_step = match *entry {
            Entry::Clock { before, .. } => before,
            Entry::IncarnationBegan { .. } | Entry::Hole { .. } => earliest,
            _ => point.time,
        };
        require(earliest <= time_before_step, || {
            "the timestamps go back, and no entry records a correction".into()
        })?;
        entry
            .verdict()
            .map_or(Ok(()), |(source, _)| self.name(source))?;
        match *entry {
            Entry::Committed { batch, .. } => {
                self.batch(&batch)?;
                let is_whole = |it: BatchPayload| it.records.has_exactly(batch.records());
                require(payload.is_empty() || BatchPayload::parse(batch.flags(), payload).is_some_and(is_whole), || {
                    format!("its publisher did not write the {} records that it counted", batch.records())
                })
            }
            Entry::Refused { batch, .. } => self.batch(&batch),
            Entry::Gap { session, first, last, .. } => self.settle(session, first.0, last.0, true),
            Entry::Opened { open, session: id, .. } => {
                let session = CheckedSession { id, order: open.terms.order, settled: BTreeMap::new(), has_ended: false };
                let before = self.sessions.insert(id.index(), session);
                require(before.is_none_or(|it| it.id < id && it.has_ended), || format!("the id or the slot of session {id} is in use"))
            }
            Entry::Ended { session: id, last, .. } => self.session(id)?.map_or(Ok(()), |session| {
                session.has_ended = true;
                let reached = session.settled.get(&1).copied().unwrap_or(0);
                require(session.order == Order::AtMostOnce || last.0 <= reached, || {
                    format!("session {id} is said to have reached batch {last}, and has reached {reached}")
                })
            }),
            Entry::IncarnationBegan { incarnation } => {
                self.named.clear();
                require(std::mem::replace(&mut self.incarnation, incarnation) < incarnation, || format!("incarnation {incarnation} is not new"))
            }
            Entry::Hole { .. } => {
                self.skip();
                Ok(())
            }
            Entry::Answered { .. } | Entry::Resumed { .. } | Entry::Metadata { .. } | Entry::StreamChanged(_) | Entry::Clock { .. } => Ok(()),
        }
    }

    fn name(&mut self, HeaderId { lane, position }: HeaderId) -> Result<(), String> {
        let slots = self.named.entry(lane).or_insert_with(|| vec![None; WINDOW]);
        require(
            slots[position as usize % WINDOW].replace(position) != Some(position),
            || format!("header {position} of lane {lane} has an entry already"),
        )
    }

    fn session(&mut self, id: SessionId) -> Result<Option<&mut CheckedSession>, String> {
        let session = self.sessions.get_mut(&id.index());
        let is_known = session.as_ref().map_or(self.is_partial, |it| it.id == id);
        require(is_known, || format!("session {id} is not open")).map(|()| session)
    }

    fn batch(&mut self, batch: &BatchHeader) -> Result<(), String> {
        self.settle(
            batch.session(),
            batch.client_seq().0,
            batch.client_seq().0,
            false,
        )
    }

    fn settle(&mut self, id: SessionId, first: u64, last: u64, is_gap: bool) -> Result<(), String> {
        let Some(CheckedSession {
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

    use super::*;
    use embarcadero_protocol::{
        ClientSeq, GapCause, LaneRequest, OpenHeader, PayloadRef, SessionEndCause, SessionTerms,
        StreamId, StreamSeq,
    };

    /// The first broken rule in a session whose entries are given as words: a number is a batch,
    /// `g` and a number is a gap, and `end` ends the session.
    fn complaint(order: Order, story: &str) -> Option<String> {
        let session = SessionId::new(0, 1);
        let lane = LaneId(0);
        let terms = SessionTerms {
            order,
            window: 9,
            window_bytes: 9,
            owner: None,
        };
        let open = OpenHeader {
            source: HeaderId { lane, position: 0 },
            bucket: 0,
            terms,
            replaces: None,
            payload: PayloadRef::default(),
        };
        let entries = story.split(' ').zip(1..).map(|(word, position)| {
            let client_seq = ClientSeq(word.trim_start_matches('g').parse().unwrap_or(0));
            let request = LaneRequest::Batch {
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
        let mut invariants = OrderingChecker::default();
        let mut entries = [Entry::Opened {
            open,
            session,
            previous: ClientSeq(0),
        }]
        .into_iter()
        .chain(entries);
        entries.find_map(|entry| invariants.check(&entry, LogPosition::default(), &[]).err())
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
            let found = complaint(order, story);
            let agrees = found.as_ref().map_or(expected.is_none(), |it| {
                expected.is_some_and(|text| it.contains(text))
            });
            assert!(agrees, "{order:?} {story}: {found:?}");
        }
    }
}
