//! A token with a prefix manages what is within it, and learns nothing of the rest. Read-only
//! tokens and grants are here too.

use std::io::Write;
use std::time::Duration;

use embarcadero::ErrorCode::{Invalid, NotAMember, Unauthenticated, UnknownStream};
use embarcadero::{
    Batch, EventKind, GroupSettings, Item, Log, Order, Reader, SessionId, StreamSettings,
    TokenKind, TokenLimits, Visibility,
};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{ClientSeq, Refusal, StreamId, Verdict};
use serde_json::{Value, json};

use super::{ListeningServer, SMALL_SEGMENTS, append, assert_fails, connect, texts};
use crate::support::TEST_TIMEOUT;
use crate::support::cluster::ClusterProcesses;
use crate::support::network::{RawWireClient, client, open};

fn names(log: &Log) -> Vec<String> {
    log.streams()
        .unwrap()
        .into_iter()
        .map(|it| it.name)
        .collect()
}

fn try_append(log: &Log, stream: &embarcadero::Stream) -> embarcadero::Result<()> {
    let mut batch = Batch::new();
    batch.set_stream(stream);
    batch.push(b"attempt");
    log.publisher().open()?.append(&batch).map(drop)
}

#[track_caller]
fn next_text(reader: &mut Reader) -> String {
    match reader.next_item_within(TEST_TIMEOUT).unwrap() {
        Some(Item::Batch(batch)) => {
            String::from_utf8(batch.records().next().unwrap().into()).unwrap()
        }
        other => panic!("{other:?}"),
    }
}

fn raw_call(server: &ListeningServer, token: &str, call: &Value) -> String {
    let mut peer = RawWireClient::greeted(&server.address, token);
    peer.send(ClientFrame::Call {
        json: TrailingBytes(call.to_string().as_bytes()),
    });
    let Some(BrokerFrame::Reply { json }) = peer.next() else {
        panic!("there is no reply")
    };
    String::from_utf8(json.0.into()).unwrap()
}

#[test]
fn tenant_manages_its_streams_and_groups_without_an_admin_and_they_are_closed_to_others() {
    let mut server = ListeningServer::start(&[SMALL_SEGMENTS, "sequencer.shadow=true"]);
    let acme = server.tenant("acme");
    let stream = acme
        .create_stream("acme/orders", Visibility::Public)
        .unwrap();
    acme.create_stream("acme/failed", Visibility::Private)
        .unwrap();
    append(&acme, "acme/orders", 1..=4);
    acme.trim_stream("acme/orders", 2).unwrap();
    acme.erase_records("acme/orders", [3]).unwrap();
    acme.configure_stream("acme/orders", StreamSettings::default().retain_forever())
        .unwrap();
    let settings = GroupSettings::of_prefix("acme/").dead_letter("acme/failed");
    acme.create_group("acme/workers", settings).unwrap();

    server.await_snapshot();
    server.site.run(&["clean"]).ok();
    server.site.lose_region();
    server.serve(&[]);
    assert_eq!(texts(acme.reader().all()), ["2", "4"]);
    assert_eq!(names(&acme), ["acme/orders", "acme/failed"]);
    let mut worker = acme.worker("acme/workers").unwrap();
    assert_eq!(worker.next_job().unwrap().record.data, b"2");
    assert_eq!(acme.groups().unwrap().len(), 1);

    assert_fails(
        server
            .anonymous()
            .create_stream("acme/taken", Visibility::Public),
        Unauthenticated,
    );
    let plain = server.with_token(&server.token("plain"));
    for outsider in [&plain, &server.anonymous(), &server.tenant("other")] {
        assert_fails(try_append(outsider, &stream), NotAMember);
        assert!(outsider.reader().stream(&stream).open().is_err());
        assert!(texts(outsider.reader().prefix("acme/")).is_empty());
        assert!(
            outsider
                .worker("acme/workers")
                .and_then(|mut it| it.next_job())
                .is_err()
        );
    }
    acme.grant("acme/orders", "client:plain").unwrap();
    assert_eq!(texts(plain.reader().stream(&stream)), ["2", "4"]);
    drop(worker);
    acme.delete_group("acme/workers").unwrap();
    acme.delete_stream("acme/orders").unwrap();
    assert_eq!(names(&acme), ["acme/failed"]);
    server.site.run(&["verify"]).ok();
}

