//! Cutting input into records. A record is a line without its end; every other byte is kept.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use crate::client::TOO_LARGE_HELP;
use crate::node::progress;
use crate::{Error, ErrorCode, Result, sys};

const READ_SIZE: usize = 256 << 10;

/// Opens a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<File> {
    if path == Path::new("-") {
        return io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(File::from)
            .map_err(Error::system("use standard input"));
    }
    let file = File::open(path).and_then(|file| match file.metadata()?.is_dir() {
        true => Err(ErrorKind::IsADirectory.into()),
        false => Ok(file),
    });
    file.map_err(Error::file("read", path))
}

pub struct Lines {
    input: File,
    /// With none, the whole input is one record.
    delimiter: Option<u8>,
    max_record: usize,
    buffer: Vec<u8>,
    /// The bytes at the start of the buffer: a record whose end has not come yet.
    partial: usize,
    records: u64,
    /// The bytes so far, and all of them if that is known. With `None`, someone is typing them.
    extent: Option<(u64, u64)>,
}

impl Lines {
    pub fn new(input: File, delimiter: Option<u8>, max_record: usize) -> Self {
        let size = input.metadata().ok().filter(|it| it.is_file()).map_or(u64::MAX, |it| it.len());
        let extent = (!input.is_terminal()).then_some((0, size));
        Self { input, delimiter, max_record, buffer: Vec::new(), partial: 0, records: 0, extent }
    }

    /// Waits for input or its end, and says whether that has come in time.
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        sys::is_readable(&self.input, timeout)
    }

    /// Reads once, and calls `each` with the records that this completes. Says whether more may come.
    pub fn read(&mut self, mut each: impl FnMut(&[u8]) -> Result<()>) -> Result<bool> {
        self.buffer.resize(self.buffer.len().max(self.partial + READ_SIZE), 0);
        let filled = match self.input.read(&mut self.buffer[self.partial..][..READ_SIZE]) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            read => self.partial + read.map_err(Error::system("read the input"))?,
        };
        if let Some((read, size)) = &mut self.extent {
            *read += (filled - self.partial) as u64;
            progress::report("publishing", "bytes", *read, *size);
        }
        if filled == self.partial {
            if filled > 0 || self.delimiter.is_none() {
                each(&self.buffer[..filled])?;
            }
            return Ok(false);
        }
        let mut start = 0;
        if let Some(delimiter) = self.delimiter {
            for end in memchr::memchr_iter(delimiter, &self.buffer[self.partial..filled]) {
                let record = &self.buffer[start..self.partial + end];
                self.check(record.len())?;
                each(record)?;
                self.records += 1;
                start = self.partial + end + 1;
            }
        }
        self.check(filled - start)?;
        if start > 0 {
            self.buffer.copy_within(start..filled, 0);
        }
        self.partial = filled - start;
        Ok(true)
    }

    #[inline]
    fn check(&self, len: usize) -> Result<()> {
        if len <= self.max_record {
            return Ok(());
        }
        let what =
            self.delimiter.map_or("the input".into(), |_| format!("line {}", self.records + 1));
        let why = format!("{what} is longer than the largest record, {} bytes", self.max_record);
        Err(Error::new(ErrorCode::TooLarge, why).with_help(TOO_LARGE_HELP))
    }
}
