//! The `embarcadero` command: one file for each of its commands.

mod backup;
mod bar;
mod broker;
mod client;
mod completions;
mod config;
mod cursor;
mod demo;
mod doctor;
mod follow;
mod handover;
mod lines;
mod logging;
mod output;
mod publish;
mod read;
mod repair;
mod resume;
mod serve;
mod service;
mod status;
mod stream;
mod supervisor;
mod target;
mod token;
mod top;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use embarcadero_io::heap;
use embarcadero_server::settings::ProcessLimits;
use target::{Directory, Target};

/// One total order for many writers, at memory speed.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Example:\n  embarcadero demo"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole system, with faults injected, in a temporary directory
    Demo(demo::Demo),
    /// Run the sequencer and the journal for a directory, and brokers if asked
    Serve(serve::Serve),
    /// Serve a log on this host over TCP, from a process of its own
    Broker(broker::Broker),
    /// Keep a copy of a log on another host, and serve reads from it
    Follow(follow::Follow),
    /// Make another member of a committee the active one
    Handover(handover::Handover),
    /// Publish one record for each line of a file or of standard input
    Publish(publish::Publish),
    /// Print records, one on each line
    Read(read::Read),
    /// Show the state of a log; exits 0 only while a sequencer is serving
    Status(status::Status),
    /// Watch a log live: rates, latency, lanes, shards, sessions that are holding, and readers
    Top(top::Top),
    /// Create or show streams, and say who their members are
    Stream(stream::Stream),
    /// Show or change the state of named clients
    Client(client::Client),
    /// Show or change readers' saved positions
    Cursor(cursor::Cursor),
    /// Make, show or revoke the tokens with which clients authenticate
    Token(token::Token),
    /// Check every checksum and every ordering invariant of a journal
    Verify(verify::Verify),
    /// Show what it would cost to go on from a damaged journal, and with --yes do it
    Repair(repair::Repair),
    /// Copy a log, whose server may be running, into a new directory
    Backup(backup::Backup),
    /// Print the settings in force, as TOML
    Config(config::Config),
    /// Check this host for what affects safety or speed, and say how to fix it
    Doctor(doctor::Doctor),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Completions),
    #[command(subcommand, hide = true)]
    DemoPart(demo::Part),
}

/// Reports a usage mistake that the parser cannot detect, and exits with status 2.
fn wrong_usage(message: &str) -> ! {
    Cli::command()
        .error(clap::error::ErrorKind::ArgumentConflict, message)
        .exit()
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let is_address_space_limited = ProcessLimits::current().address_space.is_some();
    heap::limit_arenas(if is_address_space_limited { 1 } else { 4 });
    let done = match Cli::parse().command {
        Command::Demo(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Broker(command) => command.run(),
        Command::Follow(command) => command.run(),
        Command::Handover(command) => command.run(),
        Command::Token(command) => command.run(),
        Command::Publish(command) => command.run(),
        Command::Read(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Stream(command) => command.run(),
        Command::Client(command) => command.run(),
        Command::Cursor(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Repair(command) => command.run(),
        Command::Backup(command) => command.run(),
        Command::Config(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Completions(command) => command.run(),
        Command::DemoPart(part) => part.run(),
    };
    bar::clear();
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            error
                .help()
                .inspect(|help| output::note(format_args!("help: {help}")));
            ExitCode::FAILURE
        }
    }
}
