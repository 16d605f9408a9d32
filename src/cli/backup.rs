//! `backup`: copies a log into a new data directory.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_server::maintenance;
use embarcadero_storage::history::region_file::RegionLocatorFile;
use embarcadero_storage::journal::{CLUSTER_FILE, Disk};
use embarcadero_storage::local_log::admin_socket;

use super::{DataDirFlag, output, verify};
use crate::{Log, Result};

/// How long a member may take to catch up, which may include an election.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(
    after_help = "The copy holds everything that was durable when the backup began, and is \
    verified. A running member first catches up with the others. A follower or a stopped member \
    may be behind, and gives a warning. To restore the log, run `serve` on the copy.\n\n\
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
        let disk = self.directory.disk()?;
        let why_behind = self.catch_up(&*disk)?;
        let summary = maintenance::backup(&disk, &self.destination)?;
        if let Some(why) = why_behind {
            output::note(format_args!(
                "warning: {why}, so the copy may lack the log's latest records and removals"
            ));
        }
        output::print(format_args!(
            "copied and verified {}",
            verify::describe(&summary)
        ))
    }

    /// Waits until a running member has every durable entry. For a directory that cannot
    /// be brought up to date, returns the reason.
    fn catch_up(&self, disk: &dyn Disk) -> Result<Option<&'static str>> {
        // The journal may be worth a backup although this file is damaged.
        let file = RegionLocatorFile::read(disk).ok().flatten();
        let is_cluster_member = disk.find(CLUSTER_FILE)?.is_some();
        if !is_cluster_member && file.as_ref().is_none_or(RegionLocatorFile::is_lone) {
            return Ok(None);
        }
        if !is_cluster_member && file.is_some_and(|file| file.is_follower) {
            return Ok(Some("this directory is a follower's"));
        }
        let dir = self.directory.path();
        let is_running = || admin_socket::connect(dir).is_ok();
        let Ok(log) = Log::attach(dir) else {
            return Ok(Some("this directory's region cannot be opened"));
        };
        let region = match log.local()?.find_current_region(CATCH_UP_TIMEOUT) {
            Err(error) if is_cluster_member && is_running() => {
                return Err(error
                    .with_context("the member may lack durable records")
                    .with_help("back up another member, or stop this one to copy what it has"));
            }
            found => found.ok().flatten(),
        };
        let Some(region) = region.filter(|_| is_running()) else {
            return Ok(Some("this directory's member does not answer"));
        };
        // A committee's member can be behind the members that have made an entry durable.
        let slot = region.active_slot();
        let durable = slot.durable();
        let started = Instant::now();
        while slot.synced().is_some_and(|synced| synced < durable) {
            if started.elapsed() > CATCH_UP_TIMEOUT {
                return Ok(Some("this directory's member is behind the others"));
            }
            std::thread::sleep(HEALTH_CHECK_INTERVAL);
        }
        Ok(None)
    }
}
