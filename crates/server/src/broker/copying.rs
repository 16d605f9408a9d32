//! Serves a connection that copies the log as it is stored, for a follower or for a member that is
//! behind. The read pool reads the log for the copy, and TCP is the flow control.
//!
//! The broker first checks that the copy so far is a prefix of this log, and then sends the entries
//! that follow. If retention or the cleaner has removed some of those, it sends a snapshot's files
//! instead.

use std::task::Waker;

use embarcadero_io::PoolOffloadableValue;
use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::wire::{BrokerFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{
    Entry, Error, ErrorCode, LogTimestamp, MetadataRecord, Result, StreamAdminChangeKind, crc32c,
};
use embarcadero_storage::journal::{IncarnationAndClockIndex, trimmed};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::read::log_cursor::{LogCursor, LogCursorError};
use embarcadero_storage::replication::{
    CHUNK_LEN, ReplicatedChunkBuilder, SnapshotChunk, SnapshotSender,
};

use super::auth::{not_public, require_public};
use super::budget::BudgetPermit;
use super::context::{BrokerContext, ConnectionWaitReason};
use crate::persistence::UncleanedCopies;

/// About the most bytes of frames in one fill of the write buffer.
const FILL_BYTES: usize = 1 << 20;

/// A `Copy` frame, with the restriction that follows from the client's rights.
#[derive(Clone, Copy)]
pub struct ReplicationRequest {
    /// The last entry that the client has.
    pub after: u64,
    /// The timestamp of the entry `after`.
    pub time: LogTimestamp,
    /// The incarnation that wrote the entry `after`, or zero if the client does not know it.
    pub incarnation: u64,
    /// Whether to send only durable entries.
    pub durable: bool,
    /// Whether the client would start over from a snapshot, if retention has removed entries that
    /// it lacks.
    pub accepts_snapshot: bool,
    /// The client is anonymous, so the copy must end before the first token or private stream.
    pub is_public_only: bool,
}

/// The state of a connection that copies the log.
pub struct ReplicationHandler {
    encoder: PoolOffloadableValue<Box<ReplicationFrameEncoder>, Result<Vec<u8>>>,
    /// The last entry that had been read for the copy when its encoder was last seen.
    pub position: u64,
    _journal_descriptor: BudgetPermit,
}

impl ReplicationHandler {
    /// `follower` is the client's address, if the client is a follower.
    pub fn new(
        request: ReplicationRequest,
        follower: Option<String>,
        context: &BrokerContext,
    ) -> Result<Self> {
        let attachment = context.expect_attachment();
        if !attachment.policy.has_journal {
            return Err(embarcadero_protocol::admin::no_journal(
                "it cannot be copied",
            ));
        }
        let committed = attachment.region.active_slot().committed();
        if request.after > committed {
            // A follower may merely be behind, and a copy of entries that were not yet durable may
            // be ahead of this broker's view. In any other case the histories differ.
            if attachment.policy.is_follower || !request.durable {
                let why = format!("the broker's log has only the entries up to {committed} so far");
                return Err(Error::unavailable(why));
            }
            return Err(diverged(
                request.after,
                &format!("and the log with entry {committed}"),
            ));
        }
        let mut cursor = LogCursor::new(Some(context.log.disk.clone()), 0, request.durable);
        cursor.switch_region(Some(&attachment.region), u64::MAX);
        let position = request.after;
        let encoder = ReplicationFrameEncoder {
            request,
            follower,
            log: context.log.clone(),
            cursor,
            stage: ReplicationStage::CheckingPrefix,
        };
        Ok(Self {
            encoder: PoolOffloadableValue::new(Box::new(encoder)),
            position,
            _journal_descriptor: context.reserve_journal_descriptor()?,
        })
    }

    /// Moves the frames of a finished fill to the socket, and starts the next fill once the socket
    /// has taken them.
    pub fn serve(
        &mut self,
        socket: &mut FramedSocket,
        context: &BrokerContext,
        waker: &Waker,
    ) -> Result<ConnectionWaitReason> {
        if let Some(frames) = self.encoder.try_finish(waker) {
            socket.write_buffer().append(&mut frames?);
        }
        let Some(encoder) = self.encoder.get_mut() else {
            return Ok(ConnectionWaitReason::Event);
        };
        self.position = self.position.max(encoder.cursor.position());
        if socket.unsent_bytes() > 0 {
            return Ok(ConnectionWaitReason::SocketSpace);
        }
        if !encoder.has_more() {
            return Ok(ConnectionWaitReason::NewEntries);
        }
        self.encoder
            .offload(&context.read_pool, |encoder| encoder.fill());
        Ok(ConnectionWaitReason::NextRound)
    }
}

/// What the broker is doing for a copy of the log.
enum ReplicationStage {
    CheckingPrefix,
    SendingEntries,
    SendingSnapshot(Box<SnapshotSender>),
    /// The snapshot has been sent. The client installs it, and then asks for a new copy.
    Done,
}

/// Reads the log for one copy, and encodes it as frames.
struct ReplicationFrameEncoder {
    request: ReplicationRequest,
    /// A follower's address, until the directory has a record of it.
    follower: Option<String>,
    log: LocalLog,
    cursor: LogCursor,
    stage: ReplicationStage,
}

/// The error for a copy that belongs to another history than this log.
fn diverged(after: u64, why: &str) -> Error {
    Error::new(
        ErrorCode::Rewound,
        format!("the copy ends with entry {after}, {why}"),
    )
}

/// True unless `entry` may add a token or a private stream to the log. `cursor` must have loaded
/// the entry's payload.
fn is_public(entry: &Entry, cursor: &LogCursor) -> bool {
    match entry {
        Entry::StreamChanged(change) => {
            change.kind == StreamAdminChangeKind::CreatePublic
                || change.kind.removes_or_configures()
        }
        Entry::Metadata { .. } => {
            MetadataRecord::decode(cursor.payload()).is_some_and(|record| !record.concerns_token())
        }
        Entry::Hole { .. } => false,
        _ => true,
    }
}

impl ReplicationFrameEncoder {
    fn has_more(&mut self) -> bool {
        match self.stage {
            ReplicationStage::CheckingPrefix => self.cursor.refresh() >= self.request.after,
            ReplicationStage::SendingEntries => self.cursor.refresh() > self.cursor.position(),
            ReplicationStage::SendingSnapshot(_) => true,
            ReplicationStage::Done => false,
        }
    }

    /// Returns the next frames. This may block on the disk and on the server.
    fn fill(&mut self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        while out.len() < FILL_BYTES && self.has_more() {
            let result = match &mut self.stage {
                ReplicationStage::CheckingPrefix => self.check_prefix(),
                ReplicationStage::SendingSnapshot(sender) => {
                    let chunk = sender.next_chunk()?;
                    let is_last = matches!(chunk, SnapshotChunk::End { .. });
                    snapshot_frame(chunk).encode(&mut out);
                    if is_last {
                        self.stage = ReplicationStage::Done;
                    }
                    continue;
                }
                ReplicationStage::SendingEntries | ReplicationStage::Done => {
                    self.add_entries(&mut out)
                }
            };
            match result {
                Err(error) if error.code() == ErrorCode::Trimmed && self.may_send_snapshot()? => {
                    self.begin_snapshot()?;
                }
                // Send the frames so far. The next fill meets the same error.
                Err(_) if !out.is_empty() => break,
                result => result?,
            }
        }
        Ok(out)
    }

    /// A journal that the server's retention has never shortened lacks only what every copy removes
    /// too. So any copy may be replaced by it.
    fn may_send_snapshot(&self) -> Result<bool> {
        let manifest = self.cursor.journal()?.manifest;
        Ok(self.request.accepts_snapshot || (manifest.first_segment == 1 && !manifest.has_expiry))
    }

    fn begin_snapshot(&mut self) -> Result<()> {
        let Some(sender) = SnapshotSender::new(self.cursor.journal()?, self.cursor.stored())?
        else {
            return Err(Error::unavailable(
                "the broker's log has no snapshot to start a copy from just now",
            ));
        };
        self.require_rights()?;
        self.stage = ReplicationStage::SendingSnapshot(Box::new(sender));
        Ok(())
    }

    /// Refuses a copy that is not a prefix of this log.
    ///
    /// Only one incarnation writes a given entry of a history, and its number is random. So two
    /// journals whose entry `after` is by the same incarnation agree up to that entry, even if
    /// retention has removed it.
    fn check_prefix(&mut self) -> Result<()> {
        self.require_rights()?;
        if let Some(address) = self.follower.take() {
            UncleanedCopies::note_follower(&*self.log.disk, &address);
        }
        let ReplicationRequest {
            after,
            time,
            incarnation,
            ..
        } = self.request;
        if after > 0 {
            let mismatch = || diverged(after, "and the log has another entry in its place");
            let own_incarnation = self.incarnation_of(after)?;
            let are_both_known = incarnation != 0 && own_incarnation.is_some();
            if are_both_known && own_incarnation != Some(incarnation) {
                return Err(mismatch());
            }
            // Compare the entry's timestamp too. That reveals a hole left by a repair, and is all
            // that there is to compare if an incarnation is no longer known.
            self.cursor.go_to(after - 1);
            match self.next_entry() {
                Ok((_, own_time)) if own_time == time && self.cursor.position() == after => {}
                Ok(_) => return Err(mismatch()),
                Err(error) if error.code() == ErrorCode::Trimmed && are_both_known => {
                    self.cursor.go_to(after)
                }
                Err(error) => return Err(error),
            }
        }
        self.stage = ReplicationStage::SendingEntries;
        Ok(())
    }

    /// The incarnation that wrote `entry`, if that is still known. Fails until the journal has the
    /// entry, since the timeline's file covers only the journal.
    fn incarnation_of(&self, entry: u64) -> Result<Option<u64>> {
        let not_yet =
            || Error::unavailable(format!("the broker's journal lacks entry {entry} so far"));
        if self.cursor.stored() < entry {
            return Err(not_yet());
        }
        Ok(IncarnationAndClockIndex::read(&*self.log.disk)?
            .ok_or_else(not_yet)?
            .incarnation_of(entry))
    }

    /// Asks the server whether the client may have the entries that are durable by now, and a
    /// snapshot of them. Later entries are checked one by one.
    fn require_rights(&self) -> Result<()> {
        if self.request.is_public_only {
            require_public(&self.log, "copying the log")
        } else {
            Ok(())
        }
    }

    /// Reads the next entry, which must exist, and loads its payload into the cursor.
    fn next_entry(&mut self) -> Result<(Entry, LogTimestamp)> {
        loop {
            let position = self.cursor.position();
            match self.load_next() {
                Ok(Some((entry, _)))
                    if self.request.is_public_only && !is_public(&entry, &self.cursor) =>
                {
                    self.cursor.go_to(position);
                    return Err(not_public("copying the log"));
                }
                Ok(Some(next)) => return Ok(next),
                Ok(None) => {
                    return Err(Error::unavailable(format!(
                        "the broker's journal lacks entry {}",
                        position + 1
                    )));
                }
                Err(LogCursorError::Journal(error)) => {
                    self.cursor.go_to(position);
                    return Err(error);
                }
                Err(LogCursorError::Overwritten | LogCursorError::BadChecksum) => {
                    self.cursor.fall_back_to_journal(position)
                }
            }
        }
    }

    /// Advances the cursor by one entry, and loads that entry's payload if it has one.
    fn load_next(&mut self) -> Result<Option<(Entry, LogTimestamp)>, LogCursorError> {
        let Some((entry, time)) = self.cursor.advance()? else {
            return Ok(None);
        };
        // The copy applies each entry to its own state, and so needs every one.
        if self.cursor.is_in_cleaned_segment() {
            return Err(LogCursorError::Journal(trimmed()));
        }
        if let Some((lane, payload)) = Entry::payload(&entry.encode(time)) {
            self.cursor.load_payload(lane, payload)?;
        }
        Ok(Some((entry, time)))
    }

    /// Appends one `Entries` frame to `out`.
    fn add_entries(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let after = self.cursor.position();
        let mut chunk = ReplicatedChunkBuilder::default();
        let mut whole_through = after;
        while chunk.is_within_batch()
            || (chunk.byte_len() < CHUNK_LEN && self.cursor.position() < self.cursor.visible())
        {
            match self.next_entry() {
                Ok((entry, time)) => chunk.push(&entry.encode(time), self.cursor.payload()),
                Err(error) => {
                    chunk.drop_partial_batch();
                    self.cursor.go_to(whole_through);
                    if chunk.count() == 0 {
                        return Err(error);
                    }
                    break;
                }
            }
            if !chunk.is_within_batch() {
                whole_through = self.cursor.position();
            }
        }
        let chunk = chunk.finish();
        let frame = BrokerFrame::Entries {
            after,
            count: chunk.count,
            crc: chunk.crc,
            bytes: TrailingBytes(&chunk.bytes),
        };
        frame.encode(out);
        Ok(())
    }
}

fn snapshot_frame(chunk: SnapshotChunk<'_>) -> BrokerFrame<'_> {
    match chunk {
        SnapshotChunk::File {
            name,
            offset,
            bytes,
        } => BrokerFrame::File {
            name,
            offset,
            crc: crc32c(bytes),
            bytes: TrailingBytes(bytes),
        },
        SnapshotChunk::End {
            first_segment,
            has_streams,
        } => BrokerFrame::Seeded {
            first: first_segment,
            has_streams,
        },
    }
}
