//! Which connections a member of a delegation group accepts.

use std::io::{Read, Write};
use std::net::TcpStream;

use embarcadero::delegation::Outcome::Confirmed;
use embarcadero::{Brokers, ErrorCode, Log, StreamSeq, TokenKind};

use super::{TestAccount, await_trouble, builder, next_end, roster, settle};
use crate::support::EmbeddedSequencer;
use crate::support::network::ServerWithBrokers;

#[test]
fn members_talk_through_tls_and_only_with_their_own_tokens() {
    let cluster = ServerWithBrokers::start(1, &["auth.required=true"]);
    let dir = tempfile::tempdir().unwrap();
    let local = cluster.site.log();
    let site = &cluster.site;
    let [of_a, of_b] = ["a", "b"].map(|it| local.create_token(it, TokenKind::default()).unwrap());
    let remote = Log::connect(Brokers::new(cluster.broker_list()).token(&of_b)).unwrap();
    let roster = roster(&local, &["a", "b"]);
    let certify = || {
        let hosts: Vec<_> = roster
            .iter()
            .map(|it| it.1.split(':').next().unwrap().into())
            .collect();
        let made = rcgen::generate_simple_self_signed(hosts).unwrap();
        [made.cert.pem(), made.signing_key.serialize_pem()].map(|it| site.file(it.as_bytes()))
    };
    let [cert, key] = certify();
    let [other, _] = certify();
    let a = builder(&local, "a", &roster)
        .tls(&cert, &key, &cert)
        .token(format!("\u{FEFF}{of_a}\r\n"));
    let a = a.open(dir.path().join("a"), TestAccount(0)).unwrap();
    let b = || builder(&remote, "b", &roster);
    let open =
        |builder: super::MemberBuilder<_>| builder.open(dir.path().join("b"), TestAccount(0));

    let unknown = format!("emb_{}", "0".repeat(64));
    for (token, why) in [
        (&of_a[..], "has another name"),
        (&unknown, "unknown"),
        ("", "not a token"),
    ] {
        let error = open(b().tls(&cert, &key, &cert).token(token)).unwrap_err();
        assert!(
            error.code() == ErrorCode::Unauthenticated && error.to_string().contains(why),
            "{error}"
        );
    }
    open(b()).unwrap().submit("1").unwrap();
    for (builder, why) in [
        (
            b().tls(&cert, &key, &cert),
            "the called member needs a token",
        ),
        (
            b().tls(&cert, &key, &other).token(&of_b),
            "not signed by any",
        ),
        (b().token(&of_b), "is no member"),
    ] {
        await_trouble(&open(builder).unwrap(), why);
    }
    assert_eq!(local.stream("account").unwrap().last_seq.0, 0);
    let b = open(b().tls(&cert, &key, &cert).token(&of_b)).unwrap();
    assert_eq!(next_end(&b).outcome, Confirmed(StreamSeq(1)));
    assert_eq!(settle(&a, "2"), Confirmed(StreamSeq(2)));
}

#[test]
fn member_with_other_terms_is_refused_and_says_so() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a", "b"]);
    let a = builder(log, "a", &roster)
        .open(dir.path().join("a"), TestAccount(0))
        .unwrap();
    let b = builder(log, "b", &roster)
        .range(7)
        .open(dir.path().join("b"), TestAccount(0))
        .unwrap();
    b.submit("1").unwrap();
    await_trouble(
        &b,
        "the member \"a\": the two members differ in their log, stream, list of names, range",
    );
    await_trouble(&a, "has told a caller: the two members differ in their log");
    await_trouble(&b, "the coordinator \"b\" waits for \"a\"");
}

#[test]
fn strangers_are_hung_up_on_and_hold_nobody_up() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a", "b"]);
    let [a, _b] = ["a", "b"].map(|it| {
        builder(log, it, &roster)
            .open(dir.path().join(it), TestAccount(0))
            .unwrap()
    });
    let _silent: Vec<_> = (0..150)
        .map(|_| TcpStream::connect(&roster[0].1).unwrap())
        .collect();
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"\xff\xff\xff\xff",
        b"\0\0\0\0",
        b"\x05\0\0\0\x41\0\0\0\0",
    ] {
        let mut socket = TcpStream::connect(&roster[0].1).unwrap();
        let mut answer = Vec::new();
        socket.write_all(bytes).unwrap();
        socket.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains("INVALID"));
    }
    let error = Log::connect(&roster[0].1).unwrap_err().to_string();
    assert!(error.contains("a member of a delegation group"), "{error}");
    assert_eq!(settle(&a, "1"), Confirmed(StreamSeq(1)));
}

#[test]
fn description_that_cannot_work_is_refused() {
    let server = EmbeddedSequencer::start(&[]);
    let dir = tempfile::tempdir().unwrap();
    let log = &server.log;
    let roster = roster(&server.log, &["a", "b"]);
    let a = || builder(log, "a", &roster);
    let with = |name: &str, address: &str| {
        builder(
            log,
            "a",
            &[roster[0].clone(), (name.into(), address.into())],
        )
    };
    let crowd: Vec<_> = (0..64)
        .map(|it| (it.to_string(), roster[1].1.clone()))
        .chain([roster[0].clone()])
        .collect();
    for (builder, why) in [
        (builder(log, "c", &roster), "\"c\" is not among the members"),
        (builder(log, "a", &crowd), "at most 64"),
        (with("a", &roster[1].1), "named twice"),
        (with("", &roster[1].1), "1 to 36 bytes"),
        (with("b", "nowhere"), "is not an address"),
        (a().endorsements(0), "1 to 2 endorsements"),
        (a().endorsements(3), "1 to 2 endorsements"),
        (a().range(0), "at least one record"),
        (a().dead_after(std::time::Duration::MAX), "10 ms to an hour"),
        (a().after(StreamSeq(1)), "REWOUND"),
        (a().listen("0.0.0.0:0"), "needs TLS and a token"),
        (
            super::Member::builder(log, "other", "a", roster.clone()),
            "UNKNOWN_STREAM",
        ),
    ] {
        let error = builder.open(&dir, TestAccount(0)).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}
