//! A tenant that takes all that it can get of a table leaves the others their shares.

use embarcadero::ErrorCode::TableFull;
use embarcadero::{Batch, GroupSettings, Log, Order, Result, SessionId, Visibility};
use embarcadero_protocol::wire::BrokerFrame;
use embarcadero_protocol::{ClientIdentity, Verdict};

use super::{ListeningServer, append, texts};
use crate::support::network::{RawWireClient, hello, open};
use crate::support::{NO_JOURNAL, wait_until};

/// Calls `take` with 0, 1, 2 and so on until it is refused, and returns what it has taken.
#[track_caller]
fn take_all<T>(mut take: impl FnMut(usize) -> Result<T>) -> Vec<T> {
    let mut taken = Vec::new();
    while taken.len() < 5000 {
        match take(taken.len()) {
            Ok(item) => taken.push(item),
            Err(error) => {
                assert_eq!(error.code(), TableFull, "{error}");
                return taken;
            }
        }
    }
    panic!("the tenant has no share");
}

/// Checks that each of two tenants gets exactly `share`, and that a plain token gets some too.
/// `take` gets a log, the name of a stream of its own, and a number.
#[track_caller]
fn assert_shares<T>(
    settings: &[&str],
    share: usize,
    take: impl Fn(&Log, &str, usize) -> Result<T>,
) {
    let server = ListeningServer::start(settings);
    let mut held = Vec::new();
    for name in ["a", "b"] {
        let tenant = server.tenant(name);
        let stream = format!("{name}/s");
        tenant.create_stream(&stream, Visibility::Private).unwrap();
        let taken = take_all(|number| take(&tenant, &stream, number));
        assert_eq!(taken.len(), share, "tenant {name}");
        held.push(taken);
    }
    let admin = server.with_token(&server.admin_token("admin"));
    server.private_stream("c/s", &["client:admin"]);
    take(&admin, "c/s", 0).unwrap();
}

#[test]
fn streams_are_shared() {
    assert_shares(&["streams.max=40"], 9, |log, own, number| {
        log.create_stream(&format!("{own}{number}"), Visibility::Private)
    });
}

#[test]
fn members_are_shared() {
    assert_shares(&["streams.max_members=20"], 5, |log, own, number| {
        log.grant(own, &format!("client:{number}"))
    });
}

#[test]
fn erasures_are_shared() {
    assert_shares(&["streams.max_erased=20"], 5, |log, own, number| {
        append(log, own, ["erased", "kept"]);
        log.erase_records(own, [2 * number as u64 + 1])
    });
}

#[test]
fn sessions_are_shared() {
    assert_shares(&["sessions.max=64"], 16, |log, _, number| {
        log.publisher()
            .client(format!("client {number}"))
            .open()?
            .close()
    });
}

#[test]
fn cursors_are_shared() {
    assert_shares(&["cursors.max=40"], 10, |log, own, number| {
        let reader = log.reader().stream(&log.stream(own)?);
        append(log, own, ["record"]);
        reader
            .cursor(number.to_string())
            .open()?
            .save_cursor(embarcadero::StreamSeq(1))
    });
}

#[test]
fn groups_are_shared() {
    assert_shares(&[], 1024, |log, own, number| {
        log.create_group(&format!("{own}{number}"), GroupSettings::of_streams([own]))
    });
}

#[test]
fn subscriptions_are_shared() {
    assert_shares(&["broker.max_subscriptions=40"], 10, |log, own, _| {
        log.reader().stream(&log.stream(own)?).follow().open()
    });
}

#[test]
fn one_reader_cannot_list_more_streams_than_its_tenant_has_room_for() {
    let server = ListeningServer::start(&["broker.max_subscriptions=8"]);
    let acme = server.tenant("acme");
    let names = (0..100).map(|number| format!("acme/{number}"));
    let streams = acme.create_streams(names, Visibility::Private).unwrap();
    assert!(acme.reader().streams(&streams[..20]).open().is_ok());
    super::assert_fails(acme.reader().streams(&streams).follow().open(), TableFull);
}

#[test]
fn keys_are_shared_in_a_log_without_a_journal() {
    assert_shares(&[NO_JOURNAL, "keys.max=40"], 10, |log, own, number| {
        let mut batch = Batch::new();
        batch.set_stream(&log.stream(own)?);
        batch.set_key(number.to_string().as_str());
        batch.push(b"keyed");
        log.publisher().open()?.append(&batch)
    });
}

#[test]
fn tenant_that_aims_its_names_at_one_bucket_leaves_room_there() {
    let server = ListeningServer::start(&["sessions.max=4096"]);
    let fill = |token: &str| {
        let names = (0..).map(|number: u32| number.to_string());
        let aimed = names.filter(|name| ClientIdentity::bucket_of(name) == 0);
        let mut peer = RawWireClient::greeted(&server.address, token);
        aimed
            .take_while(|name| {
                matches!(
                    peer.ask(open(Order::Strict, name, SessionId(0))),
                    Verdict::Opened(_)
                )
            })
            .count()
    };
    let counts = ["a", "b"].map(|name| fill(&server.tenant_token(name)));
    assert!(counts[0] > counts[1] && counts[1] > 10, "{counts:?}");
    assert!(fill("") > 10);
}

#[test]
fn connections_are_shared_and_a_closed_one_frees_its_place() {
    let server = ListeningServer::start(&["broker.max_connections=40"]);
    let try_connect = |token: &str| {
        let mut peer = RawWireClient::connect(&server.address);
        peer.send(hello(token));
        let is_welcomed = matches!(peer.next(), Some(BrokerFrame::Welcome { .. }));
        is_welcomed.then_some(peer)
    };
    let tokens = ["a", "b"].map(|name| server.tenant_token(name));
    let mut held = tokens
        .each_ref()
        .map(|token| Vec::from_iter(std::iter::from_fn(|| try_connect(token))));
    assert_eq!(held.each_ref().map(Vec::len), [10, 10]);
    assert!(try_connect("").is_some());
    held[0].pop();
    wait_until("the tenant can connect again", || {
        try_connect(&tokens[0]).is_some()
    });
}

#[test]
fn reliable_readers_of_a_tenant_take_no_place_and_hold_no_publisher_back() {
    let server = ListeningServer::start(&[]);
    let acme = server.tenant("acme");
    let stream = acme.create_stream("acme/s", Visibility::Private).unwrap();
    let reliable = || {
        acme.reader()
            .stream(&stream)
            .reliable()
            .follow()
            .open()
            .unwrap()
    };
    let mut readers: Vec<_> = (0..20).map(|_| reliable()).collect();
    assert_eq!(server.site.log().status().unwrap().reliable_readers, 0);
    append(&acme, "acme/s", vec!["x".repeat(10_000); 3000]);
    assert_eq!(
        readers[0].by_ref().take(3000).map(Result::unwrap).count(),
        3000
    );
    assert!(texts(server.anonymous().reader().reliable()).is_empty());
}
