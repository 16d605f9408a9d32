//! `verify`: checks a journal from its first byte to its last.

use clap::Args;
use embarcadero_server::maintenance::{self, VerifyReport};
use embarcadero_storage::journal::{CLUSTER_FILE, damaged};

use super::DataDirFlag;
use super::output::{self, counted};
use crate::Result;

/// Further problems are counted but not printed.
pub const MAX_PROBLEMS_SHOWN: usize = 100;

#[derive(Args)]
#[command(
    after_help = "verify changes nothing, and the server may be running. It exits 0 only if it \
    finds no problem.\n\n\
    Example:\n  embarcadero verify --dir /tmp/log"
)]
pub struct VerifyCommandArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    /// Print the summary as one JSON object
    #[arg(long)]
    json: bool,
}

impl VerifyCommandArgs {
    pub fn run(self) -> Result<()> {
        super::logging::init_progress_only();
        let mut shown = 0;
        let summary = maintenance::verify(&self.directory.disk()?, |problem| {
            if shown < MAX_PROBLEMS_SHOWN {
                output::note(problem);
                shown += 1;
            }
        })?;
        if summary.torn_bytes > 0 {
            output::note(format_args!(
                "note: the last {} are a torn tail, from a crash during a write or from damage to \
                 the last write",
                counted(summary.torn_bytes, "byte")
            ));
        }
        if self.json {
            output::print_json(&summary)?;
        } else if summary.problems == 0 {
            output::print(format_args!("ok: {}", describe(&summary)))?;
        }
        if summary.problems > 0 {
            let problems = counted(summary.problems, "problem");
            let mut error = damaged(format!("found {problems}"));
            if self.directory.disk()?.find(CLUSTER_FILE)?.is_some() {
                error = error.with_help("restart this member, and it copies the leader's log");
            }
            return Err(error);
        }
        Ok(())
    }
}

pub fn describe(summary: &VerifyReport) -> String {
    let VerifyReport {
        segments,
        records,
        last_global_seq,
        void_records,
        removed_records,
        ..
    } = *summary;
    let records = records - removed_records;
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
