//! What a publisher reads from the seat beside its verdicts: the watermarks, and its notices.

use std::collections::VecDeque;

use embarcadero_protocol::SessionNotice;
use embarcadero_shm::{BroadcastReader, MemberSlotView, Region};

use crate::outbox::Outbox;

pub struct Inbox {
    seat: MemberSlotView,
    journal: bool,
    watermark: u64,
    notices: BroadcastReader,
    unread: std::ops::Range<u64>,
    /// Events of the session, each with the entry that the watermark has yet to cover.
    deferred: VecDeque<(u64, SessionNotice)>,
}

impl Inbox {
    pub fn new(region: &Region) -> Self {
        let seat = region.active_slot();
        let journal = region.policy().has_journal;
        let notices = seat.notices();
        let head = seat.notices().head();
        Self {
            seat,
            journal,
            watermark: 0,
            notices,
            unread: head..head,
            deferred: VecDeque::new(),
        }
    }

    /// With no journal, an entry is as durable as it will ever be once it is ordered.
    #[inline]
    pub fn durable(&self) -> u64 {
        if self.journal {
            self.seat.durable()
        } else {
            self.seat.committed()
        }
    }

    #[inline]
    pub fn has_become_durable(&self) -> bool {
        self.durable() != self.watermark
    }

    pub fn stamp(&self) -> u64 {
        self.seat.stamp()
    }

    /// The seat that the last watermark is from.
    #[inline]
    pub fn seat(&self) -> &MemberSlotView {
        &self.seat
    }

    /// Goes on with the seat of a member that has taken over, if one has.
    #[inline]
    pub fn follow(&mut self) {
        if self.seat.follow() {
            self.notices = self.seat.notices();
        }
    }

    /// Notes how far the notices reach, and then returns the watermark up to which verdicts count.
    pub fn look(&mut self, durable: bool) -> u64 {
        self.follow();
        self.unread.end = self.notices.head();
        self.watermark = if durable {
            self.durable()
        } else {
            self.seat.committed()
        };
        self.watermark
    }

    /// Gives the outbox, which has the verdicts up to `watermark`, the notices that it can rely on.
    /// Returns the entry of the last event among them, or zero.
    pub fn deliver<B>(&mut self, outbox: &mut Outbox<B>, watermark: u64) -> u64 {
        while let Some(position) = self.unread.next() {
            let mut words = [[0; 8]];
            if self.notices.copy(position, &mut words).is_err() {
                self.unread.start = self.notices.oldest();
                continue;
            }
            match SessionNotice::decode(words[0])
                .filter(|it| Some(it.session()) == outbox.session())
            {
                Some(event @ SessionNotice::Event(_)) => self
                    .deferred
                    .push_back((SessionNotice::preceding_entry(&words[0]).0, event)),
                Some(request) => outbox.on_notice(request),
                None => {}
            }
        }
        let mut heard = 0;
        while let Some((entry, event)) = self
            .deferred
            .pop_front_if(|deferred| deferred.0 <= watermark)
        {
            outbox.on_notice(event);
            heard = entry;
        }
        heard
    }
}
