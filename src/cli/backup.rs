//! `backup`: copies a log into a new data directory.

use std::path::PathBuf;

use clap::Args;
use embarcadero_server::maintenance;

use super::{DataDirFlag, output, verify};
use crate::Result;

#[derive(Args)]
#[command(
    after_help = "The copy holds everything that was durable when the backup began, and is \
    verified. To restore the log, run `serve` on the copy.\n\n\
    Example:\n  embarcadero backup --dir /tmp/log /tmp/log-copy"
)]
pub struct BackupCommandArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    /// Where to put the copy: a directory that is empty or does not exist
    #[arg(value_name = "DEST")]
    destination: PathBuf,
}

impl BackupCommandArgs {
    pub fn run(self) -> Result<()> {
        super::logging::init_progress_only();
        let summary = maintenance::backup(&self.directory.disk()?, &self.destination)?;
        output::print(format_args!(
            "copied and verified {}",
            verify::describe(&summary)
        ))
    }
}
