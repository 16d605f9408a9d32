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

/// Writes each value as one line of JSON.
pub fn print_json_lines(values: &[impl serde::Serialize]) -> Result<()> {
    for value in values {
        print_json(value)?;
    }
    Ok(())
}

/// Writes a line of titles and the rows, in aligned columns.
pub fn print_table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut lines = vec![titles.map(String::from)];
    lines.extend(rows);
    print(align_columns(&lines))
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
                    write!(f, "{}", c.escape_default())?;
                } else {
                    f.write_char(c)?;
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

/// Escapes the control characters in text that a user has chosen, such as a name.
pub fn escaped(text: &str) -> String {
    EscapedBytes(text.as_bytes()).to_string()
}

pub fn yes_or_no(is_yes: bool) -> String {
    if is_yes { "yes" } else { "no" }.into()
}

/// Formats a number with commas between the thousands.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Formats a count with its noun, such as `1 gap` or `1,200 batches`.
pub fn counted(number: u64, noun: &str) -> String {
    let ending = if number == 1 {
        ""
    } else if noun.ends_with("ch") {
        "es"
    } else {
        "s"
    };
    format!("{} {noun}{ending}", grouped(number))
}

/// Formats rows in aligned columns, two spaces apart.
pub fn align_columns<const N: usize>(rows: &[[String; N]]) -> String {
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
