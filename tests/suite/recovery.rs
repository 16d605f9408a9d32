//! Real servers that are killed, stopped and started, with and without their regions.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use embarcadero::{Ack, ClientSeq, ErrorCode, Level, Order, Settings, SteppedSequencer};
use embarcadero_protocol::{OutgoingLaneHeader, Refusal, SessionEndCause, Verdict};
use nix::libc;
use nix::sys::signal::Signal::{SIGCONT, SIGSTOP};

use crate::support::lane::ScriptedLane;
use crate::support::process::{ChildProcess, TestServer, is_empty, lines};
use crate::support::{NO_JOURNAL, numbers, seed, texts, wait_until};

const SMALL_SEGMENTS: &str = "journal.segment_size=256KiB";

#[test]
fn file_comes_back_exactly_once_through_100_kills_at_random_moments() {
    let mut random = fastrand::Rng::with_seed(seed());
    let mut site = TestServer::new();
    let input = lines("p", 200_000, 200);
    site.serve(&[SMALL_SEGMENTS]);
    let mut reader = site.reliable_reader(&["--count=200000", "--timeout=90s"]);
    let mut publisher = site.start(&["publish", "--client=p", "--timeout=90s"]);
    let mut stdin = publisher.stdin();
    let log = site.log();
    wait_until("the publisher is open", || log.client("p", None).is_ok());

    let (parts, fed) = std::sync::mpsc::channel::<&[u8]>();
    let mut life = Duration::from_millis(3);
    let mut early_kills = 0;
    std::thread::scope(|scope| {
        scope.spawn(move || {
            for part in fed.into_iter() {
                stdin.write_all(part).unwrap();
            }
        });
        for part in input.chunks(input.len().div_ceil(100)) {
            let shards = format!("sequencer.shards={}", random.usize(1..4));
            let backend = format!("io.backend={}", random.choice(["auto", "poll"]).unwrap());
            let changes = [SMALL_SEGMENTS, &shards, &backend];
            parts.send(part).unwrap();
            std::thread::sleep(life.mul_f64(random.f64()));
            early_kills += usize::from(!site.server.take().unwrap().stderr().contains("serving"));
            // Half of the servers run until they serve. The others are killed within about the time
            // that the latest start took.
            if random.bool() {
                let since = Instant::now();
                site.serve(&changes);
                life = since.elapsed().min(Duration::from_millis(50));
            } else {
                site.server = Some(ChildProcess::start(&mut site.serve_command(&changes)));
            }
        }
        drop(parts);
        site.server = None;
        site.serve(&[SMALL_SEGMENTS]);
    });
    println!("{early_kills} kills came during start-up");
    publisher.wait().ok();
    assert!(reader.wait().ok() == input);
    assert!(site.run(&["read"]).ok() == input);
    site.run(&["verify"]).ok();
}

#[test]
fn resume_finishes_a_file_exactly_once_after_publisher_server_and_region_die() {
    let mut random = fastrand::Rng::with_seed(seed());
    let mut site = TestServer::new();
    let input = lines("p", 100_000, 200);
    for round in 1..=5 {
        site.serve(&[SMALL_SEGMENTS]);
        let ack = ["--ack=durable", "--ack=ordered"][round % 2];
        let mut publisher = site.start(&["publish", "--client=p", "--resume", ack]);
        let mut stdin = publisher.stdin();
        stdin.write_all(&input[..input.len() / 6 * round]).unwrap();
        std::thread::sleep(Duration::from_micros(random.u64(..2000)));
        drop(publisher);
        site.lose_region();
        assert!(input.starts_with(&site.run(&["read"]).ok()));
    }
    site.serve(&[]);
    let resume = || {
        site.start_with_input(&["publish", "--client=p", "--resume", "--json"], &input)
            .wait()
            .json()
            .remove(0)
    };
    let finished = resume();
    assert_eq!(
        finished["records"].as_u64().unwrap() + finished["skipped"].as_u64().unwrap(),
        100_000
    );
    assert_eq!(resume()["records"], 0);
    assert!(site.run(&["read"]).ok() == input);
}

#[test]
fn resume_refuses_other_input_and_a_run_without_it_starts_the_count_again() {
    let site = TestServer::serving(&[]);
    let publish = |flags: &[&str], input: &str| {
        site.start_with_input(
            &[&["publish", "--client=p"], flags].concat(),
            input.as_bytes(),
        )
        .wait()
    };
    publish(&[], "a\nb\n").ok();
    publish(&["--resume"], "a\nB\nc\n").fails(1, &["first 2 records of the input differ"]);
    publish(&["--resume"], "a\n").fails(1, &["the input has 1 records", "committed 2"]);
    publish(&["--resume"], "a\nb\nc").ok();
    publish(&[], "x\n").ok();
    publish(&["--resume"], "x\ny\n").ok();
    publish(&["--order=4"], "z\n").ok();
    publish(&["--resume"], "z\n").fails(1, &["did not use Order 5"]);
    publish(&["--resume", "--order=4"], "").fails(2, &["needs Order 5"]);
    site.run(&["client", "delete", "p"]).ok();
    publish(&["--resume"], "new\n").ok();
    assert_eq!(site.run(&["read"]).text(), "a\nb\nc\nx\ny\nz\nnew\n");
}

