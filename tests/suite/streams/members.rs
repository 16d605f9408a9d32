//! Access to private streams, through every interface.

use std::io::Write;

use embarcadero::{Brokers, ClientSeq, ErrorCode, Log, Order, TokenKind, Visibility};
use embarcadero_protocol::wire::{ClientFrame, ReadStart};
use embarcadero_protocol::{Refusal, StreamId, StreamScope, Verdict};

use super::{batch, both_ways, read, writer};
use crate::support::network::{RawWireClient, ServerWithBrokers};
use crate::support::process::{ChildProcess, TestServer};
use crate::support::{NO_JOURNAL, wait_until};

/// A log with the private stream `staff`, of which `alice` is a member, and `bob` and the admin
/// `root` are not.
struct PrivateStreamFixture {
    cluster: ServerWithBrokers,
    tokens: [(&'static str, String); 3],
}

impl PrivateStreamFixture {
    fn open(settings: &[&str]) -> Self {
        let cluster = ServerWithBrokers::start(1, settings);
        let log = cluster.site.log();
        let plain = TokenKind::default();
        let tokens = [("alice", plain), ("bob", plain), ("root", plain.admin())]
            .map(|(name, kind)| (name, log.create_token(name, kind).unwrap()));
        log.create_stream("staff", Visibility::Private).unwrap();
        log.grant("staff", "client:alice").unwrap();
        Self { cluster, tokens }
    }

    fn token(&self, who: &str) -> &str {
        &self.tokens.iter().find(|(name, _)| *name == who).unwrap().1
    }

    fn start(&self, who: &str, arguments: &str) -> ChildProcess {
        let token = format!(
            "--token-file={}",
            self.cluster.site.file(self.token(who).as_bytes()).display()
        );
        self.cluster
            .client(&arguments.split(' ').chain([&*token]).collect::<Vec<_>>())
    }

    fn say(&self, who: &str, stream: &str, text: &str) {
        let mut publisher = self.start(who, &format!("publish --stream={stream}"));
        publisher.stdin().write_all(text.as_bytes()).unwrap();
        publisher.wait().ok();
    }
}

#[test]
fn only_members_write_or_read_also_through_all_and_cursors() {
    let office = PrivateStreamFixture::open(&[]);
    for (stream, text) in [
        ("default", "open"),
        ("staff", "secret"),
        ("default", "again"),
    ]
    .iter()
    {
        office.say("alice", stream, text);
    }
    assert_eq!(
        office.start("alice", "read --all").wait().text(),
        "open\nsecret\nagain\n"
    );
    assert_eq!(
        office
            .start("alice", "read --stream=staff --cursor=c")
            .wait()
            .text(),
        "secret\n"
    );
    for outsider in ["bob", "root"] {
        for arguments in [
            "read --stream=staff",
            "read --stream=staff --cursor=c",
            "publish --stream=staff",
        ] {
            office
                .start(outsider, arguments)
                .wait()
                .fails(1, &["NOT_A_MEMBER", &format!("client:{outsider}")]);
        }
        assert_eq!(
            office
                .start(outsider, &format!("read --all --cursor={outsider}"))
                .wait()
                .text(),
            "open\nagain\n"
        );
    }
    office
        .cluster
        .site
        .run(&["read", "--stream=staff"])
        .fails(1, &["NOT_A_MEMBER"]);
    for arguments in [
        "stream grant staff client:bob",
        "stream list",
        "stream members staff",
        "stream create own",
        "cursor set c 0 --stream=staff --actor=client:alice",
    ] {
        office
            .start("bob", arguments)
            .wait()
            .fails(1, &["UNAUTHENTICATED"]);
    }
    office
        .start("root", "stream grant staff client:bob")
        .wait()
        .ok();
    assert_eq!(
        office.start("root", "stream members staff").wait().text(),
        "client:alice\nclient:bob\n"
    );
    assert_eq!(
        office.start("bob", "read --stream=staff").wait().text(),
        "secret\n"
    );
}

#[test]
fn knowing_a_streams_number_gives_no_way_in() {
    let office = PrivateStreamFixture::open(&[]);
    office.say("alice", "staff", "secret");
    let address = &office.cluster.addresses[0];
    let staff = StreamId(1);
    let (mut peer, _) = RawWireClient::opened(address, Order::Unordered, "");
    peer.socket
        .write_all(&peer.batch_to(staff, 1, b"forged"))
        .unwrap();
    assert_eq!(
        peer.verdict(),
        Verdict::Refused(Refusal::NotAMember, ClientSeq(0))
    );
    for (stream, code) in [(staff, "NOT_A_MEMBER"), (StreamId(77), "UNKNOWN_STREAM")] {
        let mut peer = RawWireClient::greeted(address, office.token("bob"));
        peer.send(ClientFrame::Read {
            scope: StreamScope::Stream(stream),
            start: ReadStart::FirstKept,
            end: 0,
            durable: true,
            reliable: false,
            events: true,
        });
        assert!(format!("{:?}", peer.next()).starts_with("Some(Error"));
        let mut peer = RawWireClient::greeted(address, office.token("bob"));
        peer.send(ClientFrame::Read {
            scope: StreamScope::Stream(stream),
            start: ReadStart::Last(1),
            end: 0,
            durable: false,
            reliable: false,
            events: false,
        });
        assert!(peer.final_error().contains(code));
    }
    let as_bob = Log::connect(Brokers::new(address).token(office.token("bob"))).unwrap();
    let handle = office.cluster.site.log().streams().unwrap().remove(1);
    assert_eq!(
        as_bob
            .reader()
            .stream(&handle)
            .cursor("c")
            .open()
            .unwrap_err()
            .code(),
        ErrorCode::NotAMember
    );
}

#[test]
fn revocation_ends_an_open_follow_and_hides_what_comes_later_from_all() {
    for journal in ["journal.enabled=true", NO_JOURNAL] {
        let office = PrivateStreamFixture::open(&[journal]);
        let log = office.cluster.site.log();
        log.grant("staff", "client:bob").unwrap();
        office.say("alice", "staff", "before");
        let [mut one, all, other] = [
            ("bob", "--stream=staff"),
            ("bob", "--all"),
            ("alice", "--stream=staff"),
        ]
        .map(|(who, scope)| office.start(who, &format!("read --follow {scope}")));
        wait_until("they follow", || {
            [&one, &all, &other]
                .iter()
                .all(|it| it.stdout() == b"before\n")
        });
        log.revoke("staff", "client:bob").unwrap();
        one.wait().fails(1, &["NOT_A_MEMBER"]);
        office.say("alice", "staff", "hidden");
        log.grant("staff", "client:bob").unwrap();
        office.say("alice", "staff", "after");
        wait_until("they have it all", || {
            [&all, &other]
                .iter()
                .all(|it| it.stdout().ends_with(b"after\n"))
        });
        assert_eq!(
            [all.stdout(), other.stdout()],
            [&b"before\nafter\n"[..], b"before\nhidden\nafter\n"]
        );
    }
}

#[test]
fn revocation_stops_a_publisher_and_a_reader_that_leaps_over_it() {
    both_ways(&[], |log| {
        let staff = log.create_stream("staff", Visibility::Private).unwrap();
        let mut publisher = writer(log);
        publisher
            .send(b"who am I")
            .and_then(|_| publisher.flush())
            .unwrap();
        let me = log.reader().open().unwrap().next().unwrap().unwrap().actor;
        assert_eq!(
            publisher.append(&batch(&staff, "x")).unwrap_err().code(),
            ErrorCode::NotAMember
        );
        log.grant("staff", &me).unwrap();
        publisher.append(&batch(&staff, "1")).unwrap();
        let mut reader = log.reader().stream(&staff).follow().open().unwrap();
        assert_eq!(reader.next().unwrap().unwrap().data, b"1");

        let mut noise = log.publisher().batch_size(0).open().unwrap();
        let mut make_noise = || {
            (0..30_000)
                .try_for_each(|_| noise.send(b"noise").map(drop))
                .and_then(|()| noise.flush())
                .unwrap()
        };
        make_noise();
        log.revoke("staff", &me).unwrap();
        make_noise();
        assert_eq!(
            publisher.append(&batch(&staff, "2")).unwrap_err().code(),
            ErrorCode::NotAMember
        );
        assert_eq!(
            reader.next().unwrap().unwrap_err().code(),
            ErrorCode::NotAMember
        );
        assert_eq!(
            log.revoke("staff", &me).unwrap_err().code(),
            ErrorCode::NotAMember
        );
    });
}

#[test]
fn members_outlive_a_crash_and_count_with_no_server() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"who am I");
    let log = site.log();
    let me = site
        .log()
        .reader()
        .open()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .actor;
    for stream in log
        .create_streams(["kept", "left"], Visibility::Private)
        .unwrap()
    {
        log.grant(&stream.name, &me).unwrap();
        writer(&log).append(&batch(&stream, &stream.name)).unwrap();
    }
    log.revoke("left", &me).unwrap();
    for serve in [false, true] {
        site.lose_region();
        serve.then(|| site.serve(&[]));
        assert_eq!(read(log.reader().all()), ["who am I", "kept"]);
        assert_eq!(site.run(&["read", "--stream=kept"]).text(), "kept\n");
        site.run(&["read", "--stream=left"])
            .fails(1, &["NOT_A_MEMBER"]);
    }
}
