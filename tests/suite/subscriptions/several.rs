//! One reader for a list of streams or a prefix.

use embarcadero::{Brokers, ErrorCode, Log, TokenKind, Visibility};

use super::{append, next_texts, read_texts};
use crate::support::awaiting::{block_on, on_both_transports};
use crate::support::network::ServerWithBrokers;

#[test]
fn list_and_prefix_give_their_streams_in_the_order_of_the_log() {
    on_both_transports(|_, log| {
        let names = ["room/a", "room/b", "roomy", "other"];
        let streams = log.create_streams(names, Visibility::Public).unwrap();
        for (text, index) in [("1", 1), ("2", 3), ("3", 0), ("4", 2), ("5", 1)] {
            append(&log, &streams[index], &[text]);
        }
        let twice = log.reader().stream(&streams[0]).stream(&streams[1]);
        assert_eq!(read_texts(twice), ["1", "3", "5"]);
        let rooms = || log.reader().prefix("room/");
        assert_eq!(read_texts(rooms()), ["1", "3", "5"]);
        assert_eq!(read_texts(rooms().last(2)), ["3", "5"]);
        assert_eq!(read_texts(rooms().reverse()), ["5", "3", "1"]);
        let overlapping = rooms().streams([&streams[1], &streams[3]]);
        assert_eq!(read_texts(overlapping), ["1", "2", "3", "5"]);
        assert!(read_texts(log.reader().streams([])).is_empty());

        let mut follower = rooms().last(0).follow().open().unwrap();
        let later = log.create_stream("room/c", Visibility::Public).unwrap();
        append(&log, &streams[2], &["6"]);
        append(&log, &later, &["7"]);
        assert_eq!(next_texts(&mut follower, 1), ["7"]);
    });
}

#[test]
fn streams_are_added_and_removed_while_the_reader_runs() {
    on_both_transports(|_, log| {
        let streams = log.create_streams(["a", "b"], Visibility::Public).unwrap();
        let [a, b] = [&streams[0], &streams[1]];
        for is_async in [false, true] {
            let mut reader = log.reader().streams([a]).last(0).follow().open().unwrap();
            append(&log, b, &["before"]);
            append(&log, a, &["1"]);
            assert_eq!(next_texts(&mut reader, 1), ["1"]);
            if is_async {
                block_on(reader.add_stream_async(b)).unwrap();
            } else {
                reader.add_stream(b).unwrap();
            }
            append(&log, b, &["2"]);
            append(&log, a, &["3", "in the same batch"]);
            append(&log, a, &["on its way"]);
            assert_eq!(next_texts(&mut reader, 2), ["2", "3"]);
            reader.remove_stream(a).unwrap();
            append(&log, a, &["after"]);
            append(&log, b, &["4"]);
            assert_eq!(next_texts(&mut reader, 1), ["4"]);
        }
        let mut of_one = log.reader().stream(a).open().unwrap();
        let error = of_one.add_stream(b).unwrap_err();
        assert_eq!(error.code(), ErrorCode::Invalid);
    });
}

#[test]
fn cursor_of_several_streams_resumes_within_a_batch_and_survives_a_restart() {
    on_both_transports(|cluster, log| {
        let names = ["job/a", "job/b", "other"];
        let streams = log.create_streams(names, Visibility::Public).unwrap();
        append(&log, &streams[0], &["1"]);
        append(&log, &streams[2], &["x"]);
        append(&log, &streams[1], &["2", "3"]);
        let list = || log.reader().streams(&streams[..2]).cursor("c");
        let prefix = || log.reader().prefix("job/").cursor("c");
        for (builder, count) in [(list(), 2), (prefix(), 1)] {
            let mut reader = builder.open().unwrap();
            let last = reader.nth(count - 1).unwrap().unwrap();
            reader.save_cursor(last.position).unwrap();
        }
        cluster.site.stop();
        cluster.serve();
        assert_eq!(read_texts(list()), ["3"]);
        assert_eq!(read_texts(prefix()), ["2", "3"]);
        assert_eq!(read_texts(log.reader().all().cursor("c")).len(), 4);
    });
}

#[test]
fn reader_of_a_prefix_gets_a_private_stream_only_while_it_is_a_member() {
    let cluster = ServerWithBrokers::start(1, &["auth.required=true"]);
    let admin = cluster.site.log();
    let token = admin.create_token("bob", TokenKind::default().user());
    let bob = Log::connect(Brokers::new(cluster.broker_list()).token(token.unwrap())).unwrap();
    let open = admin.create_stream("r/open", Visibility::Public).unwrap();
    let closed = admin.create_stream("r/shut", Visibility::Private).unwrap();
    admin
        .grant("r/shut", embarcadero_io::process_actor().as_ref())
        .unwrap();

    let mut reader = bob.reader().prefix("r/").follow().open().unwrap();
    append(&admin, &closed, &["before the grant"]);
    append(&admin, &open, &["1"]);
    assert_eq!(next_texts(&mut reader, 1), ["1"]);
    admin.grant("r/shut", "user:bob").unwrap();
    append(&admin, &closed, &["2"]);
    assert_eq!(next_texts(&mut reader, 1), ["2"]);
    admin.revoke("r/shut", "user:bob").unwrap();
    append(&admin, &closed, &["after the revocation"]);
    append(&admin, &open, &["3"]);
    assert_eq!(next_texts(&mut reader, 1), ["3"]);
    assert_eq!(read_texts(bob.reader().prefix("r/")), ["1", "3"]);
}

#[test]
fn removing_a_deleted_stream_keeps_the_one_that_has_its_name_now() {
    on_both_transports(|_, log| {
        let old = log.create_stream("room", Visibility::Public).unwrap();
        let mut reader = log.reader().streams([&old]).follow().open().unwrap();
        log.delete_stream("room").unwrap();
        let new = log.create_stream("room", Visibility::Public).unwrap();
        reader.add_stream(&new).unwrap();
        reader.remove_stream(&old).unwrap();
        append(&log, &new, &["kept"]);
        assert_eq!(next_texts(&mut reader, 1), ["kept"]);
    });
}

#[test]
fn stream_that_the_broker_has_no_room_for_is_refused_and_the_reader_goes_on() {
    let cluster = ServerWithBrokers::start(1, &["broker.max_subscriptions=3"]);
    let log = cluster.log();
    let names: Vec<_> = (0..100).map(|number| format!("s{number}")).collect();
    let streams = log.create_streams(&names, Visibility::Public).unwrap();
    let mut reader = log.reader().streams(&streams[..1]).follow().open().unwrap();
    append(&log, &streams[0], &["1"]);
    assert_eq!(next_texts(&mut reader, 1), ["1"]);
    // A broker's only subscription may have any number of streams.
    let mut other = log.reader().stream(&streams[0]).follow().open().unwrap();
    assert_eq!(next_texts(&mut other, 1), ["1"]);
    let refusal = |stream| Some((stream, reader.add_stream(stream).err()?));
    let (refused, error) = streams.iter().find_map(refusal).unwrap();
    assert_eq!(error.code(), ErrorCode::TableFull);
    for stream in streams[90..].iter().cycle().take(1000) {
        assert_eq!(
            reader.add_stream(stream).unwrap_err().code(),
            ErrorCode::TableFull
        );
    }
    append(&log, refused, &["not read"]);
    append(&log, &streams[1], &["2"]);
    assert_eq!(next_texts(&mut reader, 1), ["2"]);
}
