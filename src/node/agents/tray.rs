//! Headers on their way from a lane to an intake. They go in runs, so that each stage is a short loop.

use std::ops::Range;

use embarcadero_shm::LaneReader;

use super::Intake;
use crate::protocol::{Batch, Header, SessionId, Source};

/// The most headers taken from one source before the next has its turn.
pub const DRAIN: usize = 256;

/// A run of batches, and the header that ended it. What a stage has no room for waits here.
pub struct Tray {
    batches: Box<[Batch; DRAIN]>,
    unserved: Range<usize>,
    last: Option<Header>,
}

impl Default for Tray {
    fn default() -> Self {
        Self { batches: Box::new([Batch::default(); DRAIN]), unserved: 0..0, last: None }
    }
}

impl Tray {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unserved.is_empty() && self.last.is_none()
    }

    /// Takes at most `limit` headers. One that no correct producer wrote quarantines the lane.
    #[inline(never)]
    pub fn fill_from(&mut self, lane: &mut LaneReader, limit: usize) {
        let id = lane.id();
        self.unserved = 0..lane.take(&mut self.batches[..limit], |slot| Batch::decode(id, slot));
        if self.unserved.len() < limit
            && lane.backlog() > 0
            && lane.take(std::slice::from_mut(&mut self.last), |slot| {
                Header::decode(id, slot).map(Some)
            }) == 0
        {
            lane.quarantine();
        }
    }

    /// Takes a header that an earlier sequencer left unanswered, and says whether there was one.
    #[inline]
    pub fn fill_with_leftover(&mut self, lane: &mut LaneReader) -> bool {
        let Some(slot) = lane.leftovers().pop_front() else { return false };
        // Even one that has been overwritten since needs its entry, or its slot is never free.
        let source = Source { lane: lane.id(), position: slot.position };
        self.last = Header::decode(lane.id(), slot)
            .or(Some(Header::Close { source, session: SessionId::NONE }));
        true
    }

    /// Gives the intake what it has room for, and says whether that was anything.
    #[inline]
    pub fn serve(&mut self, intake: &mut impl Intake) -> bool {
        let mut taken = 0;
        if !self.unserved.is_empty() {
            taken = intake.batches(&self.batches[self.unserved.clone()]);
            self.unserved.start += taken;
        }
        if let Some(header) = self.last.take_if(|_| self.unserved.is_empty() && intake.has_room()) {
            intake.header(header);
            taken += 1;
        }
        taken > 0
    }
}
