//! How long a publisher pauses while a committee of three real processes replaces its active
//! member.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use embarcadero::{Ack, Log};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tempfile::TempDir;

use crate::ratio::summarize;

const NAMES: [&str; 3] = ["a", "b", "c"];
/// The time that a takeover may take, beyond the time to notice a death.
const ALLOWANCE: Duration = Duration::from_millis(10);
/// The time in which a deposed member replays its journal, on the same cores.
const AFTERMATH: Duration = Duration::from_millis(200);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct FailoverBench {
    /// Takeovers of each kind
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// committee.dead_after
    #[arg(long, default_value = "100ms", value_parser = humantime::parse_duration)]
    dead_after: Duration,
    /// Wait only until each record is ordered
    #[arg(long)]
    ordered: bool,
    /// Records that are published first, each in a batch of its own, so that the rings are full
    #[arg(long, default_value_t = 200_000)]
    history: u64,
    /// Change a setting of the members
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum FailoverTrigger {
    Kill,
    Freeze,
    Handover,
    /// Nothing is done, to show what the host adds by itself.
    Nothing,
}

const TRIGGERS: [(FailoverTrigger, &str); 4] = [
    (FailoverTrigger::Kill, "kill"),
    (FailoverTrigger::Freeze, "freeze"),
    (FailoverTrigger::Handover, "handover"),
    (FailoverTrigger::Nothing, "nothing"),
];

struct MemberProcess(Child);

impl MemberProcess {
    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.0.id() as i32), signal)?)
    }
}

impl Drop for MemberProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct BenchCommittee {
    members: Vec<MemberProcess>,
    addresses: Vec<String>,
    settings: Vec<String>,
    dirs: TempDir,
    _memory: TempDir,
}

impl BenchCommittee {
    fn start(options: &FailoverBench) -> Result<Self> {
        let dirs = tempfile::tempdir()?;
        let memory = tempfile::tempdir_in("/dev/shm")?;
        let free = NAMES
            .iter()
            .map(|_| TcpListener::bind("127.0.0.1:0"))
            .collect::<Result<Vec<_>, _>>()?;
        let addresses = free
            .into_iter()
            .map(|it| Ok(it.local_addr()?.to_string()))
            .collect::<Result<Vec<_>>>()?;
        let mut settings = vec![
            format!("region.path={}", memory.path().display()),
            format!(
                "committee.dead_after={}",
                humantime::format_duration(options.dead_after)
            ),
        ];
        settings.extend(
            NAMES
                .iter()
                .zip(&addresses)
                .map(|(name, address)| format!("committee.members.{name}={address}")),
        );
        settings.extend(options.set.iter().cloned());
        let mut committee = Self {
            members: Vec::new(),
            addresses,
            settings,
            dirs,
            _memory: memory,
        };
        committee.members = (0..NAMES.len())
            .map(|member| committee.spawn(member))
            .collect::<Result<_>>()?;
        Ok(committee)
    }

    fn dir(&self, member: usize) -> PathBuf {
        self.dirs.path().join(NAMES[member])
    }

    fn spawn(&self, member: usize) -> Result<MemberProcess> {
        let mut command = crate::embarcadero("serve", &self.dir(member));
        command.args([
            "--member",
            NAMES[member],
            "--listen",
            &self.addresses[member],
            "--log-level=error",
        ]);
        command.args(self.settings.iter().map(|it| format!("--set={it}")));
        Ok(MemberProcess(command.stdin(Stdio::null()).spawn()?))
    }

    /// Waits for a term later than `after`, and with `all` for every member to be ready. Returns
    /// the term and its member.
    fn await_term(&mut self, after: u64, all: bool) -> Result<(u64, usize)> {
        let since = Instant::now();
        loop {
            let look = |member| Some(json!(Log::attach(self.dir(member)).ok()?.status().ok()?));
            let status = (0..NAMES.len()).find_map(look).unwrap_or_default();
            let is_in = |it: usize| {
                ["active", "standby"]
                    .iter()
                    .any(|&state| status["members"][it]["state"] == state)
            };
            if let Some(term) = status["term"]
                .as_u64()
                .filter(|&term| term > after && (!all || (0..NAMES.len()).all(is_in)))
            {
                return Ok((
                    term,
                    NAMES
                        .iter()
                        .position(|&name| status["active"] == name)
                        .context("no member is active")?,
                ));
            }
            let has_failed = all
                && self
                    .members
                    .iter_mut()
                    .any(|it| !matches!(it.0.try_wait(), Ok(None)));
            ensure!(
                !has_failed && since.elapsed() < SETTLE_TIMEOUT,
                "the committee has not settled"
            );
            sleep(Duration::from_millis(5));
        }
    }
}

/// Tracks the times between a publisher's acknowledgements: their number, and the longest.
#[derive(Default)]
struct AckGapTracker(Mutex<(u64, Duration)>);

