//! One client of a JetStream pull consumer with explicit acknowledgements.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};

use crate::nats::CONNECT;
use crate::server::PATIENCE;
use crate::worker_loop::GroupWorker;

pub struct NatsWorker {
    socket: BufReader<TcpStream>,
    inbox: String,
    /// Acknowledgements, which share a write with the next request.
    out: Vec<u8>,
    line: String,
    record: Vec<u8>,
}

impl NatsWorker {
    pub fn connect(address: SocketAddr, number: usize) -> Result<Self> {
        let socket = TcpStream::connect(address)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut worker = Self {
            socket: BufReader::with_capacity(256 << 10, socket),
            inbox: format!("w{number}"),
            out: format!("{CONNECT}SUB w{number} 1\r\n").into(),
            line: String::new(),
            record: Vec::new(),
        };
        worker.finish()?;
        Ok(worker)
    }

    fn flush(&mut self) -> Result<()> {
        self.socket.get_mut().write_all(&self.out)?;
        self.out.clear();
        Ok(())
    }

    /// Reads the next line that is neither a greeting nor a ping.
    fn read_line(&mut self) -> Result<()> {
        loop {
            self.line.clear();
            ensure!(
                self.socket.read_line(&mut self.line)? > 0,
                "NATS closed a connection"
            );
            if self.line == "PING\r\n" {
                self.out.extend(b"PONG\r\n");
            } else if !self.line.starts_with("INFO ") {
                return Ok(());
            }
        }
    }
}

impl GroupWorker for NatsWorker {
    fn work(&mut self, count: usize, mut process: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let request = format!(r#"{{"batch":{count}}}"#);
        let (inbox, len) = (&self.inbox, request.len());
        write!(
            self.out,
            "PUB $JS.API.CONSUMER.MSG.NEXT.S.G {inbox} {len}\r\n{request}\r\n"
        )?;
        self.flush()?;
        for _ in 0..count {
            self.read_line()?;
            let fields = self.line.trim_end().strip_prefix("MSG s 1 ");
            let (reply_to, len) = fields
                .and_then(|fields| fields.split_once(' '))
                .with_context(|| format!("NATS said {}", self.line))?;
            let len: usize = len.parse()?;
            self.record.resize(len + 2, 0);
            self.socket.read_exact(&mut self.record)?;
            process(&self.record[..len])?;
            write!(self.out, "PUB {reply_to} 0\r\n\r\n")?;
        }
        Ok(())
    }

    /// The server has then received the acknowledgements, and need not have stored them.
    fn finish(&mut self) -> Result<()> {
        self.out.extend(b"PING\r\n");
        self.flush()?;
        self.read_line()?;
        ensure!(self.line == "PONG\r\n", "NATS said {}", self.line);
        Ok(())
    }
}
