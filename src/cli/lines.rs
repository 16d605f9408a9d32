//! Splits input into records. A record is a line without its terminator; every other byte is kept.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use embarcadero_client::TOO_LARGE_HELP;
use embarcadero_protocol::records;
use embarcadero_storage::progress;
use wide::u8x16;

use crate::{Batch, Error, ErrorCode, Result};

const READ_SIZE: usize = 256 << 10;
/// The bytes that are searched at once.
const BLOCK: usize = 64;

/// Opens a file, or standard input for `-`.
pub fn open(path: &Path) -> Result<File> {
    if path == Path::new("-") {
        return io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .map(File::from)
            .map_err(Error::system("use standard input"));
    }
    let file = File::open(path).and_then(|file| {
        if file.metadata()?.is_dir() {
            Err(ErrorKind::IsADirectory.into())
        } else {
            Ok(file)
        }
    });
    file.map_err(Error::file("read", path))
}

/// One record, borrowed from the input buffer.
#[derive(Clone, Copy)]
pub struct InputLine<'a> {
    /// The record's bytes and the rest of the buffer, so that a short record can be copied with one
    /// fixed-size move.
    padded: &'a [u8],
    len: usize,
}

impl<'a> InputLine<'a> {
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        &self.padded[..self.len]
    }

    /// The batch must have no record with attributes.
    #[inline(always)]
    pub fn add_to(self, batch: &mut Batch) {
        records::append_first(&mut batch.framed, self.padded, self.len);
        batch.records += 1;
    }
}

/// Returns a mask with a bit for each byte of `block` that equals `delimiter`. Lines are short, so
/// a separate search for each line would be mostly overhead.
#[inline]
fn delimiter_mask(block: &[u8; BLOCK], delimiter: u8) -> u64 {
    let bits = |&bytes| {
        u8x16::from_array(bytes)
            .simd_eq(u8x16::splat(delimiter))
            .to_bitmask()
    };
    block
        .as_chunks()
        .0
        .iter()
        .rfold(0, |later, bytes| later << 16 | u64::from(bits(bytes)))
}

/// How much of the input has been read, for the progress bar.
struct InputBytesRead {
    read: u64,
    /// `u64::MAX` if the size is unknown.
    size: u64,
}

/// Reads a file or a pipe, and splits its bytes into records.
pub struct LineSplitter {
    input: File,
    /// With `None`, the whole input is one record.
    delimiter: Option<u8>,
    max_record: usize,
    /// Larger than `max_record` if the lines are JSON.
    pub max_line: usize,
    buffer: Vec<u8>,
    /// The length of the unfinished record at the start of the buffer.
    partial_len: usize,
    records: u64,
    /// `None` for a terminal, where a progress bar would disturb typing.
    progress: Option<InputBytesRead>,
}

impl LineSplitter {
    pub fn new(input: File, delimiter: Option<u8>, max_record: usize) -> Self {
        let size = match input.metadata() {
            Ok(metadata) if metadata.is_file() => metadata.len(),
            _ => u64::MAX,
        };
        let progress = (!input.is_terminal()).then_some(InputBytesRead { read: 0, size });
        Self {
            input,
            delimiter,
            max_record,
            max_line: max_record,
            buffer: Vec::new(),
            partial_len: 0,
            records: 0,
            progress,
        }
    }

    /// Waits for input or its end. Returns false if `timeout` passes first.
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        embarcadero_io::wait_until_readable(&self.input, timeout)
    }

    /// Reads once, and calls `each` with the records that the read completes. Returns false at the
    /// end of the input.
    pub fn read(&mut self, mut each: impl FnMut(InputLine) -> Result<()>) -> Result<bool> {
        self.buffer.resize(
            self.buffer.len().max(self.partial_len + READ_SIZE + BLOCK),
            0,
        );
        let filled = match self
            .input
            .read(&mut self.buffer[self.partial_len..][..READ_SIZE])
        {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            read => self.partial_len + read.map_err(Error::system("read the input"))?,
        };
        if let Some(InputBytesRead { read, size }) = &mut self.progress {
            *read += (filled - self.partial_len) as u64;
            progress::report("publishing", "bytes", *read, *size);
        }
        if filled == self.partial_len {
            if filled > 0 || self.delimiter.is_none() {
                each(InputLine {
                    padded: &self.buffer,
                    len: filled,
                })?;
            }
            return Ok(false);
        }
        let mut start = 0;
        if let Some(delimiter) = self.delimiter {
            let blocks = self.buffer[self.partial_len..].as_chunks().0;
            for (block, at) in blocks.iter().zip((self.partial_len..filled).step_by(BLOCK)) {
                // The last block may reach past `filled`, into bytes of an earlier read.
                let was_read = u64::MAX >> (at + BLOCK).saturating_sub(filled);
                let mut ends = delimiter_mask(block, delimiter) & was_read;
                while ends != 0 {
                    let end = at + ends.trailing_zeros() as usize;
                    self.check_length(end - start)?;
                    each(InputLine {
                        padded: &self.buffer[start..],
                        len: end - start,
                    })?;
                    self.records += 1;
                    start = end + 1;
                    // Clear the lowest set bit.
                    ends &= ends - 1;
                }
            }
        }
        self.check_length(filled - start)?;
        if start > 0 {
            self.buffer.copy_within(start..filled, 0);
        }
        self.partial_len = filled - start;
        Ok(true)
    }

    #[inline]
    fn check_length(&self, len: usize) -> Result<()> {
        if len <= self.max_line {
            Ok(())
        } else {
            Err(self.too_long())
        }
    }

    #[cold]
    fn too_long(&self) -> Error {
        let what = match self.delimiter {
            Some(_) => format!("line {}", self.records + 1),
            None => "the input".into(),
        };
        let why = format!(
            "{what} is longer than the largest record, {} bytes",
            self.max_record
        );
        Error::new(ErrorCode::TooLarge, why).with_help(TOO_LARGE_HELP)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    /// The last read is short, so the buffer still holds delimiters from the previous read.
    #[test]
    fn lines_of_every_length_are_found_at_every_offset_and_none_in_stale_bytes() {
        let seed = fastrand::u64(..);
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let line = |_| {
            (0..random.usize(..200))
                .map(|_| random.u8(b'\x0b'..))
                .collect()
        };
        let expected: Vec<Vec<u8>> = (0..8000).map(line).chain([b"last".into()]).collect();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&expected.join(&b'\n'))
            .and_then(|()| file.rewind())
            .unwrap();

        let mut lines = LineSplitter::new(file, Some(b'\n'), 200);
        let mut batch = Batch::new();
        let mut add = |line: InputLine| {
            line.add_to(&mut batch);
            Ok(())
        };
        while lines.read(&mut add).unwrap() {}
        assert!(batch.records().eq(expected.iter().map(Vec::as_slice)));
    }
}
