//! Access control: anonymous connections, cursor ownership, suspensions, and the protection of
//! secrets.

mod anonymous;
mod cursors;
mod rates;
mod repair;
mod rotation;
mod secrets;
mod shares;
mod tenants;
mod upgrade;

use embarcadero::{Brokers, ErrorCode, Log, TokenKind, TokenLimits, Visibility};

use crate::support::network::private_address;
use crate::support::process::{ChildProcess, TestServer};
use crate::support::wait_until;

const SMALL_SEGMENTS: &str = "journal.segment_size=4KiB";

/// A server with a broker of its own.
struct ListeningServer {
    site: TestServer,
    address: String,
}

impl ListeningServer {
    fn start(settings: &[&str]) -> Self {
        let mut server = Self {
            site: TestServer::new(),
            address: private_address(),
        };
        server.serve(settings);
        server
    }

    fn serve(&mut self, settings: &[&str]) {
        self.site.serve_with(
            self.site
                .serve_command(settings)
                .args(["--listen", &self.address]),
        );
    }

    fn token(&self, name: &str) -> String {
        self.site
            .log()
            .create_token(name, TokenKind::default())
            .unwrap()
    }

    fn admin_token(&self, name: &str) -> String {
        self.site
            .log()
            .create_token(name, TokenKind::default().admin())
            .unwrap()
    }

    fn limited_token(&self, name: &str, limits: TokenLimits) -> String {
        let log = self.site.log();
        log.create_token_with(name, TokenKind::default(), limits)
            .unwrap()
    }

    /// The token of a new tenant, whose prefix is its name and a slash.
    fn tenant_token(&self, name: &str) -> String {
        self.limited_token(name, TokenLimits::default().prefix(format!("{name}/")))
    }

    fn tenant(&self, name: &str) -> Log {
        self.with_token(&self.tenant_token(name))
    }

    fn anonymous(&self) -> Log {
        Log::connect(&self.address).unwrap()
    }

    fn with_token(&self, token: &str) -> Log {
        connect(&self.address, token).unwrap()
    }

    fn private_stream(&self, name: &str, members: &[&str]) {
        let log = self.site.log();
        log.create_stream(name, Visibility::Private).unwrap();
        for member in members {
            log.grant(name, member).unwrap();
        }
    }

    /// Starts a follower of this server. An empty `token` means that the follower has no token.
    fn follow(&self, copy: &TestServer, token: &str, arguments: &[&str]) -> ChildProcess {
        let mut command = copy.command(&["follow", "--brokers", &self.address]);
        ChildProcess::start(command.args(arguments).env("EMBARCADERO_TOKEN", token))
    }

    /// Publishes until the snapshots cover all that has happened so far.
    fn await_snapshot(&self) {
        for _ in 0..2 {
            let read = || std::fs::read(self.site.dir.join("snapshot.2")).ok();
            let before = read();
            wait_until("there is a new snapshot", || {
                self.site.publish(&[b'x'; 3000]);
                read() != before
            });
        }
    }
}

fn connect(address: &str, token: &str) -> embarcadero::Result<Log> {
    Log::connect(Brokers::new(address).token(token))
}

/// Appends each record as a batch of its own.
fn append(log: &Log, stream: &str, records: impl IntoIterator<Item = impl ToString>) {
    let stream = log.stream(stream).unwrap();
    let mut publisher = log
        .publisher()
        .stream(&stream)
        .batch_size(0)
        .open()
        .unwrap();
    for record in records {
        publisher.send(record.to_string().as_bytes()).unwrap();
    }
    publisher.close().unwrap();
}

fn texts(reader: embarcadero::ReaderBuilder) -> Vec<String> {
    reader
        .open()
        .unwrap()
        .map(|it| String::from_utf8(it.unwrap().data).unwrap())
        .collect()
}

#[track_caller]
fn assert_fails<T>(result: embarcadero::Result<T>, code: ErrorCode) {
    assert_eq!(result.err().map(|error| error.code()), Some(code));
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|it| it == text.as_bytes())
}

/// True if any file in the server's directory contains `text`.
fn stores(site: &TestServer, text: &str) -> bool {
    let paths = std::fs::read_dir(&site.dir)
        .unwrap()
        .map(|it| it.unwrap().path());
    paths
        .filter_map(|path| std::fs::read(path).ok())
        .any(|bytes| contains(&bytes, text))
}

#[track_caller]
fn await_copy(copy: &TestServer, original: &TestServer) {
    let end = original.log().status().unwrap().durable_seq;
    wait_until("the copy has it all", || {
        Log::attach(&copy.dir)
            .and_then(|it| it.status())
            .is_ok_and(|it| it.durable_seq >= end)
    });
}

#[test]
fn token_named_by_a_uuid_works_as_any_other_through_a_snapshot() {
    const NAME: &str = "0199c2f4-7b1e-7c3a-9d52-6f1e8a4b2c90";
    let mut server = ListeningServer::start(&[SMALL_SEGMENTS]);
    let token = server.token(NAME);
    let actor = format!("client:{NAME}");
    server.private_stream("own", &[&actor]);
    let longest_client = "c".repeat(64);
    let log = server.with_token(&token);
    let stream = log.stream("own").unwrap();
    let publisher = || log.publisher().client(&longest_client).stream(&stream);
    let mut first = publisher().checkpoint([7; 16]).open().unwrap();
    first.send(b"mine").and_then(|_| first.close()).unwrap();
    server.await_snapshot();
    server.site.stop();
    server.serve(&[]);
    assert_eq!(
        publisher().open().unwrap().checkpoint().unwrap(),
        Some([7; 16])
    );
    assert_eq!(
        log.reader()
            .stream(&stream)
            .open()
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .actor,
        actor
    );
    server.site.run(&["verify"]).ok();
}
