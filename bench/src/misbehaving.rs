//! Clients that misbehave, for another to be measured beside.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::ValueEnum;
use embarcadero::{BatchId, ClientSeq, Log, Order, SessionId};
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{StreamId, crc32c_append, records};

#[derive(Clone, Copy, ValueEnum)]
pub enum MisbehavingClient {
    /// Its first batch never arrives, and it sends as many 64 KiB batches behind that as it may
    Stuck,
    /// It sends small batches for as long as its socket takes them, and reads none of the answers
    Deaf,
}

struct FloodingConnection(TcpStream, Option<JoinHandle<()>>);

impl Drop for FloodingConnection {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
        let _ = self.1.take().map(JoinHandle::join);
    }
}

impl MisbehavingClient {
    /// Starts the client, which runs until the returned value is dropped.
    pub fn start(self, broker: SocketAddr) -> Result<Box<dyn Send>> {
        match self {
            Self::Stuck => {
                let choose_fault = |batch, _| {
                    if batch == BatchId(1) {
                        InjectedFault::Drop
                    } else {
                        InjectedFault::Deliver
                    }
                };
                // The timeout also bounds the wait when the publisher is dropped.
                let builder = Log::connect(broker.to_string())?
                    .publisher()
                    .timeout(Duration::from_secs(1));
                let mut publisher = builder.faults(choose_fault).batch_size(0).open()?;
                let since = Instant::now();
                while since.elapsed() < Duration::from_millis(50) {
                    publisher.try_send(&[0; 64 << 10])?;
                }
                Ok(Box::new(publisher))
            }
            Self::Deaf => flood(TcpStream::connect(broker)?),
        }
    }
}

fn flood(mut socket: TcpStream) -> Result<Box<dyn Send>> {
    let mut frames = Vec::new();
    let mut payload = Vec::new();
    ClientFrame::Hello {
        magic: wire::MAGIC,
        version: wire::VERSION,
        incarnation: 0,
        token: "",
    }
    .encode(&mut frames);
    let order = Order::AtMostOnce;
    let replaces = SessionId(0);
    ClientFrame::Open {
        order,
        durable: false,
        window: 1,
        window_bytes: 0,
        replaces,
        checkpoint: None,
        stream: StreamId::DEFAULT,
        client: "",
    }
    .encode(&mut frames);
    socket.write_all(&frames)?;
    let seed = loop {
        let mut len = [0; wire::LENGTH_BYTES];
        socket.read_exact(&mut len)?;
        frames.resize(u32::from_le_bytes(len) as usize, 0);
        socket.read_exact(&mut frames)?;
        match BrokerFrame::decode(&frames) {
            Ok(BrokerFrame::Session { seed, .. }) => break seed,
            Ok(BrokerFrame::Welcome { .. } | BrokerFrame::Pulse { .. }) => {}
            other => bail!("the broker has answered {other:?}"),
        }
    };
    records::append(&mut payload, b"is anybody listening?");
    let crc = crc32c_append(seed, &payload);
    let handle = socket.try_clone()?;
    let thread = thread::spawn(move || {
        let mut numbers = (1..).map(ClientSeq);
        let mut write = || {
            frames.clear();
            for client_seq in numbers.by_ref().take(1000) {
                ClientFrame::Batch {
                    client_seq,
                    flags: 0,
                    stream: StreamId::DEFAULT,
                    records: 1,
                    crc,
                    payload: TrailingBytes(&payload),
                }
                .encode(&mut frames);
            }
            socket.write_all(&frames)
        };
        while write().is_ok() {}
    });
    Ok(Box::new(FloodingConnection(handle, Some(thread))))
}
