//! `stream`: creates, lists and deletes streams, removes records, and manages settings and members.

use clap::{Args, Subcommand};

use super::TargetLogFlags;
use super::output::{self, escaped, yes_or_no};
use super::stream_settings::{StreamSettingsFlags, StreamSettingsJson};
use crate::{Error, ErrorCode, Log, Result, Stream, StreamSeq, StreamSettings, Visibility};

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
    /// Create streams; creating a stream that exists, with the same flags, does nothing
    #[command(after_help = "Example:\n  embarcadero stream create lobby --dir /tmp/log")]
    Create {
        /// The streams' names, of 1 to 255 bytes each
        #[arg(value_name = "S", required = true)]
        names: Vec<String>,
        /// Let only members write and read the streams. A new private stream has no members
        #[arg(long)]
        private: bool,
        #[command(flatten)]
        settings: StreamSettingsFlags,
    },
    /// Change some of a stream's settings
    #[command(
        after_help = "Example:\n  embarcadero stream set ticks --retain-age 1h --dir /tmp/log"
    )]
    #[command(mut_group("settings", |group| group.required(true)))]
    Set {
        /// The stream's name
        #[arg(value_name = "S")]
        stream: String,
        #[command(flatten)]
        settings: StreamSettingsFlags,
    },
    /// Delete streams, with their records, members and cursors
    #[command(after_help = "Example:\n  embarcadero stream delete lobby --yes --dir /tmp/log")]
    Delete {
        /// The streams' names
        #[arg(value_name = "S", required = true)]
        names: Vec<String>,
        /// Confirm the deletion, which cannot be undone
        #[arg(long)]
        yes: bool,
    },
    /// Remove a stream's oldest records
    #[command(
        after_help = "Example:\n  embarcadero stream trim orders --before 1000 --dir /tmp/log"
    )]
    Trim {
        /// The stream's name
        #[arg(value_name = "S")]
        stream: String,
        /// The first record to keep
        #[arg(long, value_name = "N")]
        before: u64,
    },
    /// Remove single records; the others keep their numbers
    #[command(after_help = "Example:\n  embarcadero stream erase lobby 7 12 --dir /tmp/log")]
    Erase {
        /// The stream's name
        #[arg(value_name = "S")]
        stream: String,
        /// The records' stream_seq
        #[arg(value_name = "N", required = true)]
        records: Vec<u64>,
    },
    /// Show every stream
    #[command(after_help = "Example:\n  embarcadero stream list --dir /tmp/log")]
    List {
        /// Show only the streams whose names begin with P
        #[arg(long, value_name = "P", default_value = "", hide_default_value = true)]
        prefix: String,
    },
    /// Make an actor a member of a private stream, or a tenant a member of any stream
    #[command(after_help = "Example:\n  embarcadero stream grant staff user:alice --dir /tmp/log")]
    Grant {
        #[command(flatten)]
        member: StreamMemberArgs,
        /// Let the actor read the stream, but not write to it
        #[arg(long)]
        read_only: bool,
    },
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
            StreamSubcommand::Create {
                names,
                private,
                settings,
            } => create(&log, names, private, &settings, self.json),
            StreamSubcommand::Set { stream, settings } => set(&log, &stream, &settings, self.json),
            StreamSubcommand::Delete { names, yes: true } => log.delete_streams(names),
            StreamSubcommand::Delete { names, yes: false } => {
                let why = format!(
                    "nothing is deleted: deleting {:?} cannot be undone",
                    names[0]
                );
                Err(Error::invalid(why).with_help("add --yes"))
            }
            StreamSubcommand::Trim { stream, before } => log.trim_stream(&stream, before),
            StreamSubcommand::Erase { stream, records } => log.erase_records(&stream, records),
            StreamSubcommand::List { prefix } if self.json => list_as_json(&log, &prefix),
            StreamSubcommand::List { prefix } => list(&log, &prefix),
            StreamSubcommand::Grant {
                member,
                read_only: false,
            } => log.grant(&member.stream, &member.actor),
            StreamSubcommand::Grant {
                member,
                read_only: true,
            } => log.grant_read_only(&member.stream, &member.actor),
            StreamSubcommand::Revoke(member) => log.revoke(&member.stream, &member.actor),
            StreamSubcommand::Members { stream } => list_members(&log, &stream, self.json),
            StreamSubcommand::Suspended => list_suspended(&log, self.json),
        }
    }
}

fn create(
    log: &Log,
    names: Vec<String>,
    private: bool,
    flags: &StreamSettingsFlags,
    json: bool,
) -> Result<()> {
    let visibility = if private {
        Visibility::Private
    } else {
        Visibility::Public
    };
    let streams = match flags.apply_to(StreamSettings::default()) {
        Some(settings) => log.create_streams_with(names, visibility, settings)?,
        None => log.create_streams(names, visibility)?,
    };
    if json {
        output::print_json_lines(&streams)?;
    }
    Ok(())
}

fn set(log: &Log, name: &str, flags: &StreamSettingsFlags, json: bool) -> Result<()> {
    // An administrator need not be a member, and so cannot look every stream up by its name.
    let stream = match log.stream(name) {
        Err(error) if error.code() == ErrorCode::NotAMember => {
            let mut streams = log.streams()?.into_iter();
            streams.find(|stream| stream.name == name).ok_or(error)?
        }
        found => found?,
    };
    let settings = flags.apply_to(stream.settings).unwrap_or(stream.settings);
    log.configure_stream(name, settings)?;
    if json {
        output::print_json(&StreamSettingsJson::from(settings))?;
    }
    Ok(())
}

#[derive(serde::Serialize)]
struct StreamJson<'a> {
    #[serde(flatten)]
    stream: &'a Stream,
    id: u32,
    first_seq: StreamSeq,
    bytes: u64,
    #[serde(flatten)]
    settings: StreamSettingsJson,
}

fn list_as_json(log: &Log, prefix: &str) -> Result<()> {
    for row in log
        .stream_usage()?
        .iter()
        .filter(|row| row.stream.name.starts_with(prefix))
    {
        output::print_json(&StreamJson {
            stream: &row.stream,
            id: row.stream.id(),
            first_seq: row.first_seq,
            bytes: row.bytes,
            settings: row.stream.settings.into(),
        })?;
    }
    Ok(())
}

fn list(log: &Log, prefix: &str) -> Result<()> {
    let mut streams = log.streams()?;
    streams.retain(|stream| stream.name.starts_with(prefix));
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
    let members = log.members(stream)?;
    let read_only = log.read_only_members(stream)?;
    for actor in members {
        match (json, read_only.binary_search(&actor).is_ok()) {
            (true, true) => {
                output::print_json(&serde_json::json!({ "actor": actor, "read_only": true }))?
            }
            (true, false) => output::print_json(&serde_json::json!({ "actor": actor }))?,
            (false, true) => output::print(format!("{} (read-only)", escaped(&actor)))?,
            (false, false) => output::print(escaped(&actor))?,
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
