//! `cursor`: readers' saved positions, with their lag.

use clap::{Args, Subcommand};
use embarcadero_protocol::admin::{AdminCall, CursorCaller, CursorSelector};
use embarcadero_protocol::{CursorOwner, ReadScope};

use super::TargetFlags;
use super::output::{self, EscapedBytes};
use crate::{Log, Result};

#[derive(Args)]
#[command(
    after_help = "A cursor's position is the last record that was delivered, and its lag is the records after that which its actor may read. A cursor belongs to the actor of the token that made it; those of one stream that were made without a token are shared.\n\n\
    Example:\n  embarcadero cursor set billing 0 --dir /tmp/log   # read it all again"
)]
pub struct CursorArgs {
    #[command(subcommand)]
    action: CursorSubcommand,
    #[command(flatten)]
    target: TargetFlags,
    /// Only the cursors in this stream [default for set: the name's only cursor, or for a new one `default`]
    #[arg(long, value_name = "S", global = true)]
    stream: Option<String>,
    /// Only those of `read --all`, whose positions count the records of all streams
    #[arg(long, global = true, conflicts_with = "stream")]
    all: bool,
    /// For an admin: the cursors of this actor, or `shared`, or `unowned` for those of release 0.1 [default for set and delete: the caller's own]
    #[arg(long, value_name = "ACTOR", global = true)]
    actor: Option<String>,
    /// Print one object for each cursor
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum CursorSubcommand {
    /// Show every cursor; for a token that is not an admin's, its own
    #[command(after_help = "Example:\n  embarcadero cursor list --dir /tmp/log")]
    List,
    /// Create or move one
    #[command(after_help = "Example:\n  embarcadero cursor set billing 0 --dir /tmp/log")]
    Set {
        /// The cursor's name
        name: String,
        /// Its reader starts after the record with this stream_seq
        #[arg(value_name = "N")]
        position: u64,
    },
    /// Forget a name's cursors: in every stream, unless --stream or --all says which
    #[command(after_help = "Example:\n  embarcadero cursor delete billing --dir /tmp/log")]
    Delete {
        /// The cursor's name
        name: String,
    },
}

impl CursorArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let Self {
            stream, all, actor, ..
        } = self;
        let caller = CursorCaller::local(embarcadero_io::process_actor());
        let of = CursorSelector::new(stream.clone(), all, actor.clone(), caller);
        let mut cursors = match self.action {
            CursorSubcommand::List => log.cursors()?,
            CursorSubcommand::Set { name, position } => {
                log.call(&AdminCall::SetCursor {
                    name: name.clone(),
                    of,
                    position,
                    seen_in: None,
                })?;
                if actor.is_none() {
                    note_other_actors_cursor(&log, &name);
                }
                return Ok(());
            }
            CursorSubcommand::Delete { name } => {
                return log.call(&AdminCall::DeleteCursor { name, of }).map(drop);
            }
        };
        if let Some(wanted) = &actor {
            let own = log.cursor_caller()?;
            cursors.retain(|cursor| {
                let scope = if cursor.stream.is_some() {
                    ReadScope::DEFAULT
                } else {
                    ReadScope::All
                };
                cursor
                    .actor
                    .as_deref()
                    .unwrap_or(own.owner_in(scope).as_str())
                    == wanted
            });
        }
        if let Some(name) = &stream {
            log.call(&AdminCall::Stream {
                name: name.clone(),
                actor: None,
            })?;
        }
        cursors.retain(|it| it.stream == stream || stream.is_none() && !all);
        if self.json {
            return cursors.iter().try_for_each(output::print_json);
        }
        let rows = cursors.iter().map(|it| {
            let stream = it.stream.as_ref().map_or("(all)".into(), |name| {
                EscapedBytes(name.as_bytes()).to_string()
            });
            [
                EscapedBytes(it.name.as_bytes()).to_string(),
                it.position.to_string(),
                it.lag.to_string(),
                stream,
                EscapedBytes(it.actor.as_deref().unwrap_or("(own)").as_bytes()).to_string(),
            ]
        });
        let titles = ["NAME", "POSITION", "LAG", "STREAM", "ACTOR"].map(String::from);
        output::print(output::table(
            &[titles].into_iter().chain(rows).collect::<Vec<_>>(),
        ))
    }
}

/// Tells an admin who has moved their own cursor that another actor has a cursor of the same name,
/// in case they meant that actor's.
fn note_other_actors_cursor(log: &Log, name: &str) {
    let cursors = log.cursors().unwrap_or_default();
    let mut owners = cursors
        .iter()
        .filter(|it| it.name == name)
        .filter_map(|it| it.actor.as_ref());
    if let Some(actor) = owners.find(|actor| *actor != CursorOwner::UNOWNED) {
        output::note(format_args!(
            "note: the cursor {name:?} of {actor:?} has not moved; to move it, add --actor"
        ));
    }
}
