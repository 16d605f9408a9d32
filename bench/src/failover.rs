//! How long a publisher pauses while three real processes replace their active member.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use embarcadero::{Ack, Brokers, Log};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::members::{MemberProcesses, NAMES, SETTLE_TIMEOUT};
use crate::namespaces::{MemberNamespaces, ip_of};
use crate::ratio::summarize;

/// The time that a takeover may take, beyond the time to notice a death.
const ALLOWANCE: Duration = Duration::from_millis(10);
/// The time in which a deposed member replays its journal, on the same cores.
const AFTERMATH: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct FailoverBench {
    /// Takeovers of each kind
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run a cluster in network namespaces, with a publisher over TCP, in place of a committee
    #[arg(long)]
    cluster: bool,
    /// First keep every core busy for this long, and count the elections
    #[arg(long, value_name = "T", value_parser = humantime::parse_duration)]
    busy: Option<Duration>,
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
    /// The member reaches nobody.
    CutOff,
    /// The member reaches its clients, but no other member.
    CutFromMembers,
    Handover,
    /// Nothing is done, to show what the host adds by itself.
    Nothing,
}

/// The members, and their namespaces if they are a cluster.
struct FailoverSetup {
    group: MemberProcesses,
    namespaces: Option<MemberNamespaces>,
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
    /// Each trigger, with its name and the target for its pause.
    fn triggers(&self) -> Vec<(FailoverTrigger, &'static str, Duration)> {
        let millis = Duration::from_millis;
        if self.cluster {
            return vec![
                (FailoverTrigger::Kill, "kill", millis(500)),
                (FailoverTrigger::Freeze, "freeze", millis(2000)),
                (FailoverTrigger::CutOff, "cut-off", millis(2000)),
                (FailoverTrigger::CutFromMembers, "partition", millis(2000)),
                (FailoverTrigger::Handover, "handover", millis(50)),
                (FailoverTrigger::Nothing, "nothing", millis(50)),
            ];
        }
        vec![
            (FailoverTrigger::Kill, "kill", self.dead_after + ALLOWANCE),
            (
                FailoverTrigger::Freeze,
                "freeze",
                self.dead_after + ALLOWANCE,
            ),
            (FailoverTrigger::Handover, "handover", ALLOWANCE),
            (FailoverTrigger::Nothing, "nothing", ALLOWANCE),
        ]
    }

    fn start(&self) -> Result<(FailoverSetup, Log)> {
        if !self.cluster {
            let dead_after = humantime::format_duration(self.dead_after);
            let settings = [
                &[format!("committee.dead_after={dead_after}")],
                &self.set[..],
            ]
            .concat();
            let group = MemberProcesses::on_loopback("committee", tempfile::tempdir()?, &settings)?;
            let log = Log::attach(group.dir(0))?;
            return Ok((
                FailoverSetup {
                    group,
                    namespaces: None,
                },
                log,
            ));
        }
        let namespaces = MemberNamespaces::create()?;
        let addresses: Vec<_> = (0..NAMES.len())
            .map(|it| format!("{}:7400", ip_of(it)))
            .collect();
        let brokers = Brokers::new(addresses.join(",")).insecure();
        let group = MemberProcesses::start(
            "cluster",
            addresses,
            namespaces.processes(),
            tempfile::tempdir()?,
            &self.set,
        )?;
        Ok((
            FailoverSetup {
                group,
                namespaces: Some(namespaces),
            },
            Log::connect(brokers)?,
        ))
    }

    /// Spins two threads for each core, and returns how many terms have begun meanwhile.
    fn count_elections(group: &mut MemberProcesses, duration: Duration) -> Result<u64> {
        let before = group.await_term(0, true)?.0;
        let threads = 2 * std::thread::available_parallelism()?.get();
        let started = Instant::now();
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| while started.elapsed() < duration {});
            }
        });
        Ok(group.await_term(0, true)?.0 - before)
    }

    pub fn measure(&self, json: bool) -> Result<()> {
        let (mut setup, log) = self.start()?;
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
            let mut inject_faults = || {
                if let Some(busy) = self.busy {
                    let elections = Self::count_elections(&mut setup.group, busy)?;
                    let longest = watch.take()?;
                    eprintln!(
                        "{elections} elections in {busy:?} on busy cores; the longest pause is {longest:.0?}"
                    );
                }
                let mut pauses = Vec::new();
                for _ in 0..self.rounds {
                    for (trigger, ..) in self.triggers() {
                        pauses.push((
                            trigger,
                            Self::measure_one(&mut setup, &log, trigger, &watch)?,
                        ));
                    }
                }
                anyhow::Ok(pauses)
            };
            let pauses = inject_faults();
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

        for (trigger, name, target) in self.triggers() {
            let of_it = || pauses.iter().filter(|it| it.0 == trigger);
            let [pause, aftermath] = [0, 1].map(|part| {
                summarize(of_it().map(|it| it.1[part].as_secs_f64() * 1e3).collect())
                    .expect("there was a round")
                    .0
            });
            let target = target.as_secs_f64() * 1e3;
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
        setup: &mut FailoverSetup,
        log: &Log,
        trigger: FailoverTrigger,
        watch: &AckGapTracker,
    ) -> Result<[Duration; 2]> {
        let group = &mut setup.group;
        let namespaces = || setup.namespaces.as_ref().expect("only a cluster is cut");
        group.await_term(0, true)?;
        // The member that has just come back has yet to replay the log.
        sleep(Duration::from_millis(400));
        let (term, active) = group.await_term(0, true)?;
        let next = NAMES[(active + 1) % NAMES.len()];
        watch.take()?;
        match trigger {
            FailoverTrigger::Kill => group.members[active].signal(Signal::SIGKILL)?,
            FailoverTrigger::Freeze => group.members[active].signal(Signal::SIGSTOP)?,
            FailoverTrigger::CutOff => namespaces().cut_off(active, true)?,
            FailoverTrigger::CutFromMembers => namespaces().cut_off(active, false)?,
            FailoverTrigger::Handover => log.hand_over(next)?,
            FailoverTrigger::Nothing => {}
        }
        let after = term - u64::from(trigger == FailoverTrigger::Nothing);
        group.await_term_without(Some(active), after, false)?;
        sleep(ALLOWANCE);
        let pause = watch.take()?;
        sleep(AFTERMATH);
        let aftermath = watch.take()?;
        match trigger {
            FailoverTrigger::Kill => group.members[active] = group.spawn(active)?,
            FailoverTrigger::Freeze => group.members[active].signal(Signal::SIGCONT)?,
            FailoverTrigger::CutOff | FailoverTrigger::CutFromMembers => {
                namespaces().reconnect(active)?
            }
            FailoverTrigger::Handover | FailoverTrigger::Nothing => {}
        }
        Ok([pause, aftermath])
    }
}
