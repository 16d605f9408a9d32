//! Restarts, reads and the runbook's recovery steps, on real file systems that are full.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;
use tempfile::NamedTempFile;

use crate::support::committee::CommitteeProcesses;
use crate::support::process::{TestServer, lines};
use crate::support::volume::Volume;
use crate::support::wait_until;

const SMALL_SEGMENTS: &str = "journal.segment_size=1MiB";
const RETENTION: &str = "journal.retain_size=2MiB";

/// A file system on a loop device.
struct LoopMount {
    root: PathBuf,
    /// The most empty files that one [`fill`](Self::fill) creates.
    files_per_fill: usize,
    _volume: Volume,
}

impl LoopMount {
    /// Returns `None` if the test has been skipped.
    fn new(kind: &str) -> Option<Self> {
        let volume = Volume::image(kind)?;
        Some(Self {
            root: volume.root.clone(),
            files_per_fill: 200,
            _volume: volume,
        })
    }

    fn filler(&self) -> File {
        File::options()
            .create(true)
            .append(true)
            .open(self.root.join("filler"))
            .unwrap()
    }

    fn shrink_free_space_to(&self, bytes: u64) {
        const PIECE: i64 = 1 << 20;
        let free = || statvfs(&self.root).map(|it| it.blocks_available() * it.fragment_size());
        let filler = self.filler();
        let mut size = 0;
        // btrfs may refuse to allocate before the target is reached, because it counts space as
        // free that its metadata then takes.
        while free().unwrap() > bytes
            && fallocate(&filler, FallocateFlags::empty(), size, PIECE).is_ok()
        {
            size += PIECE;
        }
    }

    /// Uses up every free block, and the inodes that XFS has already allocated, as another program
    /// might.
    fn fill(&self) {
        let mut filler = self.filler();
        for _ in 0..2 {
            for size in [1 << 20, 4096] {
                while filler.write_all(&vec![1; size]).is_ok() {}
            }
            let _ = nix::unistd::syncfs(&filler);
        }
        let long_prefix = "x".repeat(200);
        for _ in 0..self.files_per_fill {
            let Ok(file) = NamedTempFile::with_prefix_in(&long_prefix, &self.root) else {
                break;
            };
            file.keep().unwrap();
        }
    }
}

fn server_restarts_serves_reads_and_is_cured_by_retention(kind: &str) {
    let Some(volume) = LoopMount::new(kind) else {
        return;
    };
    let mut site = TestServer::new();
    site.dir = volume.root.join("log");
    site.serve(&[SMALL_SEGMENTS]);
    let input = lines("p", 4000, 10_000);
    let first = lines("first", 1000, 10_000);
    site.publish(&first);
    volume.shrink_free_space_to(4 << 20);

    let mut publisher = site.start_with_input(&["publish", "--timeout=90s"], &input);
    let everything = [&first[..], &input].concat();
    for round in 0..6 {
        wait_until("the disk is full", || {
            site.status("/counters/disk_full") == 1
        });
        let read = site.run(&["read"]).ok();
        assert!(everything.starts_with(&read) && read.len() >= first.len());
        site.run(&["token", "list"]).ok();
        assert!(!publisher.has_ended());
        volume.fill();
        match round % 3 {
            0 => drop(site.stop()),
            1 => site.server = None,
            _ => site.lose_region(),
        }
        volume.fill();
        site.serve(&[SMALL_SEGMENTS]);
    }

    site.stop();
    volume.fill();
    site.serve(&[SMALL_SEGMENTS, RETENTION]);
    publisher.wait().ok();
    // Retention could remove a segment while it is being read, so the last server runs without
    // retention.
    site.stop();
    site.serve(&[SMALL_SEGMENTS]);
    let kept = site.run(&["read"]).ok();
    assert!(everything.ends_with(&kept) && kept.len() > 1 << 20);
    site.run(&["verify"]).ok();
}

#[test]
fn server_on_a_full_ext4_restarts_serves_reads_and_is_cured_by_retention() {
    server_restarts_serves_reads_and_is_cured_by_retention("ext4");
}

#[test]
fn server_on_a_full_xfs_restarts_serves_reads_and_is_cured_by_retention() {
    server_restarts_serves_reads_and_is_cured_by_retention("xfs");
}

#[test]
fn server_on_a_full_btrfs_restarts_serves_reads_and_is_cured_by_retention() {
    server_restarts_serves_reads_and_is_cured_by_retention("btrfs");
}

#[test]
fn server_restarts_and_serves_reads_on_a_btrfs_that_is_out_of_metadata_space_too() {
    let Some(mut volume) = LoopMount::new("btrfs") else {
        return;
    };
    volume.files_per_fill = usize::MAX;
    let mut site = TestServer::new();
    site.dir = volume.root.join("log");
    site.serve(&[SMALL_SEGMENTS]);
    let input = lines("p", 1000, 10_000);
    site.publish(&input);
    volume.shrink_free_space_to(4 << 20);
    for _ in 0..2 {
        site.stop();
        volume.fill();
        site.serve(&[SMALL_SEGMENTS]);
        assert!(site.run(&["read"]).ok() == input);
    }
    let segments = site.segments().len();
    site.stop();
    volume.fill();
    site.serve(&[SMALL_SEGMENTS, RETENTION]);
    wait_until("retention frees space", || site.segments().len() < segments);
}

#[test]
fn committee_whose_disks_are_all_full_starts_cold_and_serves_reads() {
    for kind in ["xfs", "btrfs"] {
        let Some(volume) = LoopMount::new(kind) else {
            continue;
        };
        let mut committee = CommitteeProcesses::new(&[SMALL_SEGMENTS]);
        for (site, name) in committee.members.iter_mut().zip(["a", "b", "c"]) {
            site.dir = volume.root.join(name);
        }
        committee.start_all();
        let input = lines("p", 1000, 10_000);
        committee.members[0].publish(&input);
        committee.stop_and_compare();
        volume.shrink_free_space_to(1 << 20);
        volume.fill();

        committee.start_all();
        assert!(committee.members[1].run(&["read"]).ok() == input);
        for site in &mut committee.members {
            site.stop();
        }
        volume.fill();

        committee.settings.push(RETENTION.into());
        committee.start_all();
        committee.members[2].publish(b"more\n");
        fs::remove_file(volume.root.join("filler")).unwrap();
        committee.stop_and_compare();
    }
}
