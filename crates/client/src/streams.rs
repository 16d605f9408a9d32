//! [`Stream`], a program's handle on a named stream.

use embarcadero_io::BlockingPool;
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, StreamListing, SuspendedMember, check_name, unexpected_reply,
};
use embarcadero_protocol::{
    Error, ErrorCode, GlobalSeq, Result, StreamId, StreamRow, StreamSeq, wire,
};
use embarcadero_storage::history::inherited_entries::InheritedEntries;

use crate::Log;

/// A named part of the log, which numbers its records 1, 2, 3.
///
/// A `Stream` is a handle to pass to a [`Batch`](crate::Batch::set_stream), a
/// [publisher](crate::PublisherBuilder::stream) or a [reader](crate::ReaderBuilder::stream). The
/// handle stays valid through restarts and takeovers, and never refers to another stream. If the
/// log may have lost the stream in a repair, a restore or a follower's promotion, using the handle
/// fails with [`ErrorCode::UnknownStream`], and [`Log::stream`] returns a new handle.
///
/// ```
/// use embarcadero::{Batch, ErrorCode, Visibility};
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
/// # let log = server.log();
/// let account = log.create_stream("account/alice", Visibility::Public)?;
/// let mut publisher = log.publisher().stop_on_refusal(false).open()?;
///
/// let mut batch = Batch::new();
/// batch.set_stream(&account);
/// batch.set_key("deposit 1");
/// batch.set_expect(0); // only if the stream is empty
/// batch.push(b"+100");
/// assert_eq!(publisher.append(&batch)?.stream_seq.0, 1);
/// assert!(publisher.append(&batch)?.deduplicated); // a retry gets the first result
///
/// batch.set_key("deposit 2");
/// assert_eq!(publisher.append(&batch).unwrap_err().code(), ErrorCode::SequenceMismatch);
/// assert_eq!(log.reader().stream(&account).open()?.count(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Stream {
    /// The stream's name.
    pub name: String,
    /// True if only the stream's members may write and read it.
    pub private: bool,
    /// The stream's last record at the time of the lookup, or zero. That record may not be durable
    /// yet.
    pub last_seq: StreamSeq,
    #[serde(skip)]
    pub(super) address: StreamAddress,
}

impl Stream {
    /// Returns the id of the log that the stream is in.
    #[doc(hidden)]
    pub fn log_id(&self) -> u128 {
        self.address.log
    }
}

/// A stream's id, with the facts needed to check that the id still means the same stream. An id is
/// valid only in a log that has the entry that created the stream.
#[derive(Clone, Copy, Debug)]
pub struct StreamAddress {
    pub log: u128,
    pub id: StreamId,
    /// The entry that created the stream, or a later one.
    pub created: GlobalSeq,
    /// The incarnation in which the entry `created` was seen.
    pub incarnation: u64,
}

/// Two addresses of one stream are equal, even if they were looked up at different times.
impl PartialEq for StreamAddress {
    fn eq(&self, other: &Self) -> bool {
        self.log == other.log && self.id == other.id
    }
}

impl Eq for StreamAddress {}

impl StreamAddress {
    /// True if the id is known to mean the same stream in the given incarnation.
    #[inline]
    fn is_in(&self, ancestry: &InheritedEntries) -> bool {
        self.log == ancestry.identity.log
            && (ancestry.has_entry(self.created, self.incarnation) || self.id == StreamId::DEFAULT)
    }

    /// True if this stream was created after `other`, a stream of the same log. The default stream
    /// is older than any other.
    #[inline]
    pub fn is_newer_than(&self, other: &Self) -> bool {
        (self.created, self.id.0) > (other.created, other.id.0)
    }

    /// Fails unless the id is known to mean the same stream in the given incarnation.
    #[inline]
    pub fn require_in(&self, ancestry: &InheritedEntries) -> Result<()> {
        if self.is_in(ancestry) {
            Ok(())
        } else {
            Err(self.refusal(ancestry.identity.log))
        }
    }

    #[cold]
    fn refusal(&self, log: u128) -> Error {
        if self.log != log {
            return Error::invalid("the stream was looked up in another log").with_help(
                "with the journal off, each start of the server begins a new log, without streams",
            );
        }
        let why = "the log has been repaired, replaced by a copy, or restarted too often since the stream was looked up, so its number may be another stream's";
        Error::new(ErrorCode::UnknownStream, why).with_help("look the stream up again by its name")
    }
}

/// Who may use a stream. A stream's visibility never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// Any client of the log.
    Public,
    /// Only the actors that have been [granted](Log::grant) the stream. Even its creator needs a
    /// grant.
    Private,
}

