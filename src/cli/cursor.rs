//! `cursor`: readers' saved positions, with their lag.

use clap::{Args, Subcommand};

use super::Target;
use super::output::{self, Printable};
use crate::Result;

#[derive(Args)]
#[command(
    after_help = "A cursor's position is the last record that was delivered, and its lag is the records after that.\n\n\
    Example:\n  embarcadero cursor set billing 0 --dir /tmp/log   # read it all again"
)]
pub struct Cursor {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    target: Target,
    /// Print one object for each cursor
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Show every cursor
    List,
    /// Create or move one
    Set {
        /// The cursor's name
        name: String,
        /// Its reader starts after the record with this stream_seq
        #[arg(value_name = "N")]
        position: u64,
    },
    /// Forget one
    Delete {
        /// The cursor's name
        name: String,
    },
}

impl Cursor {
    pub fn run(self) -> Result<()> {
        let log = self.target.open()?;
        let cursors = match self.action {
            Action::List => log.cursors()?,
            Action::Set { name, position } => return log.set_cursor(&name, position),
            Action::Delete { name } => return log.delete_cursor(&name),
        };
        if self.json {
            return cursors.iter().try_for_each(output::print_json);
        }
        let rows = cursors.iter().map(|it| {
            [Printable(it.name.as_bytes()).to_string(), it.position.to_string(), it.lag.to_string()]
        });
        let titles = ["NAME", "POSITION", "LAG"].map(String::from);
        output::print(output::table(&[titles].into_iter().chain(rows).collect::<Vec<_>>()))
    }
}
