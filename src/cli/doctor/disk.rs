//! The checks of the journal's file system.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use nix::sys::statfs::{self, statfs};

use super::finding::DoctorFindingSeverity::{Fail, Note, Warn};
use super::finding::{DoctorFinding, ok};
use super::server::DoctorTargetServer;

/// How many syncs are timed.
const SYNCS: usize = 15;
/// Several times what an SSD with a protected cache takes.
const SLOW_SYNC: Duration = Duration::from_millis(2);

/// Runs `examine` on the data directory or, if that does not exist yet, on its nearest ancestor.
fn check_directory(
    server: &DoctorTargetServer,
    examine: impl FnOnce(&Path) -> io::Result<DoctorFinding>,
) -> DoctorFinding {
    if !server.settings.journal_enabled {
        return ok("the journal is off");
    }
    let Some(Ok(dir)) = server.dir.as_ref().map(std::path::absolute) else {
        return Note.found("not checked", "name the data directory with --dir");
    };
    let dir = dir
        .ancestors()
        .find(|ancestor| ancestor.exists())
        .map_or_else(PathBuf::new, Into::into);
    examine(&dir).unwrap_or_else(|why| {
        Fail.found(
            format!("cannot use {dir:?}: {why}"),
            "choose a directory that the server's user can write to, and run `doctor` as that user",
        )
    })
}

pub fn space(server: &DoctorTargetServer) -> DoctorFinding {
    check_directory(server, |dir| {
        let settings = &server.settings;
        let disk = nix::sys::statvfs::statvfs(dir)?;
        let free = ByteSize(disk.blocks_available() * disk.fragment_size());
        let size = ByteSize(disk.blocks() * disk.fragment_size());
        let has_retention = settings.retain_size.0.is_some() || settings.retain_age.0.is_some();
        let retention = if has_retention { "on" } else { "off" };
        let finding = format!("{free} of {size} are free, and retention is {retention}");
        if free.0 < (size.0 / 10).max(2 * settings.segment_bytes()) {
            let fix = "make room, or set journal.retain_size; on a full disk publishers wait";
            return Ok(Warn.found(finding, fix));
        }
        Ok(ok(finding))
    })
}

pub fn sync(server: &DoctorTargetServer) -> DoctorFinding {
    check_directory(server, |dir| {
        let file_system = statfs(dir)?.filesystem_type();
        let fix = "put the data directory on a disk or a volume";
        if file_system == statfs::TMPFS_MAGIC {
            let finding = format!("{dir:?} is in memory, so a power cut loses the log");
            return Ok(Warn.found(finding, fix));
        }
        if file_system == statfs::OVERLAYFS_SUPER_MAGIC {
            let finding = format!(
                "{dir:?} is in a container's own layer, so removing the container loses the log"
            );
            return Ok(Warn.found(finding, fix));
        }
        let mut file = tempfile::tempfile_in(dir)?;
        let mut times = Vec::new();
        for _ in 0..SYNCS {
            let started = Instant::now();
            file.write_all(&[1; 4096])?;
            file.sync_data()?;
            times.push(started.elapsed());
        }
        times.sort();
        let median = times[SYNCS / 2];
        let slowest = times[SYNCS - 1];
        let finding = format!(
            "appending 4 KiB and syncing takes {median:.0?}; the slowest of {SYNCS} tries took \
             {slowest:.0?}"
        );
        if median > SLOW_SYNC {
            let fix = "each durable acknowledgement waits for a sync; use a local SSD with \
                       power-loss protection";
            return Ok(Note.found(finding, fix));
        }
        Ok(ok(finding))
    })
}
