//! The checks of the journal's file system.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use nix::sys::statfs::{self, statfs};

use super::FindingSeverity::{Fail, Note, Warn};
use super::{CheckedServer, DoctorFinding, ok};

const SYNCS: usize = 15;
/// Several times what an SSD with a protected cache takes.
const SLOW_SYNC: Duration = Duration::from_millis(2);

/// Runs `examine` on the data directory or, if that does not exist yet, on its nearest ancestor.
fn check_directory(
    patient: &CheckedServer,
    examine: impl FnOnce(&Path) -> io::Result<DoctorFinding>,
) -> DoctorFinding {
    let dir = match patient
        .dir
        .as_ref()
        .and_then(|dir| std::path::absolute(dir).ok())
    {
        _ if !patient.settings.journal => return ok("the journal is off"),
        Some(dir) => dir
            .ancestors()
            .find(|it| it.exists())
            .map_or_else(PathBuf::new, Into::into),
        None => return Note.found("not checked", "name the data directory with --dir"),
    };
    examine(&dir).unwrap_or_else(|why| {
        Fail.found(
            format!("cannot use {dir:?}: {why}"),
            "it must be a directory that the server's user can write to; run this as that user",
        )
    })
}

pub fn space(patient: &CheckedServer) -> DoctorFinding {
    check_directory(patient, |dir| {
        let disk = nix::sys::statvfs::statvfs(dir)?;
        let [free, size] =
            [disk.blocks_available(), disk.blocks()].map(|it| ByteSize(it * disk.fragment_size()));
        let is_bounded =
            patient.settings.retain_size.0.is_some() || patient.settings.retain_age.0.is_some();
        let what = format!(
            "{free} of {size} are free, and retention is {}",
            if is_bounded { "on" } else { "off" }
        );
        Ok(
            if free.0 < (size.0 / 10).max(2 * patient.settings.segment_bytes()) {
                Warn.found(
                    what,
                    "make room, or set journal.retain_size; on a full disk publishers wait",
                )
            } else {
                ok(what)
            },
        )
    })
}

pub fn sync(patient: &CheckedServer) -> DoctorFinding {
    check_directory(patient, |dir| {
        let kind = statfs(dir)?.filesystem_type();
        if kind == statfs::TMPFS_MAGIC || kind == statfs::OVERLAYFS_SUPER_MAGIC {
            let end = if kind == statfs::TMPFS_MAGIC {
                "in memory, so a power cut"
            } else {
                "in a container's own layer, so removing that"
            };
            return Ok(Warn.found(
                format!("{dir:?} is {end} loses the log"),
                "put the data directory on a disk or a volume",
            ));
        }
        let mut file = tempfile::tempfile_in(dir)?;
        let mut append = |_| {
            let since = Instant::now();
            file.write_all(&[1; 4096])
                .and_then(|()| file.sync_data())
                .map(|()| since.elapsed())
        };
        let mut times = (0..SYNCS)
            .map(&mut append)
            .collect::<io::Result<Vec<_>>>()?;
        times.sort();
        let what = format!(
            "appending 4 KiB and syncing takes {:.0?}, and at worst of {SYNCS} {:.0?}",
            times[SYNCS / 2],
            times[SYNCS - 1]
        );
        Ok(if times[SYNCS / 2] > SLOW_SYNC {
            Note.found(what, "each durable acknowledgement waits for that; use a local SSD with power-loss protection")
        } else {
            ok(what)
        })
    })
}
