//! Committees and followers, as real processes.

mod follower;
mod joining;
mod takeover;
