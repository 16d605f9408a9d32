//! `verify`: checks a journal from its first byte to its last.

use clap::Args;
use embarcadero_server::maintenance::{self, VerifyReport};
use embarcadero_storage::journal::damaged;

use super::DataDirFlag;
use super::output::{self, counted};
use crate::Result;

/// Further problems are counted but not printed.
pub const MAX_PROBLEMS_SHOWN: usize = 100;

#[derive(Args)]
#[command(
    after_help = "It changes nothing, and the server may be running. Exits 0 only if it finds no problem.\n\n\
    Example:\n  embarcadero verify --dir /tmp/log"
)]
pub struct VerifyArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    /// Print the summary as one object
    #[arg(long)]
    json: bool,
}

impl VerifyArgs {
    pub fn run(self) -> Result<()> {
        super::logging::init_progress_only();
        let mut turns = 0..MAX_PROBLEMS_SHOWN;
        let summary = maintenance::verify(&self.directory.disk()?, |problem| {
            turns.next().inspect(|_| output::note(problem));
        })?;
        if summary.torn_bytes > 0 {
            output::note(format_args!(
                "note: the last {} are a torn tail, from a crash during a write or from damage to the last write",
                counted(summary.torn_bytes, "byte")
            ));
        }
        match summary.problems {
            _ if self.json => output::print_json(&summary)?,
            0 => output::print(format_args!("ok: {}", describe(&summary)))?,
            _ => {}
        }
        match summary.problems {
            0 => Ok(()),
            problems => Err(damaged(format!("found {}", counted(problems, "problem")))),
        }
    }
}

pub fn describe(summary: &VerifyReport) -> String {
    let VerifyReport {
        segments,
        records,
        last_global_seq,
        void_records,
        ..
    } = *summary;
    let void = if void_records > 0 {
        format!(" ({void_records} of them void)")
    } else {
        String::new()
    };
    format!(
        "{}{void} in {}, up to entry {last_global_seq}",
        counted(records, "record"),
        counted(segments, "segment")
    )
}
