//! Logs, for the commands that run until they are stopped. A thread of its own writes them, and drops
//! them if it must, so that nothing waits for whoever reads standard error.

use std::io::{self, Write};

use clap::{Args, ValueEnum};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use super::bar;
use crate::Result;

/// Lines that wait to be written.
const BACKLOG: usize = 1024;

#[derive(Args)]
pub struct LogFlags {
    /// How lines on standard error look
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    log_format: Format,
    /// The least that is logged
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Info,
    Warn,
    Error,
}

struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bar::aside(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LogFlags {
    /// Runs a command. In JSON, even its last error is an object.
    pub fn around(&self, command: impl FnOnce() -> Result<()>) -> Result<()> {
        let (guard, done) = (self.start(), command());
        if let (Format::Json, Err(error)) = (self.log_format, &done) {
            tracing::error!(code = %error.code(), help = error.help(), "{}", error.message());
            drop(guard);
            std::process::exit(1);
        }
        done
    }

    /// Dropping the result writes out what is left.
    fn start(&self) -> WorkerGuard {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(BACKLOG)
            .thread_name("emb-log")
            .finish(Stderr);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(writer)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(false).boxed(),
            Format::Json => lines
                .json()
                .flatten_event(true)
                .with_thread_names(true)
                .boxed(),
        };
        let level = match self.log_level {
            Level::Info => LevelFilter::INFO,
            Level::Warn => LevelFilter::WARN,
            Level::Error => LevelFilter::ERROR,
        };
        tracing_subscriber::registry()
            .with(lines.with_filter(level))
            .with(bar::layer())
            .init();
        guard
    }
}

/// For any other command.
pub fn only_progress() {
    tracing_subscriber::registry().with(bar::layer()).init();
}
