//! `stream`: creates and lists streams, and manages the members of private ones.

use clap::{Args, Subcommand};

use super::TargetFlags;
use super::output::{self, EscapedBytes};
use crate::{Result, Visibility};

#[derive(Args)]
#[command(
    after_help = "Example:\n  embarcadero stream create lobby --dir /tmp/log\n  \
    embarcadero stream create staff --private --dir /tmp/log\n  embarcadero stream grant staff user:alice --dir /tmp/log"
)]
pub struct StreamArgs {
    #[command(subcommand)]
    action: StreamSubcommand,
    #[command(flatten)]
    target: TargetFlags,
    /// Print one object for each stream or member
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum StreamSubcommand {
    /// Create streams; one that exists already is left as it is
    #[command(after_help = "Example:\n  embarcadero stream create lobby --dir /tmp/log")]
    Create {
        /// Their names, of 1 to 255 bytes each
        #[arg(value_name = "S", required = true)]
        names: Vec<String>,
        /// Only members may write and read them, and at first they have none
        #[arg(long)]
        private: bool,
    },
    /// Show every stream
    #[command(after_help = "Example:\n  embarcadero stream list --dir /tmp/log")]
    List,
    /// Make an actor a member of a private stream
    #[command(after_help = "Example:\n  embarcadero stream grant staff user:alice --dir /tmp/log")]
    Grant(StreamMemberArgs),
    /// Take a grant back, and end the actor's follows of the stream
    #[command(after_help = "Example:\n  embarcadero stream revoke staff user:alice --dir /tmp/log")]
    Revoke(StreamMemberArgs),
    /// Show the members of a private stream
    #[command(after_help = "Example:\n  embarcadero stream members staff --dir /tmp/log")]
    Members {
        /// The stream's name
        #[arg(value_name = "S")]
        stream: String,
    },
    /// Show the members that a repair has suspended; `grant` restores one, and `revoke` removes it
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

impl StreamArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let text = |text: &str| EscapedBytes(text.as_bytes()).to_string();
        let streams = match self.action {
            StreamSubcommand::Create { names, private } => {
                let created = log.create_streams(
                    names,
                    if private {
                        Visibility::Private
                    } else {
                        Visibility::Public
                    },
                )?;
                return created
                    .iter()
                    .filter(|_| self.json)
                    .try_for_each(output::print_json);
            }
            StreamSubcommand::List => log.streams()?,
            StreamSubcommand::Grant(StreamMemberArgs { stream, actor }) => {
                return log.grant(&stream, &actor);
            }
            StreamSubcommand::Revoke(StreamMemberArgs { stream, actor }) => {
                return log.revoke(&stream, &actor);
            }
            StreamSubcommand::Members { stream } => {
                return log.members(&stream)?.iter().try_for_each(|actor| {
                    if self.json {
                        output::print_json(&serde_json::json!({ "actor": actor }))
                    } else {
                        output::print(text(actor))
                    }
                });
            }
            StreamSubcommand::Suspended => {
                let members = log.suspended_members()?;
                if self.json {
                    return members.iter().try_for_each(output::print_json);
                }
                let mut rows = vec![["STREAM", "ACTOR"].map(text)];
                rows.extend(members.iter().map(|it| [text(&it.stream), text(&it.actor)]));
                return output::print(output::table(&rows));
            }
        };
        if self.json {
            return streams.iter().try_for_each(output::print_json);
        }
        let rows = streams.iter().map(|it| {
            [
                text(&it.name),
                text(if it.private { "yes" } else { "no" }),
                it.last_seq.to_string(),
            ]
        });
        output::print(output::table(
            &[["NAME", "PRIVATE", "LAST RECORD"].map(text)]
                .into_iter()
                .chain(rows)
                .collect::<Vec<_>>(),
        ))
    }
}
