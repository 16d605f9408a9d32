//! Records that carry their own numbers, so that a reader can check them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embarcadero::{Delivery, Item, Log, Publisher};
use hdrhistogram::Histogram;

/// Records between two readings of the clock.
const STRIDE: u64 = 1024;

/// Makes and checks records that hold their number, from zero, and then fixed random bytes.
#[derive(Clone)]
pub struct NumberedRecords {
    record: Vec<u8>,
    pub count: u64,
}

impl NumberedRecords {
    pub fn new(size: usize) -> Self {
        let mut record = vec![0; size];
        fastrand::Rng::with_seed(1).fill(&mut record);
        Self { record, count: 0 }
    }

    #[inline]
    pub fn next(&mut self) -> &[u8] {
        self.record[..8].copy_from_slice(&self.count.to_le_bytes());
        self.count += 1;
        &self.record
    }

    /// Sends records, with one `send` for each, for this long.
    pub fn send_for(&mut self, publisher: &mut Publisher, time: Duration) -> Result<()> {
        // Records are numbered 16 at a time, since a copy of bytes that have just been written
        // would wait for that store.
        let size = self.record.len();
        let since = Instant::now();
        let mut few = self.record.repeat(16);
        while since.elapsed() < time {
            for _ in 0..STRIDE / 16 {
                for record in few.chunks_exact_mut(size) {
                    record[..8].copy_from_slice(&self.count.to_le_bytes());
                    self.count += 1;
                }
                for record in few.chunks_exact(size) {
                    publisher.send(record)?;
                }
            }
        }
        Ok(())
    }

    /// Times one record after another from `send` to its acknowledgement, for this long after a
    /// warm-up.
    pub fn time_each(
        &mut self,
        publisher: &mut Publisher,
        time: Duration,
    ) -> Result<Histogram<u64>> {
        let mut times = Histogram::new_with_max(60_000_000_000, 3)?;
        for time in [time / 10, time] {
            let since = Instant::now();
            times.reset();
            while since.elapsed() < time {
                let sent = Instant::now();
                publisher.send(self.next())?;
                publisher.flush()?;
                times.saturating_record(sent.elapsed().as_nanos() as u64);
            }
        }
        Ok(times)
    }

    /// Fails unless the batch has the next records.
    #[inline]
    pub fn check(&mut self, batch: &Delivery) -> Result<()> {
        let mut count = self.count;
        let noise = &self.record[8..];
        for record in batch.records() {
            ensure!(
                record.split_first_chunk() == Some((&count.to_le_bytes(), noise)),
                "record {count} is not what was sent"
            );
            count += 1;
        }
        self.count = count;
        Ok(())
    }

    /// Fails unless a log ends with the records that this value has made.
    pub fn check_log(&self, log: &Log) -> Result<()> {
        let mut reader = log.reader().open()?;
        let mut expected = None;
        while let Some(Item::Batch(batch)) = reader.next_item()? {
            expected
                .get_or_insert_with(|| Self {
                    count: batch.stream_seq.0 - 1,
                    ..self.clone()
                })
                .check(&batch)?;
        }
        let last = expected.map_or(0, |it| it.count);
        ensure!(
            last == self.count,
            "the log has {last} of {} records",
            self.count
        );
        Ok(())
    }
}
