//! The rows with many readers over TCP. Each reader has a connection of its own.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use embarcadero::{Ack, Batch, Broker, Log, Sequencer, StreamSeq, Visibility};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, ReadStart, WireFrame};
use embarcadero_protocol::{BatchPayload, StreamId, StreamScope};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sys::resource::{UsageWho, getrusage};
use nix::time::ClockId;
use tempfile::TempDir;

use super::TargetsBench;
use super::compare::Measurement;
use super::reader_loop::{FAN_OUT_READERS, ReaderConnections, ReaderProtocol};
use super::writer_loop::raise_descriptor_limit;
use crate::numbered::NumberedRecords;

const RECORD_SIZE: usize = 100;
const REPLAYS: u64 = 100;
/// The least that the replays must get each second, for a run to count.
const MIN_REPLAY_MEGABYTES: f64 = 10.0;

struct BrokerProtocol;

impl ReaderProtocol for BrokerProtocol {
    #[inline]
    fn parse(
        input: &[u8],
        _: &mut Vec<u8>,
        check: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<usize>> {
        let Some((&prefix, rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let Some(body) = rest.get(..u32::from_le_bytes(prefix) as usize) else {
            return Ok(None);
        };
        match BrokerFrame::decode(body) {
            Ok(BrokerFrame::Records {
                flags,
                skip,
                payload,
                ..
            }) => {
                let batch = BatchPayload::parse(flags, payload.0).context("a batch is damaged")?;
                batch.records.skip(skip as usize).try_for_each(check)?;
            }
            Ok(
                BrokerFrame::Welcome { .. }
                | BrokerFrame::Pulse { .. }
                | BrokerFrame::Position { .. },
            ) => {}
            other => bail!("the broker has sent {other:?}"),
        }
        Ok(Some(wire::LENGTH_BYTES + body.len()))
    }
}

/// Follows a stream's durable records, from the one with the number `first`.
fn follow(broker: SocketAddr, stream: StreamId, first: u64) -> Result<TcpStream> {
    let mut frames = Vec::new();
    ClientFrame::Hello {
        magic: wire::MAGIC,
        version: wire::VERSION,
        incarnation: 0,
        token: "",
    }
    .encode(&mut frames);
    ClientFrame::Read {
        scope: StreamScope::Stream(stream),
        start: ReadStart::Record(StreamSeq(first + 1)),
        end: wire::NO_END,
        durable: true,
        reliable: false,
        events: false,
    }
    .encode(&mut frames);
    let mut socket = TcpStream::connect(broker)?;
    socket.write_all(&frames)?;
    Ok(socket)
}

fn serve(options: &TargetsBench, dir: &TempDir) -> Result<(Sequencer, Broker)> {
    raise_descriptor_limit()?;
    // The default limit depends on the machine's memory.
    let settings = options
        .settings(true)?
        .with("broker.max_connections", "8192")?
        .with("broker.max_subscriptions", "8192")?;
    let sequencer = Sequencer::start(dir, &settings)?;
    let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings)?;
    Ok((sequencer, broker))
}

/// Each record is a batch of its own, as it is a message of its own in the baseline.
pub fn fan_out(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    let (_sequencer, broker) = serve(options, &dir)?;
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let mut readers = ReaderConnections::new(records.body())?;
    for _ in 0..FAN_OUT_READERS {
        readers.add(follow(broker.address(), StreamId::DEFAULT, 0)?, 0)?;
    }
    let log = Log::connect(broker.address().to_string())?;
    let mut publisher = log.publisher().batch_size(0).open()?;
    let rate = readers.measure_fan_out::<BrokerProtocol>(options.duration, |count| {
        for _ in 0..count {
            publisher.send(records.next())?;
        }
        Ok(())
    })?;
    let totals = publisher.close()?;
    ensure!(
        totals.last_committed.0 == totals.records,
        "some records have shared a batch"
    );
    Ok(Measurement::Rate(rate))
}

/// Returns the durable records, sent one at a time, for each second of processor time outside the
/// publisher's thread. Each reader follows a silent stream of its own.
pub fn beside_quiet_readers(options: &TargetsBench, count: u32) -> Result<Measurement> {
    let dir = options.scratch()?;
    let (sequencer, broker) = serve(options, &dir)?;
    let log = Log::connect(broker.address().to_string())?;
    let names = (1..=count).map(|number| format!("quiet-{number}"));
    let streams = log.create_streams(names, Visibility::Public)?;
    let mut sockets = Vec::new();
    for id in 1..=count {
        sockets.push(follow(broker.address(), StreamId(id), 0)?);
    }
    for socket in &mut sockets {
        read_until(socket, |frame| {
            matches!(frame, BrokerFrame::Position { .. })
        })?;
    }
    let server_time = || {
        let process = Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?);
        anyhow::Ok(process.saturating_sub(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into()))
    };
    let mut publisher = log.publisher().ack(Ack::Durable).open()?;
    let mut records = NumberedRecords::new(RECORD_SIZE);
    // The pulses of all readers are due once in this time, so each run has its share of them.
    let duration = options.duration.max(Duration::from_millis(1800));
    records.time_each(&mut publisher, duration / 4, || Ok(()))?;
    let (records_before, time_before) = (records.count, server_time()?);
    records.time_each(&mut publisher, duration, || Ok(()))?;
    let time = server_time()? - time_before;
    records.check_log(&sequencer.log())?;
    // Every reader must still be served.
    for stream in &streams {
        let mut batch = Batch::new();
        batch.set_stream(stream);
        batch.push(b"last");
        publisher.send_batch(&batch)?;
    }
    publisher.flush()?;
    for socket in &mut sockets {
        read_until(socket, |frame| matches!(frame, BrokerFrame::Records { .. }))?;
    }
    Ok(Measurement::Rate(
        (records.count - records_before) as f64 / time.as_secs_f64(),
    ))
}

/// Reads up to the frame that is awaited.
fn read_until(socket: &mut TcpStream, is_awaited: fn(BrokerFrame) -> bool) -> Result<()> {
    let started = Instant::now();
    loop {
        // The broker's pulses end each read in time.
        ensure!(
            started.elapsed() < Duration::from_secs(30),
            "a reader is not served"
        );
        let mut len = [0; wire::LENGTH_BYTES];
        socket.read_exact(&mut len)?;
        let mut body = vec![0; u32::from_le_bytes(len) as usize];
        socket.read_exact(&mut body)?;
        match BrokerFrame::decode(&body) {
            Ok(frame) if is_awaited(frame) => return Ok(()),
            Ok(
                BrokerFrame::Welcome { .. }
                | BrokerFrame::Pulse { .. }
                | BrokerFrame::Position { .. },
            ) => {}
            other => bail!("the broker has sent {other:?}"),
        }
    }
}

/// A stopped log whose stream `default` has numbered records.
pub struct ReplayedLog {
    dir: TempDir,
    records: u64,
}

impl ReplayedLog {
    fn get(options: &TargetsBench) -> Result<&Self> {
        if let Some(log) = options.replayed.get() {
            return Ok(log);
        }
        let dir = options.scratch()?;
        let records = options.text_size.0 / RECORD_SIZE as u64;
        let sequencer = Sequencer::start(&dir, &options.settings(true)?)?;
        let mut publisher = sequencer.log().publisher().open()?;
        let mut numbered = NumberedRecords::new(RECORD_SIZE);
        for _ in 0..records {
            publisher.send(numbered.next())?;
        }
        publisher.close()?;
        sequencer.stop()?;
        Ok(options.replayed.get_or_init(|| Self { dir, records }))
    }

