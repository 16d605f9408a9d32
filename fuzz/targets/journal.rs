//! Fuzzes the decoders of segments, manifests, snapshots and region files.

#![no_main]

#[path = "../../tests/suite/decoders/journal.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| checks::journal(bytes));
