//! Certificates that are renewed, that expire, and that clients trust directly.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use embarcadero_test_skip::skip;
use nix::sys::signal::SIGHUP;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::support::http::get;
use crate::support::network::{ServerWithBrokers, client, private_address};
use crate::support::process::{ChildProcess, PROGRAM, ProcessOutput, TestServer};
use crate::support::{texts, wait_until};

/// A certificate for one broker, from an authority that no client is given.
struct SelfIssuedCertificate {
    pem: String,
    key: String,
    expiry: i64,
}

impl SelfIssuedCertificate {
    fn valid(address: &str, first_year: i32, last_year: i32) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap());
        let (host, _) = address.split_once(':').unwrap();
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.not_before = rcgen::date_time_ymd(first_year, 1, 1);
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        Self {
            pem: params.signed_by(&key, &authority.unwrap()).unwrap().pem(),
            key: key.serialize_pem(),
            expiry: params.not_after.unix_timestamp(),
        }
    }
}

/// The addresses and the files of a process that speaks TLS.
struct TlsProcessConfig {
    site: TestServer,
    address: String,
    metrics: String,
    certificate: PathBuf,
    key: PathBuf,
}

impl TlsProcessConfig {
    fn new() -> Self {
        let site = TestServer::new();
        let certificate = site.file(b"");
        let key = site.file(b"");
        Self {
            site,
            address: private_address(),
            metrics: private_address(),
            certificate,
            key,
        }
    }

    /// Writes a new certificate and its key over the old ones.
    fn renew(&self, first_year: i32, last_year: i32) -> SelfIssuedCertificate {
        let certificate = SelfIssuedCertificate::valid(&self.address, first_year, last_year);
        fs::write(&self.certificate, &certificate.pem).unwrap();
        fs::write(&self.key, &certificate.key).unwrap();
        certificate
    }

    fn configure(&self, mut command: Command) -> Command {
        command.args(["--listen", &self.address, "--metrics", &self.metrics]);
        command.arg(format!("--set=tls.cert={}", self.certificate.display()));
        command.arg(format!("--set=tls.key={}", self.key.display()));
        command
    }

    fn start(&mut self, command: Command) {
        let mut command = self.configure(command);
        self.site.serve_with(&mut command);
    }

    fn client(&self, trusted: &SelfIssuedCertificate, arguments: &[&str]) -> ChildProcess {
        let trusted = format!(
            "--tls-ca={}",
            self.site.file(trusted.pem.as_bytes()).display()
        );
        client(&self.address, &[arguments, &[&trusted]].concat())
    }

    fn status(&self, trusted: &SelfIssuedCertificate) -> ProcessOutput {
        self.client(trusted, &["status"]).wait()
    }

    fn exported_expiry(&self) -> i64 {
        let (_, page) = get(&self.metrics, "/metrics");
        let name = "embarcadero_certificate_expiry_timestamp_seconds";
        let line = page.lines().find(|line| line.starts_with(name)).unwrap();
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }

    #[track_caller]
    fn await_log(&mut self, phrase: &str) {
        let server = self.site.server();
        wait_until(phrase, || {
            assert!(!server.has_ended(), "the process has ended");
            server.stderr().contains(phrase)
        });
    }
}

/// Returns one of the commands that run a broker. All but `serve` use the log of `cluster`.
fn command(name: &str, endpoint: &TlsProcessConfig, cluster: &ServerWithBrokers) -> Command {
    match name {
        "serve" => endpoint.site.serve_command(&[]),
        "broker" => cluster.site.command(&["broker"]),
        _ => endpoint
            .site
            .command(&["follow", "--brokers", &cluster.broker_list()]),
    }
}

#[test]
fn sighup_and_a_change_of_the_files_each_reload_the_certificate_and_connections_go_on() {
    for name in ["serve", "broker", "follow"] {
        let cluster = ServerWithBrokers::start(1, &[]);
        let mut endpoint = TlsProcessConfig::new();
        let old = endpoint.renew(2000, 3000);
        endpoint.start(command(name, &endpoint, &cluster));
        assert_eq!(endpoint.exported_expiry(), old.expiry);
        endpoint.site.server().signal(SIGHUP);
        endpoint.await_log("reloaded the certificate");

        // This reader trusts only the old certificate, so it could not connect again.
        let mut reader = endpoint.client(&old, &["read", "--follow", "--count=2"]);
        let publish = |record: &[u8]| {
            let site = if name == "serve" {
                &endpoint.site
            } else {
                &cluster.site
            };
            site.publish(record);
        };
        publish(b"before");
        wait_until("the reader has begun", || reader.stdout_len() > 0);
        let new = endpoint.renew(2000, 3001);
        wait_until("the new certificate is in use", || {
            endpoint.exported_expiry() == new.expiry
        });
        endpoint.status(&new).ok();
        endpoint.status(&old).fails(1, &["not signed by any"]);
        publish(b"after");
        assert_eq!(reader.wait().text(), "before\nafter\n", "{name}");
        endpoint.site.stop();
    }
}

