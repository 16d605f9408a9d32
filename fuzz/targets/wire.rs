//! Frames by themselves, to a broker, and to its clients.

#![no_main]

#[path = "../../tests/suite/decoders/wire.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::frames(bytes);
    checks::broker(bytes);
    checks::clients(bytes);
});