#[test]
fn clients_ride_through_clean_restarts_and_a_lost_region_while_the_settings_change() {
    let mut site = TestServer::serving(&[]);
    let input = lines("p", 40_000, 200);
    let mut reader = site.reliable_reader(&["--count=40000"]);
    let mut publisher = site.start(&["publish"]);
    let mut stdin = publisher.stdin();
    let mut parts = input.chunks(input.len().div_ceil(4));
    for changes in [
        ["sequencer.shards=3", "region.lanes=2"],
        ["sequencer.shards=1", "region.size=32MiB"],
    ] {
        stdin.write_all(parts.next().unwrap()).unwrap();
        site.stop();
        assert!(is_empty(site.memory.path()));
        site.serve(&changes);
        stdin.write_all(parts.next().unwrap()).unwrap();
        site.lose_region();
        site.serve(&changes);
    }
    drop(stdin);
    publisher.wait().ok();
    assert!(reader.wait().ok() == input);
}

#[test]
fn clients_give_up_when_no_server_comes_back_in_time() {
    let mut site = TestServer::serving(&[]);
    let mut reader = site.reliable_reader(&["--timeout=200ms"]);
    let mut publisher = site.start(&["publish", "--timeout=200ms"]);
    site.await_sessions(1);
    site.server = None;
    // The publisher reports the failure even though its input stays open.
    let mut stdin = publisher.stdin();
    stdin.write_all(b"x\n").unwrap();
    publisher
        .wait()
        .fails(1, &["OUTCOME_UNKNOWN", "has died", "0 of the 1 records"]);
    reader
        .wait()
        .fails(1, &["NO_SERVER", "none has taken its place"]);
    site.start_with_input(&["publish"], b"y\n")
        .wait()
        .fails(1, &["NO_SERVER"]);
}

#[test]
fn invalidation_gap_and_held_batch_all_outlive_a_crash() {
    let mut site = TestServer::serving(&["order4.hold=1ms"]);
    let mut broker = ScriptedLane::new(&site.log());
    let [broken, gapped, holding] =
        [Order::Strict, Order::Gapped, Order::Strict].map(|it| broker.open(None, it));
    broker.write(&[], |_| OutgoingLaneHeader::CannotRetry {
        session: broken,
        client_seq: ClientSeq(1),
    });
    broker.send(holding, 2);
    broker.send(gapped, 2);
    wait_until("the gap is declared", || site.status("/counters/gaps") == 1);
    site.server = None;
    site.serve(&["sequencer.shards=2", "sequencer.shadow=true"]);

    let mut answer = |session| {
        let position = broker.try_send(session, 1).unwrap();
        wait_until("it is answered", || broker.verdict(position).is_some());
        broker.verdict(position).unwrap()
    };
    assert_eq!(
        answer(broken),
        Verdict::Refused(Refusal::Ended(SessionEndCause::Invalidated), ClientSeq(0))
    );
    assert_eq!(answer(gapped), Verdict::Lost);
    assert!(matches!(answer(holding), Verdict::Committed(_)));
    wait_until("the held batch follows", || {
        texts(&site.log()) == ["2", "1", "2"]
    });
    assert_eq!(site.status("/counters/shadow_differences"), 0);
}

#[test]
fn reader_and_publisher_are_told_when_what_was_only_ordered_is_lost() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"1\n");
    let log = site.log();
    let mut publisher = log.publisher().ack(Ack::Ordered).open().unwrap();
    let mut ordered = log.reader().level(Level::Ordered).follow().open().unwrap();
    // These saved files are what a power cut would leave if nothing more were synced.
    site.server().signal(SIGSTOP);
    let saved = [site.segments().remove(0), site.dir.join("manifest")]
        .map(|it| (std::fs::read(&it).unwrap(), it));
    site.server().signal(SIGCONT);
    publisher.send(b"doomed").unwrap();
    publisher.flush().unwrap();
    assert_eq!(ordered.nth(1).unwrap().unwrap().data, b"doomed");
    site.lose_region();
    for (bytes, path) in saved.iter() {
        std::fs::write(path, bytes).unwrap();
    }
    site.serve(&[]);

    assert_eq!(
        ordered.next().unwrap().unwrap_err().code(),
        ErrorCode::Rewound
    );
    let error = publisher
        .send(b"next")
        .and_then(|_| publisher.flush())
        .unwrap_err();
    assert_eq!(error.code(), ErrorCode::SessionInvalidated, "{error}");
    site.publish(b"2\n");
    assert_eq!(texts(&log), numbers(1..=2));
}

