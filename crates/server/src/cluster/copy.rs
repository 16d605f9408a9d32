//! Copies the leader's files to a member whose directory is empty, damaged or behind retention.
//!
//! The copy ends at a committed Raft entry. The member takes no part in Raft while it copies, and
//! its own files stay as they are until the whole copy is on its disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use embarcadero_protocol::{Error, Result, crc32c};
use embarcadero_storage::journal::{CLUSTER_FILE, Disk};
use embarcadero_storage::replication::{
    SnapshotChunk, SnapshotReceiver, SnapshotSender, TransferExtension, finish_pending,
};
use serde_bytes::ByteBuf;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use super::member::RunningMember;
use super::messages::{
    CopyEnd, CopyExtent, PeerConnection, PeerReply, PeerRequest, unexpected_message, within,
};
use super::peers::Peers;
use super::storage::{SYNCED_FILE, StoredMemberState};
use super::types::{NodeId, Vote};

/// The chunks that are read from disk at once.
const CHUNKS_PER_READ: usize = 8;
/// How long either end waits for the other. The sender checks a whole segment between two chunks.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long retention waits after each chunk, and so for the member to start after the last.
const RETENTION_PAUSE: Duration = Duration::from_secs(10);

/// Sends the journal up to the last entry that this member has applied.
pub async fn send_journal(
    member: Arc<RunningMember>,
    receiver: &str,
    extent: CopyExtent,
    connection: &mut PeerConnection,
) -> Result<()> {
    match extent {
        CopyExtent::AllCommitted => member.apply_all_committed().await?,
        CopyExtent::Through(entry) => {
            let applied = member.wait_for_indexes(|indexes| indexes.applied >= Some(entry.index));
            tokio::time::timeout(member.peers.silence_timeout(), applied)
                .await
                .map_err(|_| Error::unavailable("the member has yet to apply the missing entry"))?;
        }
    }
    *member.retain_until.lock() = Instant::now() + RETENTION_PAUSE;

    let leader = member.clone();
    let (mut sender, mut end) = run_blocking(&member, move || begin_transfer(&leader)).await?;
    tracing::info!(
        "sending member {receiver} a copy of the log up to entry {}",
        end.applied.position.seq
    );
    loop {
        let started = Instant::now();
        let applied_before = member.progress.position_and_scope().0;
        let read = move || Ok((read_chunks(&mut sender)?, sender));
        let ((files, first_segment), returned) = run_blocking(&member, read).await?;
        sender = returned;
        *member.retain_until.lock() = Instant::now() + RETENTION_PAUSE;
        for file in &files {
            connection.send(file);
        }
        if let Some(first_segment) = first_segment {
            end.first_segment = first_segment;
            connection.send(&PeerReply::CopyEnd(Box::new(end)));
            return Ok(());
        }
        within(STALL_TIMEOUT, connection.socket.flush()).await?;
        // While the log is being written, the copy takes half of the time at most.
        if member.progress.position_and_scope().0 != applied_before {
            tokio::time::sleep(started.elapsed().min(RETENTION_PAUSE / 10)).await;
        }
    }
}

async fn run_blocking<T: Send + 'static>(
    member: &RunningMember,
    job: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let result = spawn_blocking(job)
        .await
        .map_err(Error::system("read the journal"))?;
    result.inspect_err(|error| member.report_if_damage(error))
}

fn begin_transfer(member: &RunningMember) -> Result<(SnapshotSender, CopyEnd)> {
    let (applied, location) = member.log.save_applied(member.progress.applied())?;
    let journal = member.log.files.catalog.journal();
    let manifest = journal.manifest;
    let no_snapshot =
        || Error::unavailable("the member has no snapshot to start a copy from just now");
    let mut sender = SnapshotSender::new(journal, applied.position.seq)?.ok_or_else(no_snapshot)?;
    let end = CopyEnd {
        log: manifest.log_id,
        cluster: member.log.files.cluster,
        first_segment: manifest.first_segment,
        next_segment: sender.extend_to(location).ok_or_else(no_snapshot)?,
        has_streams: manifest.has_streams,
        applied,
    };
    Ok((sender, end))
}

