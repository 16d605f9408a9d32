//! Clients that misbehave, for another to be measured beside.

use std::io::Write;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use embarcadero::{BatchId, Log, Order};
use embarcadero_client::fault_injection::{InjectFaults, InjectedFault};

use crate::wire_client::WireSession;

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
    let mut session = WireSession::open(&mut socket, Order::AtMostOnce, false)?;
    let handle = socket.try_clone()?;
    let thread = thread::spawn(move || {
        let mut frames = Vec::new();
        let mut write = || {
            frames.clear();
            for _ in 0..1000 {
                session.encode_batch(b"is anybody listening?", &mut frames);
            }
            socket.write_all(&frames)
        };
        while write().is_ok() {}
    });
    Ok(Box::new(FloodingConnection(handle, Some(thread))))
}
