//! Measures senders that all spend from one account with durable appends, through delegation or
//! each on its own.

use std::net::TcpListener;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use embarcadero::delegation::{Member, Outcome, State};
use embarcadero::{Batch, ErrorCode, Item, Level, Log, Reader, Sequencer, Settings};
use embarcadero::{Stream, Visibility};
use serde_json::json;
use tempfile::TempDir;

use crate::workload;

const INTENT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct ContentionBench {
    /// How the senders get their records in
    #[arg(long, default_value = "delegating")]
    way: ContentionStrategy,
    /// The senders, each of which is a member of the group
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u8).range(1..=16))]
    senders: u8,
    /// The intents that each has under way, when it delegates or chains
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u16).range(1..=4096))]
    pending: u16,
    /// How long they submit
    #[arg(long, value_name = "T", default_value = "3s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// A setting for the sequencer
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ContentionStrategy {
    /// Each submits intents to its member, and all endorse each record
    Delegating,
    /// Each reads what is ordered, appends one record with `expect`, and tries again if that is
    /// refused
    Retrying,
    /// The same, but it appends all its pending records in a row, in a session that stops on a
    /// refusal
    Chaining,
}

#[derive(Clone, Copy, Default)]
pub struct AppendCounts {
    pub confirmed: u64,
    pub appends: u64,
    pub refused: u64,
    /// Only in a total: the fewest intents that any sender had confirmed.
    pub fewest: u64,
}

/// An account's balance. An intent holds its sender and a number, and spends that number. A record
/// also holds the balance that remains.
#[derive(Clone)]
struct BenchAccount(u64);

impl BenchAccount {
    const OPENING: Self = Self(u64::MAX);
}

fn intent(sender: usize, number: u64) -> [u8; 16] {
    ((sender as u128) << 64 | u128::from(number)).to_le_bytes()
}

impl State for BenchAccount {
    fn assemble(&self, intent: &[u8]) -> Result<Vec<u8>, String> {
        let amount = u64::from_le_bytes(*intent.first_chunk().ok_or("it has no amount")?);
        let left = self.0.checked_sub(amount).ok_or("it would overdraw")?;
        Ok([intent, &left.to_le_bytes()].concat())
    }

    fn endorse(&self, record: &[u8]) -> Result<(), String> {
        let [amount, left] = [record.first_chunk(), record.last_chunk()]
            .map(|it| it.copied().map(u64::from_le_bytes));
        let follows = amount
            .zip(left)
            .and_then(|(amount, left)| left.checked_add(amount))
            == Some(self.0);
        follows
            .then_some(())
            .ok_or_else(|| "it was assembled on another balance".into())
    }

    fn apply(&mut self, record: &[u8]) {
        self.0 = record
            .last_chunk()
            .copied()
            .map_or(self.0, u64::from_le_bytes);
    }
}

/// A sender's own view of the account.
struct AccountReplica {
    reader: Reader,
    account: BenchAccount,
    height: u64,
}

impl AccountReplica {
    fn catch_up(&mut self) -> Result<()> {
        while let Some(Item::Batch(batch)) = self.reader.next_item_within(Duration::ZERO)? {
            for record in batch.records() {
                self.account.apply(record);
                self.height += 1;
            }
        }
        Ok(())
    }
}

impl ContentionBench {
    pub fn report(&self, as_json: bool) -> Result<()> {
        let (
            rate,
            AppendCounts {
                confirmed,
                appends,
                refused,
                fewest,
            },
        ) = self.run(&tempfile::tempdir()?)?;
        let least_share = fewest as f64 / confirmed as f64;
        if as_json {
            println!(
                "{}",
                json!({"rate": rate, "appends": appends, "refused": refused, "least_share": least_share})
            )
        } else {
            println!(
                "{rate:.0} confirmed a second; {refused} of {appends} appends were refused; the unluckiest sender had {:.1}%",
                100.0 * least_share
            )
        }
        Ok(())
    }

