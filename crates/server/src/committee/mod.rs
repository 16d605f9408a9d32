//! The role of a committee's member: one of several servers that share a region, of which one
//! orders and the others stand by.
//!
//! | file | job |
//! | --- | --- |
//! | `joining` | the member's steps of start-up |
//! | `region_finder` | finds or creates the committee's region |
//! | `history` | chooses the journal that a new region continues |
//! | `context` | the member's slot, and its view of the other members |
//! | `failure_detector` | judges who is alive, and who should take over |
//! | `controller` | takes over, hands over, steps down and leaves |
//! | `standby_replay` | keeps a standby's state up to date |
//!
//! None of these makes a takeover safe. The ballot in the `embarcadero-shm` crate alone does.

mod context;
mod controller;
mod failure_detector;
mod history;
mod joining;
mod region_finder;
mod standby_replay;

pub(crate) use joining::MemberStartup;
