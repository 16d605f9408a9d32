//! What the tables of streams and keys cost in memory, and whether the sequencer pauses for them.
//!
//! One thread writes a round of headers, and then steps the sequencer and times that.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use embarcadero::{ClientSeq, Order, Settings, SteppedSequencer};
use embarcadero_protocol::{
    AppendConditions, BatchHeader, ClientIdentity, ClockReading, Counter, LogTimestamp,
    MonotonicTime, OutgoingLaneHeader, SessionOpenParameters, StreamAdminChangeKind, StreamId,
    Verdict, crc32c, records,
};
use embarcadero_shm::{LaneWriter, MemberSlotView};
use hdrhistogram::Histogram;
use nix::time::{ClockId, clock_gettime};

use crate::workload;

const ROUND: u64 = 256;
/// Longer than a key's life, and shorter than the session's.
const LEAP: Duration = Duration::from_secs(2 * 86_400);

#[derive(Args)]
pub struct TablesBench {
    /// Streams to create, with names of 36 bytes
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..))]
    streams: u64,
    /// Keys to spread over them
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..))]
    keys: u64,
    /// How long the journal is given to finish its snapshot and free its buffers, before memory is
    /// read
    #[arg(long, value_name = "T", default_value = "5s", value_parser = humantime::parse_duration)]
    pause: Duration,
    /// A setting for the sequencer
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

struct TimedSequencer {
    sequencer: SteppedSequencer,
    lane: LaneWriter,
    slot: MemberSlotView,
    now: ClockReading,
    pause: Duration,
}

/// What some headers have cost.
struct PhaseCost {
    bytes_each: f64,
    steps: Histogram<u64>,
    last: Verdict,
}

/// This process's private memory.
fn resident() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))
        .context("it has no RssAnon")?;
    Ok(field.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

/// This thread's CPU time, which includes page faults and excludes time in which another thread had
/// the core.
fn thread_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?.into())
}

impl TimedSequencer {
    /// Sends `count` headers, and fails if any is refused. `make` writes each header's payload.
    fn play(
        &mut self,
        count: u64,
        mut make: impl FnMut(u64, &mut Vec<u8>) -> OutgoingLaneHeader,
    ) -> Result<PhaseCost> {
        let mut steps = Histogram::new_with_max(60_000_000_000, 2)?;
        let mut payload = Vec::new();
        let mut last = Verdict::Noted;
        let before = resident()?;
        let mut sent = 0;
        let mut is_refused = false;
        while sent < count || self.lane.unanswered() > 0 {
            let until = count.min(sent + ROUND);
            while sent < until {
                payload.clear();
                let request = make(sent, &mut payload);
                if !self.lane.reserve(payload.len()) {
                    break;
                }
                self.lane.payload().copy_from_slice(&payload);
                self.lane.push(request.encode());
                sent += 1;
            }
            self.lane.publish();
            self.now = ClockReading {
                monotonic: self.now.monotonic + Duration::from_micros(20),
                wall: LogTimestamp(self.now.wall.0 + 20_000),
            };
            let since = thread_time()?;
            self.sequencer.step_at(self.now);
            steps.saturating_record((thread_time()? - since).as_nanos() as u64);
            self.lane.poll(self.slot.committed(), |_, raw| {
                last = Verdict::of(raw);
                is_refused |= !matches!(
                    last,
                    Verdict::Committed(_) | Verdict::Noted | Verdict::Opened(_)
                );
            });
            ensure!(
                !is_refused,
                "a header was refused, and the last verdict is {last:?}"
            );
        }
        std::thread::sleep(self.pause);
        Ok(PhaseCost {
            bytes_each: (resident()? - before) / count as f64,
            steps,
            last,
        })
    }
}

impl TablesBench {
    pub fn measure(&self, as_json: bool) -> Result<()> {
        let settings = Settings::default()
            .with("journal.enabled", "false")?
            .with("keys.ttl", "1d")?;
        let dir = tempfile::tempdir()?;
        let sequencer = SteppedSequencer::start(&dir, &workload::change(settings, &self.set)?)?;
        let region = sequencer.log().region().unwrap();
        let now = ClockReading {
            monotonic: MonotonicTime(0),
            wall: std::time::SystemTime::now().into(),
        };
        let mut timed = TimedSequencer {
            lane: region.claim_lane()?.context("no lane is free")?,
            slot: region.active_slot(),
            sequencer,
            now,
            pause: self.pause,
        };

        let origin = ClientIdentity::new(None, "user:bench").expect("it is short");
        let opened = timed.play(1, |_, payload| {
            payload.extend(origin.as_bytes());
            let terms = SessionOpenParameters {
                order: Order::Strict,
                window: 1000,
                window_bytes: 0,
                owner: None,
                is_tenant: false,
            };
            OutgoingLaneHeader::Open {
                bucket: 0,
                terms,
                replaces: None,
                crc: crc32c(payload),
            }
        })?;
        let Verdict::Opened(session) = opened.last else {
            unreachable!("it was not refused")
        };
        let append = |earlier: u64, flags: u8| {
            move |number: u64, payload: &mut Vec<u8>| {
                let client_seq = ClientSeq(earlier + number + 1);
                let stream = StreamId((number * 7919 % self.streams) as u32 + 1);
                payload.extend(origin.as_bytes());
                records::append(payload, b"record");
                payload.extend(
                    [client_seq.0.to_le_bytes(); 3]
                        .as_flattened()
                        .iter()
                        .take(AppendConditions::encoded_len(flags)),
                );
                AppendConditions::write_fingerprint(flags, &mut payload[origin.as_bytes().len()..]);
                OutgoingLaneHeader::Batch {
                    session,
                    client_seq,
                    crc: crc32c(payload),
                    records: 1,
                    stream,
                    flags,
                }
            }
        };
        let streams = timed.play(self.streams, |number, payload| {
            payload.extend(format!("{number:036}").as_bytes());
            OutgoingLaneHeader::ChangeStream {
                kind: StreamAdminChangeKind::CreatePublic,
                stream: StreamId::DEFAULT,
                crc: crc32c(payload),
            }
        })?;
        let unkeyed = timed.play(self.keys, append(0, 0))?;
        let keys = timed.play(self.keys, append(self.keys, BatchHeader::KEY))?;
        timed.now.monotonic = timed.now.monotonic + LEAP;
        timed.now.wall.0 += LEAP.as_nanos() as u64;
        let renewed = timed.play(self.keys, append(2 * self.keys, BatchHeader::KEY))?;
        let counters = timed.slot.total_counters();
        ensure!(
            [counters[Counter::Streams], counters[Counter::Keys]] == [self.streams, self.keys],
            "the tables hold something else"
        );

        for (
            name,
            PhaseCost {
                bytes_each, steps, ..
            },
        ) in [
            ("streams", streams),
            ("no_keys", unkeyed),
            ("keys", keys),
            ("keys_after_expiry", renewed),
        ] {
            let [p50, p9999, longest] =
                [0.5, 0.9999, 1.0].map(|quantile| steps.value_at_quantile(quantile));
            if as_json {
                println!(
                    "{}",
                    serde_json::json!({ "phase": name, "bytes_each": bytes_each, "step_ns": { "p50": p50, "p99.99": p9999, "max": longest } })
                );
            } else {
                let [p50, p9999, longest] = [p50, p9999, longest].map(Duration::from_nanos);
                println!(
                    "{name:17} {bytes_each:5.1} bytes each; a step of {ROUND}: p50 {p50:.0?}, p99.99 {p9999:.0?}, longest {longest:.0?}"
                );
            }
        }
        Ok(())
    }
}
