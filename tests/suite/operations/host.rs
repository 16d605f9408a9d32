//! Hosts that are mean, and clocks that are set.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime};

use embarcadero::unstable::cores;
use embarcadero::{Log, Order};
use nix::libc;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::broker::Broker;
use crate::support::network::private_address;
use crate::support::process::{PROGRAM, Process, Site, lines};
use crate::support::{counter, numbers, texts, wait_until};

/// Has io_uring refused to this thread and its children, as a container's profile does.
fn forbid_io_uring() {
    let (calls, refusal) = (
        BTreeMap::from([(libc::SYS_io_uring_setup, Vec::new())]),
        SeccompAction::Errno(libc::EPERM as u32),
    );
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        refusal,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

#[test]
fn demo_runs_as_an_ordinary_user_with_no_locked_memory_no_io_uring_and_64_mib_of_shm() {
    // The inner namespace has a user who is not root, and no capabilities.
    const MEAN: &str = r#"mount -t tmpfs -o size=64m none /dev/shm && ulimit -l 0 &&
        exec unshare --map-user=1000 --map-group=1000 "$0" "$@""#;
    let run = |program: &str, arguments: &[&str]| {
        Process::start(
            Command::new("unshare").args(["-rm", "sh", "-c", MEAN, program]).args(arguments),
        )
        .wait()
    };
    let probe = run("id", &["-u"]);
    if probe.stdout != b"1000\n" {
        return eprintln!("skipped: there are no user namespaces here: {}", probe.stderr);
    }
    let confined = std::thread::spawn(move || {
        forbid_io_uring();
        let findings = run(PROGRAM, &["doctor", "--set=region.path=/dev/shm"]).text();
        assert!(
            findings.contains("48.0 MiB of tmpfs") && findings.contains("since it is refused"),
            "{findings}"
        );
        let report = run(PROGRAM, &["demo"]).text();
        assert_eq!(report.matches(" ok: ").count(), 4, "{report}");
    });
    confined.join().unwrap();
}

#[test]
fn step_of_the_wall_clock_either_way_ends_no_session_and_reorders_nothing() {
    let library =
        Command::new("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).output();
    let Ok(library) = library.map(|it| String::from_utf8(it.stdout).unwrap()) else {
        return eprintln!("skipped: faketime is not installed");
    };
    let (mut site, address) = (Site::new(), private_address());
    let offset = site.file(b"+0");
    let mut serve =
        site.serve_command(&["sessions.ttl=30m", "order5.deadline=30m", "order4.hold=30m"]);
    serve
        .args(["--listen", &address])
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", &offset);
    site.serve_with(serve.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1"));
    let (log, remote) = (site.log(), Log::connect(address).unwrap());
    let mut idle =
        [remote.publisher(), log.publisher().client("named")].map(|it| it.open().unwrap());
    let (mut busy, mut broker) = (remote.publisher().open().unwrap(), Broker::new(&log));
    let holding = [Order::Strict, Order::Gapped].map(|order| broker.open(None, order));
    holding.into_iter().for_each(|session| broker.send(session, 2));

    let mut sent = 0;
    for (step, hours) in [("+1h", 1), ("+0", 0), ("-1h", -1), ("+0", 0), ("+2h", 2)] {
        fs::rename(site.file(step.as_bytes()), &offset).unwrap();
        let since = std::time::Instant::now();
        wait_until("the server has followed its clock", || {
            sent += 1;
            busy.send(sent.to_string().as_bytes()).and_then(|_| busy.flush()).unwrap();
            let time = log.reader().last(1).open().unwrap().next().unwrap().unwrap().time;
            let is_ahead = time + Duration::from_secs(60)
                > SystemTime::now() + Duration::from_secs(3600 * hours.max(0) as u64);
            is_ahead && since.elapsed() > Duration::from_millis(300)
        });
    }
    assert_eq!(
        ["sessions_opened", "sessions", "held", "invalidated", "gaps"].map(|it| counter(&log, it)),
        [5, 5, 2, 0, 0]
    );
    for publisher in &mut idle {
        sent += 1;
        publisher.send(sent.to_string().as_bytes()).and_then(|_| publisher.flush()).unwrap();
    }
    assert_eq!((texts(&log), counter(&log, "sessions_opened")), (numbers(1..=sent), 5));
    assert!(log.reader().open().unwrap().map(|it| it.unwrap().time).is_sorted());
    site.run(&["verify"]).ok();
}

#[test]
fn dedicated_server_keeps_its_other_threads_off_the_sequencers_core() {
    let [_, .., last] = cores::allowed()[..] else {
        return eprintln!("skipped: there is only one core");
    };
    let mut site = Site::new();
    site.serve_with(site.serve_command(&["profile=dedicated", "sequencer.topology=fused"]).args([
        "--listen",
        &private_address(),
        "--metrics",
        &private_address(),
    ]));
    site.publish(&lines("p", 10, 9));
    let tasks = format!("/proc/{}/task", site.server().id());
    wait_until("only the sequencer is there", || {
        let statuses = fs::read_dir(&tasks)
            .unwrap()
            .filter_map(|it| fs::read_to_string(it.ok()?.path().join("status")).ok());
        let field = |status: &str, name| {
            status.lines().find_map(|it| it.strip_prefix(name)).unwrap().trim().to_owned()
        };
        let there = statuses
            .filter(|it| cores::parse(&field(it, "Cpus_allowed_list:")).unwrap().contains(&last));
        there.map(|it| field(&it, "Name:")).eq(["emb-sequencer"])
    });
}
