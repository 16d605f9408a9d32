//! Publishing through brokers: as a share of a bare TCP stream, and beside clients that misbehave.

use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::{Args, value_parser};
use embarcadero::{Broker, Item, Log, Publisher, Sequencer, Settings};
use embarcadero_io::cores;

use crate::misbehaving::MisbehavingClient;
use crate::ratio::summarize;
use crate::workload;

#[derive(Args)]
pub struct TcpBench {
    /// Bytes in each batch, which is one record: 8 or more
    #[arg(long, value_name = "SIZE", default_value = "64KiB")]
    batch_size: ByteSize,
    /// Publish with `send`, which copies each record, and not with `claim`
    #[arg(long)]
    copy: bool,
    /// Brokers to stripe over
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..))]
    brokers: u8,
    /// The length of one run
    #[arg(long, value_name = "T", default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs of each
    #[arg(long, default_value_t = 9, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Compare runs beside such a client with runs alone, and not with a bare stream
    #[arg(long, value_name = "CLIENT")]
    beside: Option<MisbehavingClient>,
    /// A setting for the sequencer and the brokers
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl TcpBench {
    pub fn compare(&self, as_json: bool) -> Result<()> {
        ensure!(
            self.batch_size.0 >= 8,
            "a record needs 8 bytes for its number"
        );
        let name = if self.beside.is_some() {
            "alone"
        } else {
            "the fastest bare stream"
        };
        let mut series = Vec::<Vec<f64>>::new();
        for _ in 0..self.rounds {
            let mut round = vec![self.publish(self.beside)?];
            match self.beside {
                Some(_) => round.push(self.publish(None)?),
                None => placements()
                    .into_iter()
                    .try_for_each(|cores| self.stream(cores).map(|rate| round.push(rate)))?,
            }
            eprintln!(
                "MB/s, ours first: {:5.0?}",
                round.iter().map(|rate| rate / 1e6).collect::<Vec<_>>()
            );
            series.resize(round.len(), Vec::new());
            for (rates, rate) in series.iter_mut().zip(round) {
                rates.push(rate);
            }
        }
        let mut summaries = series
            .into_iter()
            .filter_map(summarize)
            .map(|(summary, _)| summary);
        let ours = summaries.next().expect("there was a round");
        let baseline = summaries
            .max_by(|a, b| a[1].total_cmp(&b[1]))
            .expect("it had a baseline");
        crate::report::print_ratio(ours, name, baseline, as_json);
        Ok(())
    }

    fn record(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.batch_size.0 as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    /// Publishes through the brokers, and returns bytes per second. The clock stops when the last
    /// batch is known to be ordered.
    pub fn publish(&self, misbehaving: Option<MisbehavingClient>) -> Result<f64> {
        // A client that is stuck stays so for the whole run.
        let settings = Settings::default()
            .with("journal.enabled", "false")?
            .with("order5.deadline", "1h")?;
        let dir = tempfile::tempdir()?;
        let settings = workload::change(settings, &self.set)?;
        let sequencer = Sequencer::start(&dir, &settings)?;
        let brokers =
            (0..self.brokers).map(|_| Broker::start(&sequencer.log(), "127.0.0.1:0", &settings));
        let brokers = brokers.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = brokers
            .iter()
            .map(|broker| broker.address().to_string())
            .collect();
        let mut publisher = Log::connect(addresses.join(","))?
            .publisher()
            .client("measured")
            .batch_size(0)
            .open()?;
        let misbehaving = misbehaving
            .map(|kind| kind.start(brokers[0].address()))
            .transpose()?;

        let mut record = self.record();
        let mut count = 0u64;
        let since = Instant::now();
        while since.elapsed() < self.duration {
            if self.copy {
                record[..8].copy_from_slice(&count.to_le_bytes());
                publisher.send(&record)?;
            } else {
                send_in_place(&mut publisher, &record, count)?;
            }
            count += 1;
        }
        let totals = publisher.flush()?;
        let time = since.elapsed();
        ensure!(
            totals.records == count,
            "{} of {count} records were committed",
            totals.records
        );
        // A stuck client's resends may have pushed the last records out of the lane already.
        let last =
            check_tail(&sequencer.log(), &record)?.or(misbehaving.as_ref().map(|_| count - 1));
        ensure!(
            last == Some(count - 1),
            "the log ends with record {last:?} of {count}"
        );
        Ok((count * self.batch_size.0) as f64 / time.as_secs_f64())
    }

    /// One thread writes batch-sized blocks to a blocking socket, and another reads them.
    pub fn stream(&self, pinning: Option<[usize; 2]>) -> Result<f64> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut socket = TcpStream::connect(listener.local_addr()?)?;
        let (mut peer, _) = listener.accept()?;
        socket.set_nodelay(true)?;
        let block = self.record();
        let duration = self.duration;
        let since = Instant::now();
        let writer = thread::spawn(move || {
            pinning.map(|[core, _]| cores::pin(core));
            while since.elapsed() < duration {
                socket.write_all(&block)?;
            }
            io::Result::Ok(0)
        });
        let reader = thread::spawn(move || {
            pinning.map(|[_, core]| cores::pin(core));
            io::copy(
                &mut BufReader::with_capacity(1 << 20, &mut peer),
                &mut io::sink(),
            )
        });
        let [Ok(written), Ok(total)] = [writer.join(), reader.join()] else {
            bail!("a thread has panicked")
        };
        Ok(written.and(total)? as f64 / since.elapsed().as_secs_f64())
    }
}

/// Sends `record` with this number, from a claimed buffer. The bare stream sends one block again
/// and again, so a buffer that still holds an earlier record likewise gets only its new number.
fn send_in_place(publisher: &mut Publisher, record: &[u8], number: u64) -> Result<()> {
    let mut claim = publisher.claim(record.len())?;
    let bytes = claim.bytes();
    let sample = 8..record.len().min(40);
    if bytes[sample.clone()] != record[sample] {
        bytes.copy_from_slice(record);
    }
    bytes[..8].copy_from_slice(&number.to_le_bytes());
    claim.commit();
    Ok(())
}

/// The ways to place a bare stream's two threads: by the scheduler, on two cores, and on one core.
/// Any may be the fastest.
pub fn placements() -> [Option<[usize; 2]>; 3] {
    let allowed = cores::allowed();
    let ends = allowed.first().zip(allowed.last());
    [
        None,
        ends.map(|(&low, &high)| [low, high]),
        ends.map(|(&low, _)| [low, low]),
    ]
}

/// Checks the records that the region still has, and returns the number of the last. The broker has
/// checked every batch's checksum.
fn check_tail(log: &Log, record: &[u8]) -> Result<Option<u64>> {
    let mut reader = log.reader().reliable().open()?;
    let mut last = None;
    while let Some(Item::Batch(batch)) = reader.next_item()? {
        if batch.client == Some("measured") {
            let number = batch.client_seq.0 - 1;
            let is_sent =
                |found: &[u8]| found[..8] == number.to_le_bytes() && found[8..] == record[8..];
            ensure!(
                batch.records().all(is_sent),
                "record {number} differs from what was sent"
            );
            ensure!(
                last.replace(number).is_none_or(|last| last + 1 == number),
                "record {number} is out of order"
            );
        }
    }
    Ok(last)
}
