//! What survives when the active member dies, freezes or hands over.

use std::io::Write;

use embarcadero::{Ack, Order, StreamSeq};
use embarcadero_protocol::Verdict;
use embarcadero_test_skip::skip;
use nix::sys::signal::{SIGCONT, SIGTERM};
use rcgen::{CertificateParams, KeyPair};
use serde_json::json;

use crate::support::committee::{CommitteeProcesses, NAMES};
use crate::support::network::{RawWireClient, client};
use crate::support::process::{ChildProcess, is_empty, lines, lines_of, split_lines};
use crate::support::{numbers, texts, wait_until};

const QUICK: &str = "committee.dead_after=100ms";

/// Replaces the active member by killing it, freezing it or asking it to hand over, according to
/// `way`. The deposed member then rejoins the committee.
fn depose(committee: &mut CommitteeProcesses, way: usize) {
    let active = committee.settle();
    let term = committee.await_status("there is a term", |_| true)["term"].as_u64();
    let await_successor = |committee: &CommitteeProcesses| {
        committee.await_status("another has taken over", |status| {
            status["term"].as_u64() > term
        });
    };
    match way % 3 {
        0 => {
            committee.kill(active);
            await_successor(committee);
            committee.start(active, &[]);
        }
        1 => {
            committee.members[active].server().freeze();
            await_successor(committee);
            committee.members[active].server().signal(SIGCONT);
        }
        _ => {
            // On a busy host a member may seem down for a moment.
            let heir = NAMES[(active + 1 + way / 3 % 2) % 3];
            wait_until("it hands over", || {
                committee.members[active].log().hand_over(heir).is_ok()
            });
            await_successor(committee);
        }
    }
}

#[test]
fn file_comes_back_exactly_once_through_100_takeovers() {
    let mut committee = CommitteeProcesses::serving(&[QUICK, "journal.segment_size=1MiB"]);
    let texts = ["near", "far"].map(|name| lines(name, 100_000, 200));
    let mut publishers = [
        committee.members[0].start(&["publish"]),
        client(&committee.brokers(), &["publish"]),
    ];
    let mut readers = [
        committee.members[1].start(&["read", "--follow", "--count=200000"]),
        client(
            &committee.brokers(),
            &["read", "--follow", "--count=200000", "--level=ordered"],
        ),
    ];
    // Each publisher sends during all the takeovers. It gets a few lines at a time, and gets its
    // last lines only at the end.
    let done = std::sync::atomic::AtomicUsize::new(0);
    let count = std::sync::atomic::Ordering::Relaxed;
    std::thread::scope(|scope| {
        for (publisher, text) in publishers.iter_mut().zip(&texts) {
            let mut input = publisher.stdin();
            let mut rest = &text[..];
            let done = &done;
            scope.spawn(move || {
                for piece in 0..1000 {
                    wait_until("its turn has come", || done.load(count) * 10 + 9 >= piece);
                    let (now, later) = split_lines(rest, 100);
                    rest = input.write_all(now).map(|()| later).unwrap();
                    std::thread::sleep(std::time::Duration::from_millis(3));
                }
            });
        }
        for way in 0..100 {
            depose(&mut committee, way);
            done.store(way + 1, count);
        }
    });
    for publisher in publishers.iter_mut() {
        drop(publisher.wait().ok());
    }
    let [near, far] = readers.each_mut().map(|reader| reader.wait().ok());
    assert!(near == far && ["near", "far"].map(|name| lines_of(name, &near)) == texts);
    committee.stop_and_compare();
    assert!(
        committee
            .members
            .iter()
            .all(|site| site.run(&["read"]).ok() == near)
    );
}

#[test]
fn keys_cursors_streams_and_held_batches_survive_each_kind_of_takeover() {
    let mut committee = CommitteeProcesses::serving(&[QUICK, "order5.deadline=1h"]);
    // The client uses a separate broker, because its connection must outlive every member.
    let address = crate::support::network::private_address();
    let broker = committee.members[0].start(&["broker", "--listen", &address]);
    wait_until("the broker serves", || broker.stderr().contains("serving"));
    let (mut peer, _) = RawWireClient::opened(&address, Order::Strict, "holder");
    for way in 0..3 {
        let name = format!("stream {way}");
        let first = 2 * way as u64 + 1;
        let keyed = |committee: &CommitteeProcesses, member: usize| {
            committee.members[member]
                .start_with_input(&["publish", "--json", "--stream", &name, "--key=k"], b"x")
                .wait()
                .json()
        };
        committee.members[1].run(&["stream", "create", &name]).ok();
        assert_eq!(keyed(&committee, 2)[0]["deduplicated"], false);
        committee.members[2]
            .run(&["cursor", "set", &name, "1", "--stream", &name])
            .ok();
        peer.publish(first + 1);
        committee.await_status("it is held", |status| status["counters"]["held"] == 1);

        depose(&mut committee, way);
        committee.settle();
        committee.await_status("it is held again", |status| status["counters"]["held"] == 1);
        peer.publish(first);
        let verdicts = [peer.verdict(), peer.verdict()];
        assert!(
            [first, first + 1]
                .iter()
                .all(|&it| verdicts.contains(&Verdict::Committed(StreamSeq(it))))
        );
        assert_eq!(
            keyed(&committee, 0),
            [json!({"records": 1, "first_seq": 1, "last_seq": 1, "deduplicated": true})]
        );
        assert_eq!(
            committee.members[way].log().cursors().unwrap().len(),
            way + 1
        );
    }
    assert_eq!(texts(&committee.members[1].log()), numbers(1..=6));
}

