//! Real processes that race, die, freeze and write garbage.

use std::io::Write;
use std::time::Duration;

use embarcadero::{ClientState, Order};
use embarcadero_protocol::Verdict;
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};

use crate::support::lane::ScriptedLane;
use crate::support::process::{ChildProcess, TestServer, lines, lines_of};
use crate::support::{NO_JOURNAL, seed, wait_until};

#[test]
fn eight_publishers_and_two_readers_agree_on_one_order() {
    for topology in ["sequencer.topology=fused", "sequencer.shards=4"] {
        let site = TestServer::serving(&[topology, "sequencer.shadow=true"]);
        let mut readers = [(); 2].map(|()| site.reliable_reader(&["--count=400000"]));
        let inputs: Vec<_> = (0..8)
            .map(|it| (format!("p{it}"), lines(&format!("p{it}"), 50_000, 60)))
            .collect();
        let mut publishers: Vec<_> = inputs
            .iter()
            .map(|(name, input)| site.start_with_input(&["publish", "--client", name], input))
            .collect();
        for publisher in publishers.iter_mut() {
            drop(publisher.wait().ok());
        }
        let [first, second] = readers.each_mut().map(|reader| reader.wait().ok());
        assert!(first == second);
        assert!(
            inputs
                .iter()
                .all(|(name, input)| lines_of(name, &first) == *input)
        );
        assert_eq!(site.status("/counters/shadow_differences"), 0);
        assert!(site.status("/counters/shadow_checked").as_u64() > Some(100));
    }
}

#[test]
fn reliable_reader_gets_every_byte_of_ten_times_the_region() {
    let site = TestServer::serving(&["region.size=4MiB", "region.lanes=4", NO_JOURNAL]);
    let input = lines("big", 90_000, 1000);
    assert!(input.len() > 10 * (4 << 20));
    let mut reader = site.reliable_reader(&["--count=90000"]);
    site.start_with_input(&["publish"], &input).wait().ok();
    assert!(reader.wait().ok() == input);
}

/// Starts a publisher that sends until it is killed. Returns once the publisher has committed
/// something.
fn endless_publisher(site: &TestServer, name: &str) -> ChildProcess {
    let mut publisher = site.start(&["publish", "--client", name]);
    let mut stdin = publisher.stdin();
    let text = name.to_owned();
    std::thread::spawn(move || {
        (1..).try_for_each(|number| stdin.write_all(format!("{text} {number}\n").as_bytes()))
    });
    let log = site.log();
    wait_until("it publishes", || {
        log.client(name, None)
            .is_ok_and(|it| it.last_client_seq.0 > 0)
    });
    publisher
}

#[test]
fn publishers_killed_or_frozen_mid_write_harm_nobody_and_their_lanes_come_back() {
    let mut random = fastrand::Rng::with_seed(seed());
    let site = TestServer::serving(&["region.lanes=3"]);
    let reader = site.reliable_reader(&[]);
    let frozen = endless_publisher(&site, "frozen");
    frozen.signal(SIGSTOP);
    let (mut healthy, input) = (site.start(&["publish"]), lines("healthy", 24_000, 100));
    let mut stdin = healthy.stdin();
    // Only one lane is free, so each of these publishers needs the lane of the publisher that was
    // killed before it.
    let names: Vec<_> = (0..12).map(|round| format!("killed{round}")).collect();
    for (name, part) in names.iter().zip(input.chunks(input.len().div_ceil(12))) {
        let victim = endless_publisher(&site, name);
        stdin.write_all(part).unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        victim.signal(SIGKILL);
    }
    drop(stdin);
    healthy.wait().ok();

    let log = site.log();
    let reached = |name| log.client(name, None).unwrap().last_client_seq;
    let before = reached("frozen");
    frozen.signal(SIGCONT);
    wait_until("the frozen one goes on", || {
        reached("frozen").0 > before.0 + 5
    });
    drop(frozen);
    wait_until("every lane is free", || {
        site.status("/region/lanes_in_use") == 0
    });
    let is_abandoned = |client: &embarcadero::ClientInfo| client.state == ClientState::Abandoned;
    wait_until("their sessions end", || {
        log.clients().unwrap().iter().all(is_abandoned)
    });
    site.start_with_input(&["publish"], b"end\n").wait().ok();
    wait_until("all is read", || reader.stdout().ends_with(b"\nend\n"));

    let output = reader.stdout();
    assert!(lines_of("healthy", &output) == input);
    for name in names.iter().map(String::as_str).chain(["frozen"]) {
        let own = String::from_utf8(lines_of(name, &output)).unwrap();
        assert!(
            !own.is_empty()
                && own
                    .lines()
                    .zip(1..)
                    .all(|(it, n)| it == format!("{name} {n}"))
        );
    }
}

