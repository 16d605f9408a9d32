//! Logging for the commands that run until they are stopped. A separate thread writes the lines,
//! and lines are dropped if it falls behind, so that nothing waits for a reader of standard error.

use std::io::{self, Write};

use clap::{Args, ValueEnum};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use super::progress_bar;
use crate::Result;

/// The most lines that may wait to be written.
const BACKLOG: usize = 1024;

#[derive(Args)]
pub struct LoggingFlags {
    /// The format of the log lines on standard error
    #[arg(long, default_value = "text", value_name = "FORMAT")]
    log_format: LogFormatFlag,
    /// The lowest severity that is logged
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LogLevelFlag,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormatFlag {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogLevelFlag {
    Info,
    Warn,
    Error,
}

struct StderrLogWriter;

impl Write for StderrLogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        progress_bar::suspend(|| io::stderr().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LoggingFlags {
    /// Sets up logging and runs a command. In the JSON format, the command's final error is also
    /// logged as an object.
    pub fn run_with_logging(&self, command: impl FnOnce() -> Result<()>) -> Result<()> {
        let guard = self.start();
        let result = command();
        if let (LogFormatFlag::Json, Err(error)) = (self.log_format, &result) {
            tracing::error!(code = %error.code(), help = error.help(), "{}", error.message());
            drop(guard);
            std::process::exit(1);
        }
        result
    }

    /// Installs the subscriber. Dropping the guard writes out the remaining lines.
    fn start(&self) -> WorkerGuard {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(BACKLOG)
            .thread_name("emb-log")
            .finish(StderrLogWriter);
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(writer)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            LogFormatFlag::Text => lines.with_ansi(false).boxed(),
            LogFormatFlag::Json => lines
                .json()
                .flatten_event(true)
                .with_thread_names(true)
                .boxed(),
        };
        let level = match self.log_level {
            LogLevelFlag::Info => LevelFilter::INFO,
            LogLevelFlag::Warn => LevelFilter::WARN,
            LogLevelFlag::Error => LevelFilter::ERROR,
        };
        // A member logs Raft's changes in its own words.
        let filter = Targets::new()
            .with_default(level)
            .with_target("openraft", LevelFilter::OFF);
        tracing_subscriber::registry()
            .with(lines.with_filter(filter))
            .with(progress_bar::layer())
            .init();
        guard
    }
}

/// Sets up only the progress bar, for commands that do not log.
pub fn init_progress_only() {
    tracing_subscriber::registry()
        .with(progress_bar::layer())
        .init();
}
