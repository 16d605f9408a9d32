//! The `follow` command, which keeps a copy of the log on another host.

use std::io::Write;

use embarcadero::{Ack, ErrorCode, Log};
use embarcadero_protocol::LogTimestamp;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame};

use crate::support::committee::CommitteeProcesses;
use crate::support::journals::entries;
use crate::support::network::{RawWireClient, ServerWithBrokers, client, private_address};
use crate::support::process::{ChildProcess, TestServer, lines};
use crate::support::{NO_JOURNAL, texts, wait_until};

fn follow(copy: &mut TestServer, brokers: &str, arguments: &[&str]) {
    copy.serve_with(
        copy.command(&["follow", "--brokers", brokers])
            .args(arguments),
    );
}

#[track_caller]
fn await_copy(copy: &TestServer, original: &TestServer) {
    let end = original.log().status().unwrap().durable_seq;
    wait_until("the copy has it all", || {
        copy.log().status().is_ok_and(|it| it.durable_seq >= end)
    });
}

#[test]
fn follower_serves_reads_through_restarts_and_its_directory_can_be_served_as_the_log() {
    let mut original = ServerWithBrokers::start(1, &[]);
    let mut copy = TestServer::new();
    let address = private_address();
    let text = lines("a", 30_000, 300);
    original.site.publish(&text);
    original.site.run(&["stream", "create", "room"]).ok();
    original
        .site
        .start_with_input(&["publish", "--stream=room", "--key=k"], b"hello")
        .wait()
        .ok();
    follow(&mut copy, &original.broker_list(), &["--listen", &address]);
    let arguments = ["read", "--follow", "--count=30002"];
    let mut readers = [copy.start(&arguments), client(&address, &arguments)];
    await_copy(&copy, &original.site);
    for reader in readers.iter() {
        wait_until("it has begun", || reader.stdout_len() > 0);
    }
    assert_eq!(
        client(&address, &["read", "--stream=room"]).wait().text(),
        "hello\n"
    );
    copy.start_with_input(&["publish"], b"x")
        .wait()
        .fails(1, &["can only be read"]);
    client(&address, &["publish", copy.file(b"x").to_str().unwrap()])
        .wait()
        .fails(1, &["can only be read"]);
    copy.run(&["stream", "create", "more"])
        .fails(1, &["can only be read"]);

    original.site.stop();
    original.serve();
    original.site.publish(b"after its restart");
    await_copy(&copy, &original.site);
    copy.server = None;
    original.site.publish(b"after ours");
    follow(&mut copy, &original.broker_list(), &["--listen", &address]);
    let all = [&text[..], b"after its restart\nafter ours\n"].concat();
    assert!(readers.iter_mut().all(|reader| reader.wait().ok() == all));

    // The follower starts and serves its copy even while the original server is down.
    await_copy(&copy, &original.site);
    original.site.stop();
    copy.stop();
    assert!(entries(&original.site).starts_with(&entries(&copy)));
    follow(&mut copy, &original.broker_list(), &[]);
    assert!(copy.run(&["read"]).ok() == all);
    copy.server = None;
    copy.serve(&[]);
    let summary = copy
        .start_with_input(&["publish", "--json", "--stream=room", "--key=k"], b"hello")
        .wait()
        .json();
    assert_eq!(summary[0]["deduplicated"], true);
    assert_eq!(
        copy.start_with_input(&["publish", "--json"], b"ours")
            .wait()
            .json()[0]["first_seq"],
        30_003
    );
    copy.stop();

    // The two logs have diverged, so the follower leaves its copy unchanged.
    original.serve();
    original.site.publish(&lines("b", 3, 10));
    original.site.publish(&lines("c", 3, 10));
    let before = entries(&copy);
    let mut follower = copy.start(&["follow", "--brokers", &original.broker_list()]);
    wait_until("it objects", || {
        follower.has_ended() || follower.stderr().contains("cannot fetch")
    });
    drop(follower);
    assert!(entries(&copy) == before);
    copy.serve(&[]);
    copy.stop();
}