/// The next `File` replies. After the last of them, also the first segment that has been sent.
fn read_chunks(sender: &mut SnapshotSender) -> Result<(Vec<PeerReply>, Option<u64>)> {
    let mut files = Vec::new();
    while files.len() < CHUNKS_PER_READ {
        match sender.next_chunk()? {
            SnapshotChunk::File {
                name,
                offset,
                bytes,
            } => files.push(PeerReply::File {
                name: name.into(),
                offset,
                crc: crc32c(bytes),
                bytes: ByteBuf::from(bytes),
            }),
            SnapshotChunk::End { first_segment, .. } => return Ok((files, Some(first_segment))),
        }
    }
    Ok((files, None))
}

/// A member that replaces its files by a copy of the leader's.
pub struct CopyReceiver<'a> {
    pub peers: &'a Peers,
    pub runtime: &'a Handle,
    pub disk: &'a Arc<dyn Disk>,
    /// The id and the vote with which the member goes on.
    pub node: NodeId,
    pub vote: Option<Vote>,
    pub extent: CopyExtent,
}

impl CopyReceiver<'_> {
    /// Blocks until the copy has replaced the directory's journal. After an error, or if
    /// `is_cancelled` has returned true first, the journal is as it was.
    pub fn copy_from(
        &self,
        leader: &str,
        is_cancelled: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<()> {
        let receiver = SnapshotReceiver::new(self.disk.clone());
        receiver.begin()?;
        let outcome = self
            .receive_files(leader, &receiver, is_cancelled)
            .and_then(|end| match end {
                Some(end) => self.install(&receiver, end),
                None => Ok(()),
            });
        finish_pending(&**self.disk)?;
        outcome
    }

    fn receive_files(
        &self,
        leader: &str,
        receiver: &SnapshotReceiver,
        is_cancelled: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<Option<CopyEnd>> {
        let mut connection = self.runtime.block_on(self.peers.connect(leader))?;
        connection.send(&PeerRequest::Copy(self.extent));
        let mut received_at = Instant::now();
        while !is_cancelled()? {
            let wait = self.peers.settings.election_timeout;
            let next = async { tokio::time::timeout(wait, connection.receive()).await };
            let Ok(reply) = self.runtime.block_on(next) else {
                self.peers.description(leader)?;
                if received_at.elapsed() > STALL_TIMEOUT {
                    return Err(Error::unavailable("the member has stopped sending"));
                }
                continue;
            };
            received_at = Instant::now();
            match reply? {
                PeerReply::File {
                    name,
                    offset,
                    crc,
                    bytes,
                } if crc32c(&bytes) == crc => {
                    receiver.write_chunk(&name, offset, &bytes)?;
                }
                PeerReply::CopyEnd(end) => return Ok(Some(*end)),
                _ => return Err(unexpected_message()),
            }
        }
        Ok(None)
    }

    fn install(&self, receiver: &SnapshotReceiver, end: CopyEnd) -> Result<()> {
        let position = end.applied.position;
        // Raft expects a member's vote to be as late as its last entry.
        let last_leader = end.applied.log_id.map(|id| id.leader_id);
        let least_vote = last_leader.map(|leader| Vote::new(leader.term, leader.node_id));
        let name = self.peers.own_name();
        let mut state =
            StoredMemberState::new(end.cluster, self.node, name, end.next_segment, end.applied);
        state.vote = if self.vote >= least_vote {
            self.vote
        } else {
            least_vote
        };
        let extension = TransferExtension {
            last_segment: end.next_segment,
            end: position,
            files: &[(CLUSTER_FILE, &state.encode()), (SYNCED_FILE, &[])],
        };
        receiver.install(end.log, end.first_segment, end.has_streams, Some(extension))?;
        tracing::info!("copied the log up to entry {}", position.seq);
        Ok(())
    }
}
