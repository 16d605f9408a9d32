//! What a connection without a token may do, on a log and on its follower.

use embarcadero::ErrorCode::{NotAMember, Unauthenticated, UnknownClient, UnknownCursor};
use embarcadero::{ClientSeq, Item, Log, Order, SessionId, TokenKind, Visibility};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, ReadStart, TrailingBytes};
use embarcadero_protocol::{StreamId, StreamScope, Verdict};
use serde_json::{Value, json};

use super::{
    ListeningServer, SMALL_SEGMENTS, append, assert_fails, await_copy, connect, stores, texts,
};
use crate::support::network::{RawWireClient, open, private_address};
use crate::support::process::{ChildProcess, TestServer, lines};
use crate::support::{NO_JOURNAL, wait_until};

/// Sends a raw JSON call without a token, and returns the reply.
fn call(server: &ListeningServer, call: Value) -> String {
    let mut peer = RawWireClient::greeted(&server.address, "");
    peer.send(ClientFrame::Call {
        json: TrailingBytes(call.to_string().as_bytes()),
    });
    let Some(BrokerFrame::Reply { json }) = peer.next() else {
        panic!("there is no reply")
    };
    String::from_utf8(json.0.into()).unwrap()
}

fn administers_public_streams(server: &ListeningServer) -> bool {
    match server
        .anonymous()
        .create_stream("lobby", Visibility::Public)
    {
        Ok(_) => true,
        Err(error) if error.code() == Unauthenticated => false,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn no_call_sees_or_changes_private_streams_members_or_tokens() {
    let server = ListeningServer::start(&[]);
    let token = server.token("clerk");
    server.private_stream("payroll", &["client:clerk"]);
    let clerk = server.with_token(&token);
    let payroll = clerk.stream("payroll").unwrap();
    let mut publisher = clerk
        .publisher()
        .client("payer")
        .stream(&payroll)
        .open()
        .unwrap();
    publisher
        .send(b"secret")
        .and_then(|_| publisher.flush())
        .unwrap();
    server
        .site
        .run(&["cursor", "set", "audit", "1", "--stream=payroll"])
        .ok();

    let log = server.anonymous();
    assert_fails(log.grant("payroll", "system:anonymous"), Unauthenticated);
    assert_fails(log.revoke("payroll", "client:clerk"), Unauthenticated);
    assert_fails(log.members("payroll"), Unauthenticated);
    assert_fails(log.suspended_members(), Unauthenticated);
    assert_fails(
        log.create_stream("mine", Visibility::Private),
        Unauthenticated,
    );
    assert_fails(log.tokens(), Unauthenticated);
    assert_fails(
        log.create_token("mine", TokenKind::default()),
        Unauthenticated,
    );
    assert_fails(log.revoke_token("clerk"), Unauthenticated);
    assert_fails(log.resume_token("clerk"), Unauthenticated);
    assert_fails(log.clients(), Unauthenticated);
    assert_fails(log.client("payer", Some("client:clerk")), Unauthenticated);
    assert_fails(log.delete_client("payer", None), UnknownClient);
    assert_fails(log.stream("payroll"), NotAMember);
    assert_fails(log.delete_cursor("audit"), UnknownCursor);
    assert_eq!(log.cursors().unwrap(), []);

    let forged = json!({"actor": "client:clerk", "has_token": true, "is_admin": true});
    let session = clerk.client("payer", None).unwrap().session;
    for (request, expected) in [
        (json!({"call": "stream", "name": "payroll"}), "NOT_A_MEMBER"),
        (
            json!({"call": "checkpoint", "session": session, "stream": 1}),
            "UNAUTHENTICATED",
        ),
        (json!({"call": "cursors", "caller": forged}), "[]"),
        (
            json!({"call": "delete_cursor", "name": "audit", "stream": "payroll", "caller": forged}),
            "NOT_A_MEMBER",
        ),
    ] {
        let reply = call(&server, request);
        assert!(reply.contains(expected), "{reply}");
    }
    let page = json!({"call": "streams", "from": 0, "count": 9, "actor": "client:clerk"});
    assert!(!call(&server, page).contains("payroll"));

    // When the anonymous actor sets a cursor of the same name, the private stream's cursor does not
    // change.
    log.set_cursor("audit", 0).unwrap();
    let cursors = server.site.log().cursors().unwrap();
    assert_eq!(
        cursors.iter().map(|it| it.position.0).collect::<Vec<_>>(),
        [0, 1]
    );
    assert!(administers_public_streams(&server));
}

#[test]
fn reading_a_private_stream_by_its_number_does_not_give_its_name_away() {
    let server = ListeningServer::start(&[]);
    server.private_stream("payroll", &[]);
    let mut peer = RawWireClient::greeted(&server.address, "");
    peer.send(ClientFrame::Read {
        scope: StreamScope::Stream(StreamId(1)),
        start: ReadStart::FirstKept,
        end: 0,
        durable: true,
        reliable: false,
        events: false,
    });
    let error = peer.final_error();
    assert!(
        error.contains("NOT_A_MEMBER") && !error.contains("payroll"),
        "{error}"
    );
}

#[test]
fn events_name_a_client_only_to_those_who_may_know_it() {
    let server = ListeningServer::start(&[]);
    let token = server.token("clerk");
    server.private_stream("payroll", &["client:clerk"]);
    let mut peer = RawWireClient::greeted(&server.address, &token);
    assert!(matches!(
        peer.ask(open(Order::Gapped, "payer", SessionId(0))),
        Verdict::Opened(_)
    ));
    peer.ask(ClientFrame::CannotRetry {
        client_seq: ClientSeq(1),
    });
    server.site.publish(b"makes the gap durable");
    let name_in_event = |log: Log| {
        let mut reader = log.reader().all().events().open().unwrap();
        let Some(Item::Event(event)) = reader.next_item().unwrap() else {
            panic!("it is no event")
        };
        event.client.map(String::from)
    };
    assert_eq!(name_in_event(server.anonymous()), None);
    assert_eq!(
        name_in_event(server.with_token(&token)).as_deref(),
        Some("payer")
    );
    assert_eq!(name_in_event(server.site.log()).as_deref(), Some("payer"));
}

#[test]
fn listing_has_every_public_stream_however_many_private_ones_lie_between() {
    let server = ListeningServer::start(&[]);
    let names = |prefix: &'static str| (0..300).map(move |number| format!("{prefix}{number}"));
    server
        .site
        .log()
        .create_streams(names("private"), Visibility::Private)
        .unwrap();
    server
        .anonymous()
        .create_streams(names("public"), Visibility::Public)
        .unwrap();
    let listed = server
        .anonymous()
        .streams()
        .unwrap()
        .into_iter()
        .map(|it| it.name);
    assert!(listed.skip(1).eq(names("public")));
}

#[test]
fn last_page_of_a_listing_has_no_row_for_a_private_stream() {
    let server = ListeningServer::start(&[]);
    server.private_stream("payroll", &[]);
    server
        .anonymous()
        .create_stream("lobby", Visibility::Public)
        .unwrap();
    let names = |count: u32| {
        let reply = call(
            &server,
            json!({"call": "streams", "from": 0, "count": count}),
        );
        let reply: Value = serde_json::from_str(&reply).unwrap();
        let rows = reply["streams"]["streams"].as_array().unwrap();
        rows.iter()
            .map(|row| row["name"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(256), ["default", "lobby"]);
    assert_eq!(names(3), ["default", "", "lobby"]);
}

#[test]
fn revoking_the_last_admin_token_makes_nobody_an_admin_without_a_journal() {
    let server = ListeningServer::start(&[NO_JOURNAL]);
    assert!(administers_public_streams(&server));
    server.admin_token("root");
    server.site.log().revoke_token("root").unwrap();
    assert!(!administers_public_streams(&server));
}

#[test]
fn having_had_an_admin_token_outlasts_restarts_retention_and_copies() {
    let settings = [SMALL_SEGMENTS, "journal.retain_size=1MiB"];
    let mut server = ListeningServer::start(&settings);
    server.await_snapshot();
    server.site.stop();
    server.serve(&settings);
    assert!(administers_public_streams(&server));
    server.admin_token("root");
    server.site.log().revoke_token("root").unwrap();
    assert!(!administers_public_streams(&server));
    append(&server.anonymous(), "lobby", ["still in use"]);

    let last = server.site.segments().pop().unwrap();
    wait_until("retention has removed the token's entries", || {
        server.site.publish(&lines("a", 3000, 400));
        !last.exists()
    });
    server.site.lose_region();
    server.serve(&settings);
    assert!(!administers_public_streams(&server));

    let mut restored = ListeningServer {
        site: TestServer::new(),
        address: private_address(),
    };
    server
        .site
        .run(&["backup", restored.site.dir.to_str().unwrap()])
        .ok();
    restored.serve(&[]);
    assert!(!administers_public_streams(&restored));
}

#[test]
fn copying_ends_before_the_first_private_stream_or_token_and_cannot_begin_again() {
    for arguments in [
        &["stream", "create", "hush", "--private"][..],
        &["token", "create", "hush"],
    ] {
        let server = ListeningServer::start(&[]);
        let copy = TestServer::new();
        server.site.publish(b"public");
        let mut follower = server.follow(&copy, "", &[]);
        await_copy(&copy, &server.site);
        server.site.run(arguments).ok();
        follower
            .wait()
            .fails(1, &["UNAUTHENTICATED", "private stream or a token"]);
        assert!(stores(&copy, "public") && !stores(&copy, "hush"));

        // A copy that already has the entry which created the private stream or the token gets no
        // later entries.
        let backup = TestServer::new();
        server
            .site
            .run(&["backup", backup.dir.to_str().unwrap()])
            .ok();
        server.site.publish(b"afterwards");
        server
            .follow(&backup, "", &[])
            .wait()
            .fails(1, &["UNAUTHENTICATED"]);
        assert!(!stores(&backup, "afterwards"));
    }
}

#[test]
fn follower_needs_tokens_whenever_its_log_does_even_while_that_is_down() {
    let mut server = ListeningServer::start(&[]);
    let copy = TestServer::new();
    let address = private_address();
    let admin = server.admin_token("root");
    let plain = server.token("plain");
    server.site.publish(b"1");
    let start = |server: &ListeningServer| {
        let follower = server.follow(&copy, &admin, &["--listen", &address]);
        wait_until("it serves", || follower.stderr().contains("serving"));
        follower
    };
    let refusal = || Log::connect(&address).err().map(|it| it.code());

    let follower = start(&server);
    await_copy(&copy, &server.site);
    assert_eq!(refusal(), None);
    server.site.stop();
    drop(follower);
    let follower = start(&server);
    assert_eq!(refusal(), None);

    // A server that adopts its region after a crash keeps the same incarnation.
    server.serve(&[]);
    server.site.publish(b"2");
    await_copy(&copy, &server.site);
    server.site.server = None;
    server.serve(&["auth.required=true"]);
    server.site.publish(b"3");
    await_copy(&copy, &server.site);
    wait_until("its broker is back", || connect(&address, &plain).is_ok());
    assert_eq!(refusal(), Some(Unauthenticated));

    server.site.stop();
    drop(follower);
    let follower = start(&server);
    assert_eq!(refusal(), Some(Unauthenticated));
    assert_eq!(
        texts(connect(&address, &plain).unwrap().reader()),
        ["1", "2", "3"]
    );

    server.serve(&[]);
    wait_until("it serves anyone again", || refusal().is_none());
    follower.signal(nix::sys::signal::SIGTERM);
    { follower }.wait().ok();
}

#[test]
fn follower_needs_tokens_while_any_of_its_brokers_does_and_until_all_have_said_otherwise() {
    let server = ListeningServer::start(&[]);
    let copy = TestServer::new();
    let second = private_address();
    let address = private_address();
    let admin = server.admin_token("root");
    let start_second = |setting| {
        let broker = server
            .site
            .start(&["broker", "--listen", &second, "--set", setting]);
        wait_until("the broker serves", || broker.stderr().contains("serving"));
        broker
    };
    let follow = || {
        let brokers = format!("{},{second}", server.address);
        let mut command = copy.command(&["follow", "--brokers", &brokers, "--listen", &address]);
        let follower = ChildProcess::start(command.env("EMBARCADERO_TOKEN", &admin));
        server.site.publish(b"record");
        await_copy(&copy, &server.site);
        wait_until("its broker serves", || connect(&address, &admin).is_ok());
        follower
    };
    let refusal = || Log::connect(&address).err().map(|it| it.code());

    // The follower copies from the first broker, which is the only broker running when the follower
    // starts.
    let follower = follow();
    assert_eq!(refusal(), Some(Unauthenticated));
    let broker = start_second("auth.required=false");
    wait_until("it serves anyone", || refusal().is_none());
    drop(broker);
    let broker = start_second("auth.required=true");
    wait_until("it needs tokens", || refusal() == Some(Unauthenticated));
    assert_eq!(follower.stderr().matches("starting over").count(), 2);
    drop(follower);

    for _ in 0..4 {
        let follower = follow();
        assert_eq!(refusal(), Some(Unauthenticated));
        assert!(!follower.stderr().contains("starting over"));
    }
    drop(broker);
    let _follower = follow();
    assert_eq!(refusal(), Some(Unauthenticated));
}
