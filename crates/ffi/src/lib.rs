//! Embarcadero's client as a C library. `docs/c.md` describes its use.
//!
//! `include/embarcadero.h` is generated from this crate, with its comments. To update the header,
//! run `EMBARCADERO_WRITE_HEADER=1 cargo test -p embarcadero-c header`.
//!
//! # Safety
//! A parameter that is an `Option` of a reference or of a `Box` is a pointer that may be NULL. The
//! header's opening comment, in `cbindgen.toml`, has the rules that a caller must keep.

// The types have the names that C programs use, and all functions have one contract.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod batch;
mod error;
mod log;
mod publisher;
mod reader;
mod record;
mod waiting;
mod worker;

pub use error::emb_status;
