//! Tokens, actors and TLS.

use std::path::PathBuf;

use embarcadero::{Brokers, ClientSeq, ErrorCode, Log, Order, SessionId, TokenKind};
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{Refusal, Verdict};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::support::network::{RawWireClient, ServerWithBrokers, client, on_both_backends, open};
use crate::support::process::{ChildProcess, TestServer, command, lines};
use crate::support::{NO_JOURNAL, wait_until};

on_both_backends!(
    revoking_a_token_ends_its_connections_and_no_others,
    tls_carries_a_file_and_refuses_what_it_cannot_trust
);

const TOKENS: &str = "auth.required=true";

fn token(cluster: &ServerWithBrokers, name: &str, kind: TokenKind) -> String {
    cluster.site.log().create_token(name, kind).unwrap()
}

fn log_with(cluster: &ServerWithBrokers, token: &str) -> embarcadero::Result<Log> {
    Log::connect(Brokers::new(cluster.broker_list()).token(token))
}

#[test]
fn actor_comes_from_the_token_and_only_its_hash_is_stored() {
    let mut cluster = ServerWithBrokers::start(1, &[TOKENS, "journal.segment_size=2KiB"]);
    let secrets = [&["app"][..], &["ada", "--user"]].map(|it| {
        cluster
            .site
            .run(&[&["token", "create"], it].concat())
            .text()
    });
    cluster
        .site
        .run(&["token", "create", "app"])
        .fails(1, &["already"]);
    cluster
        .site
        .run(&["token", "create", &"n".repeat(37)])
        .fails(1, &["1 to 36 bytes"]);
    cluster
        .run(&["status"])
        .fails(1, &["UNAUTHENTICATED", "needs a token"]);
    assert_eq!(
        log_with(&cluster, "emb_guess").unwrap_err().code(),
        ErrorCode::Unauthenticated
    );

    // The token file has a byte order mark and CRLF, as Notepad would save it. The token must also
    // survive a snapshot and a restart.
    let file = cluster
        .site
        .file(format!("\u{FEFF}{}\r\n", secrets[0].trim()).as_bytes());
    cluster
        .run_with_input(
            &["publish", "--token-file", file.to_str().unwrap()],
            &lines("a", 3000, 100),
        )
        .ok();
    cluster.site.publish(b"local\n");
    wait_until("there is a snapshot", || {
        cluster.site.dir.join("snapshot.2").exists()
    });
    cluster.site.stop();
    cluster.serve();
    let input = cluster.site.file(b"last\n");
    ChildProcess::start(
        command(&["publish", "--brokers", &cluster.broker_list()])
            .arg(input)
            .env("EMBARCADERO_TOKEN", &secrets[1]),
    )
    .wait()
    .ok();

    let records = cluster.site.run(&["read", "--json"]).json();
    assert_eq!(
        [&records[0]["actor"], &records[3001]["actor"]],
        ["client:app", "user:ada"]
    );
    let listed = [
        json!({"name": "ada", "actor": "user:ada", "admin": false}),
        json!({"name": "app", "actor": "client:app", "admin": false}),
    ];
    assert_eq!(
        cluster.site.run(&["token", "list", "--json"]).json(),
        listed
    );
    for stored in std::fs::read_dir(&cluster.site.dir)
        .unwrap()
        .filter_map(|it| std::fs::read(it.unwrap().path()).ok())
    {
        assert!(
            secrets
                .iter()
                .all(|secret| !String::from_utf8_lossy(&stored).contains(&secret[4..36]))
        );
    }
}

fn revoking_a_token_ends_its_connections_and_no_others(backend: &str) {
    for journal in ["journal.enabled=true", NO_JOURNAL] {
        let cluster = ServerWithBrokers::start(2, &[backend, TOKENS, journal]);
        let [doomed, other] =
            ["doomed", "other"].map(|name| token(&cluster, name, TokenKind::default()));
        let [log, other_log] = [&doomed, &other].map(|secret| log_with(&cluster, secret).unwrap());
        let mut publisher = log.publisher().open().unwrap();
        let mut reader = log.reader().follow().open().unwrap();
        let [mut idle, mut bystander] =
            [&doomed, &other].map(|secret| RawWireClient::greeted(&cluster.addresses[1], secret));
        cluster.site.run(&["token", "revoke", "doomed"]).ok();

        assert!(idle.final_error().contains("UNAUTHENTICATED"));
        assert_eq!(
            reader.next().unwrap().unwrap_err().code(),
            ErrorCode::Unauthenticated
        );
        let error =
            std::iter::repeat_with(|| publisher.send(b"late").and_then(|_| publisher.flush()))
                .find_map(Result::err);
        assert_eq!(error.unwrap().code(), ErrorCode::Unauthenticated);
        assert_eq!(log.status().unwrap_err().code(), ErrorCode::Unauthenticated);
        assert!(matches!(
            bystander.ask(open(Order::Strict, "", SessionId(0))),
            Verdict::Opened(_)
        ));
        other_log.status().unwrap();
    }
}

