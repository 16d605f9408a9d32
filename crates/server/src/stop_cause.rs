//! Why a running server stops without having been asked to: it has failed, or it must restart.

use std::fmt;

use embarcadero_protocol::Error;

/// Why an agent cannot continue. Either cause stops all of the server's threads.
#[derive(Clone, Debug)]
pub enum AgentStopCause {
    /// The server exits with this error.
    Failed(Error),
    /// The server goes through start-up again at once, in the same process.
    Restart(RestartReason),
}

/// A change that a server can take in only by going through start-up again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartReason {
    /// The log that this server copies has begun a new incarnation.
    NewSourceRegion,
    /// The journal has been replaced by a snapshot from another server.
    SnapshotInstalled,
    /// The log that this follower copies has begun or ceased to require tokens.
    TokenPolicyChanged,
}

impl From<Error> for AgentStopCause {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl fmt::Display for RestartReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewSourceRegion => "the log has a new region",
            Self::SnapshotInstalled => {
                "retention has overtaken this journal, so it continues from another server's \
                 snapshot"
            }
            Self::TokenPolicyChanged => "the log has changed whether it needs tokens",
        })
    }
}