#[test]
fn random_bytes_in_one_lane_harm_no_other_and_the_lane_is_repaired() {
    let mut random = fastrand::Rng::with_seed(seed());
    let site = TestServer::serving(&["region.lanes=2"]);
    let log = site.log();
    let input = lines("healthy", 20_000, 100);
    let mut reader = site.reliable_reader(&["--count=20010"]);
    let mut healthy = site.start(&["publish"]);
    let mut stdin = healthy.stdin();
    wait_until("it has its lane", || {
        site.status("/region/lanes_in_use") == 1
    });
    for (round, part) in input.chunks(input.len().div_ceil(10)).enumerate() {
        let mut wild = ScriptedLane::new(&log);
        stdin.write_all(part).unwrap();
        if round % 2 == 0 {
            log.region()
                .unwrap()
                .corrupt_lane(&mut wild.lane, || random.u64(..));
        } else {
            assert!(wild.lane.reserve(0));
            wild.lane.push(std::array::from_fn(|_| random.u64(..)));
            wild.lane.publish();
        }
        wait_until("it is quarantined", || {
            site.status("/region/lanes_quarantined") == 1
        });
        drop(wild);
        site.start_with_input(&["publish"], format!("heir {round}\n").as_bytes())
            .wait()
            .ok();
        wait_until("the reader has it", || {
            lines_of("heir", &reader.stdout()).len() == 7 * (round + 1)
        });
    }
    drop(stdin);
    healthy.wait().ok();
    assert!(lines_of("healthy", &reader.wait().ok()) == input);
    assert_eq!(site.status("/counters/quarantines"), 10);
}

#[test]
fn client_stuck_in_a_gap_does_not_block_others_on_its_lane() {
    let site = TestServer::serving(&["order5.deadline=1h"]);
    let log = site.log();
    let mut broker = ScriptedLane::new(&log);
    let [stuck, busy] = ["stuck", "busy"].map(|name| broker.open(Some(name), Order::Strict));
    let laps = 20 * u64::from(log.region().unwrap().geometry().lane_slots);
    broker.send(stuck, 2);
    for number in 1..=laps {
        broker.send(busy, number);
    }
    assert_eq!(log.client("busy", None).unwrap().last_client_seq.0, laps);
    assert!(
        broker
            .verdicts
            .iter()
            .any(|verdict| matches!(verdict.1, Verdict::Returned(_)))
    );
    for number in [1, 2].into_iter() {
        broker.send(stuck, number);
    }
    assert_eq!(log.client("stuck", None).unwrap().last_client_seq.0, 2);
}

#[test]
fn frozen_reliable_reader_holds_publishers_back_and_a_dead_one_does_not() {
    let site = TestServer::serving(&[]);
    let reader = site.reliable_reader(&[]);
    reader.signal(SIGSTOP);
    let mut publisher =
        site.start_with_input(&["publish", "--timeout=1s"], &lines("p", 20_000, 1000));
    wait_until("its lane fills", || {
        site.status("/reliable_lag").as_u64() > Some(10)
    });
    std::thread::sleep(Duration::from_millis(1500));
    assert!(
        !publisher.has_ended(),
        "a live server is waited for beyond the timeout"
    );
    drop(reader);
    publisher.wait().ok();
}

#[test]
fn without_a_journal_a_killed_server_fails_its_clients_and_the_next_begins_a_new_log() {
    let mut site = TestServer::serving(&[NO_JOURNAL]);
    let mut reader = site.reliable_reader(&[]);
    let mut publisher = endless_publisher(&site, "p");
    site.server = None;
    publisher
        .wait()
        .fails(1, &["NO_SERVER", "has died", "records read were committed"]);
    reader.wait().fails(1, &["NO_SERVER"]);
    site.run(&["status"]).fails(1, &["NO_SERVER"]);
    site.serve(&[]);
    assert_eq!(std::fs::read_dir(&site.memory).unwrap().count(), 1);
    assert_eq!(site.run(&["read"]).text(), "");
}

#[test]
fn publisher_rides_out_a_frozen_server_or_says_that_the_outcome_is_unknown() {
    let mut site = TestServer::serving(&[]);
    let mut publishers = ["--timeout=300ms", "--timeout=1m"].map(|it| site.start(&["publish", it]));
    site.await_sessions(2);
    site.server().signal(SIGSTOP);
    for it in publishers.iter_mut() {
        it.stdin().write_all(b"x\n").unwrap();
    }
    publishers[0].wait().fails(1, &["OUTCOME_UNKNOWN"]);
    site.server().signal(SIGCONT);
    publishers[1].wait().ok();
}