#[test]
fn tenant_gets_the_same_answers_whether_or_not_a_name_outside_its_prefix_exists() {
    let server = ListeningServer::start(&[]);
    let token = server.tenant_token("acme");
    let group = |settings| json!({"call": "create_group", "name": "acme/g", "settings": settings});
    let calls = [
        json!({"call": "stream", "name": "x"}),
        json!({"call": "stream", "name": "x", "actor": "client:other"}),
        json!({"call": "create_streams", "names": ["acme/new", "x"], "private": true}),
        json!({"call": "delete_streams", "names": ["x"]}),
        json!({"call": "trim_stream", "stream": "x", "before": 1}),
        json!({"call": "erase_records", "stream": "x", "records": [1]}),
        json!({"call": "configure_stream", "stream": "x", "settings": {"compact": false}}),
        json!({"call": "grant", "stream": "x", "member": "client:acme"}),
        json!({"call": "revoke", "stream": "x", "member": "client:other"}),
        json!({"call": "members", "stream": "x"}),
        json!({"call": "cursor", "name": "c", "stream": "x"}),
        json!({"call": "set_cursor", "name": "c", "stream": "x", "position": 0}),
        json!({"call": "delete_cursor", "name": "c", "stream": "x"}),
        json!({"call": "groups", "name": "x"}),
        json!({"call": "groups", "prefix": "x"}),
        json!({"call": "delete_group", "name": "x"}),
        json!({"call": "work", "group": "x", "worker": 1, "action": "leave"}),
        json!({"call": "client", "action": "show", "name": "x"}),
        json!({"call": "status"}),
        json!({"call": "tokens"}),
        json!({"call": "clean"}),
        group(json!({"streams": ["x"]})),
        group(json!({"prefix": "x"})),
        group(json!({"prefix": "acme/", "dead_letter": "x"})),
    ];
    let ask = || calls.each_ref().map(|call| raw_call(&server, &token, call));
    let before = ask();
    for answer in &before {
        assert!(
            answer.starts_with(r#"{"error""#) && !answer.contains("understand"),
            "{answer}"
        );
    }
    let log = server.site.log();
    log.publisher().client("x").open().unwrap().close().unwrap();
    for visibility in [Visibility::Public, Visibility::Private] {
        log.create_stream("x", visibility).unwrap();
        log.create_group("x", GroupSettings::of_streams(["x"]))
            .unwrap();
        assert_eq!(ask(), before);
        log.delete_group("x").and(log.delete_stream("x")).unwrap();
    }

    log.create_streams(
        (0..300).map(|it| format!("secret/{it}")),
        Visibility::Public,
    )
    .unwrap();
    append(&log, "secret/1", 1..=7);
    append(&log, "default", 1..=3);
    let acme = server.with_token(&token);
    acme.create_stream("acme/own", Visibility::Private).unwrap();
    assert_eq!(names(&acme), ["acme/own"]);
    assert!(acme.clients().unwrap().is_empty());
    let page = raw_call(
        &server,
        &token,
        &json!({"call": "streams", "from": 0, "count": 256, "with_usage": true}),
    );
    assert!(
        page.contains(r#""records":0"#)
            && !page.contains("secret")
            && !page.contains(r#""last_seq":7"#)
    );
    acme.reader()
        .all()
        .cursor("all")
        .open()
        .unwrap()
        .save_cursor(embarcadero::StreamSeq(0))
        .unwrap();
    acme.reader()
        .prefix("")
        .cursor("some")
        .open()
        .unwrap()
        .save_cursor(embarcadero::StreamSeq(0))
        .unwrap();
    assert!(acme.cursors().unwrap().iter().all(|cursor| cursor.lag == 0));
}

#[test]
fn tenant_reaches_a_public_stream_only_while_it_is_granted_it() {
    let server = ListeningServer::start(&["sequencer.shadow=true"]);
    let log = server.site.log();
    let token = server.tenant_token("acme");
    let acme = server.with_token(&token);
    log.publisher()
        .open()
        .and_then(|mut it| it.send(b"default").and(it.close()))
        .unwrap();
    assert_fails(acme.reader().open(), NotAMember);
    assert_fails(acme.stream("default"), UnknownStream);
    let mut peer = RawWireClient::greeted(&server.address, &token);
    peer.ask(open(Order::Strict, "", SessionId(0)));
    peer.publish(1);
    assert_eq!(
        peer.verdict(),
        Verdict::Refused(Refusal::NotAMember, ClientSeq(0))
    );

    let news = log.create_stream("news", Visibility::Public).unwrap();
    let own = acme.create_stream("acme/own", Visibility::Private).unwrap();
    let mut follower = acme.reader().all().follow().open().unwrap();
    let mut assert_next = |expected: &[&str]| {
        append(&acme, "acme/own", ["marker"]);
        for text in expected.iter().chain(&["marker"]) {
            assert_eq!(next_text(&mut follower), *text);
        }
    };
    append(&log, "news", ["before"]);
    assert_next(&[]);
    append(&log, "news", ["while following"]);
    assert_next(&[]);
    assert_fails(try_append(&acme, &news), NotAMember);
    let parts = [&own, &news].map(|stream| {
        let mut part = Batch::new();
        part.set_stream(stream);
        part.push(b"part");
        part
    });
    assert_fails(
        acme.publisher()
            .open()
            .unwrap()
            .append(&Batch::atomic(&parts).unwrap()),
        NotAMember,
    );

    log.grant_read_only("news", "client:acme").unwrap();
    append(&log, "news", ["granted"]);
    assert_next(&["granted"]);
    assert_fails(try_append(&acme, &news), NotAMember);
    assert_fails(acme.trim_stream("news", 1), Unauthenticated);
    log.grant("news", "client:acme").unwrap();
    try_append(&acme, &news).unwrap();
    assert_next(&["attempt"]);
    acme.create_group("acme/g", GroupSettings::of_streams(["news"]))
        .unwrap();
    assert_eq!(acme.group("acme/g").unwrap().lag, 4);
    // A stream that has been deleted is not one whose grant has been lost.
    log.create_stream("olds", Visibility::Private).unwrap();
    log.grant("olds", "client:acme").unwrap();
    acme.create_group("acme/h", GroupSettings::of_streams(["news", "olds"]))
        .unwrap();
    log.delete_stream("olds").unwrap();
    assert_eq!(acme.group("acme/h").unwrap().lag, 4);
    log.revoke("news", "client:acme").unwrap();
    append(&log, "news", ["revoked"]);
    assert_eq!(acme.group("acme/g").unwrap().lag, 0);
    assert_next(&[]);
    assert_fails(log.grant("news", "client:plain"), Invalid);

    log.revoke_token("acme").unwrap();
    let unconfined = server.with_token(&server.token("acme"));
    assert_eq!(texts(unconfined.reader()), ["default"]);
    assert_fails(unconfined.stream("acme/own"), NotAMember);
    server.site.run(&["verify"]).ok();
}

#[test]
fn tenant_sees_its_own_events_and_no_others() {
    let server = ListeningServer::start(&[]);
    let log = server.site.log();
    let tokens = ["acme", "other"].map(|name| (name, server.tenant_token(name)));
    log.create_stream("public", Visibility::Public).unwrap();
    log.delete_stream("public").unwrap();
    for (name, token) in &tokens {
        let tenant = server.with_token(token);
        let [kept, gone] = ["kept", "gone"].map(|it| format!("{name}/{it}"));
        let stream = tenant
            .create_streams([&kept, &gone], Visibility::Private)
            .unwrap()
            .remove(0);
        let mut peer = RawWireClient::greeted(&server.address, token);
        peer.ask(open(Order::Gapped, "", SessionId(0)));
        let frame = peer.batch_to(StreamId(stream.id()), 2, name.as_bytes());
        peer.socket.write_all(&frame).unwrap();
        peer.verdict();
        tenant.erase_records(&kept, [1]).unwrap();
        tenant.delete_stream(&gone).unwrap();
    }
    for (name, token) in &tokens {
        let mut reader = server
            .with_token(token)
            .reader()
            .all()
            .events()
            .open()
            .unwrap();
        let mut events = Vec::new();
        while let Some(Item::Event(event)) = reader.next_item().unwrap() {
            let is_gap = matches!(event.kind, EventKind::Gap { .. });
            events.push(if is_gap {
                "gap".to_owned()
            } else {
                event.stream.unwrap().into()
            });
        }
        assert_eq!(
            events,
            ["gap".into(), format!("{name}/kept"), format!("{name}/gone")]
        );
    }
}

#[test]
fn read_only_token_and_read_only_member_read_and_change_nothing() {
    let mut server = ListeningServer::start(&[]);
    let log = server.site.log();
    let acme = server.tenant("acme");
    let stream = acme
        .create_stream("acme/orders", Visibility::Private)
        .unwrap();
    append(&acme, "acme/orders", ["one"]);
    acme.create_group("acme/g", GroupSettings::of_prefix("acme/"))
        .unwrap();
    let limits = TokenLimits::default().prefix("acme/").read_only();
    let viewer = server.with_token(&server.limited_token("viewer", limits));
    let mut reader = viewer.reader().stream(&stream).cursor("c").open().unwrap();
    let record = reader.next().unwrap().unwrap();
    reader.save_cursor(record.stream_seq).unwrap();
    assert_eq!(names(&viewer), ["acme/orders"]);
    assert_fails(viewer.publisher().open(), Unauthenticated);
    assert_fails(
        viewer.create_stream("acme/new", Visibility::Private),
        Unauthenticated,
    );
    assert_fails(viewer.trim_stream("acme/orders", 2), Unauthenticated);
    assert_fails(viewer.grant("acme/orders", "client:x"), Unauthenticated);
    assert_fails(
        viewer.worker("acme/g").and_then(|mut it| it.next_job()),
        Unauthenticated,
    );

    let member = server.with_token(&server.token("member"));
    log.grant("acme/orders", "client:member").unwrap();
    try_append(&member, &stream).unwrap();
    server
        .site
        .run(&[
            "stream",
            "grant",
            "acme/orders",
            "client:member",
            "--read-only",
        ])
        .ok();
    server.site.stop();
    server.serve(&[]);
    assert_fails(try_append(&member, &stream), NotAMember);
    assert_eq!(texts(member.reader().stream(&stream)), ["one", "attempt"]);
    let listed = server
        .site
        .run(&["stream", "members", "acme/orders"])
        .text();
    assert_eq!(listed, "client:member (read-only)\n");
}

#[test]
fn limits_that_would_not_confine_a_token_are_refused() {
    let server = ListeningServer::start(&[]);
    let log = server.site.log();
    let plain = TokenKind::default();
    let prefix = |text: &str| TokenLimits::default().prefix(text);
    for (kind, limits) in [
        (plain, prefix("")),
        (plain, prefix("def")),
        (plain, prefix("lost-1")),
        (plain, prefix(&"x".repeat(201))),
        (plain, TokenLimits::default().rate(0)),
        (plain.user(), prefix("a/")),
        (plain.admin(), TokenLimits::default().read_only()),
    ] {
        assert_fails(log.create_token_with("t", kind, limits), Invalid);
    }
    let longest = "é".repeat(100);
    let tenant = server.with_token(&server.limited_token(&"n".repeat(36), prefix(&longest)));
    tenant.create_stream(&longest, Visibility::Private).unwrap();
    append(&tenant, &longest, ["fits"]);
}

#[test]
fn tenant_stays_confined_at_every_member_of_a_cluster_through_a_failover() {
    let mut cluster = ClusterProcesses::new(3, &[]);
    let leader = cluster.start_all();
    cluster.publish(b"public\n");
    let follower = (leader + 1) % 3;
    let create = [
        "token", "create", "acme", "--prefix", "acme/", "--rate", "1MB",
    ];
    let secret = cluster.members[follower].run(&create).text();
    let secret_file = cluster.members[follower].file(secret.as_bytes());
    let input = cluster.members[follower].file(b"own\n");
    let address = cluster.addresses[follower].clone();
    let run = |arguments: &[&str]| {
        client(
            &address,
            &[arguments, &["--token-file", secret_file.to_str().unwrap()]].concat(),
        )
        .wait()
    };
    run(&["stream", "create", "acme/s"]).ok();
    let publish = ["publish", input.to_str().unwrap(), "--stream", "acme/s"];
    run(&publish).ok();
    run(&publish[..2]).fails(1, &["NOT_A_MEMBER"]);
    cluster.kill(leader);
    run(&publish).ok();
    run(&publish[..2]).fails(1, &["NOT_A_MEMBER"]);
    let acme = connect(&address, secret.trim()).unwrap();
    assert_eq!(
        texts(acme.reader().all().timeout(Duration::from_secs(30))),
        ["own", "own"]
    );
}
