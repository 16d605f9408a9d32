//! The server's side of the journal: writing it, folding it, and keeping it short.

mod archivist;
mod digest;
mod fold;
mod registry;
mod scribe;
pub mod snapshot;

pub use archivist::Archivist;
pub use digest::Digest;
pub use fold::Fold;
pub use registry::{Memo, Registry};
pub use scribe::Scribe;