#[test]
fn administrative_calls_need_an_admin_token() {
    let cluster = ServerWithBrokers::start(1, &[]);
    cluster.log().clients().unwrap();
    let plain = token(&cluster, "plain", TokenKind::default());
    let admin = token(&cluster, "root", TokenKind::default().admin());
    for log in [log_with(&cluster, &plain).unwrap(), cluster.log()] {
        log.publisher()
            .client("own")
            .open()
            .unwrap()
            .send(b"1")
            .unwrap();
        let mut reader = log.reader().cursor("own").open().unwrap();
        let record = reader.next().unwrap().unwrap();
        reader
            .save_cursor(record.stream_seq)
            .and(log.status())
            .and(log.client("own", None))
            .unwrap();
        let refusals = [
            log.clients().err(),
            log.client("own", Some("client:root")).err(),
            log.skip_gap("own", None).err(),
            log.delete_client("own", None).err(),
            log.set_cursor_of("client:root", "own", 0).err(),
            log.delete_cursor_of("client:root", "own").err(),
            log.streams().err(),
            log.tokens().err(),
            log.create_token("more", TokenKind::default().admin()).err(),
            log.revoke_token("root").err(),
        ];
        assert_eq!(
            refusals.map(|it| it.map(|error| error.code())),
            [Some(ErrorCode::Unauthenticated); 10]
        );
    }
    let anonymous = cluster.log();
    let refusals = [
        anonymous.cursors().err(),
        anonymous.set_cursor("own", 0).err(),
        anonymous.delete_cursor("own").err(),
    ];
    assert_eq!(
        refusals.map(|it| it.unwrap().code()),
        [ErrorCode::Unauthenticated; 3]
    );
    let log = log_with(&cluster, &admin).unwrap();
    log.revoke_token("plain")
        .and(log.delete_client("own", Some("client:plain")))
        .unwrap();
    let mut peer = RawWireClient::greeted(&cluster.addresses[0], &admin);
    peer.send(ClientFrame::Call {
        json: TrailingBytes(br#"{"call":"token_hashes"}"#),
    });
    assert!(
        matches!(peer.next(), Some(BrokerFrame::Reply { json }) if json.0.starts_with(br#"{"error""#))
    );
}

#[test]
fn nobody_can_fence_join_or_look_into_the_session_of_another_actor() {
    let cluster = ServerWithBrokers::start(1, &[TOKENS]);
    let [ours, theirs] = ["ours", "theirs"].map(|name| token(&cluster, name, TokenKind::default()));
    let mut publisher = log_with(&cluster, &ours)
        .unwrap()
        .publisher()
        .client("gateway")
        .checkpoint([7; 16])
        .open()
        .unwrap();
    let session = cluster.site.log().client("gateway", None).unwrap().session;
    let mut namesake = log_with(&cluster, &theirs)
        .unwrap()
        .publisher()
        .client("gateway")
        .open()
        .unwrap();
    assert_eq!(
        (
            publisher.checkpoint().unwrap(),
            namesake.checkpoint().unwrap()
        ),
        (Some([7; 16]), None)
    );

    let mut stranger = RawWireClient::greeted(&cluster.addresses[0], &theirs);
    stranger.send(ClientFrame::Call {
        json: TrailingBytes(
            json!({"call": "checkpoint", "session": session})
                .to_string()
                .as_bytes(),
        ),
    });
    assert!(
        matches!(stranger.next(), Some(BrokerFrame::Reply { json }) if json.0.starts_with(br#"{"error""#))
    );
    let verdict = stranger.ask(ClientFrame::Join {
        session,
        durable: false,
        broken: true,
        client: "gateway",
    });
    assert_eq!(
        verdict,
        Verdict::Refused(Refusal::UnknownSession, ClientSeq(0))
    );
    stranger.publish(1);
    assert!(stranger.final_error().contains("no session"));
    assert_eq!(
        publisher
            .send(b"still mine")
            .and_then(|_| publisher.close())
            .unwrap()
            .records,
        1
    );
}

fn authority(name: &str, host: &str, last_year: i32) -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::new([host.into()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// Starts a server whose broker on localhost uses this certificate and key. Returns the server and
/// the broker's port.
fn serving_tls(backend: &str, certificate: &str, key: &KeyPair) -> (TestServer, String) {
    let mut site = TestServer::new();
    let [certificate, key] =
        [certificate, &key.serialize_pem()].map(|pem| as_saved_on_windows(&site, pem));
    let certificate = format!("tls.cert={}", certificate.display());
    let key = format!("tls.key={}", key.display());
    site.serve_with(
        site.serve_command(&[backend, &certificate, &key])
            .arg("--listen=127.0.0.1:0"),
    );
    let log = site.server().stderr();
    let port = log
        .split("listening on 127.0.0.1:")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .into();
    (site, port)
}

fn as_saved_on_windows(site: &TestServer, pem: &str) -> PathBuf {
    site.file(format!("\u{FEFF}{}", pem.trim_end().replace('\n', "\r\n")).as_bytes())
}

fn tls_carries_a_file_and_refuses_what_it_cannot_trust(backend: &str) {
    let trusted = authority("trusted", "ca", 4000);
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new(["localhost".into()])
        .unwrap()
        .signed_by(&key, &trusted)
        .unwrap();
    let (site, port) = serving_tls(backend, &certificate.pem(), &key);
    let [right, wrong] = [trusted, authority("other", "ca", 4000)].map(|it| {
        format!(
            "--tls-ca={}",
            as_saved_on_windows(&site, &it.pem()).display()
        )
    });
    let address = format!("localhost:{port}");
    let text = lines("a", 100_000, 300);
    client(
        &address,
        &["publish", &right, site.file(&text).to_str().unwrap()],
    )
    .wait()
    .ok();
    assert!(client(&address, &["read", &right]).wait().ok() == text);

    client(&address, &["status", &wrong])
        .wait()
        .fails(1, &["TLS", "not signed by any", "--tls-ca"]);
    client(&format!("127.0.0.1:{port}"), &["status", &right])
        .wait()
        .fails(1, &["TLS", "not valid for name"]);
    client(&address, &["status"])
        .wait()
        .fails(1, &["speaks only TLS", "--tls-ca"]);
    client(&address, &["status", "--tls-ca=/dev/null"])
        .wait()
        .fails(1, &["no PEM certificate"]);
    ServerWithBrokers::start(1, &[backend])
        .run(&["status", &right])
        .fails(1, &["does not speak TLS"]);
}

#[test]
fn self_signed_certificate_is_trusted_as_its_own_authority() {
    for (host, complaint) in [
        ("localhost", None),
        ("elsewhere", Some("not valid for name")),
    ] {
        let own = authority("own", host, 4000);
        let (site, port) = serving_tls("io.backend=auto", &own.pem(), own.key());
        let status = |pem: String| {
            client(
                &format!("localhost:{port}"),
                &[
                    "status",
                    "--tls-ca",
                    site.file(pem.as_bytes()).to_str().unwrap(),
                ],
            )
            .wait()
        };
        match complaint {
            None => drop(status(own.pem()).ok()),
            Some(complaint) => status(own.pem()).fails(1, &[complaint]),
        }
        status(authority("own", host, 4000).pem()).fails(1, &["TLS"]);
    }
}

#[test]
fn address_other_than_loopback_needs_tls_and_tokens_or_insecure() {
    let mut site = TestServer::new();
    let own = authority("own", "localhost", 4000);
    let files = [own.pem(), own.key().serialize_pem()].map(|pem| site.file(pem.as_bytes()));
    let [certificate, key] = [
        format!("tls.cert={}", files[0].display()),
        format!("tls.key={}", files[1].display()),
    ];
    let refusals: [(&[&str], &str); 4] = [
        (&[], "needs TLS (tls.cert and tls.key) and tokens"),
        (&[TOKENS], "needs TLS"),
        (&[&certificate, &key], "needs tokens"),
        (&[&certificate, TOKENS], "go together"),
    ];
    for (settings, complaint) in refusals {
        ChildProcess::start(site.serve_command(settings).arg("--listen=0.0.0.0:0"))
            .wait()
            .fails(1, &[complaint]);
        assert!(!site.dir.exists());
    }
    site.serve_with(
        site.serve_command(&[&certificate, &key, TOKENS])
            .arg("--listen=0.0.0.0:0"),
    );
    site.stop();
    // The server requires tokens, so nobody can use it while it listens on every interface.
    site.serve_with(
        site.serve_command(&[TOKENS])
            .args(["--listen=0.0.0.0:0", "--insecure"]),
    );
    site.run(&["broker", "--listen=0.0.0.0:0"])
        .fails(1, &["not a loopback address", "--insecure"]);
}
