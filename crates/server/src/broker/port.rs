//! A broker's lane: headers go in with a note of who is to hear of them, and verdicts and notices come
//! out addressed to connections.

use std::collections::{BTreeMap, VecDeque};

use embarcadero_protocol::wire::BrokerFrame;
use embarcadero_protocol::{
    ClientSeq, Entry, GlobalSeq, LaneRequest, Refusal, SessionId, SessionNotice, Verdict,
};
use embarcadero_shm::{BroadcastReader, LaneWriter, MemberSlotView, Region};

use super::ConnectionId;

/// Who is to hear of something, and whether only once it is on disk.
#[derive(Clone, Copy, Default)]
pub struct Addressee {
    pub connection: ConnectionId,
    pub durable: bool,
}

/// What a header asks for.
#[derive(Clone, Copy)]
pub enum Subject {
    Session,
    Batch(ClientSeq),
}

pub type Mail = (ConnectionId, BrokerFrame<'static>);

pub struct Port {
    lane: LaneWriter,
    seat: MemberSlotView,
    journal: bool,
    /// Parallel to the lane's headers.
    tags: Box<[(Addressee, Subject)]>,
    /// Somebody waits for room, and nobody may overtake them.
    pub is_full: bool,
    notices: BroadcastReader,
    next_notice: u64,
    /// The connections of each session, and whether each waits for the disk.
    members: BTreeMap<(SessionId, ConnectionId), bool>,
    /// Mail that waits for the disk, with its entry. The lane frees no header before then, which bounds it.
    undurable: VecDeque<(u64, Mail)>,
    verdicts: Vec<(u64, GlobalSeq, Verdict)>,
}

impl Port {
    pub fn new(region: &Region, lane: LaneWriter) -> Self {
        let seat = region.active_slot();
        let journal = region.policy().has_journal;
        let slots = region.geometry().lane_slots;
        let notices = seat.notices();
        let tags = vec![(Addressee::default(), Subject::Session); slots as usize].into();
        let (is_full, members, undurable, verdicts) = Default::default();
        Self {
            next_notice: notices.head(),
            lane,
            seat,
            journal,
            tags,
            is_full,
            notices,
            members,
            undurable,
            verdicts,
        }
    }

    pub fn is_quarantined(&self) -> bool {
        self.lane.is_quarantined()
    }

    /// Whether anything that has gone in has yet to come out.
    pub fn is_busy(&self) -> bool {
        self.lane.unanswered() > 0 || !self.undurable.is_empty()
    }

    /// Room for a payload, if there is any. The sequencer stops its deadlines while there is none.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.is_full = self.is_full || !self.lane.reserve(len);
        (!self.is_full).then(|| self.lane.payload())
    }

    /// A batch waits in its socket for memory, which must stop the deadlines as a full lane does.
    pub fn plead_congestion(&mut self) {
        self.lane.report_congestion();
    }

    /// Writes the header of the reserved payload.
    #[inline]
    pub fn push(&mut self, request: LaneRequest, addressee: Addressee, subject: Subject) {
        let (position, _) = self.lane.push(request.encode());
        self.tags[position as usize % self.tags.len()] = (addressee, subject);
    }

    #[inline]
    pub fn publish(&mut self) {
        self.lane.publish();
    }

    pub fn enrol(
        &mut self,
        session: SessionId,
        Addressee {
            connection,
            durable,
        }: Addressee,
    ) {
        self.members.insert((session, connection), durable);
    }

    pub fn dismiss(&mut self, session: SessionId, connection: ConnectionId) {
        self.members.remove(&(session, connection));
    }

    /// Adds what can be told now to `mail`.
    pub fn collect(&mut self, mail: &mut Vec<Mail>) {
        if self.seat.follow() {
            self.notices = self.seat.notices();
        }
        self.lane.follow(&self.seat);
        let notices = self.notices.head();
        let committed = self.seat.committed();
        let durable = if self.journal {
            self.seat.durable()
        } else {
            u64::MAX
        };
        while let Some((_, due)) = self.undurable.pop_front_if(|waiting| waiting.0 <= durable) {
            mail.push(due);
        }
        let mut post = |addressee: Addressee, GlobalSeq(entry), frame| {
            if addressee.durable && entry > durable {
                self.undurable
                    .push_back((entry, (addressee.connection, frame)))
            } else {
                mail.push((addressee.connection, frame))
            }
        };
        self.lane.poll(committed, |position, raw| {
            self.verdicts
                .push((position, GlobalSeq(raw.global_seq), Verdict::of(raw)))
        });
        for (position, entry, verdict) in self.verdicts.drain(..) {
            let (addressee, subject) = self.tags[position as usize % self.tags.len()];
            let frame = match (subject, verdict) {
                (Subject::Batch(client_seq), _) => {
                    let verdict = verdict.with_original(|| self.lane.extra(position));
                    BrokerFrame::Verdict {
                        entry,
                        verdict,
                        client_seq,
                        original: verdict.original().unwrap_or_default(),
                    }
                }
                (Subject::Session, Verdict::Opened(_) | Verdict::NameTaken(_)) => {
                    BrokerFrame::Session {
                        entry,
                        verdict,
                        previous: ClientSeq(self.lane.extra(position)),
                        seed: 0,
                    }
                }
                (Subject::Session, _) => BrokerFrame::Session {
                    entry,
                    verdict,
                    previous: ClientSeq(0),
                    seed: 0,
                },
            };
            post(addressee, entry, frame);
        }
        for serial in
            std::mem::replace(&mut self.next_notice, notices).max(self.notices.oldest())..notices
        {
            let mut words = [[0; 8]];
            let Some(notice) = self
                .notices
                .copy(serial, &mut words)
                .ok()
                .and_then(|()| SessionNotice::decode(words[0]))
            else {
                continue;
            };
            let session = notice.session();
            let entry = SessionNotice::preceding_entry(&words[0]);
            let (frame, entry) = match notice {
                SessionNotice::Retry { first, last, .. } => (
                    BrokerFrame::Retry {
                        serial,
                        first,
                        last,
                    },
                    GlobalSeq(0),
                ),
                SessionNotice::Event(Entry::Gap { first, last, .. }) => {
                    (BrokerFrame::Gap { entry, first, last }, entry)
                }
                SessionNotice::Event(Entry::Ended { last, cause, .. }) => (
                    BrokerFrame::Ended {
                        entry,
                        verdict: Verdict::Refused(Refusal::Ended(cause), last),
                    },
                    entry,
                ),
                SessionNotice::Event(_) => continue,
            };
            for (&(_, connection), &durable) in self
                .members
                .range((session, 0)..=(session, ConnectionId::MAX))
            {
                post(
                    Addressee {
                        connection,
                        durable,
                    },
                    entry,
                    frame,
                );
            }
        }
    }
}
