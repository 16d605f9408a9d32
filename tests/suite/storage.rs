//! Reading from the journal, retention, backups, a full disk, and a log that grows.

use std::fs;
use std::io::Write;

use embarcadero::{ClientSeq, ErrorCode, Order};
use embarcadero_protocol::{OutgoingLaneHeader, StreamId};
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::support::lane::ScriptedLane;
use crate::support::process::{TestServer, lines, split_lines};
use crate::support::volume::Volume;
use crate::support::{seed, wait_until};

const SMALL_SEGMENTS: &str = "journal.segment_size=256KiB";

fn bytes_read(pid: &str) -> u64 {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    io.lines()
        .find_map(|line| line.strip_prefix("rchar: "))
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn reading_starts_anywhere_without_scanning_with_a_server_and_without() {
    let mut random = fastrand::Rng::with_seed(seed());
    let mut site = TestServer::serving(&["journal.segment_size=8MiB"]);
    let input = lines("p", 400_000, 200);
    site.publish(&input);
    let log = site.log();
    for _ in ["served", "at rest"] {
        for record in [1, 400_000]
            .into_iter()
            .chain((0..20).map(|_| random.u64(1..400_000)))
        {
            let before = fs::exists("/proc/thread-self/io")
                .unwrap()
                .then(|| bytes_read("thread-self"));
            let first = |builder: embarcadero::ReaderBuilder| {
                builder.open().unwrap().next().unwrap().unwrap()
            };
            let found = first(log.reader().from(record));
            assert!(found.data.starts_with(format!("p {record} ").as_bytes()));
            assert_eq!(first(log.reader().last(400_001 - record)), found);
            assert_eq!(
                first(log.reader().from_entry(found.global_seq.0)).global_seq,
                found.global_seq
            );
            let since = first(log.reader().since(found.time));
            assert!(since.time == found.time && since.stream_seq <= found.stream_seq);
            assert!(
                since.stream_seq.0 == 1
                    || first(log.reader().from(since.stream_seq.0 - 1)).time < found.time
            );
            let read = before.map_or(0, |before| bytes_read("thread-self") - before);
            assert!(
                read < input.len() as u64 / 3,
                "five starts have read {read} bytes"
            );
        }
        assert_eq!(log.reader().from(400_001).open().unwrap().count(), 0);
        if site.server.is_some() {
            site.stop();
        }
    }
}

#[test]
fn lapped_reader_goes_on_from_the_journal_and_back_into_the_live_tail() {
    let site = TestServer::serving(&[SMALL_SEGMENTS]);
    let input = lines("p", 90_000, 400);
    let (early, rest) = split_lines(&input, 30_000);
    let (missed, late) = split_lines(rest, 30_000);
    site.publish(early);
    let mut readers = ["--level=ordered", "--level=durable"]
        .map(|it| site.start(&["read", "--follow", "--count=90000", it]));
    for reader in &readers {
        wait_until("it has caught up", || reader.stdout().len() == early.len());
        reader.signal(SIGSTOP);
    }
    site.publish(missed);
    for reader in readers.iter() {
        reader.signal(SIGCONT);
    }
    site.publish(late);
    assert!(readers.iter_mut().all(|reader| reader.wait().ok() == input));
}

#[test]
fn batch_that_its_publisher_has_damaged_keeps_its_numbers_and_is_reported() {
    let mut site = TestServer::serving(&[]);
    let mut broker = ScriptedLane::new(&site.log());
    let session = broker.open(None, Order::Strict);
    let client_seq = ClientSeq(1);
    let stream = StreamId::DEFAULT;
    broker.write(b"garbled", |crc| OutgoingLaneHeader::Batch {
        session,
        client_seq,
        crc: !crc,
        records: 2,
        stream,
        flags: 0,
    });
    broker.send(session, 2);
    site.stop();
    let mut reader = site.log().reader().open().unwrap();
    assert_eq!(
        reader.next().unwrap().unwrap_err().code(),
        ErrorCode::Corrupt
    );
    assert_eq!(reader.next().unwrap().unwrap().stream_seq.0, 3);
    assert_eq!(site.run(&["verify", "--json"]).json()[0]["void_records"], 2);
}

#[test]
fn retention_by_size_keeps_the_newest_and_all_state_and_spares_a_reliable_reader() {
    let mut site = TestServer::serving(&["journal.retain_size=1MiB"]);
    let input = lines("p", 50_000, 200);
    site.start_with_input(&["publish", "--client=early"], b"first\n")
        .wait()
        .ok();
    site.run(&["cursor", "set", "c", "1"]).ok();
    let log = site.log();
    let [mut slow, reliable] =
        [log.reader(), log.reader().reliable()].map(|it| it.follow().open().unwrap());
    slow.next();
    let mut publisher = site.start_with_input(&["publish"], &input);
    assert_eq!(reliable.map(Result::unwrap).take(50_001).count(), 50_001);
    publisher.wait().ok();

    let size = || {
        site.segments()
            .iter()
            .filter_map(|it| Some(fs::metadata(it).ok()?.len()))
            .sum::<u64>()
    };
    wait_until("the journal is short", || size() < 3 << 19);
    assert!(size() >= 1 << 20);
    assert_eq!(
        slow.find_map(Result::err).unwrap().code(),
        ErrorCode::Trimmed
    );
    site.stop();
    site.serve(&[]);
    let first_kept = log.reader().from(1).open().unwrap_err().number().unwrap();
    assert!(site.run(&["read"]).ok() == split_lines(&input, first_kept as usize - 2).1);
    site.run(&["read", "--cursor=c"])
        .fails(1, &["TRIMMED", &first_kept.to_string()]);
    assert_eq!(
        site.start_with_input(
            &["publish", "--client=early", "--resume", "--json"],
            b"first\nsecond\n"
        )
        .wait()
        .json()[0]["first_seq"],
        50_002
    );
    site.run(&["verify"]).ok();
}

#[test]
fn retention_by_age_empties_an_idle_log_and_its_numbers_go_on() {
    let mut site = TestServer::serving(&["journal.retain_age=200ms"]);
    site.publish(b"a\nb\n");
    wait_until("they are gone", || {
        // A read that retention overtakes fails with TRIMMED.
        let read = site.run(&["read"]);
        read.status.success() && read.stdout.is_empty()
    });
    site.lose_region();
    site.serve(&[]);
    assert_eq!(
        site.start_with_input(&["publish", "--json"], b"c\n")
            .wait()
            .json()[0]["first_seq"],
        3
    );
}

#[test]
fn backup_of_a_live_log_has_all_that_was_acknowledged_and_can_be_served_beside_it() {
    for retention in ["journal.retain_size=off", "journal.retain_size=8MiB"] {
        let site = TestServer::serving(&[SMALL_SEGMENTS, retention]);
        let input = lines("p", 150_000, 200);
        site.start_with_input(&["publish", "--client=p"], split_lines(&input, 100_000).0)
            .wait()
            .ok();
        let mut copy = TestServer::new();
        let mut publisher = site.start_with_input(&["publish", "--client=p", "--resume"], &input);
        site.run(&["verify"]).ok();
        site.run(&["backup", copy.dir.to_str().unwrap()]).ok();
        site.run(&["backup", copy.dir.to_str().unwrap()])
            .fails(1, &["is not empty"]);
        publisher.wait().ok();

        copy.serve(&[]);
        let finished = copy
            .start_with_input(&["publish", "--client=p", "--resume", "--json"], &input)
            .wait()
            .json();
        assert!(finished[0]["skipped"].as_u64() >= Some(100_000));
        let read = copy.run(&["read"]).ok();
        assert!(
            input.ends_with(&read) && (read.len() == input.len() || !retention.ends_with("off"))
        );
    }
}

#[test]
fn runway_of_zeros_is_neither_damage_nor_a_torn_tail_and_goes_at_a_clean_stop() {
    let mut site = TestServer::serving(&[]);
    let input = lines("p", 40, 50);
    let trickle = |site: &TestServer| {
        let mut publisher = site.log().publisher().open().unwrap();
        for line in input.split_inclusive(|&byte| byte == b'\n') {
            publisher.send(&line[..line.len() - 1]).unwrap();
            publisher.flush().unwrap();
        }
    };
    let size = |site: &TestServer| fs::metadata(site.segments().last().unwrap()).unwrap().len();
    trickle(&site);
    assert!(size(&site) > 512 << 10);
    assert_eq!(site.run(&["verify", "--json"]).json()[0]["torn_bytes"], 0);
    let copy = TestServer::new();
    site.run(&["backup", copy.dir.to_str().unwrap()]).ok();
    assert!(size(&copy) < 64 << 10);
    assert_eq!(copy.run(&["read"]).ok(), input);

    site.lose_region();
    assert_eq!(site.run(&["verify", "--json"]).json()[0]["torn_bytes"], 0);
    assert_eq!(site.run(&["read"]).ok(), input);
    site.serve(&[]);
    trickle(&site);
    assert!(size(&site) > 512 << 10);
    assert!(!site.stop().contains("torn tail"));
    assert!(size(&site) < 64 << 10);
    assert_eq!(site.run(&["read"]).ok(), input.repeat(2));
}

#[test]
fn on_a_full_disk_publishers_wait_and_reads_and_restarts_work() {
    let Some(volume) = Volume::tmpfs(6) else {
        return;
    };
    let disk = &volume.root;
    let mut site = TestServer::new();
    site.dir = disk.join("log");
    fs::write(disk.join("ballast"), vec![1; 4 << 20]).unwrap();
    site.serve(&[SMALL_SEGMENTS]);

    let input = lines("p", 40_000, 200);
    let mut publisher = site.start_with_input(&["publish"], &input);
    for round in 0..3 {
        wait_until("the disk is full", || {
            site.status("/counters/disk_full") == 1
        });
        let read = site.run(&["read"]).ok();
        assert!(input.starts_with(&read) && read.len() > 1 << 20);
        assert!(!publisher.has_ended());
        match round {
            0 => assert!(site.stop().contains("for the next server")),
            1 => site.server = None,
            _ => site.lose_region(),
        }
        site.serve(&[SMALL_SEGMENTS]);
    }
    fs::remove_file(disk.join("ballast")).unwrap();
    publisher.wait().ok();
    assert_eq!(site.status("/counters/disk_full"), 0);
    assert!(site.run(&["read"]).ok() == input);
    site.run(&["verify"]).ok();
}

#[test]
fn memory_descriptors_and_the_work_of_a_restart_stay_flat_while_ten_times_more_is_written() {
    const SEGMENTS: &str = "journal.segment_size=1MiB";
    let mut site = TestServer::serving(&[SEGMENTS]);
    let input = lines("p", 20_000, 1000);
    let mut publisher = site.start(&["publish"]);
    let mut stdin = publisher.stdin();
    let mut written = 0;
    let log = site.log();
    let [before, after] = [1, 10].map(|rounds| {
        for _ in 0..rounds {
            stdin.write_all(&input).unwrap();
        }
        written += rounds * 20_000;
        wait_until("it is durable", || {
            log.reader().from(written).open().unwrap().next().is_some()
        });
        // The test takes the minimum of several samples, because a snapshot in progress uses extra
        // descriptors and memory.
        let look = |_| {
            std::thread::sleep(std::time::Duration::from_millis(40));
            let processes = [site.server.as_ref().unwrap(), &publisher];
            let descriptors = processes.map(|it| {
                fs::read_dir(format!("/proc/{}/fd", it.id()))
                    .unwrap()
                    .count()
            });
            (descriptors, processes.map(|it| it.status_field("RssAnon:")))
        };
        (0..10).map(look).min().unwrap()
    });
    println!("descriptors and KiB of the server and the publisher: {before:?}, then {after:?}");
    assert!((0..2).all(|it| after.0[it] <= before.0[it] && after.1[it] <= before.1[it] + 8192));

    drop(stdin);
    publisher.wait().ok();
    site.stop();
    site.serve(&[SEGMENTS]);
    if fs::exists("/proc/self/io").unwrap() {
        let read = bytes_read(&site.server().id().to_string());
        assert!(read < input.len() as u64, "a restart has read {read} bytes");
    }
}
