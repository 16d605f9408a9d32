//! Publishing and reading from async code, on a minimal executor.

use std::pin::{Pin, pin};
use std::task::{Context, Waker};
use std::time::Duration;

use embarcadero::{Batch, ErrorCode, StreamSeq, Visibility};
use nix::sys::signal::SIGCONT;

use crate::support::awaiting::{block_on, on_both_transports};
use crate::support::process::TestServer;
use crate::support::{numbers, wait_until};

fn is_pending<T>(future: Pin<&mut impl Future<Output = T>>) -> bool {
    future
        .poll(&mut Context::from_waker(Waker::noop()))
        .is_pending()
}

#[test]
fn records_that_are_awaited_come_back_in_order() {
    on_both_transports(|_, log| {
        block_on(async {
            let builder = log
                .publisher()
                .client("task")
                .checkpoint([1; 16])
                .window(4, 4096)
                .batch_size(100);
            let mut publisher = builder.open_async().await?;
            for number in numbers(1..=5000) {
                publisher.send_async(number.as_bytes()).await?;
            }
            assert_eq!(publisher.flush_async().await?.records, 5000);
            assert_eq!(publisher.checkpoint_async().await?, Some([1; 16]));
            publisher.close_async().await?;

            let mut reader = log.reader().cursor("task").open_async().await?;
            let mut found = Vec::new();
            while let Some(record) = reader.next_async().await {
                found.push(String::from_utf8(record?.data).unwrap());
            }
            assert_eq!(found, numbers(1..=5000));
            reader.save_cursor_async(StreamSeq(4999)).await?;
            assert_eq!(log.reader().cursor("task").open()?.count(), 1);
            Ok::<_, embarcadero::Error>(())
        })
        .unwrap()
    });
}

#[test]
fn append_that_is_awaited_gets_its_receipt_or_its_refusal() {
    on_both_transports(|_, log| {
        log.create_stream("room", Visibility::Public).unwrap();
        block_on(async {
            assert_eq!(
                log.stream_async("typo").await.unwrap_err().code(),
                ErrorCode::UnknownStream
            );
            let room = log.stream_async("room").await?;
            let publisher = log.publisher().stream(&room).open_async().await?;
            let mut batch = Batch::new();
            batch.set_key("k");
            batch.push(b"hello");
            for is_retry in [false, true] {
                let receipt = publisher.append_async(&batch).await?;
                assert_eq!((receipt.stream_seq.0, receipt.deduplicated), (1, is_retry));
            }
            batch.push(b"again");
            assert_eq!(
                publisher.append_async(&batch).await.unwrap_err().code(),
                ErrorCode::IdempotencyKeyReused
            );
            Ok::<_, embarcadero::Error>(())
        })
        .unwrap()
    });
}

#[test]
fn futures_give_way_while_the_server_is_frozen_and_lose_nothing_when_dropped() {
    on_both_transports(|cluster, log| {
        let mut publisher = log.publisher().window(1, 1).batch_size(0).open().unwrap();
        let mut reader = log.reader().follow().open().unwrap();
        cluster.site.server().freeze();
        block_on(publisher.send_async(b"1")).unwrap();
        assert!(is_pending(pin!(publisher.send_async(b"dropped"))));
        assert!(is_pending(pin!(publisher.flush_async())));
        assert!(is_pending(pin!(reader.next_async())));
        cluster.site.server().signal(SIGCONT);

        block_on(publisher.send_async(b"2")).unwrap();
        assert_eq!(block_on(reader.next_async()).unwrap().unwrap().data, b"1");
        assert_eq!(reader.next().unwrap().unwrap().data, b"2");
        assert!(is_pending(pin!(reader.next_async())));
        publisher.send(b"3").unwrap();
        assert_eq!(reader.next().unwrap().unwrap().data, b"3");
    });
}

#[test]
fn reader_whose_future_was_dropped_outlasts_an_outage_longer_than_its_timeout() {
    on_both_transports(|cluster, log| {
        let timeout = Duration::from_secs(1);
        let open = || log.reader().follow().timeout(timeout).open().unwrap();
        let [mut idle, mut waiting] = [open(), open()];
        assert!(is_pending(pin!(idle.next_async())));
        cluster.site.stop();
        let error = block_on(waiting.next_async()).unwrap().unwrap_err();
        assert_eq!(error.code(), ErrorCode::NoServer);
        cluster.serve();
        cluster.site.publish(b"1");
        wait_until("the connection has heard of the server", || {
            log.reader()
                .open()
                .is_ok_and(|mut it| it.next().is_some_and(|it| it.is_ok()))
        });
        assert_eq!(block_on(idle.next_async()).unwrap().unwrap().data, b"1");
    });
}

#[test]
fn send_does_not_overtake_earlier_appends_when_later_ones_are_dropped() {
    let mut server = TestServer::serving(&[]);
    let log = server.log();
    let publisher = log.publisher().open().unwrap();
    server.server().freeze();
    let mut batch = Batch::new();
    batch.push(&[b'x'; 100_000]);
    // These are more than the lane holds.
    let appends: Vec<_> = (0..40).map(|_| publisher.append_async(&batch)).collect();
    let mut sender = publisher.clone();
    let send = std::thread::spawn(move || sender.send(b"last").and_then(|_| sender.flush()));
    std::thread::sleep(Duration::from_millis(200));
    for _ in 0..200 {
        drop(publisher.append_async(&batch));
    }
    std::thread::sleep(Duration::from_millis(200));
    server.server().signal(SIGCONT);
    for append in appends {
        block_on(append).unwrap();
    }
    send.join().unwrap().unwrap();
    let mut records = log.reader().open().unwrap().map(Result::unwrap);
    assert!(records.position(|record| record.data == b"last").unwrap() >= 40);
}
