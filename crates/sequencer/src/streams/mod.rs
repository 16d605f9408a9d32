//! The tables of streams and their members. A replay of the log rebuilds
//! each table.
//!
//! The sequencer decides by these tables, and a reader without a server folds its own copy. Once a
//! table has reserved its memory, it allocates only for a stream's settings and erasures. No single
//! change takes long, except that a removal takes time for each member or erasure that it drops.

mod erasures;
mod hash_index;
mod members;
mod names;
mod table;

pub use erasures::{ErasedRange, ErasureTable};
pub(crate) use hash_index::{HashIndex, HashIndexKey};
pub use table::{StreamRecordCount, StreamTable, StreamTableV3};
