//! A broker in the sequencer's process, which on a small host steps the sequencer itself.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero::{Broker, Log, Sequencer};

use crate::support::network::private_address;
use crate::support::{numbers, settings, texts, wait_until};

#[test]
fn each_record_is_ordered_once_while_the_broker_and_the_sequencer_stop_in_turn() {
    const RECORDS: u64 = 2000;
    let dir = tempfile::tempdir().unwrap();
    let settings = settings(&[]);
    let address = private_address();
    let mut sequencer = Sequencer::start(&dir, &settings).unwrap();
    let log = sequencer.log();
    let mut broker = Broker::start(&log, &address, &settings).unwrap();
    let acknowledged = AtomicU64::new(0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut publisher = Log::connect(&address).unwrap().publisher().open().unwrap();
            for number in 1..=RECORDS {
                publisher.send(number.to_string().as_bytes()).unwrap();
                publisher.flush().unwrap();
                acknowledged.store(number, Relaxed);
            }
        });
        let await_records = |count| {
            wait_until("the publisher goes on", || {
                acknowledged.load(Relaxed) >= count
            });
        };
        for round in 0..4 {
            await_records(round * 400 + 200);
            drop(broker);
            // The sequencer must go on without a broker.
            log.publisher().open().unwrap().close().unwrap();
            broker = Broker::start(&log, &address, &settings).unwrap();

            await_records(round * 400 + 400);
            drop(sequencer);
            sequencer = Sequencer::start(&dir, &settings).unwrap();
        }
        await_records(RECORDS);
        assert_eq!(texts(&sequencer.log()), numbers(1..=RECORDS));
    });
}
