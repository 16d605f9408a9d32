//! The `embarcadero` command line. Each subcommand has a module of its name, and the other modules
//! hold the flags and the output helpers that subcommands share.

mod backup;
mod broker;
mod clean;
mod client;
mod cluster;
mod completions;
mod config;
mod consume;
mod cursor;
mod demo;
mod doctor;
mod follow;
mod group;
mod handover;
mod lines;
mod listen;
mod logging;
mod one_batch;
mod output;
mod progress_bar;
mod publish;
mod read;
mod record_input;
mod record_json;
mod repair;
mod resume;
mod serve;
mod service;
mod status;
mod stream;
mod stream_settings;
mod systemd;
mod target;
mod token;
mod top;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use embarcadero_io::heap;
use embarcadero_server::settings::ProcessLimits;
use target::{DataDirFlag, TargetLogFlags};

/// One total order for many writers, at memory speed.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "Example:\n  embarcadero demo"
)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run the whole system, with faults injected, in a temporary directory
    Demo(demo::DemoCommandArgs),
    /// Run the sequencer and the journal for a directory, and with --listen also brokers
    Serve(serve::ServeCommandArgs),
    /// Serve a log on this host over TCP, from a separate process
    Broker(broker::BrokerCommandArgs),
    /// Keep a copy of a remote log, and serve reads from the copy
    Follow(follow::FollowCommandArgs),
    /// Add or remove the members of a cluster
    Cluster(cluster::ClusterCommandArgs),
    /// Make another member of a cluster or a committee the active one
    Handover(handover::HandoverCommandArgs),
    /// Publish one record for each line of a file or of standard input
    Publish(publish::PublishCommandArgs),
    /// Print records, one on each line
    Read(read::ReadCommandArgs),
    /// Join a group, and run a command for each record
    Consume(consume::ConsumeCommandArgs),
    /// Show the state of a log; exits 0 only while a sequencer or a follower is serving
    Status(status::StatusCommandArgs),
    /// Watch a log live: rates, latency, lanes, shards, held batches and readers
    Top(top::TopCommandArgs),
    /// Create, list, trim or delete streams, erase records, and manage settings and members
    Stream(stream::StreamCommandArgs),
    /// Remove from the log's files all that has been deleted, has expired or is superseded
    Clean(clean::CleanCommandArgs),
    /// Show or change the state of named clients
    Client(client::ClientCommandArgs),
    /// Show or change readers' saved positions
    Cursor(cursor::CursorCommandArgs),
    /// Create, show or delete groups, whose workers share the records of some streams
    Group(group::GroupCommandArgs),
    /// Create, list, rotate or revoke the tokens with which clients authenticate
    Token(token::TokenCommandArgs),
    /// Check every checksum and every ordering invariant of a journal
    Verify(verify::VerifyCommandArgs),
    /// Show what repairing a damaged journal would lose, and with --yes repair it
    Repair(repair::RepairCommandArgs),
    /// Copy a log, whose server may be running, into a new directory
    Backup(backup::BackupCommandArgs),
    /// Print the effective settings, as TOML
    Config(config::ConfigCommandArgs),
    /// Check this host for problems with safety or speed, and show their fixes
    Doctor(doctor::DoctorCommandArgs),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::CompletionsCommandArgs),
    #[command(subcommand, hide = true)]
    DemoPart(demo::DemoChildCommand),
}

/// Reports a usage mistake that the parser cannot detect, and exits with status 2.
fn exit_with_usage_error(message: &str) -> ! {
    Cli::command()
        .error(clap::error::ErrorKind::ArgumentConflict, message)
        .exit()
}

/// Runs the command line.
pub fn main() -> ExitCode {
    let is_address_space_limited = ProcessLimits::current().address_space.is_some();
    heap::limit_arenas(if is_address_space_limited { 1 } else { 4 });
    let result = match Cli::parse().command {
        CliCommand::Demo(command) => command.run(),
        CliCommand::Serve(command) => command.run(),
        CliCommand::Broker(command) => command.run(),
        CliCommand::Follow(command) => command.run(),
        CliCommand::Cluster(command) => command.run(),
        CliCommand::Handover(command) => command.run(),
        CliCommand::Token(command) => command.run(),
        CliCommand::Publish(command) => command.run(),
        CliCommand::Read(command) => command.run(),
        CliCommand::Consume(command) => command.run(),
        CliCommand::Group(command) => command.run(),
        CliCommand::Status(command) => command.run(),
        CliCommand::Stream(command) => command.run(),
        CliCommand::Clean(command) => command.run(),
        CliCommand::Client(command) => command.run(),
        CliCommand::Cursor(command) => command.run(),
        CliCommand::Verify(command) => command.run(),
        CliCommand::Repair(command) => command.run(),
        CliCommand::Backup(command) => command.run(),
        CliCommand::Config(command) => command.run(),
        CliCommand::Top(command) => command.run(),
        CliCommand::Doctor(command) => command.run(),
        CliCommand::Completions(command) => command.run(),
        CliCommand::DemoPart(command) => command.run(),
    };
    progress_bar::clear();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("error: {error}"));
            if let Some(help) = error.help() {
                output::note(format_args!("help: {help}"));
            }
            ExitCode::FAILURE
        }
    }
}