impl AckGapTracker {
    fn lock(&self) -> MutexGuard<'_, (u64, Duration)> {
        self.0.lock().expect("nothing panics with it")
    }

    fn note(&self, gap: Duration) {
        let (count, longest) = &mut *self.lock();
        *count += 1;
        *longest = gap.max(*longest);
    }

    /// The longest gap since the last call, including the gap that is under way.
    fn take(&self) -> Result<Duration> {
        let before = self.lock().0;
        let since = Instant::now();
        while self.lock().0 == before {
            ensure!(since.elapsed() < SETTLE_TIMEOUT, "the publisher is stuck");
            sleep(Duration::from_micros(200));
        }
        Ok(std::mem::take(&mut self.lock().1))
    }
}

impl FailoverBench {
    pub fn measure(&self, json: bool) -> Result<()> {
        let mut committee = BenchCommittee::start(self)?;
        committee.await_term(0, true)?;
        let log = Log::attach(committee.dir(0))?;
        let ack = if self.ordered {
            Ack::Ordered
        } else {
            Ack::Durable
        };
        let mut publisher = log.publisher().ack(ack).open()?;
        let mut batch = embarcadero::Batch::new();
        for number in 0..self.history {
            batch.clear();
            batch.push(&number.to_le_bytes());
            publisher.send_batch(&batch)?;
        }
        publisher.flush()?;

        let watch = AckGapTracker::default();
        let is_done = AtomicBool::new(false);
        let (sent, pauses) = std::thread::scope(|scope| {
            let publishing = scope.spawn(|| {
                let mut sent = self.history;
                let mut last = Instant::now();
                while !is_done.load(Relaxed) {
                    publisher.send(&sent.to_le_bytes())?;
                    publisher.flush()?;
                    let now = Instant::now();
                    watch.note(now - std::mem::replace(&mut last, now));
                    sent += 1;
                }
                anyhow::Ok(sent)
            });
            let triggers = (0..self.rounds).flat_map(|_| TRIGGERS.map(|(trigger, _)| trigger));
            let pauses = triggers.map(|trigger| {
                Ok((
                    trigger,
                    self.measure_one(&mut committee, &log, trigger, &watch)?,
                ))
            });
            let pauses = pauses.collect::<Result<Vec<_>>>();
            is_done.store(true, Relaxed);
            anyhow::Ok((publishing.join().expect("it does not panic")?, pauses?))
        })?;
        publisher.close()?;
        let mut read = 0;
        for record in log.reader().level(embarcadero::Level::Ordered).open()? {
            ensure!(
                record?.data == u64::to_le_bytes(read),
                "record {read} is not what was sent"
            );
            read += 1;
        }
        ensure!(
            read == sent,
            "{sent} records were sent, and {read} came back"
        );

        for (trigger, name) in TRIGGERS {
            let of_it = || pauses.iter().filter(|it| it.0 == trigger);
            let [pause, aftermath] = [0, 1].map(|part| {
                summarize(of_it().map(|it| it.1[part].as_secs_f64() * 1e3).collect())
                    .expect("there was a round")
                    .0
            });
            let is_a_death = matches!(trigger, FailoverTrigger::Kill | FailoverTrigger::Freeze);
            let target = (ALLOWANCE + self.dead_after * is_a_death.into()).as_secs_f64() * 1e3;
            let [least, median, most] = pause;
            let after = aftermath[1];
            let met = median <= target;
            if json {
                println!(
                    "{}",
                    json!({"name": name, "median_ms": median, "spread_ms": [least, most], "target_ms": target, "met": met, "aftermath_ms": after})
                )
            } else {
                println!(
                    "{name:<9} {median:.1} ms ({least:.1} to {most:.1}), {} {target:.0} ms; the longest in the next {AFTERMATH:?} is {after:.1} ms",
                    if met { "within" } else { "OVER" }
                )
            }
        }
        Ok(())
    }

    /// Returns the longest time between two acknowledgements, from before the trigger until the
    /// next member has been acknowledging for a while, and then the longest in the aftermath.
    fn measure_one(
        &self,
        committee: &mut BenchCommittee,
        log: &Log,
        trigger: FailoverTrigger,
        watch: &AckGapTracker,
    ) -> Result<[Duration; 2]> {
        committee.await_term(0, true)?;
        // The member that has just come back has yet to replay the log.
        sleep(Duration::from_millis(400));
        let (term, active) = committee.await_term(0, true)?;
        watch.take()?;
        match trigger {
            FailoverTrigger::Kill => committee.members[active].signal(Signal::SIGKILL)?,
            FailoverTrigger::Freeze => committee.members[active].signal(Signal::SIGSTOP)?,
            FailoverTrigger::Handover => log.hand_over(NAMES[(active + 1) % NAMES.len()])?,
            FailoverTrigger::Nothing => {}
        }
        committee.await_term(term - u64::from(trigger == FailoverTrigger::Nothing), false)?;
        sleep(ALLOWANCE);
        let pause = watch.take()?;
        sleep(AFTERMATH);
        let aftermath = watch.take()?;
        match trigger {
            FailoverTrigger::Kill => committee.members[active] = committee.spawn(active)?,
            FailoverTrigger::Freeze => committee.members[active].signal(Signal::SIGCONT)?,
            FailoverTrigger::Handover | FailoverTrigger::Nothing => {}
        }
        Ok([pause, aftermath])
    }
}
