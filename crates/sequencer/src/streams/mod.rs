//! The tables of streams, their members and their idempotency keys. A replay of the log rebuilds
//! each table.
//!
//! The sequencer decides by these tables, and a reader without a server folds its own copy. Once a
//! table has reserved its memory it never allocates, and no single change to it takes long.

mod hash_index;
mod keys;
mod members;
mod table;

pub use hash_index::HashIndexKey;
pub use keys::{IdempotencyKeyRow, IdempotencyKeyTable};
pub use table::{StreamRecordCount, StreamTable, StreamTableV3};
