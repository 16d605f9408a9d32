//! Servers whose wall clock is wrong, or is set while they run.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use embarcadero::{Log, Order};
use embarcadero_test_skip::skip;

use crate::support::lane::ScriptedLane;
use crate::support::network::private_address;
use crate::support::process::{TestServer, lines};
use crate::support::{NO_JOURNAL, counter, numbers, texts, wait_until};

const HOUR: i64 = 3600;
const YEAR: i64 = 365 * 24 * HOUR;

/// A fake wall clock, which affects only the servers that are started with it.
struct FakeWallClock {
    library: String,
    file: PathBuf,
    offset: i64,
}

impl FakeWallClock {
    fn new(site: &TestServer) -> Option<Self> {
        // A killed server leaves files that are named by its process id, and `faketime` fails if it
        // gets the same id.
        let script = "rm -f /dev/shm/sem.faketime_sem_$$ /dev/shm/faketime_shm_$$
                      exec faketime -m -f +0 printenv LD_PRELOAD";
        let output = Command::new("sh").args(["-c", script]).output().unwrap();
        if !output.status.success() {
            skip("faketime", String::from_utf8_lossy(&output.stderr));
            return None;
        }
        let library = String::from_utf8(output.stdout).unwrap().trim().to_owned();
        Some(Self {
            library,
            file: site.file(b"+0"),
            offset: 0,
        })
    }

    /// Sets the clock this many seconds ahead of the true time.
    fn set(&mut self, site: &TestServer, offset: i64) {
        fs::rename(site.file(format!("{offset:+}").as_bytes()), &self.file).unwrap();
        self.offset = offset;
    }

    fn command(&self, site: &TestServer, changes: &[&str]) -> Command {
        let mut command = site.serve_command(changes);
        command
            .env("LD_PRELOAD", &self.library)
            .env("FAKETIME_TIMESTAMP_FILE", &self.file)
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        command
    }

    /// True if the timestamp of the log's last record is close to this clock's time.
    fn has_stamped(&self, log: &Log) -> bool {
        let seconds = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH)
                .unwrap()
                .as_secs() as i64
        };
        let last = log
            .reader()
            .last(1)
            .open()
            .unwrap()
            .next()
            .unwrap()
            .unwrap();
        (seconds(last.time) - seconds(SystemTime::now()) - self.offset).abs() < 600
    }

    /// Publishes `text` until a record has this clock's time.
    fn await_stamp(&self, site: &TestServer, text: &str) {
        wait_until("the server has followed its clock", || {
            site.publish(text.as_bytes());
            self.has_stamped(&site.log())
        });
    }
}

fn is_deduplicated(site: &TestServer, key: &str) -> bool {
    site.start_with_input(&["publish", "--json", "--key", key], b"pay")
        .wait()
        .json()[0]["deduplicated"]
        == true
}

/// Returns the texts of the records since `time`, without repeats.
fn texts_since(log: &Log, time: SystemTime) -> Vec<String> {
    let records = log.reader().since(time).open().unwrap();
    let mut texts: Vec<_> = records
        .map(|it| String::from_utf8(it.unwrap().data).unwrap())
        .collect();
    texts.dedup();
    texts
}

/// Waits for several rounds of retention, which must remove nothing.
fn let_retention_run() {
    std::thread::sleep(Duration::from_millis(700));
}

#[test]
fn step_of_the_wall_clock_either_way_ends_no_session_and_reorders_nothing() {
    let mut site = TestServer::new();
    let address = private_address();
    let Some(mut clock) = FakeWallClock::new(&site) else {
        return;
    };
    let changes = ["sessions.ttl=30m", "order5.deadline=30m", "order4.hold=30m"];
    site.serve_with(clock.command(&site, &changes).args(["--listen", &address]));
    let log = site.log();
    let remote = Log::connect(address).unwrap();
    let mut idle =
        [remote.publisher(), log.publisher().client("named")].map(|it| it.open().unwrap());
    let mut busy = remote.publisher().open().unwrap();
    let mut broker = ScriptedLane::new(&log);
    for order in [Order::Strict, Order::Gapped] {
        let session = broker.open(None, order);
        broker.send(session, 2);
    }

    let mut sent = 0;
    for offset in [HOUR, 0, -HOUR, 0, 2 * HOUR] {
        clock.set(&site, offset);
        let since = Instant::now();
        wait_until("the server has followed its clock", || {
            sent += 1;
            busy.send(sent.to_string().as_bytes())
                .and_then(|_| busy.flush())
                .unwrap();
            clock.has_stamped(&log) && since.elapsed() > Duration::from_millis(300)
        });
    }
    assert_eq!(
        ["sessions_opened", "sessions", "held", "invalidated", "gaps"].map(|it| counter(&log, it)),
        [5, 5, 2, 0, 0]
    );
    for publisher in &mut idle {
        sent += 1;
        publisher
            .send(sent.to_string().as_bytes())
            .and_then(|_| publisher.flush())
            .unwrap();
    }
    assert_eq!(
        (texts(&log), counter(&log, "sessions_opened")),
        (numbers(1..=sent), 5)
    );
    site.run(&["verify"]).ok();
}

