//! Records that carry their own numbers, so that a reader can check them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use embarcadero::{Delivery, Item, Log, Publisher, Reader};
use hdrhistogram::Histogram;

/// Records between two readings of the clock, or between two checks of timed records.
const STRIDE: u64 = 1024;

/// Makes and checks records that hold their number, from zero, and then fixed random bytes.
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

    /// The bytes that follow each record's number.
    pub fn body(&self) -> &[u8] {
        &self.record[8..]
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
    /// warm-up. After every [`STRIDE`] records it calls `between`, which is not timed.
    pub fn time_each(
        &mut self,
        publisher: &mut Publisher,
        time: Duration,
        mut between: impl FnMut() -> Result<()>,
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
                if self.count.is_multiple_of(STRIDE) {
                    between()?;
                }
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

    /// Checks the records that the reader can give without waiting.
    pub fn check_available(&mut self, reader: &mut Reader) -> Result<()> {
        while let Some(Item::Batch(batch)) = reader.next_item_within(Duration::ZERO)? {
            self.check(&batch)?;
        }
        Ok(())
    }

    /// Fails unless this has checked as many records as `sent` has made.
    pub fn require_all_of(&self, sent: &Self) -> Result<()> {
        ensure!(
            self.count == sent.count,
            "the log has {} of {} records",
            self.count,
            sent.count
        );
        Ok(())
    }

    /// Fails unless a log has exactly the records that this value has made, from the first on.
    pub fn check_log(&self, log: &Log) -> Result<()> {
        self.check_reader(log.reader().open()?)
    }

    /// Like [`check_log`](Self::check_log), for any stream.
    pub fn check_reader(&self, mut reader: Reader) -> Result<()> {
        let mut read = Self::new(self.record.len());
        while let Some(Item::Batch(batch)) = reader.next_item()? {
            read.check(&batch)?;
        }
        read.require_all_of(self)
    }
}

#[cfg(test)]
mod tests {
    use embarcadero::{Sequencer, Settings};

    use super::*;

    #[test]
    fn log_that_has_lost_its_first_records_fails_the_check() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let settings = Settings::default()
            .with("region.size", "16MiB")?
            .with("journal.enabled", "false")?;
        let sequencer = Sequencer::start(&dir, &settings)?;
        let mut publisher = sequencer.log().publisher().open()?;
        let mut records = NumberedRecords::new(1000);
        let mut send_and_check = |count| {
            for _ in 0..count {
                publisher.send(records.next())?;
            }
            publisher.flush()?;
            records.check_log(&sequencer.log())
        };
        send_and_check(10)?;
        // These are more than the lane holds.
        let error = send_and_check(5000).unwrap_err();
        assert_eq!(error.to_string(), "record 0 is not what was sent");
        Ok(())
    }
}
