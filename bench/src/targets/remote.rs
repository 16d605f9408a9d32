//! The rows that go over TCP to the disk, with 100-byte records. The scheduler places the threads.

use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use anyhow::{Result, bail};
use embarcadero::{Ack, Broker, Log, Order, Publisher, Sequencer};
use embarcadero_protocol::Verdict;
use embarcadero_protocol::wire::{self, BrokerFrame, WireFrame};
use tempfile::TempDir;

use super::TargetsBench;
use super::compare::Measurement;
use super::writer_loop::{self, SeenNumbers, ServerMessage, WriterProtocol};
use crate::numbered::NumberedRecords;
use crate::wire_client::WireSession;

pub const RECORD_SIZE: usize = 100;
/// A publisher's default window, which the packed baselines get too.
pub const WINDOW_BYTES: u32 = 16 << 20;

/// Runs some work on a new log, and then checks what is on its disk.
fn durably(
    options: &TargetsBench,
    work: impl FnOnce(&mut NumberedRecords, &mut Publisher) -> Result<Measurement>,
) -> Result<Measurement> {
    let mut records = NumberedRecords::new(RECORD_SIZE);
    let (figure, dir) = publish_to_new_log(options, |publisher| work(&mut records, publisher))?;
    records.check_log(&Log::attach(&dir)?).map(|()| figure)
}

/// Runs some work through a broker, and returns its figure and the stopped log's directory.
pub fn publish_to_new_log(
    options: &TargetsBench,
    work: impl FnOnce(&mut Publisher) -> Result<Measurement>,
) -> Result<(Measurement, TempDir)> {
    let dir = options.scratch()?;
    let settings = options.settings(true)?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings)?;
    let mut publisher = Log::connect(broker.address().to_string())?
        .publisher()
        .ack(Ack::Durable)
        .open()?;
    let figure = work(&mut publisher)?;
    publisher.close()?;
    drop(broker);
    sequencer.stop()?;
    Ok((figure, dir))
}

pub fn stream(options: &TargetsBench) -> Result<Measurement> {
    durably(options, |records, publisher| {
        let since = Instant::now();
        records.send_for(publisher, options.duration)?;
        options.note_packing(&publisher.flush()?);
        Ok(Measurement::Rate(
            records.count as f64 / since.elapsed().as_secs_f64(),
        ))
    })
}

pub fn round_trip(options: &TargetsBench) -> Result<Measurement> {
    durably(options, |records, publisher| {
        Ok(Measurement::of(&records.time_each(
            publisher,
            options.duration,
            || Ok(()),
        )?))
    })
}

/// Many sessions that each wait for one durable record at a time.
struct DurableWriters {
    broker: SocketAddr,
    sessions: Vec<WireSession>,
    records: NumberedRecords,
}

impl WriterProtocol for DurableWriters {
    fn connect(&mut self, _: usize) -> Result<TcpStream> {
        let mut socket = TcpStream::connect(self.broker)?;
        self.sessions
            .push(WireSession::open(&mut socket, Order::Strict, true)?);
        Ok(socket)
    }

    fn request(&mut self, writer: usize, out: &mut Vec<u8>) {
        self.sessions[writer].encode_batch(self.records.next(), out);
    }

    fn parse(&mut self, input: &[u8], _: &mut Vec<u8>) -> Result<Option<ServerMessage>> {
        let Some((&prefix, rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let Some(body) = rest.get(..u32::from_le_bytes(prefix) as usize) else {
            return Ok(None);
        };
        let is_acknowledgement = match BrokerFrame::decode(body) {
            Ok(BrokerFrame::Verdict {
                verdict: Verdict::Committed(_),
                ..
            }) => true,
            Ok(BrokerFrame::Pulse { .. }) => false,
            other => bail!("the broker has answered {other:?}"),
        };
        Ok(Some(ServerMessage {
            len: wire::LENGTH_BYTES + body.len(),
            is_acknowledgement,
        }))
    }
}

pub fn many_writers(options: &TargetsBench) -> Result<Measurement> {
    writer_loop::raise_descriptor_limit()?;
    let dir = options.scratch()?;
    // The default limit depends on the machine's memory.
    let settings = options
        .settings(true)?
        .with("broker.max_connections", "1024")?;
    let sequencer = Sequencer::start(&dir, &settings)?;
    let broker = Broker::start(&sequencer.log(), "127.0.0.1:0", &settings)?;
    let mut writers = DurableWriters {
        broker: broker.address(),
        sessions: Vec::new(),
        records: NumberedRecords::new(RECORD_SIZE),
    };
    let rate = writer_loop::measure(&mut writers, options.duration)?;
    drop(broker);
    sequencer.stop()?;

    let mut seen = SeenNumbers::new(writers.records.count);
    for record in Log::attach(&dir)?.reader().open()? {
        seen.check(&record?.data, writers.records.body())?;
    }
    seen.require_all()?;
    Ok(Measurement::Rate(rate))
}
