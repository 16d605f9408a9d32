//! Committees and followers, as real processes.

mod follower;
mod hung_disk;
mod joining;
mod replaced_directory;
mod takeover;
