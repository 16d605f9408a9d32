//! NATS: a JetStream stream on files, or a core subject with many subscribers.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::measure::Figures;
use crate::nats_worker::NatsWorker;
use crate::reader_loop::{FAN_OUT_READERS, ReaderConnections, ReaderProtocol};
use crate::record::Records;
use crate::server::{CheckMessage, Client, PATIENCE, Server, split_line};
use crate::writer_loop::ServerMessage;
use crate::{Run, stop, worker_loop};

pub const CONNECT: &str = "CONNECT {\"verbose\":false,\"pedantic\":false}\r\n";

#[derive(Clone, Copy)]
pub enum Fsync {
    /// The server syncs every two minutes, long after the acknowledgement.
    Default,
    Always,
}

pub struct Nats {
    /// The stream's leader, so that no message is forwarded.
    server: Server,
    others: Vec<Server>,
    fsync: Fsync,
    acknowledged: u64,
    has_consumer: bool,
}

impl Nats {
    pub fn start(run: &Run, fsync: Fsync) -> Result<Self> {
        match Self::start_once(run, fsync) {
            // Now and then a new cluster never finds "suitable peers" for the stream.
            Err(_) if run.replicas > 1 && stop::check().is_ok() => Self::start_once(run, fsync),
            outcome => outcome,
        }
    }

