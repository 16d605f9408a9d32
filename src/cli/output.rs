//! Output for terminals and pipes. A closed pipe is not an error, and control characters in users'
//! text are escaped before they reach a terminal.

use std::fmt::{self, Display, Write as _};
use std::io::{self, ErrorKind, Write};

use super::progress_bar;
use crate::{Error, Result};

/// Writes a line to standard output.
pub fn print(text: impl Display) -> Result<()> {
    progress_bar::clear();
    ignore_broken_pipe(writeln!(io::stdout(), "{text}"))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string(value).map_err(Error::system("write JSON"))?)
}

/// Writes a line to standard error, and ignores a failure.
pub fn note(text: impl Display) {
    let _ = progress_bar::suspend(|| writeln!(io::stderr(), "{text}"));
}

pub fn ignore_broken_pipe(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(Error::system("write to standard output")),
    }
}

/// Displays bytes with control characters and invalid UTF-8 as escapes.
pub struct EscapedBytes<'a>(pub &'a [u8]);

impl Display for EscapedBytes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                if c.is_control() && c != '\t' {
                    write!(f, "{}", c.escape_default())
                } else {
                    f.write_char(c)
                }?;
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

/// Formats a number with commas between the thousands.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Formats a count with its noun, such as `1 gap` or `1,200 batches`.
pub fn counted(number: u64, thing: &str) -> String {
    let ending = match number {
        1 => "",
        _ if thing.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{} {thing}{ending}", grouped(number))
}

/// Formats rows in aligned columns, two spaces apart.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