#[test]
fn follower_of_a_committee_has_only_what_is_durable_and_rides_out_a_takeover() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let mut copy = TestServer::new();
    follow(&mut copy, &committee.brokers(), &[]);
    let mut publisher = committee.members[0]
        .log()
        .publisher()
        .ack(Ack::Ordered)
        .open()
        .unwrap();
    let mut durable = committee.members[0].start(&["publish"]);
    durable.stdin().write_all(b"1").unwrap();
    durable.wait().ok();
    await_copy(&copy, &committee.members[0]);
    for member in [1, 2].into_iter() {
        committee.kill(member);
    }
    publisher
        .send(b"2")
        .and_then(|_| publisher.flush())
        .unwrap();
    committee.await_status("one journal has it", |it| {
        it["members"][0]["synced_seq"] == it["committed_seq"]
    });
    assert_eq!(texts(&copy.log()), ["1"]);
    committee.start(1, &[]);
    wait_until("the copy has it", || texts(&copy.log()) == ["1", "2"]);
    copy.stop();
}

#[test]
fn follower_needs_a_journal_an_admin_token_and_the_same_history() {
    let start = |copy: &TestServer, cluster: &ServerWithBrokers, token: &str| {
        ChildProcess::start(
            copy.command(&["follow", "--brokers", &cluster.broker_list()])
                .env("EMBARCADERO_TOKEN", token),
        )
    };
    start(
        &TestServer::new(),
        &ServerWithBrokers::start(1, &[NO_JOURNAL]),
        "",
    )
    .wait()
    .fails(1, &["no journal"]);
    TestServer::new().run(&["follow"]).fails(2, &["--brokers"]);

    let mut original =
        ServerWithBrokers::start(1, &["auth.required=true", "journal.retain_size=1MiB"]);
    let copy = TestServer::new();
    let [plain, admin] = [&["plain"][..], &["root", "--admin"]].map(|it| {
        original
            .site
            .run(&[&["token", "create"], it].concat())
            .text()
    });
    start(&copy, &original, "")
        .wait()
        .fails(1, &["needs a token"]);
    start(&copy, &original, &plain)
        .wait()
        .fails(1, &["needs an admin token"]);

    // A new copy begins with what retention has kept.
    let outgrow = |site: &TestServer| {
        let last = site.segments().pop().unwrap();
        site.publish(&lines("a", 20_000, 400));
        wait_until("retention has moved on", || !last.exists());
    };
    outgrow(&original.site);
    let backup = TestServer::new();
    original
        .site
        .run(&["backup", backup.dir.to_str().unwrap()])
        .ok();
    original.site.publish(b"lost with the disk");
    let follower = start(&copy, &original, &admin);
    await_copy(&copy, &original.site);
    assert_eq!(
        copy.run(&["read", "--last=1"]).text(),
        "lost with the disk\n"
    );
    drop(follower);
    start(&copy, &ServerWithBrokers::start(1, &[]), "")
        .wait()
        .fails(1, &["another log"]);

    // A follower never discards an existing copy by itself, even if retention has overtaken the
    // copy.
    outgrow(&original.site);
    start(&copy, &original, &admin)
        .wait()
        .fails(1, &["TRIMMED", "move this directory away"]);
    original.site.stop();
    std::fs::remove_dir_all(&original.site.dir).unwrap();
    std::fs::rename(&backup.dir, &original.site.dir).unwrap();
    original.serve();
    original.kill(0);
    original.restart_broker(0);
    start(&copy, &original, &admin)
        .wait()
        .fails(1, &["REWOUND"]);
    assert_eq!(
        copy.run(&["read", "--last=1"]).text(),
        "lost with the disk\n"
    );
    let mut copy = copy;
    copy.serve(&[]);
    copy.stop();
}

