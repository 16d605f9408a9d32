//! Gives the stream rules, and shadow mode's model of them, access to the payloads in the lanes.

use embarcadero_protocol::LaneId;
use embarcadero_sequencer::PayloadReader;
use embarcadero_shm::LanePayloadView;

/// Reads payloads from the region's lanes for the stream rules.
pub struct LanePayloadReader(pub Box<[LanePayloadView]>);

impl PayloadReader for LanePayloadReader {
    #[inline]
    fn read(&self, lane: LaneId, offset: u64, into: &mut [u8]) {
        // The copy fails only if a broken producer has overwritten a payload that has no verdict
        // yet. The payload's checksum reveals that later.
        let _ = self.0[lane.index()].copy(offset, into);
    }
}
