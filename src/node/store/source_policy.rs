//! What a follower remembers of whether its log serves connections that have no token. It needs
//! that when it starts while the log is down.

use crate::Result;
use crate::journal::Disk;

/// An empty file, which exists only if the log was last seen to serve them. Without the file the
/// follower asks for tokens, so losing it opens nothing.
const FILE: &str = "source-allows-anonymous";

pub fn needs_tokens(disk: &dyn Disk) -> Result<bool> {
    Ok(disk.find(FILE)?.is_none())
}

/// Records durably what a broker of the log has said.
pub fn record(disk: &dyn Disk, log_needs_tokens: bool) -> Result<()> {
    if needs_tokens(disk)? == log_needs_tokens {
        return Ok(());
    }
    if log_needs_tokens {
        disk.discard(FILE)?;
    } else {
        disk.write(FILE, &[])?;
    }
    disk.sync_names()
}