#[test]
fn region_is_adopted_after_a_remount_and_is_left_alone_by_a_copy() {
    let mut site = TestServer::serving(&[]);
    site.publish(b"1\n");
    site.server = None;
    let mut copy = site.copy();
    copy.serve(&[]);
    copy.publish(b"copy\n");
    assert!(!copy.stop().contains("adopted"));

    site.change_device_number();
    site.serve(&[]);
    site.publish(b"2\n");
    assert_eq!(texts(&site.log()), numbers(1..=2));
    assert!(site.stop().contains("adopted its region"));
    assert!(is_empty(site.memory.path()));
}

#[test]
fn stepped_sequencer_goes_on_with_the_log_of_the_one_before() {
    let dir = tempfile::tempdir().unwrap();
    let settings = Settings::default().with("region.size", "16MiB").unwrap();
    for round in 1..=3 {
        let mut sequencer = SteppedSequencer::start(&dir, &settings).unwrap();
        let mut publisher = sequencer.log().publisher().start().unwrap();
        publisher.try_send(round.to_string().as_bytes()).unwrap();
        wait_until("it is durable", || {
            !sequencer.step() && publisher.try_flush().unwrap().is_some()
        });
    }
    assert_eq!(
        texts(&embarcadero::Log::attach(&dir).unwrap()),
        numbers(1..=3)
    );
}

#[test]
fn refused_start_costs_nothing() {
    for journal in ["journal.enabled=true", NO_JOURNAL] {
        let mut site = TestServer::serving(&[journal]);
        site.publish(b"kept\n");
        if journal == NO_JOURNAL {
            site.server = None;
        } else {
            site.stop();
            ChildProcess::start(&mut site.serve_command(&[NO_JOURNAL]))
                .wait()
                .fails(1, &["holds a journal"]);
        }
        ChildProcess::start(&mut site.serve_command(&[journal, "region.size=100TiB"]))
            .wait()
            .fails(1, &["cannot reserve"]);
        assert_eq!(site.run(&["read"]).text(), "kept\n");
    }
}

/// Makes `io_uring_setup` fail with `EPERM`, as Docker's default profile does.
fn block_io_uring() -> std::io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(
            libc::BPF_JMP | libc::BPF_JEQ,
            1,
            libc::SYS_io_uring_setup as u32,
        ),
        step(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the kernel only reads the program, which outlives the call.
    let result = unsafe {
        libc::prctl(
            libc::PR_SET_SECCOMP,
            libc::SECCOMP_MODE_FILTER,
            &raw const program,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

#[test]
fn plain_writes_are_chosen_where_io_uring_is_blocked() {
    let mut site = TestServer::new();
    let input = lines("p", 10_000, 200);
    let [mut insisting, mut choosing] = ["io.backend=uring", "io.backend=auto"].map(|backend| {
        let mut command = site.serve_command(&[backend]);
        // SAFETY: `block_io_uring` only makes system calls.
        unsafe { command.pre_exec(block_io_uring) };
        command
    });
    ChildProcess::start(&mut insisting)
        .wait()
        .fails(1, &["cannot use io_uring"]);
    site.serve_with(&mut choosing);
    site.publish(&input);
    assert!(site.stop().contains("written with pwrite"));
    assert!(site.run(&["read"]).ok() == input);
}

#[test]
fn clients_that_come_while_the_server_starts_neither_stop_it_nor_miss_it() {
    let mut random = fastrand::Rng::with_seed(seed());
    let mut site = TestServer::serving(&[]);
    for round in 0..10 {
        site.stop();
        site.server = Some(ChildProcess::start(
            &mut site.serve_command(&["region.size=48MiB"]),
        ));
        let log = site.log();
        let mut readers = Vec::new();
        while !site.server().stderr().contains("serving") {
            assert!(!site.server().has_ended());
            readers.push(log.reader().from(round + 1).follow().open().unwrap());
            // A random sample of 20 readers is enough to include some from each stage of start-up.
            if readers.len() > 20 {
                readers.swap_remove(random.usize(..20));
            }
        }
        site.publish(b"x\n");
        assert!(
            readers
                .iter_mut()
                .all(|reader| reader.next().unwrap().unwrap().data == b"x")
        );
    }
}

#[test]
fn publisher_that_was_idle_through_a_stop_gives_up_in_time_when_it_sends() {
    let mut site = TestServer::serving(&[]);
    let mut publisher = site.start(&["publish", "--timeout=200ms"]);
    site.await_sessions(1);
    site.stop();
    let maps = format!("/proc/{}/maps", publisher.id());
    wait_until("it has let go", || {
        !std::fs::read_to_string(&maps).unwrap().contains("/dev/shm")
    });
    publisher.stdin().write_all(b"x\n").unwrap();
    publisher
        .wait()
        .fails(1, &["NO_SERVER", "has stopped", "0 of the 1 records"]);
}