#[test]
fn sighup_does_not_stop_a_server_that_has_no_certificate() {
    let mut site = TestServer::serving(&[]);
    site.server().signal(SIGHUP);
    wait_until("the signal has come", || {
        site.server().stderr().contains("ignoring SIGHUP")
    });
    site.publish(b"still here");
}

#[test]
fn renewal_that_clients_would_refuse_leaves_the_old_certificate_in_use() {
    let mut endpoint = TlsProcessConfig::new();
    let old = endpoint.renew(2000, 3000);
    endpoint.start(endpoint.site.serve_command(&[]));
    endpoint.renew(2000, 2001);
    endpoint.await_log("expired at 2001-01-01");
    endpoint.renew(2999, 3000);
    endpoint.await_log("is not valid before 2999-01-01");
    fs::remove_file(&endpoint.certificate).unwrap();
    endpoint.await_log("No such file");

    let new = SelfIssuedCertificate::valid(&endpoint.address, 2000, 3001);
    fs::write(&endpoint.certificate, &new.pem).unwrap();
    endpoint.await_log("the key is not that certificate's");
    endpoint.status(&old).ok();
    assert_eq!(endpoint.exported_expiry(), old.expiry);
    fs::write(&endpoint.key, &new.key).unwrap();
    wait_until("the new certificate is in use", || {
        endpoint.exported_expiry() == new.expiry
    });
}

#[test]
fn expired_certificate_is_refused_at_start() {
    let cluster = ServerWithBrokers::start(1, &[]);
    for name in ["serve", "broker", "follow"] {
        let endpoint = TlsProcessConfig::new();
        endpoint.renew(2000, 2001);
        let mut command = endpoint.configure(command(name, &endpoint, &cluster));
        ChildProcess::start(&mut command)
            .wait()
            .fails(1, &["expired at 2001-01-01", "renew it"]);
        assert!(!endpoint.site.dir.exists());
    }
}

#[test]
fn brokers_own_certificate_is_trusted_only_for_its_name_and_within_its_dates() {
    let mut endpoint = TlsProcessConfig::new();
    let early = endpoint.renew(2999, 3000);
    endpoint.start(endpoint.site.serve_command(&[]));
    endpoint.status(&early).fails(1, &["not valid yet"]);

    let misnamed = SelfIssuedCertificate::valid("elsewhere:1", 2000, 3001);
    fs::write(&endpoint.certificate, &misnamed.pem).unwrap();
    fs::write(&endpoint.key, &misnamed.key).unwrap();
    wait_until("it is in use", || {
        endpoint.exported_expiry() == misnamed.expiry
    });
    endpoint.status(&misnamed).fails(1, &["not valid for name"]);

    let own = endpoint.renew(2000, 3002);
    wait_until("it is in use", || endpoint.exported_expiry() == own.expiry);
    endpoint.status(&own).ok();
    let mut late = Command::new("faketime");
    late.args(["3003-01-01", PROGRAM, "status", "--brokers"]);
    late.arg(&endpoint.address)
        .arg("--tls-ca")
        .arg(&endpoint.certificate);
    match late.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").output() {
        Ok(output) => assert!(String::from_utf8_lossy(&output.stderr).contains("expired")),
        Err(_) => skip("faketime", "the check of an expired certificate cannot run"),
    }
}

#[test]
fn follower_trusts_the_renewed_certificate_of_its_log_without_a_restart() {
    let mut log = TlsProcessConfig::new();
    log.renew(2000, 3000);
    log.start(log.site.serve_command(&[]));
    let mut copy = TestServer::new();
    let mut follow = copy.command(&["follow", "--brokers", &log.address]);
    copy.serve_with(follow.arg("--tls-ca").arg(&log.certificate));

    log.site.stop();
    log.renew(2000, 3001);
    log.start(log.site.serve_command(&[]));
    log.site.publish(b"renewed");
    let end = log.site.log().status().unwrap().durable_seq;
    wait_until("the copy has it", || {
        copy.log().status().is_ok_and(|it| it.durable_seq >= end)
    });
    assert_eq!(texts(&copy.log()), ["renewed"]);
    copy.stop();
}
