//! `cursor`: lists, moves and deletes readers' saved positions.

use clap::{Args, Subcommand};
use embarcadero_protocol::admin::{AdminCall, CursorCallerIdentity, CursorMove, CursorSelector};
use embarcadero_protocol::{CursorOwner, StreamScope};

use super::TargetLogFlags;
use super::output::{self, escaped};
use crate::{CursorInfo, Log, Result};

#[derive(Args)]
#[command(
    after_help = "A cursor's position is the last record that was delivered. Its lag is the number \
    of later records that its actor may read. A cursor belongs to the actor of the token that \
    created it. A cursor of one stream that was created without a token is shared.\n\n\
    Example:\n  embarcadero cursor set billing 0 --dir /tmp/log   # read everything again"
)]
pub struct CursorCommandArgs {
    #[command(subcommand)]
    action: CursorSubcommand,
    #[command(flatten)]
    target: TargetLogFlags,
    /// Select only the cursors in this stream [default for set: the stream of the only cursor with
    /// that name, or `default` for a new cursor]
    #[arg(long, value_name = "S", global = true)]
    stream: Option<String>,
    /// Select only the cursors of `read --all`, whose positions count the records of all streams
    #[arg(long, global = true, conflicts_with = "stream")]
    all: bool,
    /// Select only the cursors of `read` with several --stream flags, which count like those of
    /// --all
    #[arg(long, global = true, conflicts_with_all = ["stream", "all"])]
    several: bool,
    /// Select only the cursors of `read` with these --prefix flags
    #[arg(long, value_name = "P", global = true, conflicts_with_all = ["stream", "all"])]
    prefix: Vec<String>,
    /// For an admin: select the cursors of this actor, or `shared`, or `unowned` for cursors from
    /// release 0.1 [default for set and delete: your own]
    #[arg(long, value_name = "ACTOR", global = true)]
    actor: Option<String>,
    /// Print one JSON object for each cursor
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum CursorSubcommand {
    /// Show every cursor; with a token that is not an admin's, only that token's cursors
    #[command(after_help = "Example:\n  embarcadero cursor list --dir /tmp/log")]
    List,
    /// Create or move a cursor
    #[command(after_help = "Example:\n  embarcadero cursor set billing 0 --dir /tmp/log")]
    Set {
        /// The cursor's name
        name: String,
        /// The cursor's reader starts after the record with this stream_seq
        #[arg(value_name = "N")]
        position: u64,
    },
    /// Delete the cursors of this name in every stream, or only the one that a flag selects
    #[command(after_help = "Example:\n  embarcadero cursor delete billing --dir /tmp/log")]
    Delete {
        /// The cursor's name
        name: String,
    },
}

impl CursorCommandArgs {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let caller = CursorCallerIdentity::local(embarcadero_io::process_actor());
        let mut of = CursorSelector::new(self.stream.clone(), self.all, self.actor.clone(), caller);
        of.prefixes = self.selects_several().then(|| self.prefix.clone());
        match &self.action {
            CursorSubcommand::List => self.list(&log)?,
            CursorSubcommand::Set { name, position } => {
                log.call(&AdminCall::SetCursor(CursorMove {
                    name: name.clone(),
                    of,
                    position: *position,
                    seen_in: None,
                }))?;
                if self.actor.is_none() {
                    note_other_actors_cursor(&log, name);
                }
            }
            CursorSubcommand::Delete { name } => {
                let name = name.clone();
                log.call(&AdminCall::DeleteCursor { name, of })?;
            }
        }
        Ok(())
    }

    fn selects_several(&self) -> bool {
        self.several || !self.prefix.is_empty()
    }

    fn list(&self, log: &Log) -> Result<()> {
        let mut cursors = log.cursors()?;
        if let Some(wanted) = &self.actor {
            let caller = log.cursor_caller()?;
            cursors.retain(|cursor| is_owned_by(cursor, wanted, &caller));
        }
        if let Some(name) = &self.stream {
            // Fail for an unknown stream, instead of printing an empty list.
            log.call(&AdminCall::Stream {
                name: name.clone(),
                actor: None,
            })?;
        }
        // A cursor of all streams has no stream, and neither has `--all`.
        if self.stream.is_some() || self.all || self.selects_several() {
            let hash = StreamScope::several(&self.prefix).prefixes_hash();
            cursors.retain(|it| {
                it.stream == self.stream
                    && it.several == self.selects_several()
                    && it.prefixes_hash == hash
            });
        }
        if self.json {
            return output::print_json_lines(&cursors);
        }
        let rows = cursors.iter().map(|cursor| {
            let streams = match &cursor.prefixes_hash {
                Some(hash) => format!("(prefixes {hash})"),
                None if cursor.several => "(several)".into(),
                None => "(all)".into(),
            };
            [
                escaped(&cursor.name),
                cursor.position.to_string(),
                cursor.lag.to_string(),
                escaped(cursor.stream.as_deref().unwrap_or(&streams)),
                escaped(cursor.actor.as_deref().unwrap_or("(own)")),
            ]
        });
        output::print_table(["NAME", "POSITION", "LAG", "STREAM", "ACTOR"], rows)
    }
}

/// A listing leaves out the owner of the caller's own cursors, so `caller` supplies that.
fn is_owned_by(cursor: &CursorInfo, owner: &str, caller: &CursorCallerIdentity) -> bool {
    if let Some(actor) = &cursor.actor {
        return actor == owner;
    }
    let scope = match cursor.stream {
        Some(_) => StreamScope::DEFAULT,
        None => StreamScope::All,
    };
    caller.owner_in(scope).as_str() == owner
}

/// Tells an admin who has moved their own cursor that another actor has a cursor of the same name,
/// in case they meant that actor's.
fn note_other_actors_cursor(log: &Log, name: &str) {
    let cursors = log.cursors().unwrap_or_default();
    let mut owners = cursors
        .iter()
        .filter(|cursor| cursor.name == name)
        .filter_map(|cursor| cursor.actor.as_ref());
    if let Some(actor) = owners.find(|actor| *actor != CursorOwner::UNOWNED) {
        output::note(format_args!(
            "note: the cursor {name:?} of {actor:?} has not moved; to move it, add --actor"
        ));
    }
}
