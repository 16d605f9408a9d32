//! A `Stream` handle stays valid through restarts, and is refused once its number may belong to
//! another stream.

use std::fs;
use std::time::Duration;

use embarcadero::{ErrorCode, Log, Result, Sequencer, Stream, Visibility};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use super::{batch, contents, filled, read, writer};
use crate::support::committee::CommitteeProcesses;
use crate::support::network::ServerWithBrokers;
use crate::support::process::TestServer;
use crate::support::{settings, wait_until};

#[track_caller]
fn assert_stale<T>(result: Result<T>) {
    let Err(error) = result else {
        panic!("the handle was accepted")
    };
    assert_eq!(error.code(), ErrorCode::UnknownStream, "{error}");
    assert!(
        error
            .help()
            .is_some_and(|help| help.contains("look the stream up again")),
        "{error}"
    );
}

/// Checks that each use of `stale` fails, and that `successor`, which now has the same number, is
/// unchanged.
#[track_caller]
pub fn assert_refused(log: &Log, stale: &Stream, successor: &Stream) {
    let before = contents(log, successor);
    assert_stale(log.publisher().stream(stale).open());
    assert_stale(log.reader().stream(stale).open());
    let mut publisher = writer(log);
    assert_stale(publisher.append(&batch(stale, "stray")));
    publisher.append(&batch(successor, "own")).unwrap();
    assert_eq!(
        contents(log, successor),
        [before, vec!["own".into()]].concat()
    );
}

#[track_caller]
fn assert_accepted(log: &Log, stream: &Stream) {
    let before = contents(log, stream);
    writer(log).append(&batch(stream, "a")).unwrap();
    let mut publisher = log.publisher().stream(stream).open().unwrap();
    publisher.send(b"b").unwrap();
    publisher.close().unwrap();
    assert_eq!(
        contents(log, stream),
        [before, vec!["a".into(), "b".into()]].concat()
    );
}

fn back_up(site: &TestServer) -> TestServer {
    let backup = TestServer::new();
    site.run(&["backup", backup.dir.to_str().unwrap()]).ok();
    backup
}

/// Replaces the cluster's directory with the backup, and leaves the cluster's broker stopped.
fn restore(cluster: &mut ServerWithBrokers, backup: TestServer) {
    cluster.kill(0);
    cluster.site.stop();
    fs::remove_dir_all(&cluster.site.dir).unwrap();
    fs::rename(&backup.dir, &cluster.site.dir).unwrap();
    cluster.serve();
}

#[test]
fn handle_is_refused_if_a_restored_backup_lacks_its_stream() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let remote = cluster.log();
    let kept = filled(&remote, "kept", 1);
    let backup = back_up(&cluster.site);
    let lost = filled(&remote, "lost", 1);
    cluster.site.stop();
    cluster.serve();
    let lost_after_restart = cluster.site.log().stream("lost").unwrap();

    restore(&mut cluster, backup);
    cluster.restart_broker(0);
    let successor = filled(&remote, "successor", 1);
    for log in [cluster.site.log(), remote, cluster.log()] {
        assert_refused(&log, &lost, &successor);
        assert_refused(&log, &lost_after_restart, &successor);
        assert_accepted(&log, &kept);
    }
}

#[test]
fn batch_on_its_way_during_a_restore_does_not_go_to_another_stream() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let remote = cluster.log();
    let mut publisher = writer(&remote);
    let backup = back_up(&cluster.site);
    let lost = filled(&remote, "lost", 0);
    cluster.brokers[0].freeze();
    publisher.send_batch(&batch(&lost, "stray")).unwrap();

    restore(&mut cluster, backup);
    let successor = filled(&cluster.site.log(), "successor", 1);
    cluster.restart_broker(0);
    let error = publisher.flush().unwrap_err();
    assert!(
        error.to_string().contains("since the stream was looked up"),
        "{error}"
    );
    assert_eq!(contents(&remote, &successor), ["1"]);
}

#[test]
fn batch_that_is_handed_back_keeps_the_age_of_its_handle() {
    let site = TestServer::serving(&[]);
    let mut backup = back_up(&site);
    let mut refused = batch(&filled(&site.log(), "lost", 0), "stray");
    refused.set_expect(1);
    let mut publisher = site.log().publisher().open().unwrap();
    publisher.append(&refused).unwrap_err();
    let handed_back = publisher.take_uncommitted().remove(0);
    assert_eq!(handed_back, refused);

    backup.serve(&[]);
    filled(&backup.log(), "successor", 1);
    assert_stale(writer(&backup.log()).append(&handed_back));
}