    /// Returns the intents confirmed per second, and the counts. The time includes the wait for the
    /// intents that are pending at the end.
    pub fn run(&self, dir: &TempDir) -> Result<(f64, AppendCounts)> {
        let settings = workload::change(Settings::default(), &self.set)?;
        let server = Sequencer::start(dir.path().join("log"), &settings)?;
        let log = &server.log();
        let stream = &log.create_stream("account", Visibility::Public)?;
        let members = &self.members(log, dir.path())?;
        let since = Instant::now();
        let send = |sender: usize| match members.get(sender) {
            Some(member) => self.delegate(sender, member, since),
            None => self.race(sender, log, stream, since),
        };
        let sender_counts = thread::scope(|scope| {
            let senders: Vec<_> = (0..self.senders.into())
                .map(|it| scope.spawn(move || send(it)))
                .collect();
            senders
                .into_iter()
                .map(|it| it.join().expect("it does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        let elapsed = since.elapsed();
        let mut total = AppendCounts {
            fewest: sender_counts
                .iter()
                .map(|it| it.confirmed)
                .min()
                .unwrap_or(0),
            ..AppendCounts::default()
        };
        for counts in &sender_counts {
            total.confirmed += counts.confirmed;
            total.appends += counts.appends;
            total.refused += counts.refused;
        }
        for member in members {
            let counts = member.counts()?;
            total.appends += counts.dispatched;
            total.refused += counts.refused;
        }
        audit(log, stream, &sender_counts)
            .map(|()| (total.confirmed as f64 / elapsed.as_secs_f64(), total))
    }

    /// The group's members, or none unless the senders delegate.
    fn members(&self, log: &Log, dir: &Path) -> Result<Vec<Member<BenchAccount>>> {
        let count = if self.way == ContentionStrategy::Delegating {
            self.senders
        } else {
            0
        };
        let free: Vec<_> = (0..count)
            .map(|_| TcpListener::bind("127.0.0.1:0"))
            .collect::<Result<_, _>>()?;
        let named = |(index, it): (usize, TcpListener)| {
            Ok((index.to_string(), it.local_addr()?.to_string()))
        };
        let group: Vec<_> = free
            .into_iter()
            .enumerate()
            .map(named)
            .collect::<Result<_>>()?;
        let open = |(name, _): &(String, _)| {
            Ok(Member::builder(log, "account", name, group.clone())
                .open(dir.join(name), BenchAccount::OPENING)?)
        };
        group.iter().map(open).collect()
    }

    fn delegate(
        &self,
        sender: usize,
        member: &Member<BenchAccount>,
        since: Instant,
    ) -> Result<AppendCounts> {
        let mut submitted = 0;
        let mut confirmed = 0;
        let pending = u64::from(self.pending);
        loop {
            // Submit half of the pending intents at a time, so that they share a sync.
            if submitted - confirmed <= pending / 2 && since.elapsed() < self.duration {
                member.submit_all((submitted..confirmed + pending).map(|it| intent(sender, it)))?;
                submitted = confirmed + pending;
            } else if submitted == confirmed {
                return Ok(AppendCounts {
                    confirmed,
                    ..AppendCounts::default()
                });
            }
            let end = member
                .next_end(INTENT_TIMEOUT)?
                .context("an intent has not ended")?;
            ensure!(
                matches!(end.outcome, Outcome::Confirmed(_)),
                "{:?}",
                end.outcome
            );
            member.forget(&end);
            confirmed += 1;
        }
    }

    fn race(
        &self,
        sender: usize,
        log: &Log,
        stream: &Stream,
        since: Instant,
    ) -> Result<AppendCounts> {
        let reader = log
            .reader()
            .stream(stream)
            .level(Level::Ordered)
            .follow()
            .open()?;
        let mut follower = AccountReplica {
            reader,
            account: BenchAccount::OPENING,
            height: 0,
        };
        let row = if self.way == ContentionStrategy::Chaining {
            self.pending
        } else {
            1
        };
        let open = || {
            log.publisher()
                .stream(stream)
                .stop_on_refusal(row > 1)
                .open()
        };
        let mut publisher = open()?;
        let mut counts = AppendCounts::default();
        let mut batch = Batch::new();
        while since.elapsed() < self.duration {
            follower.catch_up()?;
            let mut account = follower.account.clone();
            let before = publisher.totals().records;
            let mut append_row = || {
                for later in 0..u64::from(row) {
                    let intent = intent(sender, counts.confirmed + later);
                    let record = account.assemble(&intent).expect("the balance is vast");
                    account.apply(&record);
                    batch.clear();
                    batch.push(&record);
                    batch.set_key(intent);
                    batch.set_expect(follower.height + later);
                    publisher.send_batch(&batch)?;
                    counts.appends += 1;
                }
                publisher.flush()
            };
            let has_lost = match append_row() {
                Err(error) if error.code() != ErrorCode::SequenceMismatch => bail!(error),
                flushed => flushed.is_err(),
            };
            counts.confirmed += publisher.totals().records - before;
            if has_lost && row > 1 {
                drop(publisher);
                publisher = open()?;
            }
        }
        Ok(AppendCounts {
            refused: counts.appends - counts.confirmed,
            ..counts
        })
    }
}

/// Checks that the stream has each confirmed intent once, on the balance that precedes it, and
/// nothing else.
fn audit(log: &Log, stream: &Stream, sender_counts: &[AppendCounts]) -> Result<()> {
    let mut unseen: Vec<_> = sender_counts
        .iter()
        .map(|it| vec![true; it.confirmed as usize])
        .collect();
    let mut account = BenchAccount::OPENING;
    for record in log.reader().stream(stream).open()? {
        let record = record?.data;
        account.endorse(&record).map_err(anyhow::Error::msg)?;
        account.apply(&record);
        let intent = u128::from_le_bytes(*record.first_chunk().context("a record is short")?);
        let flag = unseen[(intent >> 64) as usize].get_mut(intent as u64 as usize);
        ensure!(
            flag.is_some_and(std::mem::take),
            "a record is there twice, or was never confirmed"
        );
    }
    ensure!(
        !unseen.concat().contains(&true),
        "a confirmed record is missing"
    );
    Ok(())
}
