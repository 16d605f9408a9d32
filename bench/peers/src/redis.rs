//! Redis Streams, with the append-only file synced before each acknowledgement.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::record::Records;
use crate::server::{Client, Server};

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

impl Client for Redis {
    fn burst(&self) -> usize {
        4096
    }

    fn publish(&mut self, records: &mut Records, count: usize) -> Result<()> {
        // Redis syncs after each read from a connection, and one read is only some tens of KiB. In
        // a transaction the whole burst shares one sync, and the rate is about three times as high.
        let transaction = count > 1;
        let head = format!(
            "*5\r\n$4\r\nXADD\r\n$1\r\ns\r\n$1\r\n*\r\n$1\r\nr\r\n${}\r\n",
            records.size()
        );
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

    fn read_back(&mut self, records: &mut Records, count: usize) -> Result<()> {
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
            records.check_next(self.string()?)?;
        }
        Ok(())
    }
}
