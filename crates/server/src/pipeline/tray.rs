//! Headers on their way from a lane to an intake. They go in runs, so that each stage is a short loop.
//!
//! A batch that comes before its turn is mostly ahead by one lane's run. So it is set *aside*, and tried
//! again after the other lanes, which is cheaper than holding it. To the shard it has only come later.

use std::ops::Range;

use embarcadero_protocol::{BatchHeader, HeaderId, LaneHeader, SessionId};
use embarcadero_shm::LaneReader;

use super::HeaderSink;

/// The most headers taken from one source before the next has its turn.
pub const DRAIN: usize = 256;
/// The most batches that are set aside.
const ASIDE: usize = 8 * DRAIN;

/// A run of batches, and the header that ended it. What a stage has no room for waits here.
pub struct IngestBuffer {
    batches: Box<[BatchHeader; DRAIN]>,
    unserved: Range<usize>,
    last: Option<LaneHeader>,
    /// In the order of their arrival. Only other batches may overtake them.
    aside: Vec<BatchHeader>,
    spare: Vec<BatchHeader>,
}

impl Default for IngestBuffer {
    fn default() -> Self {
        let [aside, spare] = [(); 2].map(|()| Vec::with_capacity(ASIDE));
        Self {
            batches: Box::new([BatchHeader::default(); DRAIN]),
            unserved: 0..0,
            last: None,
            aside,
            spare,
        }
    }
}

impl IngestBuffer {
    #[inline]
    pub fn can_fill(&self) -> bool {
        self.unserved.is_empty() && self.last.is_none()
    }

    /// Whether the intake has had all that was taken from the lanes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.can_fill() && self.aside.is_empty()
    }

    /// Takes at most `limit` headers. One that no correct producer wrote quarantines the lane.
    #[inline(never)]
    pub fn fill_from(&mut self, lane: &mut LaneReader, limit: usize) {
        let id = lane.id();
        self.unserved = 0..lane.take(&mut self.batches[..limit], |slot| {
            BatchHeader::decode(id, slot)
        });
        if self.unserved.len() < limit
            && lane.backlog() > 0
            && lane.take(std::slice::from_mut(&mut self.last), |slot| {
                LaneHeader::decode(id, slot).map(Some)
            }) == 0
        {
            lane.quarantine();
        }
    }

    /// Takes a header that an earlier sequencer left unanswered, and says whether there was one.
    #[inline]
    pub fn fill_with_leftover(&mut self, lane: &mut LaneReader) -> bool {
        let Some(slot) = lane.unanswered().pop_front() else {
            return false;
        };
        // Even one that has been overwritten since needs its entry, or its slot is never free.
        let source = HeaderId {
            lane: lane.id(),
            position: slot.position,
        };
        self.last = LaneHeader::decode(lane.id(), slot).or(Some(LaneHeader::Close {
            source,
            session: SessionId::NONE,
        }));
        true
    }

    /// Gives the intake what it has room for, and says whether that was anything.
    #[inline]
    pub fn serve(&mut self, intake: &mut impl HeaderSink) -> bool {
        let mut worked = false;
        if !self.unserved.is_empty() {
            if self.aside.len() + self.unserved.len() > ASIDE {
                worked = self.settle(intake);
            }
            let end = self
                .unserved
                .end
                .min(self.unserved.start + ASIDE - self.aside.len());
            let taken = intake.sift(
                &mut self.batches[self.unserved.start..end],
                &mut self.aside,
                false,
            );
            self.unserved.start += taken;
            worked |= taken > 0;
        }
        if self.unserved.is_empty() && self.last.is_some() {
            worked |= self.settle(intake);
            if let Some(header) = self
                .last
                .take_if(|_| self.aside.is_empty() && intake.has_room())
            {
                intake.header(header);
                worked = true;
            }
        }
        worked
    }

    /// Tries those that are aside again, and says whether any stay there.
    #[inline]
    pub fn retry(&mut self, intake: &mut impl HeaderSink) -> bool {
        if !self.aside.is_empty() {
            std::mem::swap(&mut self.aside, &mut self.spare);
            let taken = intake.sift(&mut self.spare, &mut self.aside, true);
            self.aside.extend(self.spare.drain(..).skip(taken));
        }
        !self.aside.is_empty()
    }

    /// Gives the intake those that are aside, to hold if it must. Says whether it had room for any.
    #[inline]
    pub fn settle(&mut self, intake: &mut impl HeaderSink) -> bool {
        !self.aside.is_empty() && self.aside.drain(..intake.batches(&self.aside)).len() > 0
    }
}