#[test]
fn history_is_known_by_its_incarnation_even_after_retention_has_removed_the_entry() {
    let mut original = ServerWithBrokers::start(1, &["journal.retain_age=200ms"]);
    let address = original.broker_list();
    let site = &mut original.site;
    site.publish(b"removed");
    wait_until("the session has ended", || {
        site.status("/counters/sessions") == 0
    });
    let incarnation = site.status("/incarnation").as_u64().unwrap();
    wait_until("every entry is removed", || {
        let segments = site.segments();
        segments.len() == 1 && std::fs::metadata(&segments[0]).is_ok_and(|it| it.len() == 80)
    });
    let after = site.log().status().unwrap().durable_seq.0;
    // The first region still has the removed entries, so the server restarts with a new region.
    site.stop();
    site.serve(&[]);
    site.publish(b"next");
    client(&address, &["read", "--last=1"]).wait().ok();
    let ask = |incarnation| {
        let mut peer = RawWireClient::greeted(&address, "");
        let time = LogTimestamp(0);
        peer.send(ClientFrame::Copy {
            after,
            time,
            durable: true,
            may_seed: false,
            incarnation,
        });
        peer
    };
    assert!(ask(incarnation + 1).final_error().contains("REWOUND"));
    assert!(ask(0).final_error().contains("TRIMMED"));

    let mut peer = ask(incarnation);
    let frame = peer.next();
    assert!(
        matches!(frame, Some(BrokerFrame::Entries { after: its, .. }) if its == after),
        "{frame:?}"
    );
}

#[test]
fn clients_learn_of_the_loss_when_a_follower_that_missed_a_restart_is_served() {
    let mut original = ServerWithBrokers::start(1, &[]);
    let mut copy = TestServer::new();
    original.site.publish(b"1");
    follow(&mut copy, &original.broker_list(), &[]);
    await_copy(&copy, &original.site);
    wait_until("it is connected", || copy.status("/counters/cut_off") == 0);
    original.site.stop();
    wait_until("it says that it is cut off", || {
        copy.status("/counters/cut_off") == 1
    });
    copy.stop();
    original.serve();
    wait_until("the broker is back", || {
        Log::connect(original.broker_list()).is_ok()
    });
    let log = original.log();
    let mut reader = log.reader().follow().open().unwrap();
    let mut publisher = log.publisher().open().unwrap();
    publisher
        .send(b"lost")
        .and_then(|_| publisher.flush())
        .unwrap();
    assert_eq!(reader.nth(1).unwrap().unwrap().data, b"lost");

    original.kill(0);
    copy.serve(&[]);
    for record in [b"2", b"3", b"4"].into_iter() {
        copy.publish(record);
    }
    let _broker = copy.start(&["broker", "--listen", &original.broker_list()]);
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );
    let error = publisher
        .send(b"after it")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert!(
        matches!(
            error.code(),
            ErrorCode::SessionInvalidated | ErrorCode::OutcomeUnknown
        ),
        "{error}"
    );
    assert_eq!(texts(&copy.log()), ["1", "2", "3", "4"]);
    copy.stop();
}

#[test]
fn reader_goes_on_at_a_follower_that_has_missed_the_start_in_which_it_read() {
    for is_new_follower in [false, true] {
        let mut original = ServerWithBrokers::start(2, &[]);
        let mut copy = TestServer::new();
        original.site.publish(b"1");
        if !is_new_follower {
            follow(&mut copy, &original.broker_list(), &[]);
            await_copy(&copy, &original.site);
            copy.stop();
        }
        original.site.stop();
        original.serve();
        original.site.publish(b"2");
        let mut reader = None;
        wait_until("the broker serves the new start", || {
            reader = Log::connect(&original.addresses[0])
                .and_then(|log| log.reader().follow().open())
                .ok();
            reader.is_some()
        });
        let mut reader = reader.unwrap();
        assert_eq!(reader.nth(1).unwrap().unwrap().data, b"2");

        // The follower takes the place of the reader's broker.
        original.kill(0);
        original.site.stop();
        original.serve();
        original.site.publish(b"3");
        wait_until("the other broker serves the last start", || {
            Log::connect(&original.addresses[1])
                .and_then(|log| log.status())
                .is_ok()
        });
        follow(
            &mut copy,
            &original.addresses[1],
            &["--listen", &original.addresses[0]],
        );
        assert_eq!(reader.next().unwrap().unwrap().data, b"3");
        copy.stop();
    }
}
