//! `serve --metrics`, and the other ways in which a server reports to monitoring tools.

use std::collections::HashMap;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use embarcadero::{Log, Order};
use embarcadero_test_skip::skip;
use nix::libc;
use nix::sys::signal::SIGCONT;

use crate::support::committee::CommitteeProcesses;
use crate::support::hang::HungFile;
use crate::support::lane::ScriptedLane;
use crate::support::network::{ServerWithBrokers, private_address};
use crate::support::process::{ChildProcess, PROGRAM, TestServer, lines};
use crate::support::{TEST_TIMEOUT, http, wait_until};

pub struct ServerWithMetrics {
    pub site: TestServer,
    address: String,
}

impl ServerWithMetrics {
    pub fn start(changes: &[&str]) -> Self {
        let mut site = TestServer::new();
        let address = private_address();
        site.serve_with(site.serve_command(changes).args(["--metrics", &address]));
        Self { site, address }
    }

    fn exchange(&self, request: &[u8]) -> String {
        http::exchange(&self.address, request)
    }

    fn get(&self, path: &str) -> (u16, String) {
        http::get(&self.address, path)
    }

    /// Returns a metrics page that includes the cursors. The server omits the cursors while the
    /// sequencer gets no CPU time.
    pub fn page(&self) -> String {
        let mut page = String::new();
        wait_until("it has the cursors", || {
            page = self.get("/metrics").1;
            page.contains("embarcadero_cursors")
        });
        page
    }

    /// Returns the value of each series, keyed by its name and labels.
    fn scrape(&self) -> HashMap<String, f64> {
        let page = self.page();
        let samples = page
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.rsplit_once(' ').unwrap());
        samples
            .map(|(series, value)| (series.replace("embarcadero_", ""), value.parse().unwrap()))
            .collect()
    }
}

