//! The rows in which a tenant publishes as in `tcp-durable`, beside another that floods the log.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embarcadero::{
    Broker, Brokers, Log, Publisher, Sequencer, Stream, TokenKind, TokenLimits, Visibility,
};

use super::TargetsBench;
use super::compare::Measurement;
use super::remote::RECORD_SIZE;
use crate::numbered::NumberedRecords;

/// What the other tenant does.
#[derive(Clone, Copy, PartialEq)]
pub enum Neighbour {
    Idle,
    /// Sends as fast as it can, with a token whose rate is [`LIMITED_RATE`].
    FloodsWithLimit,
    FloodsWithoutLimit,
}

/// In bytes a second.
const LIMITED_RATE: u64 = 10_000_000;

/// Creates a token and a stream, and opens a publisher of that stream.
fn open_tenant(
    log: &Log,
    broker: &Broker,
    name: &str,
    limits: TokenLimits,
) -> Result<(Stream, Publisher)> {
    let secret = log.create_token_with(name, TokenKind::default(), limits.prefix(name))?;
    let tenant = Log::connect(Brokers::new(broker.address().to_string()).token(&secret))?;
    let stream = tenant.create_stream(name, Visibility::Private)?;
    let publisher = tenant.publisher().stream(&stream).open()?;
    Ok((stream, publisher))
}

pub fn stream(options: &TargetsBench, neighbour: Neighbour) -> Result<Measurement> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let log = sequencer.log();
    let broker = Broker::start(&log, "127.0.0.1:0", &settings)?;
    let mut limits = TokenLimits::default();
    if neighbour == Neighbour::FloodsWithLimit {
        limits = limits.rate(LIMITED_RATE);
    }
    let (_, mut flooder) = open_tenant(&log, &broker, "neighbour/", limits)?;
    let (stream, mut publisher) = open_tenant(&log, &broker, "measured/", TokenLimits::default())?;

    let is_over = AtomicBool::new(neighbour == Neighbour::Idle);
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let rate = std::thread::scope(|scope| -> Result<f64> {
        let flood = scope.spawn(|| -> Result<()> {
            let mut records = NumberedRecords::new(RECORD_SIZE);
            while !is_over.load(Relaxed) {
                records.send_for(&mut flooder, Duration::from_millis(10))?;
            }
            Ok(())
        });
        let since = Instant::now();
        let sent = records.send_for(&mut publisher, options.duration);
        let flushed = publisher.flush();
        let elapsed = since.elapsed();
        is_over.store(true, Relaxed);
        flood.join().expect("the flood does not panic")?;
        sent?;
        flushed?;
        Ok(records.count as f64 / elapsed.as_secs_f64())
    })?;
    flooder.close()?;
    publisher.close()?;
    let stored = log.streams()?.into_iter().find(|it| it.name == stream.name);
    ensure!(
        stored.is_some_and(|it| it.last_seq.0 == records.count),
        "the stream lacks records"
    );
    drop(broker);
    sequencer.stop()?;
    Ok(Measurement::Rate(rate))
}
