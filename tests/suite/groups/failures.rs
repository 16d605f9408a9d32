//! Groups through killed and frozen workers, restarts and takeovers.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use embarcadero::{ErrorCode, Log};
use nix::sys::signal::{SIGCONT, SIGKILL};

use super::{copy_batch, create_group, number_of, numbers_in, publish_jobs};
use crate::support::cluster::ClusterProcesses;
use crate::support::committee::CommitteeProcesses;
use crate::support::network::ServerWithBrokers;
use crate::support::wait_until;

const KEYS: u64 = 10;
const ROUNDS: u64 = 3;
const JOBS_PER_ROUND: u64 = 600;

fn lag(log: &Log) -> u64 {
    log.group("g").map_or(u64::MAX, |group| group.lag)
}

fn is_poisoned(number: u64) -> bool {
    number.is_multiple_of(97)
}

/// Copies records to "out" exactly once, and rejects the poisoned ones.
fn copy_until_stopped(log: &Log, stop: &AtomicBool) {
    let mut worker = log.worker("g").unwrap();
    let mut publisher = log.publisher().stop_on_refusal(false).open().unwrap();
    while !stop.load(Relaxed) {
        let mut jobs = worker.next_jobs(2, Duration::from_millis(100)).unwrap();
        for job in jobs.extract_if(.., |job| is_poisoned(number_of(job))) {
            worker
                .reject(&job, Some(Duration::ZERO), "poisoned")
                .unwrap();
        }
        if !jobs.is_empty()
            && let Err(error) = publisher.append(&copy_batch(log, &jobs))
        {
            assert_eq!(error.code(), ErrorCode::LeaseLost, "{error}");
        }
    }
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Runs `fail` several times while three workers are busy, and checks what they have written.
fn copy_through_failures(log: &Log, mut fail: impl FnMut()) {
    create_group(log, |it| it.max_attempts(3).dead_letter("dead"));
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for _ in 0..3 {
            scope.spawn(|| copy_until_stopped(log, &stop));
        }
        for round in 0..ROUNDS {
            wait_until("all workers have joined", || {
                log.group("g").is_ok_and(|it| it.workers == 3)
            });
            let before = round * JOBS_PER_ROUND;
            publish_jobs(log, before + 1..=before + JOBS_PER_ROUND, Some(KEYS));
            wait_until("the workers have begun", || lag(log) < JOBS_PER_ROUND - 20);
            fail();
        }
        wait_until("every record is done", || lag(log) == 0);
    });
    let (poisoned, mut expected): (Vec<_>, Vec<_>) =
        (1..=ROUNDS * JOBS_PER_ROUND).partition(|&number| is_poisoned(number));
    let mut letters = numbers_in(log, "dead");
    letters.sort_unstable();
    assert_eq!(letters, poisoned);
    // The sort is stable, so each key's records keep their order.
    let mut copied = numbers_in(log, "out");
    copied.sort_by_key(|number| number % KEYS);
    expected.sort_by_key(|number| number % KEYS);
    assert_eq!(copied, expected);
}

#[test]
fn each_record_is_copied_once_and_in_order_through_kills_of_a_lone_server() {
    let mut served = ServerWithBrokers::start(1, &[]);
    copy_through_failures(&served.log(), || {
        served.site.server().signal(SIGKILL);
        served.site.server().wait();
        served.serve();
    });
    served.site.run(&["verify"]).ok();
}

#[test]
fn each_record_is_copied_once_and_in_order_through_kills_of_the_leader() {
    let mut cluster = ClusterProcesses::serving(&[]);
    let mut leader = cluster.settle();
    copy_through_failures(&cluster.log(), || {
        cluster.kill(leader);
        cluster.start(leader);
        leader = cluster.settle();
    });
    cluster.stop_and_compare();
}

#[test]
fn each_record_is_copied_once_and_in_order_through_kills_of_the_active_member() {
    let mut committee = CommitteeProcesses::serving(&[]);
    let mut active = committee.settle();
    copy_through_failures(&Log::connect(committee.brokers()).unwrap(), || {
        committee.kill(active);
        committee.start(active, &[]);
        active = committee.settle();
    });
    committee.stop_and_compare();
}

#[test]
fn consume_finishes_every_record_in_order_though_workers_are_killed_and_frozen() {
    const JOBS: u64 = 300;
    let mut served = ServerWithBrokers::start(1, &[]);
    let log = served.log();
    create_group(&log, |it| it.ack_wait(Duration::from_secs(2)));
    let done = served.site.file(b"");
    let script = r#"echo "$(cat)" >> "$0""#;
    let brokers = served.broker_list();
    let start = |served: &ServerWithBrokers| {
        let mut command =
            crate::support::process::command(&["consume", "g", "--brokers", &brokers]);
        command
            .args(["--", "sh", "-c", script])
            .arg(&done)
            .current_dir(&served.site.dir);
        crate::support::process::ChildProcess::start(&mut command)
    };
    let workers = [(); 3].map(|()| start(&served));
    wait_until("all workers have joined", || {
        log.group("g").unwrap().workers == 3
    });
    publish_jobs(&log, 1..=JOBS, Some(KEYS));
    wait_until("the workers have begun", || lag(&log) < JOBS - 20);
    workers[0].signal(SIGKILL);
    workers[1].freeze();
    wait_until("half is done", || lag(&log) < JOBS / 2);
    served.site.server().signal(SIGKILL);
    served.site.server().wait();
    served.serve();
    wait_until("every record is done", || lag(&log) == 0);

    let text = std::fs::read_to_string(&done).unwrap();
    // A killed worker's command may find its input empty.
    let numbers: Vec<u64> = text.lines().filter_map(|line| line.parse().ok()).collect();
    assert_eq!(BTreeSet::from_iter(numbers.clone()), (1..=JOBS).collect());
    assert!(
        numbers.len() as u64 <= JOBS + 3,
        "each failure repeats one record at most"
    );
    let mut last_of_key = HashMap::new();
    for number in numbers {
        assert!(
            last_of_key.insert(number % KEYS, number) <= Some(number),
            "{text}"
        );
    }

    workers[1].signal(SIGCONT);
    wait_until("the frozen worker is back", || {
        log.group("g").unwrap().workers == 2
    });
}