#[test]
fn metrics_count_what_has_happened() {
    let server =
        ServerWithMetrics::start(&["order4.hold=1h", "order5.deadline=1h", "sequencer.shards=2"]);
    let site = &server.site;
    site.publish(b"a\nb\nc\n");
    site.start_with_input(&["publish", "--expect=0"], b"x")
        .wait()
        .fails(1, &["SEQUENCE_MISMATCH"]);
    site.run(&["cursor", "set", "a\"b\\\n} 1", "1"]).ok();
    let mut broker = ScriptedLane::new(&site.log());
    let strict = broker.open(None, Order::Strict);
    let gapped = broker.open(Some("g"), Order::Gapped);
    for (session, it) in [(strict, 2), (strict, 3), (strict, 3), (gapped, 4)].into_iter() {
        broker.send(session, it);
    }
    site.run(&["client", "skip", "g"]).ok();
    wait_until("it is all on disk", || {
        server.scrape()["unsynced_entries"] == 0.0
    });

    let page = server.scrape();
    for (series, value) in [
        ("records_total", 4.0),
        ("gaps_total", 1.0),
        ("lost_total", 3.0),
        ("duplicates_total", 1.0),
        ("held", 2.0),
        ("sequencer_order5_extended_hold_buffer_size", 2.0),
        (r#"refused_total{code="SEQUENCE_MISMATCH"}"#, 1.0),
        (r#"refused_total{code="FENCED"}"#, 0.0),
        (
            r#"cursor_lag_records{cursor="a\"b\\\n} 1",stream="default"}"#,
            3.0,
        ),
        ("lanes_in_use", 1.0),
    ] {
        assert_eq!(page.get(series), Some(&value), "{series} in {page:#?}");
    }
    assert_eq!(
        page[r#"admitted_total{shard="0"}"#] + page[r#"admitted_total{shard="1"}"#],
        6.0
    );
    assert!(page["commit_latency_seconds_count"] > 0.0 && page["commit_latency_seconds_sum"] > 0.0);
    wait_until("each sync is timed", || {
        let page = server.scrape();
        page[r#"sync_latency_seconds_bucket{le="+Inf"}"#] == page["journal_syncs_total"]
            && page["sync_latency_seconds_sum"] > 0.0
    });
}

#[test]
fn reader_that_holds_publishers_back_shows_as_lag_and_a_full_lane_until_it_goes_on() {
    let server = ServerWithMetrics::start(&[]);
    let fullest = || {
        server
            .scrape()
            .into_iter()
            .filter(|it| it.0.starts_with("lane_fill"))
            .fold(0.0, |most, it| it.1.max(most))
    };
    let reader = server.site.reliable_reader(&[]);
    reader.freeze();
    let mut publisher = server
        .site
        .start_with_input(&["publish"], &lines("p", 40_000, 200));
    wait_until("the lane is full", || {
        fullest() > 0.9 && server.scrape()["reader_lag_entries"] > 0.0
    });
    reader.signal(SIGCONT);
    publisher.wait().ok();
    wait_until("it is empty", || {
        fullest() == 0.0 && server.scrape()["reader_lag_entries"] == 0.0
    });
}

#[test]
fn only_the_cursors_that_are_furthest_behind_get_labels() {
    let server = ServerWithMetrics::start(&[]);
    server.site.publish(&lines("p", 100, 9));
    for it in 0..50 {
        server.site.log().set_cursor(&format!("c{it}"), it).unwrap();
    }
    let page = server.scrape();
    let lags: Vec<_> = page
        .iter()
        .filter(|it| it.0.starts_with("cursor_lag"))
        .map(|it| *it.1)
        .collect();
    assert_eq!(
        (
            page["cursors"],
            lags.len(),
            lags.into_iter().fold(100.0, f64::min)
        ),
        (50.0, 32, 69.0)
    );
}

/// Creates a public cursor that is 1 record behind, and cursors with "secret" in their names that
/// are up to 4 records behind.
fn make_cursors(site: &TestServer) {
    site.run(&["stream", "create", "news"]).ok();
    site.run(&["stream", "create", "secret-room", "--private"])
        .ok();
    site.start_with_input(&["publish", "--stream=news"], b"1\n2\n3\n4\n")
        .wait()
        .ok();
    for arguments in [
        &["ticker", "3", "--stream=news"][..],
        &["secret-shared", "0", "--stream=secret-room"],
        &["secret-all", "1", "--all"],
        &[
            "secret-owned",
            "0",
            "--stream=news",
            "--actor=client:secret-app",
        ],
    ] {
        site.run(&[&["cursor", "set"], arguments].concat()).ok();
    }
}

fn cursor_lags(page: &str) -> Vec<&str> {
    page.lines()
        .filter_map(|line| line.strip_prefix("embarcadero_cursor_lag_records"))
        .collect()
}

#[test]
fn metrics_never_name_a_private_stream_or_an_actors_cursor() {
    let server = ServerWithMetrics::start(&[]);
    make_cursors(&server.site);
    let page = server.page();
    assert!(!page.contains("secret"), "{page}");
    assert_eq!(
        cursor_lags(&page),
        [
            r#"{cursor="ticker",stream="news"} 1"#,
            r#"{cursor="",stream=""} 4"#
        ]
    );
}

#[test]
fn metrics_name_no_cursor_where_tokens_are_required_or_other_hosts_can_scrape() {
    let mut site = TestServer::new();
    site.serve_with(site.serve_command(&[]).args(["--metrics", "0.0.0.0:0"]));
    let log = site.server().stderr();
    let port = log
        .split("address=0.0.0.0:")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    let exposed = ServerWithMetrics {
        site,
        address: format!("127.0.0.1:{port}"),
    };
    for server in [exposed, ServerWithMetrics::start(&["auth.required=true"])] {
        make_cursors(&server.site);
        let page = server.page();
        assert!(
            ["secret", "ticker", "news"]
                .iter()
                .all(|name| !page.contains(name)),
            "{page}"
        );
        assert_eq!(cursor_lags(&page), [r#"{cursor="",stream=""} 4"#]);
    }
}

#[test]
fn health_names_its_cause_and_bad_requests_harm_no_scrape() {
    let server = ServerWithMetrics::start(&[]);
    let mut silent = TcpStream::connect(&server.address).unwrap();
    assert_eq!(server.get("/health?verbose"), (200, "ok\n".into()));
    assert_eq!(server.get("/").0, 404);
    for request in [
        &b"\x16\x03\x01\x02\x00"[..],
        b"POST /metrics HTTP/1.1\r\n\r\n",
        &[b'G'; 8192],
    ] {
        assert!(server.exchange(request).starts_with("HTTP/1.1 400"));
    }
    assert!(
        server
            .exchange(b"HEAD /metrics HTTP/1.0\r\n\r\n")
            .ends_with("\r\n\r\n")
    );
    silent.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);

    std::fs::remove_file(server.site.status("/region/path").as_str().unwrap()).unwrap();
    assert_eq!(
        server.get("/health"),
        (503, "the region has been deleted\n".into())
    );
    assert_eq!(server.scrape()["region_deleted"], 1.0);
    let other = TestServer::new();
    ChildProcess::start(
        other
            .serve_command(&[])
            .args(["--metrics", &server.address]),
    )
    .wait()
    .fails(1, &["serve metrics on", "in use"]);
}

/// Stands in for systemd, with a watchdog of 400 ms.
struct FakeSystemd(UnixDatagram);

impl FakeSystemd {
    /// Runs `command` as the server of `site`.
    fn start(site: &mut TestServer, command: &Command) -> Self {
        let path = site.dir.with_file_name("notify");
        let socket = UnixDatagram::bind(&path).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let mut service = Command::new("sh");
        service
            .args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#, PROGRAM])
            .args(command.get_args());
        service
            .env("NOTIFY_SOCKET", &path)
            .env("WATCHDOG_USEC", "400000");
        site.server = Some(ChildProcess::start(&mut service));
        Self(socket)
    }

    #[track_caller]
    fn hear(&self, word: &str) {
        let mut bytes = [0; 256];
        wait_until(word, || {
            let len = self.0.recv(&mut bytes).unwrap();
            bytes[..len].starts_with(word.as_bytes())
        });
    }

    /// Discards the messages that have arrived so far. Returns true if there were any.
    fn drain(&self) -> bool {
        self.0.set_nonblocking(true).unwrap();
        let count = std::iter::from_fn(|| self.0.recv(&mut [0; 256]).ok()).count();
        self.0.set_nonblocking(false).unwrap();
        count > 0
    }

    /// Returns once the server has sent watchdog notifications for more than twice the watchdog's
    /// timeout.
    #[track_caller]
    fn await_feeding(&self) {
        self.drain();
        for _ in 0..10 {
            self.hear("WATCHDOG=1");
        }
    }
}

#[test]
fn systemd_hears_that_it_is_ready_alive_and_stopping() {
    let mut site = TestServer::new();
    let serve = site.serve_command(&[]);
    let systemd = FakeSystemd::start(&mut site, &serve);
    systemd.hear("READY=1");
    site.publish(b"a\n");
    systemd.hear("WATCHDOG=1");
    site.server().signal(nix::sys::signal::SIGTERM);
    systemd.hear("STOPPING=1");
    site.server().wait().ok();
}

#[test]
fn server_that_recovers_or_whose_disk_hangs_is_live_and_not_ready() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"a\n");
    site.stop();
    let recovery = HungFile::reads_of(&site.segments()[0]);
    let address = private_address();
    let mut serve = site.serve_command(&["journal.segment_size=1MiB"]);
    let systemd = FakeSystemd::start(&mut site, serve.args(["--metrics", &address]));
    systemd.await_feeding();
    assert_eq!(http::get(&address, "/live"), (200, "ok\n".into()));
    assert_eq!(
        http::get(&address, "/ready"),
        (503, "the server is starting\n".into())
    );
    drop(recovery);
    systemd.hear("READY=1");
    assert_eq!(http::get(&address, "/ready").0, 200);

    let hang = HungFile::writes_of(&site);
    let mut publisher = site.start_with_input(&["publish"], &lines("p", 1_000, 4_000));
    wait_until("status gives the reason", || {
        site.status("/durable_waits") == "the disk does not respond"
    });
    assert_eq!(
        http::get(&address, "/ready"),
        (503, "the disk does not respond\n".into())
    );
    assert_eq!(http::get(&address, "/live").0, 200);
    systemd.await_feeding();
    drop(hang);
    publisher.wait().ok();
    wait_until("it is ready", || http::get(&address, "/ready").0 == 200);
}

#[test]
fn follower_that_recovers_again_after_it_was_ready_keeps_feeding_the_watchdog() {
    let mut log = ServerWithBrokers::start(1, &[]);
    let mut copy = TestServer::new();
    let address = private_address();
    let follow = copy.command(&[
        "follow",
        "--brokers",
        &log.broker_list(),
        "--metrics",
        &address,
    ]);
    let systemd = FakeSystemd::start(&mut copy, &follow);
    systemd.hear("READY=1");
    let recovery = HungFile::reads_of(&copy.dir.join("region"));
    log.site.stop();
    log.serve();
    wait_until("it starts over", || {
        copy.server().stderr().contains("starting over")
    });
    systemd.await_feeding();
    assert_eq!(
        (
            http::get(&address, "/live").0,
            http::get(&address, "/ready").0
        ),
        (200, 503)
    );
    drop(recovery);
    wait_until("it is ready", || http::get(&address, "/ready").0 == 200);
    systemd.drain();
    copy.stop();
}

/// One thread of a child, stopped with `ptrace` until this is dropped.
struct StoppedThread(libc::pid_t);

impl StoppedThread {
    /// Returns `None` where `ptrace` is forbidden.
    fn named(name: &str, process: &ChildProcess) -> Option<Self> {
        let mut thread = None;
        wait_until("the thread has its name", || {
            thread = std::fs::read_dir(format!("/proc/{}/task", process.id()))
                .unwrap()
                .flatten()
                .find(|task| {
                    std::fs::read_to_string(task.path().join("comm"))
                        .is_ok_and(|it| it.trim() == name)
                });
            thread.is_some()
        });
        let id: libc::pid_t = thread?.file_name().to_str()?.parse().ok()?;
        // SAFETY: these requests take no address, and `waitpid` accepts a null pointer for the
        // status.
        let is_stopped = unsafe {
            libc::ptrace(libc::PTRACE_SEIZE, id, 0usize, 0usize) == 0
                && libc::ptrace(libc::PTRACE_INTERRUPT, id, 0usize, 0usize) == 0
                && libc::waitpid(id, std::ptr::null_mut(), libc::__WALL) == id
        };
        is_stopped.then(|| Self(id))
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        // SAFETY: the request takes no address.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn server_whose_sequencer_is_stuck_is_not_live_and_starves_the_watchdog() {
    let mut site = TestServer::new();
    let address = private_address();
    let mut serve = site.serve_command(&["sequencer.topology=fused"]);
    let systemd = FakeSystemd::start(&mut site, serve.args(["--metrics", &address]));
    systemd.hear("READY=1");
    let Some(sequencer) = StoppedThread::named("emb-sequencer", site.server()) else {
        return skip("ptrace", "cannot attach to the server's thread");
    };
    let stuck = (503, "the server's main loop stands still\n".to_owned());
    assert_eq!(http::get(&address, "/live"), stuck);
    systemd.drain();
    assert_eq!(http::get(&address, "/live"), stuck);
    assert!(!systemd.drain(), "the watchdog has been fed");
    drop(sequencer);
    systemd.hear("WATCHDOG=1");
    assert_eq!(http::get(&address, "/live").0, 200);
}

#[test]
fn broker_is_live_while_it_waits_for_a_server_and_ready_while_it_has_one() {
    let mut site = TestServer::new();
    let address = private_address();
    let broker = site.start(&[
        "broker",
        "--listen",
        &private_address(),
        "--metrics",
        &address,
    ]);
    wait_until("it waits", || {
        broker.stderr().contains("waiting for a server")
    });
    assert_eq!(
        (
            http::get(&address, "/live").0,
            http::get(&address, "/ready").0
        ),
        (200, 503)
    );
    site.serve(&[]);
    wait_until("it is ready", || http::get(&address, "/ready").0 == 200);
    site.stop();
    assert_eq!(
        (
            http::get(&address, "/live").0,
            http::get(&address, "/ready").0
        ),
        (200, 503)
    );
}

#[test]
fn logs_are_json_if_asked_and_faults_are_summed_up() {
    let mut site = TestServer::new();
    site.serve_with(
        site.serve_command(&["order5.deadline=20ms"])
            .arg("--log-format=json"),
    );
    let mut broker = ScriptedLane::new(&site.log());
    let since = std::time::Instant::now();
    for _ in 0..50 {
        let session = broker.open(None, Order::Strict);
        broker.send(session, 2);
    }
    let counts = |site: &mut TestServer| {
        let log = site.server().stderr();
        let lines = log
            .split_inclusive('\n')
            .filter(|it| it.ends_with('\n'))
            .map(|it| serde_json::from_str::<serde_json::Value>(it).unwrap());
        lines
            .filter(|it| it["level"] == "WARN")
            .filter_map(|it| it["sessions"].as_u64())
            .collect::<Vec<_>>()
    };
    wait_until("all are logged", || {
        counts(&mut site).iter().sum::<u64>() == 50
    });
    assert!(counts(&mut site).len() as u64 <= since.elapsed().as_secs() + 1);
    let refused = ChildProcess::start(site.serve_command(&[]).arg("--log-format=json")).wait();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&refused.stderr).unwrap()["level"],
        "ERROR"
    );
    refused.fails(1, &["another server"]);
}

#[test]
fn standby_exports_how_every_member_is() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let address = private_address();
    committee.start(1, &["--metrics", &address]);
    committee.members[0].run(&["handover", "a"]).ok();
    committee.settle();
    let standby = ServerWithMetrics {
        site: TestServer::new(),
        address,
    };
    assert_eq!(standby.get("/health").0, 200);
    committee.kill(2);
    committee.members[0].publish(b"x");
    wait_until("it knows", || {
        standby.scrape()["member_up{member=\"c\"}"] == 0.0
    });
    let series = [
        "member_active{member=\"a\"}",
        "member_active{member=\"b\"}",
        "journals",
        "journals_needed",
    ];
    let page = standby.scrape();
    assert_eq!(series.map(|it| page[it]), [1.0, 0.0, 2.0, 2.0]);
    assert!(
        page["member_lag_entries{member=\"c\"}"] > 0.0 && standby.page().contains("member=\"b\"")
    );
    committee.kill(0);
    wait_until("it is unwell", || {
        standby.get("/health").1.contains("a is down, c is down")
    });
}

#[test]
fn broker_process_exports_its_connections_subscriptions_bytes_and_lags() {
    let site = TestServer::serving(&[]);
    let [listen, address] = [private_address(), private_address()];
    let _broker = site.start(&["broker", "--listen", &listen, "--metrics", &address]);
    wait_until("it serves", || Log::connect(listen.clone()).is_ok());
    let value = |name: &str| {
        let series = format!("embarcadero_broker_{name}{{listen=\"{listen}\"}} ");
        let page = http::get(&address, "/metrics").1;
        let mut values = page.lines().filter_map(|line| line.strip_prefix(&series));
        values.next().map(|value| value.parse::<f64>().unwrap())
    };
    let log = Log::connect(listen.clone()).unwrap();
    let mut readers = [(); 3].map(|()| log.reader().follow().open().unwrap());
    wait_until("the readers share a connection", || {
        value("subscriptions") == Some(3.0) && value("connections") == Some(1.0)
    });

    let mut publisher = log.publisher().open().unwrap();
    for _ in 0..1000 {
        publisher.send(&[7; 10_000]).unwrap();
    }
    publisher.close().unwrap();
    wait_until("the readers lag", || {
        value("reader_lag_entries") > Some(0.0)
    });
    for reader in &mut readers {
        assert_eq!(reader.take(1000).map(Result::unwrap).count(), 1000);
    }
    wait_until("they have caught up", || {
        value("reader_lag_entries") == Some(0.0)
    });
    wait_until("the bytes are counted", || {
        value("received_bytes_total") > Some(10e6) && value("sent_bytes_total") > Some(30e6)
    });

    let follower = TestServer::new();
    let process = follower.start(&["follow", "--brokers", &listen]);
    wait_until("the follower copies", || {
        value("sent_bytes_total") > Some(40e6)
    });
    wait_until("it has caught up", || {
        value("follower_lag_entries") == Some(0.0)
    });
    process.freeze();
    drop(readers);
    site.publish(&lines("a", 4000, 10_000));
    wait_until("the follower lags", || {
        value("follower_lag_entries") > Some(0.0)
    });
}
