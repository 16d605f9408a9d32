//! Publishing through brokers: as a share of a bare TCP stream, and beside clients that misbehave.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::{Args, value_parser};
use embarcadero::{Broker, Item, Log, Sequencer, Settings};

use crate::nuisance::Nuisance;
use crate::ratio::summarize;
use crate::workload;

#[derive(Args)]
pub struct Tcp {
    /// Bytes in each batch, which is one record: 8 or more
    #[arg(long, value_name = "SIZE", default_value = "64KiB")]
    batch_size: ByteSize,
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
    beside: Option<Nuisance>,
    /// A setting for the sequencer and the brokers
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Tcp {
    pub fn compare(&self, as_json: bool) -> Result<()> {
        ensure!(self.batch_size.0 >= 8, "a record needs 8 bytes for its number");
        let (mut ours, mut baselines) = (Vec::new(), Vec::new());
        let name = if self.beside.is_some() { "alone" } else { "a bare stream" };
        for _ in 0..self.rounds {
            let rate = self.publish(self.beside)?;
            let baseline = if self.beside.is_some() { self.publish(None)? } else { self.stream()? };
            eprintln!("ours {:4.0} MB/s   {name} {:4.0} MB/s", rate / 1e6, baseline / 1e6);
            ours.push(rate);
            baselines.push(baseline);
        }
        let [ours, baseline] =
            [ours, baselines].map(|rates| summarize(rates).expect("there was a round").0);
        crate::report::print_ratio(ours, name, baseline, as_json);
        Ok(())
    }

    fn record(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.batch_size.0 as usize];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    /// The clock stops when the last batch is known to be ordered.
    fn publish(&self, nuisance: Option<Nuisance>) -> Result<f64> {
        // A client that is stuck stays so for the whole run.
        let settings =
            Settings::default().with("journal.enabled", "false")?.with("order5.deadline", "1h")?;
        let (dir, settings) = (tempfile::tempdir()?, workload::change(settings, &self.set)?);
        let sequencer = Sequencer::start(&dir, &settings)?;
        let brokers =
            (0..self.brokers).map(|_| Broker::start(&sequencer.log(), "127.0.0.1:0", &settings));
        let brokers = brokers.collect::<Result<Vec<_>, _>>()?;
        let addresses: Vec<_> = brokers.iter().map(|broker| broker.address().to_string()).collect();
        let mut publisher = Log::connect(addresses.join(","))?
            .publisher()
            .client("measured")
            .batch_size(0)
            .open()?;
        let nuisance = nuisance.map(|kind| kind.start(brokers[0].address())).transpose()?;

        let (mut record, mut count, since) = (self.record(), 0u64, Instant::now());
        while since.elapsed() < self.duration {
            record[..8].copy_from_slice(&count.to_le_bytes());
            publisher.send(&record)?;
            count += 1;
        }
        let (totals, time) = (publisher.flush()?, since.elapsed());
        drop(nuisance);
        ensure!(totals.records == count, "{} of {count} records were committed", totals.records);
        check_tail(&sequencer.log(), &record, count)?;
        Ok((count * self.batch_size.0) as f64 / time.as_secs_f64())
    }

    /// One thread writes batch-sized blocks to a blocking socket, and another reads them.
    fn stream(&self) -> Result<f64> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (mut socket, (mut peer, _)) =
            (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
        let (block, since) = (self.record(), Instant::now());
        let reader = thread::spawn(move || {
            let (mut buffer, mut total) = (vec![0; 64 << 10], 0);
            loop {
                match peer.read(&mut buffer)? {
                    0 => return std::io::Result::Ok(total),
                    count => total += count,
                }
            }
        });
        while since.elapsed() < self.duration {
            socket.write_all(&block)?;
        }
        drop(socket);
        let Ok(total) = reader.join() else { bail!("the reader has panicked") };
        Ok(total? as f64 / since.elapsed().as_secs_f64())
    }
}

/// With no journal, only the last records are still there. The broker has checked every batch's checksum.
fn check_tail(log: &Log, record: &[u8], count: u64) -> Result<()> {
    let (mut reader, mut last) = (log.reader().open()?, None);
    while let Some(Item::Batch(batch)) = reader.next_item()? {
        if batch.client == Some("measured") {
            let number = batch.client_seq.0 - 1;
            let is_sent =
                |found: &[u8]| found[..8] == number.to_le_bytes() && found[8..] == record[8..];
            ensure!(batch.records().all(is_sent), "record {number} differs from what was sent");
            ensure!(
                last.replace(number).is_none_or(|last| last + 1 == number),
                "record {number} is out of order"
            );
        }
    }
    ensure!(last == Some(count - 1), "the log ends with record {last:?} of {count}");
    Ok(())
}