#[test]
fn promoted_follower_and_its_original_refuse_each_others_later_streams() {
    let original = ServerWithBrokers::start(1, &[]);
    let mut copy = TestServer::new();
    let kept = filled(&original.log(), "kept", 1);
    let mut follow = copy.command(&["follow", "--brokers", &original.broker_list()]);
    follow.arg(format!(
        "--set=region.path={}",
        copy.memory.path().display()
    ));
    copy.serve_with(follow.arg("--set=region.size=16MiB"));
    wait_until("the follower has the record", || {
        copy.log()
            .stream("kept")
            .is_ok_and(|stream| stream.last_seq.0 == 1)
    });
    assert_eq!(contents(&copy.log(), &kept), ["1"]);
    copy.stop();
    let lost = filled(&original.log(), "lost", 1);

    copy.serve(&[]);
    let successor = filled(&copy.log(), "successor", 1);
    assert_refused(&copy.log(), &lost, &successor);
    assert_accepted(&copy.log(), &kept);

    for log in [original.site.log(), original.log()] {
        assert_stale(log.reader().stream(&successor).open());
        assert_stale(log.publisher().stream(&successor).open());
        let mut publisher = log
            .publisher()
            .timeout(Duration::from_secs(2))
            .open()
            .unwrap();
        assert_stale(publisher.append(&batch(&successor, "stray")));
        assert_eq!(contents(&log, &lost), ["1"]);
    }
}

#[test]
fn reader_finds_its_stream_in_a_backup_that_has_never_been_served() {
    let site = TestServer::serving(&[]);
    let kept = filled(&site.log(), "kept", 2);
    let backup = back_up(&site);
    assert_eq!(read(backup.log().reader().stream(&kept)), ["1", "2"]);
    assert_stale(
        backup
            .log()
            .reader()
            .stream(&filled(&site.log(), "later", 0))
            .open(),
    );
}

#[test]
fn handle_stays_good_through_a_stop_a_crash_and_a_lost_region() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let room = filled(&cluster.log(), "room", 1);
    let logs = [cluster.site.log(), cluster.log()];
    let mut publishers = logs.each_ref().map(writer);
    let endings: [fn(&mut TestServer); 3] = [
        |site| _ = site.stop(),
        |site| site.server = None,
        TestServer::lose_region,
    ];
    for end in endings {
        end(&mut cluster.site);
        cluster.serve();
        for publisher in &mut publishers {
            publisher.append(&batch(&room, "x")).unwrap();
        }
        assert_accepted(&cluster.site.log(), &room);
        assert_accepted(&cluster.log(), &room);
    }
}

#[test]
fn handle_stays_good_through_a_takeover_and_a_cold_start() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let active = committee.settle();
    let room = filled(&Log::connect(committee.brokers()).unwrap(), "room", 1);
    committee.kill(active);
    committee.settle();
    assert_accepted(&Log::connect(committee.brokers()).unwrap(), &room);

    committee.lose_region();
    committee.start_all();
    let active = committee.settle();
    assert_accepted(&Log::connect(committee.brokers()).unwrap(), &room);
    assert_accepted(&committee.members[active].log(), &room);
}

#[test]
fn publisher_that_has_not_noticed_a_restart_waits_with_a_newer_handle() {
    let mut cluster = ServerWithBrokers::start(1, &[]);
    let (mut publisher, _) = cluster.log().publisher().build_core().unwrap();
    wait_until("the session opens", || {
        publisher.check_health();
        publisher.session().is_some()
    });
    cluster.brokers[0].signal(SIGSTOP);
    cluster.site.lose_region();
    cluster.serve();
    let room = filled(&cluster.site.log(), "room", 0);
    let first = batch(&room, "1");
    assert_eq!(publisher.try_send_batch(&first).unwrap(), None);

    cluster.brokers[0].signal(SIGCONT);
    wait_until("the batch is sent", || {
        publisher.try_send_batch(&first).unwrap().is_some()
    });
    wait_until("the batch is committed", || {
        publisher.check_health();
        publisher.totals().records == 1
    });
    assert_eq!(contents(&cluster.site.log(), &room), ["1"]);
}

#[test]
fn handle_stays_good_through_more_restarts_than_the_log_remembers() {
    let dir = tempfile::tempdir().unwrap();
    let settings = settings(&[]);
    let mut server = Sequencer::start(&dir, &settings).unwrap();
    let log = Log::attach(&dir).unwrap();
    let room = log.create_stream("room", Visibility::Public).unwrap();
    for restart in 1..=70 {
        drop(server);
        server = Sequencer::start(&dir, &settings).unwrap();
        if restart % 35 == 0 {
            assert_accepted(&log, &room);
        }
    }
}
