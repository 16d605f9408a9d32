//! The options of a workload, and the sequencer settings that follow from them.

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, FromArgMatches, value_parser};
use embarcadero::{Order, Settings};

#[derive(Args, Clone)]
pub struct Workload {
    /// Lanes, each fed as a broker feeds its own
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    pub brokers: u16,
    /// Threads that share the brokers and the clients. Each checks its clients' entries
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub producers: u16,
    /// Sessions. Each batch is from one chosen at random, and goes to whichever lane is being
    /// filled
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
    pub clients: u32,
    /// Bytes in each batch's one record: 16 or more. With 0 there are only headers, as in the ideal
    /// loop
    #[arg(long, value_name = "SIZE", default_value = "0")]
    pub batch_size: bytesize::ByteSize,
    /// Spread the batches evenly over this many streams, and not into the default one
    #[arg(long, default_value_t = 0)]
    pub streams: u32,
    /// Give each batch an idempotency key of its own
    #[arg(long)]
    pub keys: bool,
    /// The clients' order levels, as LEVEL=WEIGHT, such as 0=1,2=1,4=1,5=7
    #[arg(long, default_value = "5=1", value_delimiter = ',', value_parser = share)]
    pub mix: Vec<(Order, u32)>,
    /// The share of batches that overtake their predecessor, up to 0.5
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = probability)]
    pub reorder: f64,
    /// The probability that a batch is dropped on its way
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = probability)]
    pub drop: f64,
    /// The probability that a dropped batch is sent again; otherwise its client says that it cannot
    #[arg(long, value_name = "P", default_value_t = 1.0, value_parser = probability)]
    pub retry_success: f64,
    /// From a retry request to the answer
    #[arg(long, value_name = "T", default_value = "0s", value_parser = humantime::parse_duration)]
    pub retry_delay: Duration,
    /// Batches offered each second, whether or not the sequencer keeps up [default: as many as it
    /// takes]
    #[arg(long, value_parser = value_parser!(u64).range(1..))]
    pub rate: Option<u64>,
    /// How long to send
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// Check the log in pauses, with the clock stopped, and not beside the load. Then nothing reads
    /// it while it is timed, as in the ideal loop. Only for one producer of headers
    #[arg(long)]
    pub check_in_pauses: bool,
    /// Seeds the choice of clients and faults
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// Serve the sequencer's metrics on this HOST:PORT. The load waits for a line on standard
    /// input, and so does the exit
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
    /// A setting for the sequencer
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

fn probability(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|p| (0.0..=1.0).contains(p))
        .ok_or("it must be from 0 to 1")
}

fn share(text: &str) -> anyhow::Result<(Order, u32)> {
    let (level, weight) = text.split_once('=').context("write it as LEVEL=WEIGHT")?;
    Ok((
        Order::try_from(level.parse::<u8>()?).map_err(anyhow::Error::msg)?,
        weight.parse()?,
    ))
}

/// A command's arguments, for a run that another command makes.
pub fn parse<T: Args + FromArgMatches>(
    arguments: impl IntoIterator<Item = String>,
) -> anyhow::Result<T> {
    let command = T::augment_args(clap::Command::new("run").no_binary_name(true));
    Ok(T::from_arg_matches(
        &command.try_get_matches_from(arguments)?,
    )?)
}

pub fn change(settings: Settings, changes: &[String]) -> anyhow::Result<Settings> {
    changes.iter().try_fold(settings, |settings, change| {
        let (key, value) = change
            .split_once('=')
            .context("write a setting as KEY=VALUE")?;
        Ok(settings.with(key, value)?)
    })
}

impl Workload {
    pub fn create_streams(&self, log: &embarcadero::Log) -> anyhow::Result<()> {
        let names = (1..=self.streams).map(|number| format!("stream-{number}"));
        Ok(log
            .create_streams(names, embarcadero::Visibility::Public)
            .map(drop)?)
    }

    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            self.producers <= self.brokers,
            "each producer needs a broker of its own"
        );
        ensure!(
            u32::from(self.producers) <= self.clients,
            "each producer needs a client"
        );
        ensure!(
            self.reorder <= 0.5,
            "at most half of the batches can overtake their predecessor"
        );
        ensure!(
            !(1..16).contains(&self.batch_size.0),
            "a record needs 16 bytes for its stamp"
        );
        ensure!(
            self.batch_size.0 > 0 || self.is_plain(),
            "--streams and --keys need a --batch-size"
        );
        ensure!(
            self.mix.iter().any(|share| share.1 > 0),
            "the mix has no weight"
        );
        ensure!(!self.duration.is_zero(), "the duration is zero");
        let is_bare = self.producers == 1
            && self.batch_size.0 == 0
            && self.retry_success == 1.0
            && self.rate.is_none();
        ensure!(
            is_bare || !self.check_in_pauses,
            "--check-in-pauses rules out --producers, --batch-size, --retry-success and --rate"
        );
        Ok(())
    }

    /// True if the batches have neither streams nor keys.
    pub fn is_plain(&self) -> bool {
        self.streams == 0 && !self.keys
    }

    pub fn settings(&self) -> anyhow::Result<Settings> {
        // No key expires within a run.
        let settings = Settings::default()
            .with("journal.enabled", "false")?
            .with("keys.max", "268435456")?;
        let settings = change(settings, &self.set)?;
        ensure!(
            settings.to_string().contains("journal.enabled = false"),
            "the journal is measured by `durable`"
        );
        Ok(settings)
    }

    /// A client's order level. Levels are assigned in proportion to their weights.
    pub fn order_of(&self, client: u32) -> Order {
        let total: u64 = self.mix.iter().map(|share| u64::from(share.1)).sum();
        let place = u64::from(client) * total / u64::from(self.clients);
        let mut below = 0;
        let share = self.mix.iter().find(|share| {
            below += u64::from(share.1);
            place < below
        });
        share.expect("the place is below the total").0
    }
}
