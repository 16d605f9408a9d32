//! Carries out the Raft log's queued writes, in order, on the journal's thread.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use embarcadero_protocol::Result;
use openraft::storage::IOFlushed;

use super::raft_journal::RaftJournal;
use super::raft_log::{LogWrite, RaftLog};
use crate::cluster::types::RaftTypes;

/// Puts the changes of a [`RaftLog`] on disk. After `DISK_FULL`, any call can be repeated.
pub struct RaftLogWriter {
    pub journal: RaftJournal,
    /// The number of times that entries have been removed from the journal's end.
    pub truncations: u64,
    pub log: Arc<RaftLog>,
    /// The change that has been taken from the queue, and could not be finished yet.
    current: Option<LogWrite>,
    /// The appends that wait for a sync, each with the index of the last entry up to it.
    unsynced: VecDeque<(Option<u64>, IOFlushed<RaftTypes>)>,
}

impl RaftLogWriter {
    pub fn new(journal: RaftJournal, log: Arc<RaftLog>) -> Self {
        Self {
            journal,
            truncations: 0,
            log,
            current: None,
            unsynced: VecDeque::new(),
        }
    }

    /// Takes queued changes until the next write is full, or a change must wait for a sync. Returns
    /// true if it has finished any.
    pub fn take_changes(&mut self) -> Result<bool> {
        let mut has_finished = false;
        while let Some(mut change) = self.current.take().or_else(|| self.log.next_write()) {
            let outcome = self.carry_out(&mut change);
            if !matches!(outcome, Ok(true)) {
                self.current = Some(change);
                outcome?;
                break;
            }
            match change {
                LogWrite::Append(_, flushed) => {
                    self.unsynced.push_back((self.journal.appended(), flushed));
                    self.report_synced_appends();
                }
                LogWrite::TruncateAfter(_) => {
                    self.truncations += 1;
                    self.log.on_truncated(self.journal.synced());
                }
                LogWrite::SaveVote(vote, saved) => {
                    self.log.on_vote_saved(vote);
                    // Raft may have stopped meanwhile.
                    let _ = saved.send(());
                }
            }
            has_finished = true;
        }
        Ok(has_finished)
    }

    /// Returns false if the change must wait for a sync.
    fn carry_out(&mut self, change: &mut LogWrite) -> Result<bool> {
        match change {
            LogWrite::Append(entries, _) => {
                while let Some(entry) = entries.front() {
                    if self.journal.writer.room() == 0 {
                        return Ok(false);
                    }
                    self.journal.append(entry)?;
                    entries.pop_front();
                }
            }
            _ if !self.journal.writer.is_synced() => return Ok(false),
            LogWrite::TruncateAfter(index) => self.journal.truncate_after(*index)?,
            LogWrite::SaveVote(vote, _) => self.journal.files.save_vote(*vote)?,
        }
        Ok(true)
    }

    /// See [`RaftLog::abandon_writes`]. No change may be taken afterwards.
    pub fn abandon(&mut self) {
        self.current = None;
        self.log.abandon_writes();
    }

    /// See [`RaftJournal::write`].
    pub fn write(&mut self, wait: Duration) -> Result<bool> {
        let has_synced = self.journal.write(wait)?;
        if has_synced {
            self.log.on_synced(self.journal.synced());
            self.report_synced_appends();
        }
        Ok(has_synced)
    }

    fn report_synced_appends(&mut self) {
        let synced = self.journal.synced();
        while let Some((_, flushed)) = self.unsynced.pop_front_if(|(last, _)| *last <= synced) {
            flushed.io_completed(Ok(()));
        }
    }
}
