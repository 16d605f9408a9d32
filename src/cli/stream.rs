//! `stream`: creates and lists streams, and manages the members of private ones.

use clap::{Args, Subcommand};

use super::TargetLogFlags;
use super::output::{self, escaped, yes_or_no};
use crate::{Log, Result, Visibility};

#[derive(Args)]
#[command(
    after_help = "Example:\n  embarcadero stream create lobby --dir /tmp/log\n  \
    embarcadero stream create staff --private --dir /tmp/log\n  \
    embarcadero stream grant staff user:alice --dir /tmp/log"
)]
pub struct StreamCommandArgs {
    #[command(subcommand)]
    action: StreamSubcommand,
    #[command(flatten)]
    target: TargetLogFlags,
    /// Print one JSON object for each stream or member
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum StreamSubcommand {
    /// Create streams; a stream that already exists is left unchanged
    #[command(after_help = "Example:\n  embarcadero stream create lobby --dir /tmp/log")]
    Create {
        /// The streams' names, of 1 to 255 bytes each
        #[arg(value_name = "S", required = true)]
        names: Vec<String>,
        /// Let only members write and read the streams. A new private stream has no members
        #[arg(long)]
        private: bool,
    },
    /// Show every stream
    #[command(after_help = "Example:\n  embarcadero stream list --dir /tmp/log")]
    List,
    /// Make an actor a member of a private stream
    #[command(after_help = "Example:\n  embarcadero stream grant staff user:alice --dir /tmp/log")]
    Grant(StreamMemberArgs),
    /// Remove a member from a private stream, and stop its readers that follow the stream
    #[command(after_help = "Example:\n  embarcadero stream revoke staff user:alice --dir /tmp/log")]
    Revoke(StreamMemberArgs),
    /// Show the members of a private stream
    #[command(after_help = "Example:\n  embarcadero stream members staff --dir /tmp/log")]
    Members {
        /// The stream's name
        #[arg(value_name = "S")]
        stream: String,
    },
    /// Show the members that a repair has suspended; `grant` restores a member, and `revoke`
    /// removes it
    #[command(after_help = "Example:\n  embarcadero stream suspended --dir /tmp/log")]
    Suspended,
}

#[derive(Args)]
struct StreamMemberArgs {
    /// The stream's name
    #[arg(value_name = "S")]
    stream: String,
    /// user:NAME for a login or a --user token, or client:NAME for any other token
    actor: String,
}

impl StreamCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        match self.action {
            StreamSubcommand::Create { names, private } => create(&log, names, private, self.json),
            StreamSubcommand::List => list(&log, self.json),
            StreamSubcommand::Grant(member) => log.grant(&member.stream, &member.actor),
            StreamSubcommand::Revoke(member) => log.revoke(&member.stream, &member.actor),
            StreamSubcommand::Members { stream } => list_members(&log, &stream, self.json),
            StreamSubcommand::Suspended => list_suspended(&log, self.json),
        }
    }
}

fn create(log: &Log, names: Vec<String>, private: bool, json: bool) -> Result<()> {
    let visibility = if private {
        Visibility::Private
    } else {
        Visibility::Public
    };
    let streams = log.create_streams(names, visibility)?;
    if json {
        output::print_json_lines(&streams)?;
    }
    Ok(())
}

fn list(log: &Log, json: bool) -> Result<()> {
    let streams = log.streams()?;
    if json {
        return output::print_json_lines(&streams);
    }
    let rows = streams.iter().map(|stream| {
        [
            escaped(&stream.name),
            yes_or_no(stream.private),
            stream.last_seq.to_string(),
        ]
    });
    output::print_table(["NAME", "PRIVATE", "LAST RECORD"], rows)
}

fn list_members(log: &Log, stream: &str, json: bool) -> Result<()> {
    for actor in log.members(stream)? {
        if json {
            output::print_json(&serde_json::json!({ "actor": actor }))?;
        } else {
            output::print(escaped(&actor))?;
        }
    }
    Ok(())
}

fn list_suspended(log: &Log, json: bool) -> Result<()> {
    let members = log.suspended_members()?;
    if json {
        return output::print_json_lines(&members);
    }
    let rows = members
        .iter()
        .map(|member| [escaped(&member.stream), escaped(&member.actor)]);
    output::print_table(["STREAM", "ACTOR"], rows)
}
