//! Searches the journal for the tokens that were created before a snapshot. Snapshots of versions 2
//! and 3 record nothing about revoked tokens, and those still decide whether anonymous clients may
//! administer the log, and who inherits an unowned cursor.

use std::collections::BTreeSet;

use embarcadero_protocol::{Entry, MetadataRecord, Result};

use crate::journal::ReadOnlyJournal;
use crate::metadata::{HighestTokenPrivilege, MetadataState};
use crate::progress;

/// The length of the shortest metadata record that creates a token: its kind, a name of one byte,
/// the hash and two flags.
const SHORTEST_CREATION: u32 = 37;
const PROGRESS_TASK: &str = "looking for tokens";

/// Adds what the entries up to `end` show about revoked tokens to an old snapshot's metadata.
/// Entries that retention has removed, or that cannot be read, may have created an admin token.
pub(super) fn add_past_tokens(metadata: &mut MetadataState, journal: &ReadOnlyJournal, end: u64) {
    let mut search = TokenCreationSearch {
        wants_actors: !metadata.cursors.unowned.is_empty(),
        highest_privilege: metadata.tokens.highest_privilege,
        actors: BTreeSet::new(),
    };
    if search.is_complete() {
        return;
    }
    if journal.manifest.lacks_history() {
        search.highest_privilege = HighestTokenPrivilege::Admin;
    }
    if let Err(error) = search.scan(journal, end) {
        tracing::warn!("assuming that the log has had an admin token: {error}");
        search.highest_privilege = HighestTokenPrivilege::Admin;
    }
    progress::report(PROGRESS_TASK, "entries", end, end);
    metadata.tokens.highest_privilege = search.highest_privilege;
    if search.wants_actors {
        metadata.cursors.add_early_actors(search.actors);
    }
}

/// What the search for token creations has found so far.
struct TokenCreationSearch {
    /// The tokens' actors matter only if there are unowned cursors for them to inherit.
    wants_actors: bool,
    highest_privilege: HighestTokenPrivilege,
    actors: BTreeSet<String>,
}

impl TokenCreationSearch {
    fn is_complete(&self) -> bool {
        !self.wants_actors && self.highest_privilege == HighestTokenPrivilege::Admin
    }

    /// Reads only the few payloads that may create a token.
    fn scan(&mut self, journal: &ReadOnlyJournal, end: u64) -> Result<()> {
        let first_segment = journal.manifest.first_segment;
        let mut entries = journal.cursor_at_segment(first_segment)?.without_payloads();
        while entries.position().seq < end && !self.is_complete() {
            let (entry, _) = entries.advance()?;
            let seq = entries.position().seq;
            match entry {
                Entry::Hole { .. } => self.highest_privilege = HighestTokenPrivilege::Admin,
                Entry::Metadata { payload, .. } if payload.len == 0 => {
                    self.highest_privilege = HighestTokenPrivilege::Admin;
                }
                Entry::Metadata { payload, .. } if payload.len >= SHORTEST_CREATION => {
                    let record = MetadataRecord::decode(entries.load_payload()?);
                    if let Some(MetadataRecord::CreateToken(token)) = record {
                        self.highest_privilege.raise_to_that_of(&token);
                        self.actors.insert(token.actor());
                    }
                }
                _ => {}
            }
            if seq.is_multiple_of(1 << 16) {
                progress::report(PROGRESS_TASK, "entries", seq, end);
            }
        }
        Ok(())
    }
}
