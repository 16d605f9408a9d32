//! A session that speaks the wire protocol directly, for loads that a `Publisher` cannot make.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, bail};
use embarcadero::{ClientSeq, Order, SessionId};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{StreamId, Verdict, crc32c_append, records};

/// An anonymous session that sends one record in each batch.
pub struct WireSession {
    /// The checksum of the identity that the broker puts before each payload.
    crc_seed: u32,
    last_sent: ClientSeq,
    payload: Vec<u8>,
}

impl WireSession {
    /// Says hello on a new connection, and opens the session.
    pub fn open(socket: &mut TcpStream, order: Order, durable: bool) -> Result<Self> {
        let mut frames = Vec::new();
        ClientFrame::Hello {
            magic: wire::MAGIC,
            version: wire::VERSION,
            incarnation: 0,
            token: "",
        }
        .encode(&mut frames);
        ClientFrame::Open {
            order,
            durable,
            window: 1,
            window_bytes: 0,
            replaces: SessionId::NONE,
            checkpoint: None,
            stream: StreamId::DEFAULT,
            client: "",
        }
        .encode(&mut frames);
        socket.write_all(&frames)?;
        loop {
            let mut len = [0; wire::LENGTH_BYTES];
            socket.read_exact(&mut len)?;
            frames.resize(u32::from_le_bytes(len) as usize, 0);
            socket.read_exact(&mut frames)?;
            match BrokerFrame::decode(&frames) {
                Ok(BrokerFrame::Session {
                    verdict: Verdict::Opened(_),
                    seed,
                    ..
                }) => {
                    return Ok(Self {
                        crc_seed: seed,
                        last_sent: ClientSeq(0),
                        payload: Vec::new(),
                    });
                }
                Ok(BrokerFrame::Welcome { .. } | BrokerFrame::Pulse { .. }) => {}
                other => bail!("the broker has answered {other:?}"),
            }
        }
    }

    /// Appends the frame of the session's next batch to `out`.
    pub fn encode_batch(&mut self, record: &[u8], out: &mut Vec<u8>) {
        self.last_sent.0 += 1;
        self.payload.clear();
        records::append(&mut self.payload, record);
        ClientFrame::Batch {
            client_seq: self.last_sent,
            flags: 0,
            stream: StreamId::DEFAULT,
            records: 1,
            crc: crc32c_append(self.crc_seed, &self.payload),
            payload: TrailingBytes(&self.payload),
        }
        .encode(out);
    }
}