#[test]
fn clock_that_is_years_ahead_at_a_start_or_later_removes_nothing_and_leaves_no_wrong_time() {
    let changes = ["journal.retain_age=7d", "journal.segment_size=100KiB"];
    let mut site = TestServer::serving(&changes);
    let input = lines("p", 6000, 200);
    let Some(mut clock) = FakeWallClock::new(&site) else {
        return;
    };
    site.publish(&input);
    assert!(!is_deduplicated(&site, "payment"));
    site.stop();

    clock.set(&site, 70 * YEAR);
    site.serve_with(&mut clock.command(&site, &changes));
    let_retention_run();
    for offset in [0, 90 * YEAR] {
        clock.set(&site, offset);
        clock.await_stamp(&site, "wrong");
        let_retention_run();
        assert!(is_deduplicated(&site, "payment"));
    }
    site.stop();

    site.serve(&changes);
    assert!(is_deduplicated(&site, "payment"));
    assert!(site.run(&["read"]).ok().starts_with(&input));
    clock.set(&site, 0);
    site.publish(b"right");
    assert!(clock.has_stamped(&site.log()));
    site.run(&["verify"]).ok();
}

#[test]
fn reading_since_a_time_works_across_corrections_of_the_clock() {
    for changes in [&[][..], &[NO_JOURNAL]] {
        let mut site = TestServer::new();
        let Some(mut clock) = FakeWallClock::new(&site) else {
            return;
        };
        site.serve_with(&mut clock.command(&site, changes));
        site.publish(b"first");
        let mut times = Vec::new();
        for (offset, text) in [(70 * YEAR, "future"), (-30 * YEAR, "past")] {
            times.push(SystemTime::now());
            site.publish(format!("before the {text}").as_bytes());
            clock.set(&site, offset);
            clock.await_stamp(&site, text);
            clock.set(&site, 0);
            clock.await_stamp(&site, text);
        }
        times.push(SystemTime::now());
        site.publish(b"last");

        let all = [
            "before the future",
            "future",
            "before the past",
            "past",
            "last",
        ];
        let check = |log: &Log| {
            for (time, first) in times.iter().zip([0, 2, 4]) {
                assert_eq!(texts_since(log, *time), all[first..]);
            }
            assert_eq!(texts_since(log, SystemTime::now()), [""; 0]);
        };
        check(&site.log());
        if changes.is_empty() {
            let backup = TestServer::new();
            site.run(&["backup", backup.dir.to_str().unwrap()]).ok();
            check(&backup.log());
        }
    }
}

#[test]
fn retention_by_age_removes_records_that_were_stamped_in_the_future() {
    let mut site = TestServer::new();
    let Some(mut clock) = FakeWallClock::new(&site) else {
        return;
    };
    clock.set(&site, 70 * YEAR);
    site.serve_with(&mut clock.command(&site, &[]));
    site.publish(b"future");
    site.stop();
    site.serve(&["journal.retain_age=300ms"]);
    wait_until("the record is gone", || {
        site.run(&["read"]).stdout.is_empty()
    });
}

#[test]
fn longer_ttl_does_not_revive_a_key() {
    let mut site = TestServer::serving(&[]);
    assert!(!is_deduplicated(&site, "first"));
    site.stop();
    site.serve(&["keys.ttl=1s"]);
    assert!(!is_deduplicated(&site, "second"));
    let log = site.log();
    wait_until("both keys have expired", || counter(&log, "keys") == 0);
    // The log records an expiry within a second.
    std::thread::sleep(Duration::from_millis(1100));
    site.publish(b"later");
    site.server = None;

    site.serve(&["keys.ttl=1h"]);
    assert_eq!(
        ["first", "second"].map(|key| is_deduplicated(&site, key)),
        [false, false]
    );
    assert!(is_deduplicated(&site, "second"));
}
