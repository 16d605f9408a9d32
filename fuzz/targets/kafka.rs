//! Fuzzes the decoders of Kafka's requests and record batches.

#![no_main]

#[path = "../../tests/suite/decoders/kafka.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| checks::request_and_batch(bytes));
