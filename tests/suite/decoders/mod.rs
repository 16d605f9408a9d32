//! Decodes arbitrary bytes as frames and as a journal. The fuzzer runs the same checks for longer.

mod journal;
pub mod kafka;
mod wire;

use std::panic::{catch_unwind, resume_unwind};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Runs `check` on random bytes. Most bytes are small, so that they form lengths, kinds and flags
/// that pass a decoder's first validation.
fn check_on_random_bytes(check: fn(&[u8])) {
    let byte =
        prop_oneof![8 => Just(0), 6 => 0..12u8, 1 => 128..144u8, 1 => Just(0xFF), 2 => any::<u8>()];
    let config = Config {
        failure_persistence: None,
        rng_seed: RngSeed::Fixed(crate::support::seed()),
        ..Config::default()
    };
    let result = TestRunner::new(Config {
        cases: config.cases * 8,
        ..config
    })
    .run(&prop::collection::vec(byte, 0..600), |bytes| {
        check(&bytes);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn frame_that_decodes_encodes_to_itself() {
    check_on_random_bytes(wire::frames);
}

#[test]
fn broker_answers_any_frames_and_commits_only_whole_batches() {
    check_on_random_bytes(wire::broker);
}

#[test]
fn clients_survive_any_frames() {
    check_on_random_bytes(wire::clients);
}

#[test]
fn any_kafka_request_is_answered_or_refused() {
    check_on_random_bytes(|bytes| {
        for &api in embarcadero_kafka::api::Api::ALL {
            let version = api.versions().cycle().nth(bytes.len()).unwrap();
            let header = [
                (api as i16).to_be_bytes(),
                version.to_be_bytes(),
                [0; 2],
                [0; 2],
                [0; 2],
            ];
            kafka::request_and_batch(&[header.as_flattened(), bytes].concat());
        }
    });
}

#[test]
fn any_journal_is_read_or_refused_without_a_large_allocation() {
    check_on_random_bytes(|bytes| {
        // A panic must not unwind through the allocation counter, so it is caught and resumed.
        let mut checked = Ok(());
        let allocated =
            allocation_counter::measure(|| checked = catch_unwind(|| journal::journal(bytes)))
                .bytes_max;
        checked.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(allocated < 64 << 20, "{allocated} bytes");
    });
}