    fn start_once(run: &Run, fsync: Fsync) -> Result<Self> {
        let mut servers = start_servers(run, fsync)?;
        let mut nats = Self {
            server: servers.remove(0),
            others: servers,
            fsync,
            acknowledged: 0,
            has_consumer: false,
        };
        // Every answer comes to the subject `a`. Short names leave the server less to parse.
        nats.server.out.extend(b"SUB a 1\r\n");
        let replicas = run.replicas;
        let stream = format!(
            r#"{{"name":"S","subjects":["s"],"storage":"file","num_replicas":{replicas}}}"#
        );
        // A new cluster refuses the stream until its leader knows of all servers.
        let began = Instant::now();
        let created = loop {
            match nats.call("STREAM.CREATE.S", &stream) {
                Ok(answer) => break answer.to_owned(),
                Err(error) if began.elapsed() > PATIENCE => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
            stop::check()?;
        };
        if replicas > 1 {
            let leader = created
                .split_once(r#""leader":"n"#)
                .and_then(|(_, rest)| rest.split('"').next());
            let leader: usize = leader
                .with_context(|| format!("NATS answered {created}"))?
                .parse()?;
            if leader > 0 {
                nats.server.out.extend(b"UNSUB 1\r\n");
                nats.server.flush()?;
                std::mem::swap(&mut nats.server, &mut nats.others[leader - 1]);
                nats.server.out.extend(b"SUB a 1\r\n");
            }
        }
        Ok(nats)
    }

    /// Publishes to the subject `f`, which no stream stores.
    pub fn fan_out(mut self, run: &Run) -> Result<Figures> {
        ensure!(run.pack == 1, "each message has one record");
        let mut records = run.records();
        let mut readers = ReaderConnections::new(records.body())?;
        for _ in 0..FAN_OUT_READERS {
            let mut socket = TcpStream::connect(self.server.address)?;
            socket.write_all(format!("{CONNECT}SUB f 1\r\nPING\r\n").as_bytes())?;
            // The server has the subscription once it has answered the PING.
            let mut lines = BufReader::new(&socket).lines();
            while lines.next().context("NATS closed a connection")?? != "PONG" {}
            readers.add(socket, 0)?;
        }
        let head = format!("PUB f {}\r\n", records.message_size());
        let rate = readers.measure_fan_out::<Self>(run.duration, |count| {
            stop::check()?;
            for _ in 0..count {
                self.server.out.extend(head.as_bytes());
                records.append_next(&mut self.server.out);
                self.server.out.extend(b"\r\n");
            }
            self.server.flush()
        })?;
        Ok(Figures::Rate(rate))
    }

    /// Fills the stream, and has workers take it through one pull consumer.
    pub fn group(mut self, run: &Run) -> Result<Figures> {
        ensure!(run.pack == 1, "each message has one record");
        let mut records = run.records();
        let backlog = worker_loop::backlog(run.duration);
        while records.count() < backlog {
            stop::check()?;
            let count = self.burst().min((backlog - records.count()) as usize);
            self.publish(&mut records, count)?;
            self.confirm(count)?;
        }
        // By default the server would stop at 1,000 unacknowledged records.
        let config = r#"{"durable_name":"G","ack_policy":"explicit","max_ack_pending":-1}"#;
        self.call(
            "CONSUMER.CREATE.S.G",
            &format!(r#"{{"stream_name":"S","config":{config}}}"#),
        )?;
        let connect = |number| NatsWorker::connect(self.server.address, number);
        Ok(Figures::Rate(worker_loop::measure(
            backlog,
            records.body(),
            connect,
        )?))
    }

    fn request(&mut self, api: &str, body: &str) -> Result<()> {
        write!(
            self.server.out,
            "PUB $JS.API.{api} a {}\r\n{body}\r\n",
            body.len()
        )?;
        self.server.flush()
    }

    fn call(&mut self, api: &str, body: &str) -> Result<&str> {
        self.request(api, body)?;
        self.answer()
    }

    fn answer(&mut self) -> Result<&str> {
        let json = str::from_utf8(self.message()?)?;
        ensure!(!json.contains(r#""error""#), "NATS answered {json}");
        Ok(json)
    }

    fn message(&mut self) -> Result<&[u8]> {
        loop {
            let line = self.server.line()?;
            if let Some(("MSG", fields)) = line.split_once(' ') {
                let length = fields.rsplit(' ').next().unwrap_or_default().parse()?;
                return self.server.blob(length);
            } else if line == "PING" {
                self.server.out.extend(b"PONG\r\n");
                self.server.flush()?;
            } else {
                ensure!(line.starts_with("INFO "), "NATS said {line}");
            }
        }
    }
}

/// Starts a server for each replica. Several servers form a cluster, and are named `n0`, `n1` and
/// so on.
fn start_servers(run: &Run, fsync: Fsync) -> Result<Vec<Server>> {
    let sync = match fsync {
        Fsync::Default => "",
        Fsync::Always => "sync_interval: always",
    };
    let mut listeners = Vec::new();
    for _ in 0..run.replicas {
        listeners.push(TcpListener::bind("127.0.0.2:0")?);
    }
    let routes = listeners
        .into_iter()
        .map(|it| it.local_addr())
        .collect::<Result<Vec<_>, _>>()?;
    let urls: Vec<_> = routes.iter().map(|it| format!("nats://{it}")).collect();
    let mut servers = Vec::new();
    for (number, route) in routes.iter().enumerate() {
        let mut config = format!("jetstream {{\nstore_dir: \"store\"\n{sync}\n}}\n");
        if run.replicas > 1 {
            config += &format!(
                "server_name: n{number}\ncluster {{\nname: C\nlisten: \"{route}\"\nroutes: {urls:?}\n}}\n"
            );
        }
        let config = |port| format!("listen: \"127.0.0.1:{port}\"\n{config}");
        let mut server = Server::start("nats-server", &["--config"], &run.dir, config)?;
        let greeting = server.line()?;
        ensure!(greeting.starts_with("INFO "), "NATS said {greeting}");
        server.out.extend(CONNECT.as_bytes());
        server.flush()?;
        servers.push(server);
    }
    let began = Instant::now();
    while run.replicas > 1 && !servers[0].log()?.contains("metadata leader") {
        stop::check()?;
        ensure!(
            began.elapsed() < PATIENCE,
            "the NATS servers have elected no leader"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(servers)
}

/// Returns the integer after `key`. The rest of the JSON is not parsed, because the client shares
/// two cores with the server.
fn integer(json: &str, key: &str) -> Result<u64> {
    let digits = json
        .split_once(key)
        .and_then(|(_, rest)| rest.split([',', '}']).next());
    digits
        .and_then(|digits| digits.parse().ok())
        .with_context(|| format!("NATS answered {json}"))
}

impl Client for Nats {
    fn burst(&self) -> usize {
        match self.fsync {
            // A larger burst gains little, and later versions of NATS drop messages once more than
            // 10,000 are in flight.
            Fsync::Default => 2048,
            // The server syncs each record separately, so a larger burst would only make the run
            // overshoot its duration.
            Fsync::Always => 32,
        }
    }

    fn publish(&mut self, records: &mut Records, count: usize) -> Result<()> {
        let head = format!("PUB s a {}\r\n", records.message_size());
        for _ in 0..count {
            self.server.out.extend(head.as_bytes());
            records.append_next(&mut self.server.out);
            self.server.out.extend(b"\r\n");
        }
        self.server.flush()
    }

    fn confirm(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            self.acknowledged += 1;
            let due = self.acknowledged;
            let seq = integer(self.answer()?, r#""seq":"#)?;
            ensure!(seq == due, "NATS acknowledged {seq} when {due} was due");
        }
        Ok(())
    }

    fn stored(&mut self) -> Result<u64> {
        integer(self.call("STREAM.INFO.S", "")?, r#""messages":"#)
    }

    fn read_back(&mut self, count: usize, check: CheckMessage) -> Result<()> {
        // The consumer is created only now, because it would add to the cost of each publish.
        if !std::mem::replace(&mut self.has_consumer, true) {
            let config = r#"{"durable_name":"C","ack_policy":"none","mem_storage":true}"#;
            self.call(
                "CONSUMER.CREATE.S.C",
                &format!(r#"{{"stream_name":"S","config":{config}}}"#),
            )?;
        }
        self.request("CONSUMER.MSG.NEXT.S.C", &format!(r#"{{"batch":{count}}}"#))?;
        (0..count).try_for_each(|_| check(self.message()?))
    }

    fn connect_writer(&self, writer: usize) -> Result<TcpStream> {
        let mut socket = TcpStream::connect(self.server.address)?;
        socket.write_all(format!("{CONNECT}SUB a{writer} 1\r\n").as_bytes())?;
        Ok(socket)
    }

    fn writer_request(&self, writer: usize, records: &mut Records, out: &mut Vec<u8>) {
        out.extend(format!("PUB s a{writer} {}\r\n", records.message_size()).as_bytes());
        records.append_next(out);
        out.extend(b"\r\n");
    }

    fn parse_for_writer(input: &[u8], out: &mut Vec<u8>) -> Result<Option<ServerMessage>> {
        let Some((line, mut rest)) = split_line(input) else {
            return Ok(None);
        };
        let is_acknowledgement = line.starts_with(b"MSG ");
        if is_acknowledgement {
            let Some((json, after)) = split_line(rest) else {
                return Ok(None);
            };
            let json = str::from_utf8(json)?;
            ensure!(!json.contains(r#""error""#), "NATS answered {json}");
            rest = after;
        } else if line == b"PING" {
            out.extend(b"PONG\r\n");
        } else {
            ensure!(
                line.starts_with(b"INFO "),
                "NATS said {}",
                line.escape_ascii()
            );
        }
        Ok(Some(ServerMessage {
            len: input.len() - rest.len(),
            is_acknowledgement,
        }))
    }
}

impl ReaderProtocol for Nats {
    #[inline]
    fn parse(
        input: &[u8],
        out: &mut Vec<u8>,
        mut check: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<usize>> {
        let Some((line, rest)) = split_line(input) else {
            return Ok(None);
        };
        let line_len = input.len() - rest.len();
        if let Some(digits) = line.strip_prefix(b"MSG f 1 ") {
            let len: usize = str::from_utf8(digits)?.parse()?;
            let Some(message) = rest.get(..len + 2) else {
                return Ok(None);
            };
            check(&message[..len])?;
            return Ok(Some(line_len + message.len()));
        }
        ensure!(line == b"PING", "NATS said {}", line.escape_ascii());
        out.extend(b"PONG\r\n");
        Ok(Some(line_len))
    }
}
