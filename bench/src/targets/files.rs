//! The rows in which commands move a file of real text: ours beside `dd` and `cat`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use embarcadero::Sequencer;
use tempfile::TempDir;

use super::TargetsBench;
use super::compare::Measurement;
use crate::embarcadero;

/// Larger files are left out, since they are tables that some program has generated.
const LARGEST: u64 = 256 << 10;

/// The text, and a log that has it.
pub struct TextCorpus {
    dir: TempDir,
    size: u64,
}

impl TextCorpus {
    fn text(&self) -> PathBuf {
        self.dir.path().join("text")
    }

    fn log(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    /// Times a command that moves the text.
    fn time(&self, command: &mut Command) -> Result<Measurement> {
        let since = Instant::now();
        let status = command.stdout(Stdio::null()).status()?;
        ensure!(status.success(), "{command:?} has failed");
        Ok(Measurement::Rate(
            self.size as f64 / since.elapsed().as_secs_f64(),
        ))
    }

    fn publish(&self, options: &TargetsBench, dir: &Path) -> Result<Measurement> {
        let sequencer = Sequencer::start(dir, &options.settings(true)?)?;
        let figure = self.time(embarcadero("publish", dir).arg(self.text()))?;
        sequencer.stop()?;
        self.check(dir).map(|()| figure)
    }

    /// Fails unless `read` gives the text back. That leaves both in the page cache.
    fn check(&self, dir: &Path) -> Result<()> {
        let mut read = embarcadero("read", dir).stdout(Stdio::piped()).spawn()?;
        let compared = Command::new("cmp")
            .arg(self.text())
            .stdin(read.stdout.take().expect("it is piped"))
            .status()?;
        ensure!(
            read.wait()?.success() && compared.success(),
            "the log differs from the text"
        );
        Ok(())
    }
}

fn find_texts(dir: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(dir)
        .with_context(|| format!("cannot read {dir:?}; name some text with --text"))?
    {
        let (path, metadata) = entry.and_then(|it| Ok((it.path(), it.metadata()?)))?;
        if metadata.is_dir() {
            find_texts(&path, found)?
        } else {
            found.extend(
                (metadata.is_file() && (1..=LARGEST).contains(&metadata.len())).then_some(path),
            )
        }
    }
    Ok(())
}

fn corpus(options: &TargetsBench) -> Result<&TextCorpus> {
    if let Some(corpus) = options.corpus.get() {
        return Ok(corpus);
    }
    let cargo = std::env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    let source = options
        .text
        .clone()
        .unwrap_or_else(|| cargo.unwrap_or_default().join("registry/src"));
    let mut paths = Vec::new();
    find_texts(&source, &mut paths)?;
    paths.sort();
    let texts = || {
        paths
            .iter()
            .filter_map(|path| fs::read_to_string(path).ok())
    };
    ensure!(texts().next().is_some(), "{source:?} has no text");

    let mut corpus = TextCorpus {
        dir: options.scratch()?,
        size: 0,
    };
    let mut lines = 0;
    let mut file = BufWriter::new(File::create(corpus.text())?);
    for text in std::iter::repeat_with(texts).flatten() {
        let text = text.strip_suffix('\n').unwrap_or(&text);
        writeln!(file, "{text}")?;
        corpus.size = corpus.size + text.len() as u64 + 1;
        lines += text.split('\n').count();
        if corpus.size >= options.text_size.0 {
            break;
        }
    }
    file.into_inner()?.sync_all()?;
    eprintln!("  the text has {} bytes in {lines} lines", corpus.size);
    corpus.publish(options, &corpus.log())?;
    Ok(options.corpus.get_or_init(|| corpus))
}

/// With the text in the page cache.
fn warm_corpus(options: &TargetsBench) -> Result<&TextCorpus> {
    let corpus = corpus(options)?;
    corpus
        .time(Command::new("cat").arg(corpus.text()))
        .map(|_| corpus)
}

pub fn publish(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    warm_corpus(options)?.publish(options, dir.path())
}

pub fn dd(options: &TargetsBench) -> Result<Measurement> {
    let dir = options.scratch()?;
    let corpus = warm_corpus(options)?;
    let paths = [
        format!("if={}", corpus.text().display()),
        format!("of={}/copy", dir.path().display()),
    ];
    corpus.time(
        Command::new("dd")
            .args(paths)
            .args(["bs=8M", "conv=fsync", "status=none"]),
    )
}

pub fn read(options: &TargetsBench) -> Result<Measurement> {
    let corpus = corpus(options)?;
    corpus.check(&corpus.log())?;
    corpus.time(&mut embarcadero("read", &corpus.log()))
}

pub fn cat(options: &TargetsBench) -> Result<Measurement> {
    let corpus = warm_corpus(options)?;
    corpus.time(Command::new("cat").arg(corpus.text()))
}
