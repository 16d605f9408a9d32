//! A member slot is everything that one sequencer writes in the region: the GOI (global order
//! index), verdicts, notices, watermarks and counters.
//!
//! A lone server's region has one slot. A committee's region has one for each member, and clients
//! follow the slot with the highest started term.

mod takeover;
mod view;
mod writer;

pub(crate) use takeover::{MemberCommitRight, RegionBallotMemory};
pub use view::{LaneFillLevel, MemberSlotState, MemberSlotView};
#[cfg(test)]
pub(crate) use writer::distance_past;
pub(crate) use writer::mark_serving;
pub use writer::{HeaderAnswer, MemberSlotWriter};
