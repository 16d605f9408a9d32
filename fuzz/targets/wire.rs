//! Fuzzes wire frames: in the decoders alone, as input to a broker, and as input to its clients.

#![no_main]

#[path = "../../tests/suite/decoders/wire.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::frames(bytes);
    checks::broker(bytes);
    checks::clients(bytes);
});