#[test]
fn with_too_few_journals_durable_writes_wait_and_status_says_why() {
    let mut committee = CommitteeProcesses::serving(&[QUICK]);
    let log = committee.members[0].log();
    let mut ordered = log.publisher().ack(Ack::Ordered).open().unwrap();
    let mut durable = log.publisher().open().unwrap();
    committee.members[1].stop();
    committee.members[2].server().freeze();
    committee.await_status("it knows", |status| {
        status["members"][2]["state"] == "down" && status["active"] == "a"
    });
    let why = "only 1 of the 2 journals that committee.copies asks for take entries: b is down, c is down";
    assert_eq!(committee.members[0].status("/durable_waits"), why);
    assert!(committee.members[0].run(&["status"]).text().contains(why));
    committee.members[0]
        .run(&["handover", "b"])
        .fails(1, &["\"b\", which is down"]);
    committee.members[0]
        .run(&["handover", "z"])
        .fails(1, &["no member \"z\""]);

    durable
        .send(b"1")
        .and_then(|_| durable.try_flush())
        .unwrap();
    committee.await_status("it is ordered", |status| status["counters"]["records"] == 1);
    ordered.send(b"2").and_then(|_| ordered.flush()).unwrap();
    committee.await_status("one journal has it", |status| {
        status["members"][0]["synced_seq"] == status["committed_seq"]
    });
    assert!(durable.try_flush().unwrap().is_none() && texts(&log).is_empty());
    committee.members[2].server().signal(SIGCONT);
    assert_eq!(durable.close().unwrap().records, 1);
    committee.await_status("nothing waits", |status| status["durable_waits"].is_null());
}

#[test]
fn rolling_restart_hands_over_and_the_last_member_removes_the_region() {
    // With this setting, a member's silence cannot be the cause of a takeover.
    let mut committee = CommitteeProcesses::serving(&["committee.dead_after=1h"]);
    let text = lines("a", 6000, 100);
    let mut publisher = committee.members[0].start(&["publish"]);
    let mut input = publisher.stdin();
    let mut rest = &text[..];
    for _ in 0..6 {
        let active = committee.settle();
        let (now, later) = split_lines(rest, 1000);
        rest = input.write_all(now).map(|()| later).unwrap();
        assert!(
            committee.members[active]
                .stop()
                .contains("another member has taken over")
        );
        committee.start(active, &[]);
    }
    drop(input);
    publisher.wait().ok();
    committee.settle();
    for site in &mut committee.members {
        site.server().signal(SIGTERM);
    }
    for site in &mut committee.members {
        site.server().wait().ok();
    }
    assert!(is_empty(committee.members[0].memory.path()));
    committee.start_all();
    assert!(committee.members[2].run(&["read"]).ok() == text);
}

#[test]
fn rotation_gives_every_member_its_turn() {
    let mut committee = CommitteeProcesses::serving(&[
        "committee.rotate=true",
        "committee.range=20",
        "committee.dead_after=1h",
    ]);
    let log = committee.members[0].log();
    let mut leaders = std::collections::BTreeSet::new();
    let mut sent = 0;
    let mut publisher = log.publisher().open().unwrap();
    wait_until("each has led", || {
        sent += 1;
        publisher
            .send(sent.to_string().as_bytes())
            .and_then(|_| publisher.flush())
            .unwrap();
        leaders.insert(log.status().unwrap().active);
        leaders.len() == 3
    });
    publisher.close().unwrap();
    assert_eq!(texts(&log), numbers(1..=sent));
    committee.stop_and_compare();
}

/// In flush mode, the members treat each other as separate hosts: no member's locks, wake-ups or
/// sockets reach another member.
#[test]
fn members_that_share_only_the_region_reach_each_other_with_tls_and_no_token() {
    if !embarcadero_shm::Coherence::Flush.is_available() {
        return skip("cache-flush", "this processor cannot flush cache lines");
    }
    let mut committee = CommitteeProcesses::new(&[
        "region.coherence=flush",
        "auth.required=true",
        "committee.dead_after=300ms",
    ]);
    let key = KeyPair::generate().unwrap();
    let site = &committee.members[0];
    let hosts = committee
        .addresses
        .each_ref()
        .map(|it| it.split(':').next().unwrap().to_owned());
    let certificate = site.file(
        CertificateParams::new(hosts)
            .unwrap()
            .self_signed(&key)
            .unwrap()
            .pem()
            .as_bytes(),
    );
    let files = [
        ("cert", certificate.clone()),
        ("key", site.file(key.serialize_pem().as_bytes())),
    ];
    committee
        .settings
        .extend(files.map(|(name, path)| format!("tls.{name}={}", path.display())));
    committee.start_all();

    let active = committee.settle();
    let text = lines("a", 30_000, 300);
    let standby = (active + 1) % 3;
    let other = (active + 2) % 3;
    let token = committee.members[standby]
        .run(&["token", "create", "app"])
        .ok();
    committee.kill(other);
    committee.members[standby].publish(&text);
    committee.start(other, &[]);
    committee.settle();
    committee.kill(active);
    committee.settle();
    let mut read =
        crate::support::process::command(&["read", "--brokers", &committee.addresses[other]]);
    read.arg("--tls-ca")
        .arg(certificate)
        .arg("--token-file")
        .arg(committee.members[0].file(&token));
    assert!(ChildProcess::start(&mut read).wait().ok() == text);
    committee.start(active, &[]);
    committee.stop_and_compare();
}
