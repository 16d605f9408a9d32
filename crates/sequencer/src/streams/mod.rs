//! The tables of streams, their members and their idempotency keys. A replay of the log rebuilds
//! each table.
//!
//! The sequencer decides by these tables, and a reader without a server folds its own copy. Once a
//! table has reserved its memory, it allocates only for a stream's settings and erasures. No single
//! change takes long, except that a removal takes time for each member or erasure that it drops.

mod erasures;
mod hash_index;
mod keys;
mod members;
mod names;
mod table;

pub use erasures::{ErasedRange, ErasureTable};
pub use hash_index::HashIndexKey;
pub use keys::{IdempotencyKeyRow, IdempotencyKeyTable};
pub use table::{StreamRecordCount, StreamTable, StreamTableV3};
