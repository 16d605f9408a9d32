//! `serve --metrics`, and what else a server tells those who watch it.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use embarcadero::Order;
use nix::sys::signal::SIGCONT;

use crate::support::broker::Broker;
use crate::support::committee::Committee;
use crate::support::network::private_address;
use crate::support::process::{Process, Site, lines};
use crate::support::{PATIENCE, wait_until};

pub struct Watched {
    pub site: Site,
    address: String,
}

impl Watched {
    pub fn start(changes: &[&str]) -> Self {
        let (mut site, address) = (Site::new(), private_address());
        site.serve_with(site.serve_command(changes).args(["--metrics", &address]));
        Self { site, address }
    }

    fn exchange(&self, request: &[u8]) -> String {
        let (mut socket, mut response) =
            (TcpStream::connect(&self.address).unwrap(), String::new());
        let _ = socket.write_all(request).and_then(|()| socket.read_to_string(&mut response));
        response
    }

    /// The status and the body.
    fn get(&self, path: &str) -> (u16, String) {
        let response = self.exchange(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes());
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// One that has the cursors, which are left out while the sequencer has no core.
    pub fn page(&self) -> String {
        let mut page = String::new();
        wait_until("it has the cursors", || {
            page = self.get("/metrics").1;
            page.contains("embarcadero_cursors")
        });
        page
    }

    /// Each series, with its labels.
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
    let server = Watched::start(&["order4.hold=1h", "order5.deadline=1h", "sequencer.shards=2"]);
    let site = &server.site;
    site.publish(b"a\nb\nc\n");
    site.feed(&["publish", "--expect=0"], b"x").wait().fails(1, &["SEQUENCE_MISMATCH"]);
    site.run(&["cursor", "set", "a\"b\\\n} 1", "1"]).ok();
    let mut broker = Broker::new(&site.log());
    let (strict, gapped) =
        (broker.open(None, Order::Strict), broker.open(Some("g"), Order::Gapped));
    [(strict, 2), (strict, 3), (strict, 3), (gapped, 4)]
        .into_iter()
        .for_each(|(session, it)| broker.send(session, it));
    site.run(&["client", "skip", "g"]).ok();
    wait_until("it is all on disk", || server.scrape()["unsynced_entries"] == 0.0);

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
        (r#"cursor_lag_records{cursor="a\"b\\\n} 1",stream="default"}"#, 3.0),
        ("lanes_in_use", 1.0),
    ] {
        assert_eq!(page.get(series), Some(&value), "{series} in {page:#?}");
    }
    assert_eq!(page[r#"admitted_total{shard="0"}"#] + page[r#"admitted_total{shard="1"}"#], 6.0);
    assert!(page["commit_latency_seconds_count"] > 0.0 && page["commit_latency_seconds_sum"] > 0.0);
    wait_until("each sync is timed", || {
        let page = server.scrape();
        page[r#"sync_latency_seconds_bucket{le="+Inf"}"#] == page["journal_syncs_total"]
            && page["sync_latency_seconds_sum"] > 0.0
    });
}

#[test]
fn reader_that_holds_publishers_back_shows_as_lag_and_a_full_lane_until_it_goes_on() {
    let server = Watched::start(&[]);
    let fullest = || {
        server
            .scrape()
            .into_iter()
            .filter(|it| it.0.starts_with("lane_fill"))
            .fold(0.0, |most, it| it.1.max(most))
    };
    let reader = server.site.reliable_reader(&[]);
    reader.freeze();
    let mut publisher = server.site.feed(&["publish"], &lines("p", 40_000, 200));
    wait_until("the lane is full", || {
        fullest() > 0.9 && server.scrape()["reader_lag_entries"] > 0.0
    });
    reader.signal(SIGCONT);
    publisher.wait().ok();
    wait_until("it is empty", || fullest() == 0.0 && server.scrape()["reader_lag_entries"] == 0.0);
}

#[test]
fn only_the_cursors_that_are_furthest_behind_get_labels() {
    let server = Watched::start(&[]);
    server.site.publish(&lines("p", 100, 9));
    (0..50).for_each(|it| server.site.log().set_cursor(&format!("c{it}"), it).unwrap());
    let page = server.scrape();
    let lags: Vec<_> =
        page.iter().filter(|it| it.0.starts_with("cursor_lag")).map(|it| *it.1).collect();
    assert_eq!(
        (page["cursors"], lags.len(), lags.into_iter().fold(100.0, f64::min)),
        (50.0, 32, 69.0)
    );
}

#[test]
fn health_names_its_cause_and_bad_requests_harm_no_scrape() {
    let server = Watched::start(&[]);
    let mut silent = TcpStream::connect(&server.address).unwrap();
    assert_eq!(server.get("/health?verbose"), (200, "ok\n".into()));
    assert_eq!(server.get("/").0, 404);
    for request in [&b"\x16\x03\x01\x02\x00"[..], b"POST /metrics HTTP/1.1\r\n\r\n", &[b'G'; 8192]]
    {
        assert!(server.exchange(request).starts_with("HTTP/1.1 400"));
    }
    assert!(server.exchange(b"HEAD /metrics HTTP/1.0\r\n\r\n").ends_with("\r\n\r\n"));
    silent.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(silent.read(&mut [0]).unwrap(), 0);

    std::fs::remove_file(server.site.status("/region/path").as_str().unwrap()).unwrap();
    assert_eq!(server.get("/health"), (503, "the region has been deleted\n".into()));
    assert_eq!(server.scrape()["region_deleted"], 1.0);
    let other = Site::new();
    Process::start(other.serve_command(&[]).args(["--metrics", &server.address]))
        .wait()
        .fails(1, &["serve metrics on", "in use"]);
}

#[test]
fn systemd_hears_that_it_is_ready_alive_and_stopping() {
    let mut site = Site::new();
    let path = site.dir.with_file_name("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = |word: &str| {
        let mut bytes = [0; 256];
        let messages = std::iter::repeat_with(|| {
            systemd.recv(&mut bytes).map(|len| bytes[..len].to_vec()).unwrap()
        });
        messages.take(10_000).find(|it| it.starts_with(word.as_bytes())).unwrap();
    };
    let mut serve = std::process::Command::new("sh");
    serve.args(["-c", r#"WATCHDOG_PID=$$ exec "$0" "$@""#, crate::support::process::PROGRAM]);
    serve
        .args(site.serve_command(&[]).get_args())
        .env("NOTIFY_SOCKET", &path)
        .env("WATCHDOG_USEC", "400000");
    site.server = Some(Process::start(&mut serve));
    hear("READY=1");
    site.publish(b"a\n");
    hear("WATCHDOG=1");
    site.server().signal(nix::sys::signal::SIGTERM);
    hear("STOPPING=1");
    site.server().wait().ok();
}

#[test]
fn logs_are_json_if_asked_and_faults_are_summed_up() {
    let mut site = Site::new();
    site.serve_with(site.serve_command(&["order5.deadline=20ms"]).arg("--log-format=json"));
    let (mut broker, since) = (Broker::new(&site.log()), std::time::Instant::now());
    for _ in 0..50 {
        let session = broker.open(None, Order::Strict);
        broker.send(session, 2);
    }
    let counts = |site: &mut Site| {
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
    wait_until("all are logged", || counts(&mut site).iter().sum::<u64>() == 50);
    assert!(counts(&mut site).len() as u64 <= since.elapsed().as_secs() + 1);
    let refused = Process::start(site.serve_command(&[]).arg("--log-format=json")).wait();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&refused.stderr).unwrap()["level"],
        "ERROR"
    );
    refused.fails(1, &["another server"]);
}

#[test]
fn standby_exports_how_every_member_is() {
    let (mut committee, address) = (Committee::serving(&[]), private_address());
    committee.start(1, &["--metrics", &address]);
    committee.sites[0].run(&["handover", "a"]).ok();
    committee.settle();
    let standby = Watched { site: Site::new(), address };
    assert_eq!(standby.get("/health").0, 200);
    committee.kill(2);
    committee.sites[0].publish(b"x");
    wait_until("it knows", || standby.scrape()["member_up{member=\"c\"}"] == 0.0);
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
    wait_until("it is unwell", || standby.get("/health").1.contains("a is down, c is down"));
}