    fn drop_from_page_cache(&self) -> Result<()> {
        for entry in std::fs::read_dir(&self.dir)? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                let file = File::open(entry.path())?;
                file.sync_all()?;
                posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            }
        }
        Ok(())
    }
}

pub fn beside_replay(options: &TargetsBench) -> Result<Measurement> {
    time_appends(options, REPLAYS)
}

pub fn alone(options: &TargetsBench) -> Result<Measurement> {
    time_appends(options, 0)
}

/// Times durable records in a stream of their own, one at a time. The replays start at even
/// distances, so that none finds in the page cache what another has read.
fn time_appends(options: &TargetsBench, replays: u64) -> Result<Measurement> {
    let replayed = ReplayedLog::get(options)?;
    let (_sequencer, broker) = serve(options, &replayed.dir)?;
    replayed.drop_from_page_cache()?;
    let log = Log::connect(broker.address().to_string())?;
    let name = format!("live-{}", log.streams()?.len());
    let live = log.create_stream(&name, Visibility::Public)?;
    let mut publisher = log.publisher().stream(&live).ack(Ack::Durable).open()?;
    let mut records = NumberedRecords::new(RECORD_SIZE);

    let mut readers = ReaderConnections::new(records.body())?;
    let starts = || (0..replays).map(|index| replayed.records / replays * index);
    for first in starts() {
        readers.add(follow(broker.address(), StreamId::DEFAULT, first)?, first)?;
    }
    let have_all_begun = |readers: &ReaderConnections| {
        let mut progress = readers.due().zip(starts());
        progress.all(|(due, first)| due > first)
    };
    while !have_all_begun(&readers) {
        readers.receive::<BrokerProtocol>()?;
    }
    let began = Instant::now();
    let before = readers.deliveries;
    let disk_reads_before = disk_reads()?;
    // Relaxed: the flag guards no data.
    let is_over = AtomicBool::new(replays == 0);
    let times = std::thread::scope(|scope| {
        let reading = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                readers.receive::<BrokerProtocol>()?;
            }
            anyhow::Ok(())
        });
        let times = records.time_each(&mut publisher, options.duration, || Ok(()));
        is_over.store(true, Relaxed);
        reading.join().expect("the readers do not panic").and(times)
    })?;
    if replays > 0 {
        let megabytes = (readers.deliveries - before) as f64 * RECORD_SIZE as f64 / 1e6;
        let rate = megabytes / began.elapsed().as_secs_f64();
        eprintln!("  the replays have had {rate:.0} MB/s together");
        // In a shorter run, one pause of the replays can take all the time.
        if options.duration >= Duration::from_secs(1) {
            ensure!(
                rate >= MIN_REPLAY_MEGABYTES,
                "the replays have been starved"
            );
            ensure!(
                disk_reads()? > disk_reads_before,
                "the replays have read no disk; name one with --dir"
            );
        }
    }
    records.check_reader(log.reader().stream(&live).open()?)?;
    Ok(Measurement::of(&times))
}

/// The blocks that this process has read from disks.
fn disk_reads() -> Result<i64> {
    Ok(getrusage(UsageWho::RUSAGE_SELF)?.block_reads())
}
