//! Redis Streams, with the append-only file synced before each acknowledgement.

use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::record::Records;
use crate::server::{CheckMessage, Client, Server, split_line};
use crate::writer_loop::ServerMessage;

const CONFIG: &str = r#"
bind 127.0.0.1
dir .
appendonly yes
appendfsync always
save ""
auto-aof-rewrite-percentage 0
latency-tracking no
slowlog-log-slower-than -1
"#;

pub struct Redis {
    server: Server,
    /// The position in the Redis stream at which `read_back` resumes.
    from: String,
}

impl Redis {
    pub fn start(dir: &Path) -> Result<Self> {
        let server = Server::start("redis-server", &[], dir, |port| {
            format!("port {port}{CONFIG}")
        })?;
        Ok(Self {
            server,
            from: "-".into(),
        })
    }

    fn command(&mut self, words: &[&str]) -> Result<()> {
        write!(self.server.out, "*{}\r\n", words.len())?;
        for word in words {
            write!(self.server.out, "${}\r\n{word}\r\n", word.len())?;
        }
        Ok(())
    }

    /// Reads an integer, or the length at the start of a string or an array, according to `kind`.
    fn number(&mut self, kind: char) -> Result<usize> {
        let line = self.server.line()?;
        let number = line
            .strip_prefix(kind)
            .and_then(|digits| digits.parse().ok());
        number.with_context(|| format!("Redis answered {line}"))
    }

    fn status(&mut self, due: &str) -> Result<()> {
        let line = self.server.line()?;
        ensure!(line == due, "Redis answered {line}");
        Ok(())
    }

    fn array(&mut self, due: usize) -> Result<()> {
        let length = self.number('*')?;
        ensure!(
            length == due,
            "Redis answered with {length} items, not {due}"
        );
        Ok(())
    }

    fn string(&mut self) -> Result<&[u8]> {
        let length = self.number('$')?;
        self.server.blob(length)
    }
}

/// The part of an `XADD` that comes before its message.
fn xadd_head(records: &Records) -> String {
    format!(
        "*5\r\n$4\r\nXADD\r\n$1\r\ns\r\n$1\r\n*\r\n$1\r\nr\r\n${}\r\n",
        records.message_size()
    )
}

impl Client for Redis {
    fn burst(&self) -> usize {
        4096
    }

    fn publish(&mut self, records: &mut Records, count: usize) -> Result<()> {
        // Redis syncs after each read from a connection, and one read is only some tens of KiB. In
        // a transaction the whole burst shares one sync, and the rate is about three times as high.
        let transaction = count > 1;
        let head = xadd_head(records);
        if transaction {
            self.command(&["MULTI"])?;
        }
        for _ in 0..count {
            self.server.out.extend(head.as_bytes());
            records.append_next(&mut self.server.out);
            self.server.out.extend(b"\r\n");
        }
        if transaction {
            self.command(&["EXEC"])?;
        }
        self.server.flush()
    }

    fn confirm(&mut self, count: usize) -> Result<()> {
        if count > 1 {
            self.status("+OK")?;
            (0..count).try_for_each(|_| self.status("+QUEUED"))?;
            self.array(count)?;
        }
        (0..count).try_for_each(|_| self.string().map(drop))
    }

    fn stored(&mut self) -> Result<u64> {
        self.command(&["XLEN", "s"])?;
        self.server.flush()?;
        Ok(self.number(':')? as u64)
    }

    fn read_back(&mut self, count: usize, check: CheckMessage) -> Result<()> {
        self.command(&[
            "XRANGE",
            "s",
            &self.from.clone(),
            "+",
            "COUNT",
            &count.to_string(),
        ])?;
        self.server.flush()?;
        self.array(count)?;
        for _ in 0..count {
            // An entry is [id, [field, value]].
            self.array(2)?;
            self.from = format!("({}", str::from_utf8(self.string()?)?);
            self.array(2)?;
            self.string()?;
            check(self.string()?)?;
        }
        Ok(())
    }

    fn connect_writer(&self, _: usize) -> Result<TcpStream> {
        Ok(TcpStream::connect(self.server.address)?)
    }

    fn writer_request(&self, _: usize, records: &mut Records, out: &mut Vec<u8>) {
        out.extend(xadd_head(records).as_bytes());
        records.append_next(out);
        out.extend(b"\r\n");
    }

    /// The answer is the entry's id, as a line with its length and a line with its text.
    fn parse_for_writer(input: &[u8], _: &mut Vec<u8>) -> Result<Option<ServerMessage>> {
        let Some((length, rest)) = split_line(input) else {
            return Ok(None);
        };
        ensure!(
            length.starts_with(b"$"),
            "Redis answered {}",
            length.escape_ascii()
        );
        Ok(split_line(rest).map(|(_, rest)| ServerMessage {
            len: input.len() - rest.len(),
            is_acknowledgement: true,
        }))
    }
}
