//! Clusters, as real processes.

mod access;
mod catching_up;
mod failover;
mod full_disk;
mod membership;
mod nemesis;
mod operations;

const SMALL_SEGMENTS: &str = "journal.segment_size=256KiB";