fn stream_handles(reply: AdminReply) -> Result<impl ExactSizeIterator<Item = Stream>> {
    let AdminReply::Streams(StreamListing {
        log,
        incarnation,
        streams,
        ..
    }) = reply
    else {
        return Err(unexpected_reply());
    };
    let handle = move |StreamRow {
                           id,
                           name,
                           private,
                           created,
                           last_seq,
                           ..
                       }| Stream {
        name,
        private,
        last_seq,
        address: StreamAddress {
            log,
            id,
            created,
            incarnation,
        },
    };
    Ok(streams.into_iter().map(handle))
}

impl Log {
    /// Looks up a stream that the caller may use. Never creates the stream.
    pub fn stream(&self, name: &str) -> Result<Stream> {
        check_name("stream", name, StreamId::MAX_NAME)?;
        let call = AdminCall::Stream {
            name: name.into(),
            actor: Some(embarcadero_io::process_actor()),
        };
        stream_handles(self.call(&call)?)?
            .next()
            .ok_or_else(unexpected_reply)
    }

    /// Like [`stream`](Self::stream), but does not block. Works on any executor.
    pub async fn stream_async(&self, name: &str) -> Result<Stream> {
        let log = self.clone();
        let name = name.to_owned();
        BlockingPool::once(move || log.stream(&name)).await
    }

    /// Lists every stream, oldest first. A connection without a token gets only the public streams.
    pub fn streams(&self) -> Result<Vec<Stream>> {
        let mut call = self.admin_connection()?;
        let mut streams = Vec::new();
        loop {
            let from = StreamId(streams.len() as u32);
            let page = stream_handles(call(&AdminCall::Streams {
                from,
                count: StreamListing::PAGE_ROWS,
                actor: None,
            })?)?;
            let is_last = page.len() < StreamListing::PAGE_ROWS as usize;
            streams.extend(page);
            if is_last {
                // A broker sends an empty row in the place of a stream that it hides.
                streams.retain(|stream| !stream.name.is_empty());
                return Ok(streams);
            }
        }
    }

    /// Creates a stream, durably. A name is any 1 to 255 bytes of UTF-8. If a stream with this name
    /// and visibility exists already, returns that stream.
    pub fn create_stream(&self, name: &str, visibility: Visibility) -> Result<Stream> {
        self.create_streams([name], visibility)?
            .pop()
            .ok_or_else(unexpected_reply)
    }

    /// Like [`create_stream`](Self::create_stream), but thousands of names share each disk sync.
    /// After an error some of the streams may exist, and the call can safely be repeated.
    pub fn create_streams(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        visibility: Visibility,
    ) -> Result<Vec<Stream>> {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        names
            .iter()
            .try_for_each(|name| check_name("stream", name, StreamId::MAX_NAME))?;
        let mut call = self.admin_connection()?;
        let mut streams = Vec::with_capacity(names.len());
        let mut names = names.into_iter().peekable();
        while names.peek().is_some() {
            let mut room = wire::MAX_CALL_FRAME - wire::MAX_CONTROL_FRAME;
            let mut fits = |name: &String| {
                room = room
                    .saturating_sub(serde_json::to_string(name).map_or(0, |json| json.len()) + 1);
                room > 0
            };
            let names = std::iter::from_fn(|| names.next_if(&mut fits)).collect();
            streams.extend(stream_handles(call(&AdminCall::CreateStreams {
                names,
                private: visibility == Visibility::Private,
            })?)?);
        }
        Ok(streams)
    }

    /// Makes an actor, such as `user:alice`, a member of a private stream, durably. The actor can
    /// then read the stream from its first record.
    pub fn grant(&self, stream: &str, actor: &str) -> Result<()> {
        self.call(&AdminCall::Grant {
            stream: stream.into(),
            member: actor.into(),
        })
        .map(drop)
    }

    /// Revokes a grant, durably. The actor can append nothing more to the stream, and cannot read
    /// records that are appended later.
    pub fn revoke(&self, stream: &str, actor: &str) -> Result<()> {
        self.call(&AdminCall::Revoke {
            stream: stream.into(),
            member: actor.into(),
        })
        .map(drop)
    }

    /// Lists the members of a private stream, sorted by name.
    pub fn members(&self, stream: &str) -> Result<Vec<String>> {
        match self.call(&AdminCall::Members {
            stream: stream.into(),
        })? {
            AdminReply::Members(members) => Ok(members),
            _ => Err(unexpected_reply()),
        }
    }

    /// Lists the members that a repair has suspended, sorted by stream. [`grant`](Self::grant)
    /// restores such a member, and [`revoke`](Self::revoke) removes it.
    pub fn suspended_members(&self) -> Result<Vec<SuspendedMember>> {
        match self.call(&AdminCall::SuspendedMembers)? {
            AdminReply::SuspendedMembers(members) => Ok(members),
            _ => Err(unexpected_reply()),
        }
    }
}
