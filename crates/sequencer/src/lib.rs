//! The sequencer's decisions. This crate has no clock, thread or I/O, so the same code runs in the
//! server and in tests on virtual time.
//!
//! A [`Shard`] puts the batches of its sessions in order. The [`StreamRuleEnforcer`] then number
//! each batch or refuse it. Both change their lasting state only by applying the entries that they
//! decide, so replaying the log through [`SequencerState::apply`] rebuilds that state.
//! [`ShardModel`] and [`StreamRulesModel`] are a simple second implementation, against which both
//! are checked.
//!
//! This crate is a part of the `embarcadero` crate, and has no stable API of its own.

#![forbid(unsafe_code)]

mod atomic_rules;
mod change_rules;
mod hold_buffer;
pub mod keys;
mod leases;
mod limits;
mod model;
mod name_index;
mod producers;
mod range_sets;
mod refusals;
mod session_slots;
mod session_table;
mod shard;
mod sorted_lists;
mod state;
mod stream_rules;
pub mod streams;
mod tenant_shares;
mod timer_heap;

pub use leases::LeaseTable;
pub use limits::SequencerLimits;
pub use model::{ShardModel, StreamRulesModel};
pub use session_table::SessionTable;
pub use shard::{
    ClientSessionRow, InOrderFilter, LaneDrainProgress, Shard, ShardInput, ShardOutput,
};
pub use state::{
    SavedSequencerState, SavedSequencerStateV2, SavedSequencerStateV3, SequencerState,
};
pub use stream_rules::{EntrySeqAndAge, KeyWait, PayloadReader, StreamRuleEnforcer};
