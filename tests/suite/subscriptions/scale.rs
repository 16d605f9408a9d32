//! Thousands of readers, appends and calls in one process.

use std::fs;

use embarcadero::{Batch, Log, Reader, StreamSeq, Visibility};
use futures_util::future::try_join_all;

use super::append;
use crate::support::awaiting::{block_on, on_both_transports};
use crate::support::network::ServerWithBrokers;
use crate::support::process::in_own_process;
use crate::support::{counter, numbers};

fn count_entries(dir: &str) -> usize {
    fs::read_dir(dir).unwrap().count()
}

/// Sends the record `round` to each stream.
fn publish_round(cluster: &ServerWithBrokers, streams: &[embarcadero::Stream], round: u64) {
    let mut publisher = cluster.site.log().publisher().open().unwrap();
    for stream in streams {
        let mut batch = Batch::new();
        batch.set_stream(stream);
        batch.push(format!("{} {round}", stream.name).as_bytes());
        publisher.send_batch(&batch).unwrap();
    }
    publisher.close().unwrap();
}

async fn expect_round(reader: &mut Reader, round: u64) -> embarcadero::Result<()> {
    let record = reader.next_async().await.unwrap()?;
    assert_eq!(record.data, format!("{} {round}", record.stream).as_bytes());
    assert_eq!(record.stream_seq.0, round);
    Ok(())
}

#[test]
fn ten_thousand_readers_share_a_few_threads_and_descriptors_and_survive_their_broker() {
    in_own_process(|| {
        let mut cluster = ServerWithBrokers::start(2, &["broker.max_subscriptions=20000"]);
        let names = (0..10_000).map(|number| format!("room-{number}"));
        let streams = cluster.log().create_streams(names, Visibility::Public);
        let streams = streams.unwrap();
        for is_remote in [true, false] {
            let threads = count_entries("/proc/self/task");
            let descriptors = count_entries("/proc/self/fd");
            let log = if is_remote {
                cluster.log()
            } else {
                cluster.site.log()
            };
            let open = |stream| log.reader().stream(stream).follow().open_async();
            let mut readers = block_on(try_join_all(streams.iter().map(open))).unwrap();
            for round in 1..=4 {
                if is_remote {
                    publish_round(&cluster, &streams, round);
                } else if round == 4 {
                    // The local readers have read the first rounds, and now wait for this one.
                    publish_round(&cluster, &streams, 5);
                }
                // The readers are on one of the brokers, with frames on their way.
                if is_remote && round < 3 {
                    let index = round as usize - 1;
                    cluster.kill(index);
                    cluster.restart_broker(index);
                }
                let reads = readers.iter_mut().map(|it| expect_round(it, round));
                block_on(try_join_all(reads)).unwrap();
                assert!(count_entries("/proc/self/task") <= threads + 4);
                assert!(count_entries("/proc/self/fd") <= descriptors + 16);
            }
            if !is_remote {
                let reads = readers.iter_mut().map(|it| expect_round(it, 5));
                block_on(try_join_all(reads)).unwrap();
            }
        }
    });
}

#[test]
fn reader_that_is_not_polled_delays_no_other_and_misses_nothing() {
    on_both_transports(|_, log| {
        let streams = log.create_streams(["busy", "quiet"], Visibility::Public);
        let streams = streams.unwrap();
        let open = |stream| block_on(log.reader().stream(stream).follow().open_async()).unwrap();
        let [mut idle, mut polled] = [open(&streams[0]), open(&streams[1])];
        let mut publisher = log.publisher().stream(&streams[0]).open().unwrap();
        // This is more than the sockets' buffers and the region hold.
        for _ in 0..4000 {
            publisher.send(&[7; 10_000]).unwrap();
        }
        publisher.close().unwrap();
        append(&log, &streams[1], &["hello"]);
        assert_eq!(
            block_on(polled.next_async()).unwrap().unwrap().data,
            b"hello"
        );
        for number in 1..=4000 {
            let record = block_on(idle.next_async()).unwrap().unwrap();
            assert_eq!(record.stream_seq.0, number);
        }
    });
}

#[test]
fn thousands_of_appends_in_flight_keep_the_order_of_their_calls() {
    on_both_transports(|_, log| {
        let publisher = log.publisher().window(64, 1 << 20).open().unwrap();
        let start = |text: &String| {
            let mut batch = Batch::new();
            batch.push(text.as_bytes());
            publisher.append_async(&batch)
        };
        let mut appends: Vec<_> = numbers(1..=5000).iter().map(start).collect();
        appends.reverse();
        let receipts = block_on(try_join_all(appends)).unwrap();
        let found = receipts.iter().map(|receipt| receipt.stream_seq.0);
        assert!(found.eq((1..=5000).rev()));
        assert_eq!(crate::support::texts(&log), numbers(1..=5000));
    });
}

#[test]
fn thousands_of_cursor_saves_at_once_all_succeed_and_share_syncs() {
    on_both_transports(|cluster, log: Log| {
        cluster.site.publish(b"1\n2\n");
        let open = |name: &String| log.reader().cursor(name).follow().open_async();
        let mut readers = block_on(try_join_all(numbers(1..=3000).iter().map(open))).unwrap();
        let reads = readers
            .iter_mut()
            .map(async |it| it.next_async().await.unwrap());
        block_on(try_join_all(reads.collect::<Vec<_>>())).unwrap();
        let before = counter(&log, "journal_syncs");
        let saves = readers
            .iter_mut()
            .map(|it| it.save_cursor_async(StreamSeq(1)));
        block_on(try_join_all(saves)).unwrap();
        let syncs = counter(&log, "journal_syncs") - before;
        assert!(syncs <= 1000, "{syncs} syncs");
        cluster.site.lose_region();
        cluster.serve();
        let cursors = cluster.site.log().cursors().unwrap();
        assert_eq!(cursors.len(), 3000);
        assert!(cursors.iter().all(|cursor| cursor.position.0 == 1));
    });
}

#[test]
fn subscriptions_keep_no_copy_of_their_last_batch_in_the_broker() {
    let cluster = ServerWithBrokers::start(1, &[]);
    let log = cluster.log();
    // A reader of events runs its own scan, and so loads each payload itself.
    let open = |_| log.reader().events().follow().open_async();
    let mut readers = block_on(try_join_all((0..500).map(open))).unwrap();
    let before = cluster.brokers[0].status_field("RssAnon:");
    cluster.site.publish(&[b'x'; 120_000]);
    for reader in &mut readers {
        assert_eq!(reader.next().unwrap().unwrap().data.len(), 120_000);
    }
    let growth_kib = cluster.brokers[0]
        .status_field("RssAnon:")
        .saturating_sub(before);
    assert!(growth_kib < 16 << 10, "{growth_kib} KiB");
}
