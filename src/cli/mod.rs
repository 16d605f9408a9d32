//! The `embarcadero` command: one file for each of its commands.

mod backup;
mod client;
mod config;
mod cursor;
mod demo;
mod lines;
mod output;
mod publish;
mod read;
mod repair;
mod resume;
mod serve;
mod status;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::journal::{Directory, Disk};
use crate::protocol::StreamId;
use crate::{Error, ErrorCode, Log, Result};

/// One total order for many writers, at memory speed.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole system, with faults injected, in a temporary directory
    Demo(demo::Demo),
    /// Run the sequencer and the journal for a directory
    Serve(serve::Serve),
    /// Publish one record for each line of a file or of standard input
    Publish(publish::Publish),
    /// Print records, one on each line
    Read(read::Read),
    /// Show the state of a log; exits 0 only while a sequencer is serving
    Status(status::Status),
    /// Show or change the state of named clients
    Client(client::Client),
    /// Show or change readers' saved positions
    Cursor(cursor::Cursor),
    /// Check every checksum and every ordering invariant of a journal
    Verify(verify::Verify),
    /// Show what it would cost to go on from a damaged journal, and with --yes do it
    Repair(repair::Repair),
    /// Copy a log, whose server may be running, into a new directory
    Backup(backup::Backup),
    /// Print the settings in force, as TOML
    Config(config::Config),
    #[command(subcommand, hide = true)]
    DemoPart(demo::Part),
}

/// The log that a command works on.
#[derive(Args)]
struct Target {
    /// The log's data directory
    #[arg(long, env = "EMBARCADERO_DIR", global = true)]
    dir: Option<PathBuf>,
}

impl Target {
    fn dir(&self) -> &PathBuf {
        self.dir
            .as_ref()
            .unwrap_or_else(|| wrong_usage("name the log with --dir DIR, or EMBARCADERO_DIR"))
    }

    fn disk(&self) -> Result<Arc<dyn Disk>> {
        Ok(Arc::new(Directory::open(self.dir()).map_err(Error::file("open", self.dir()))?))
    }

    fn attach(&self) -> Result<Log> {
        Log::attach(self.dir())
    }
}

/// For a mistake that the parser cannot see. Exits with 2.
fn wrong_usage(message: &str) -> ! {
    Cli::command().error(clap::error::ErrorKind::ArgumentConflict, message).exit()
}

fn require_stream(name: &str) -> Result<()> {
    if name == StreamId::DEFAULT_NAME {
        return Ok(());
    }
    Err(Error::new(ErrorCode::UnknownStream, format!("there is no stream {name:?}"))
        .with_help(format!("this log has one stream, {:?}", StreamId::DEFAULT_NAME)))
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let done = match Cli::parse().command {
        Command::Demo(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Publish(command) => command.run(),
        Command::Read(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Client(command) => command.run(),
        Command::Cursor(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Repair(command) => command.run(),
        Command::Backup(command) => command.run(),
        Command::Config(command) => command.run(),
        Command::DemoPart(part) => part.run(),
    };
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            error.help().inspect(|help| output::note(format_args!("help: {help}")));
            ExitCode::FAILURE
        }
    }
}
