//! The lines that the demo's clients publish.

use std::fs;
use std::io::Write;
use std::path::Path;

use embarcadero_client::TOO_LARGE_HELP;

use crate::cli::lines::{self, LineSplitter};
use crate::{Batch, Error, ErrorCode, Result};

const FILE: &str = "input";
const ORDERS: usize = 1_000_000;
/// The input is cut into about this many batches, which is enough to show reordering. A large input
/// gives more, because no batch exceeds `BATCH_SIZE`.
const BATCHES: usize = 4000;
const BATCH_SIZE: usize = 4 << 10;

pub struct DemoInput {
    /// Every line ends with a newline.
    text: Vec<u8>,
    pub is_truncated: bool,
}

impl DemoInput {
    /// Reads the lines of a file, and stops after about `max_size` bytes.
    pub fn read(path: &Path, max_record: usize, max_size: usize) -> Result<Self> {
        let mut lines = LineSplitter::new(lines::open(path)?, Some(b'\n'), max_record);
        let mut text = Vec::new();
        let mut more = true;
        while more && text.len() < max_size {
            more = lines.read(|line| {
                text.extend_from_slice(line.bytes());
                text.push(b'\n');
                Ok(())
            })?;
        }
        if text.is_empty() {
            return Err(Error::invalid(format!(
                "{path:?} is empty, so there is nothing to publish"
            )));
        }
        Ok(Self {
            text,
            is_truncated: more,
        })
    }

    pub fn generate_orders(max_size: usize) -> Self {
        let mut text = Vec::new();
        let mut random = fastrand::Rng::with_seed(1);
        for id in 1..=ORDERS {
            if text.len() >= max_size {
                break;
            }
            let side = ["buy", "sell"][random.usize(..2)];
            let symbol = ["ACME", "GLOBEX", "INITECH", "UMBRA"][random.usize(..4)];
            let lots = random.u32(1..50);
            let cents = random.u32(9_500..10_500);
            writeln!(
                text,
                "order {id} {side} {lots}00 {symbol} at {}.{:02}",
                cents / 100,
                cents % 100
            )
            .expect("writing to a vector cannot fail");
        }
        Self {
            text,
            is_truncated: false,
        }
    }

    /// Writes the lines to a file in `dir`, from which the child processes load them.
    pub fn save(&self, dir: &Path, max_record: usize) -> Result<()> {
        if let Some(index) = self.lines().position(|line| line.len() > max_record) {
            let why = format!(
                "line {} is longer than the largest record, {max_record} bytes",
                index + 1
            );
            return Err(Error::new(ErrorCode::TooLarge, why).with_help(TOO_LARGE_HELP));
        }
        fs::write(dir.join(FILE), &self.text).map_err(Error::file("write to", dir))
    }

    pub fn load(dir: &Path) -> Result<Self> {
        Ok(Self {
            text: fs::read(dir.join(FILE)).map_err(Error::file("read from", dir))?,
            is_truncated: false,
        })
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    pub fn lines(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.text).map(move |end| {
            let line = &self.text[start..end];
            start = end + 1;
            line
        })
    }

    pub fn batches(&self) -> Vec<Batch> {
        let size = (self.text.len() / BATCHES).min(BATCH_SIZE);
        let mut batches = Vec::<Batch>::new();
        for line in self.lines() {
            match batches
                .last_mut()
                .filter(|batch| batch.size() + line.len() < size)
            {
                Some(batch) => batch.push(line),
                None => batches.push_mut(Batch::new()).push(line),
            }
        }
        batches
    }
}
