//! The server's side of the journal: writing it, folding it, indexing it, and keeping it short.

mod archivist;
mod courier;
mod cursors;
mod digest;
mod fold;
pub mod graft;
mod indexer;
mod merge;
mod registry;
mod scribe;
mod shelf;
pub mod snapshot;
mod source_policy;
mod standings;
mod tokens;

pub use archivist::{Archivist, Refold};
pub use courier::Courier;
pub use cursors::Cursors;
pub use digest::Digest;
pub use fold::Fold;
pub use indexer::Indexer;
pub use registry::Registry;
pub use scribe::{Condition, Scribe};
pub use shelf::Shelf;
pub use source_policy::SourcePolicy;
pub use tokens::TokenHistory;
