//! The time to read a page of one stream, in a log and in one that is several times larger.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use embarcadero::{Batch, Sequencer, Settings, Stream, Visibility};
use tempfile::TempDir;

use crate::ratio::summarize;
use crate::workload;

#[derive(Args)]
pub struct CatchUpBench {
    /// Streams in the smaller log. They take turns, with one record of 100 bytes in each batch
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    streams: u32,
    /// How many times as many the larger has
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    factor: u32,
    /// Records in each stream
    #[arg(long, default_value_t = 1000)]
    records: u64,
    /// Records in a page
    #[arg(long, default_value_t = 100)]
    page: u64,
    /// Pages to read from each log, each from a random place in a random stream
    #[arg(long, default_value_t = 201, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long the index is given to catch up
    #[arg(long, value_name = "T", default_value = "5s", value_parser = humantime::parse_duration)]
    pause: Duration,
    /// A setting for the sequencers
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

struct PopulatedLog {
    streams: Vec<Stream>,
    sequencer: Sequencer,
    _dir: TempDir,
}

fn record(stream: &Stream, number: u64) -> Vec<u8> {
    format!("{:<80}{number:20}", stream.name).into_bytes()
}

impl CatchUpBench {
    pub fn compare(&self, as_json: bool) -> Result<()> {
        ensure!(
            (1..=self.records).contains(&self.page),
            "a page must fit in a stream"
        );
        let logs = [
            self.fill(self.streams)?,
            self.fill(self.streams * self.factor)?,
        ];
        std::thread::sleep(self.pause);
        let mut times = [const { Vec::new() }; 2];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..self.rounds {
            for (log, times) in logs.iter().zip(&mut times) {
                times.push(self.read_page(log, &mut random)?.as_secs_f64());
            }
        }
        let [small, large] = times.map(|times| summarize(times).expect("there was a round").0);
        let ratio = large[1] / small[1];
        if as_json {
            println!(
                "{}",
                serde_json::json!({ "ours": large[1], "baseline": small[1], "unit": "s", "ratio": ratio })
            );
        } else {
            let show = |times: [f64; 3]| {
                let [lowest, median, highest] = times.map(Duration::from_secs_f64);
                format!("{median:.2?} ({lowest:.2?} to {highest:.2?})")
            };
            println!(
                "{ratio:.2}x   the larger log {}, the smaller {}",
                show(large),
                show(small)
            );
        }
        Ok(())
    }

    fn fill(&self, streams: u32) -> Result<PopulatedLog> {
        let dir = tempfile::tempdir()?;
        let sequencer = Sequencer::start(&dir, &workload::change(Settings::default(), &self.set)?)?;
        let streams = sequencer.log().create_streams(
            (0..streams).map(|it| format!("stream-{it}")),
            Visibility::Public,
        )?;
        let mut publisher = sequencer.log().publisher().window(8000, u32::MAX).open()?;
        let mut batch = Batch::new();
        for (number, stream) in
            (1..=self.records).flat_map(|number| streams.iter().map(move |it| (number, it)))
        {
            batch.clear();
            batch.set_stream(stream);
            batch.push(&record(stream, number));
            publisher.send_batch(&batch)?;
        }
        publisher.close()?;
        Ok(PopulatedLog {
            streams,
            sequencer,
            _dir: dir,
        })
    }

    /// Times a random page, from opening the reader to the page's last record.
    fn read_page(
        &self,
        PopulatedLog {
            streams, sequencer, ..
        }: &PopulatedLog,
        random: &mut fastrand::Rng,
    ) -> Result<Duration> {
        let stream = &streams[random.usize(..streams.len())];
        let from = random.u64(1..=self.records - self.page + 1);
        let since = Instant::now();
        let reader = sequencer.log().reader().stream(stream).from(from).open()?;
        let page = reader
            .take(self.page as usize)
            .collect::<Result<Vec<_>, _>>()?;
        let time = since.elapsed();
        let expected = (from..from + self.page).map(|number| (number, record(stream, number)));
        ensure!(
            page.into_iter()
                .map(|it| (it.stream_seq.0, it.data))
                .eq(expected),
            "a page of {} is not what was sent",
            stream.name
        );
        Ok(time)
    }
}
