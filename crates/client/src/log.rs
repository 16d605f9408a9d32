//! [`Log`], the handle on one log, and its administrative calls.
//!
//! `Log::publisher` and `Log::reader` are defined beside the builders that they return, so that
//! this file depends on neither. The async forms of the calls are in `async_calls.rs`.

use std::iter::Peekable;
#[cfg(feature = "shm")]
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "tcp")]
use embarcadero_io::BlockingPool;
#[cfg(feature = "tcp")]
use embarcadero_io::net::BrokerNetwork;
use embarcadero_io::{BlockingTask, MonotonicClock, process_actor};
#[cfg(feature = "tcp")]
use embarcadero_protocol::Error;
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, CleanCallReply, ClientAdminAction, ClientInfo, CursorCallerIdentity,
    CursorInfo, CursorMove, CursorSelector, StreamListing, SuspendedMember, TokenInfo, TokenKind,
    check_name, unexpected_reply,
};
use embarcadero_protocol::group::GroupInfo;
use embarcadero_protocol::member_status::MemberState;
use embarcadero_protocol::status::Status;
use embarcadero_protocol::tenant::TokenLimits;
use embarcadero_protocol::{
    Result, ServerPolicyForClients, StreamId, StreamSettings, TokenProof, wire,
};
use embarcadero_storage::history::inherited_entries::IncarnationHistoryCache;
#[cfg(feature = "shm")]
use embarcadero_storage::{journal::Disk, local_log::LocalLog};

#[cfg(feature = "shm")]
use crate::local_io::LocalIo;
use crate::per_process::PerProcess;
#[cfg(feature = "shm")]
use crate::relay::call_active_member;
#[cfg(feature = "tcp")]
use crate::remote::{
    BrokerConnectPolicy, BrokerPool, Brokers, RemoteAdminClient, RemoteLog, SharedConnection,
};
use crate::streams::{Stream, StreamPages, StreamUsage, Visibility};

/// A log, reached through shared memory or through brokers. The handle stays valid across restarts
/// of the server and of the brokers. Clones are cheap.
///
/// Over TCP, all the readers and async calls of a `Log` and its clones share one connection and one
/// thread. On the log's own host, the async readers and calls share four threads.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
/// # let _server = embarcadero::Sequencer::start(&dir, &settings)?;
/// let log = embarcadero::Log::attach(&dir)?;
/// let mut publisher = log.publisher().client("gateway-1").open()?;
/// publisher.send(b"buy 100 ACME")?;
/// publisher.flush()?;
/// for record in log.reader().from(1).open()? {
///     assert_eq!(record?.data, b"buy 100 ACME");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Log(pub(crate) LogBackend);

/// How a [`Log`] reaches its log: through the data directory and the region, or through brokers.
#[derive(Clone)]
pub(crate) enum LogBackend {
    #[cfg(feature = "shm")]
    Local(LocalLog, PerProcess<LocalIo>),
    #[cfg(feature = "tcp")]
    Remote(RemoteLog, PerProcess<SharedConnection>),
}

/// A value that one kind of reply carries.
pub(crate) trait FromReply: Sized {
    fn from_reply(reply: AdminReply) -> Result<Self>;
}

macro_rules! replies {
    ($($type:ty: $pattern:pat => $value:expr,)*) => {$(
        impl FromReply for $type {
            fn from_reply(reply: AdminReply) -> Result<Self> {
                match reply {
                    $pattern => Ok($value),
                    _ => Err(unexpected_reply()),
                }
            }
        }
    )*};
}

replies! {
    (): AdminReply::Done => (),
    String: AdminReply::Secret(text) | AdminReply::Settings(text) => text,
    Status: AdminReply::Status(status) => *status,
    StreamListing: AdminReply::Streams(listing) => listing,
    CleanCallReply: AdminReply::Cleaning(progress) => progress,
    Vec<Stream>: AdminReply::Streams(listing) => Stream::from_listing(listing),
    Stream: AdminReply::Streams(listing) => only_row(Stream::from_listing(listing))?,
    Vec<GroupInfo>: AdminReply::Groups(groups) => groups,
    GroupInfo: AdminReply::Groups(groups) => only_row(groups)?,
    Vec<String>: AdminReply::Members(members) => members,
    Vec<SuspendedMember>: AdminReply::SuspendedMembers(members) => members,
    Vec<ClientInfo>: AdminReply::Clients(clients) => clients,
    ClientInfo: AdminReply::Clients(clients) => only_row(clients)?,
    Vec<CursorInfo>: AdminReply::Cursors(cursors) => cursors,
    Vec<TokenInfo>: AdminReply::Tokens(tokens) => tokens,
}

fn only_row<T>(mut rows: Vec<T>) -> Result<T> {
    rows.pop().ok_or_else(unexpected_reply)
}

/// Makes one administrative call and returns the reply.
pub(crate) type AdminCallFn<'a> = Box<dyn FnMut(&AdminCall) -> Result<AdminReply> + 'a>;

#[cfg(feature = "shm")]
impl Log {
    /// Attaches to the log in the data directory `dir`. The log can be read while no server runs.
    pub fn attach(dir: impl AsRef<Path>) -> Result<Self> {
        let local = LocalLog::attach(dir.as_ref(), call_active_member)?;
        Ok(Self(LogBackend::Local(local, PerProcess::default())))
    }

    /// Like [`attach`](Self::attach). A query about streams waits `timeout` for the server, and
    /// then reads the journal instead.
    #[doc(hidden)]
    pub fn attach_with_timeout(dir: &Path, timeout: std::time::Duration) -> Result<Self> {
        let local = LocalLog::attach(dir, call_active_member)?;
        Ok(Self(LogBackend::Local(
            local.with_timeout(timeout),
            PerProcess::default(),
        )))
    }

    /// Attaches to the log on `disk` without checking that one exists. The simulator passes its own
    /// disk and clock.
    #[doc(hidden)]
    pub fn on_disk(disk: Arc<dyn Disk>, clock: MonotonicClock) -> Self {
        let local = LocalLog::new(disk, clock, call_active_member);
        Self(LogBackend::Local(local, PerProcess::default()))
    }

    /// Returns the local backend, for operations that brokers cannot do.
    #[doc(hidden)]
    pub fn local(&self) -> Result<&LocalLog> {
        match &self.0 {
            LogBackend::Local(local, _) => Ok(local),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(..) => Err(Error::invalid(
                "this needs the log's data directory, and not its brokers",
            )),
        }
    }

    /// Returns the region of a log on this host, for tests and benchmarks.
    #[doc(hidden)]
    pub fn region(&self) -> Result<embarcadero_shm::Region> {
        self.local()?.region()
    }
}

#[cfg(feature = "tcp")]
impl Log {
    /// Connects to a log over TCP. Fails if none of the brokers is serving, or if two serve
    /// different logs.
    ///
    /// The first broker to answer decides which log the handle uses. If a broker of another log
    /// answers only later, the publisher, reader or call that reaches that broker fails.
    ///
    /// ```
    /// # use embarcadero::{Broker, Log, Sequencer, Settings};
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = Settings::default().with("region.size", "16MiB")?;
    /// # let server = Sequencer::start(&dir, &settings)?;
    /// # let brokers = [(); 2].map(|()| Broker::start(&server.log(), "127.0.0.1:0", &settings).unwrap());
    /// # let [first, second] = brokers.each_ref().map(Broker::address);
    /// let log = Log::connect(format!("{first},{second}"))?;
    /// let mut publisher = log.publisher().open()?; // one session, through both
    /// publisher.send(b"buy 100 ACME")?;
    /// publisher.flush()?;
    /// assert_eq!(log.reader().open()?.count(), 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn connect(brokers: impl Into<Brokers>) -> Result<Self> {
        Self::connect_reporting_absent(&brokers.into(), drop)
    }

    /// Like [`connect`](Self::connect), and passes `absent` the error of each unusable broker.
    #[doc(hidden)]
    pub fn connect_reporting_absent(
        brokers: &Brokers,
        mut absent: impl FnMut(Error),
    ) -> Result<Self> {
        let (remote, errors) = RemoteLog::connect(brokers)?;
        for error in errors {
            absent(error);
        }
        Ok(Self(LogBackend::Remote(remote, PerProcess::default())))
    }

    /// Like [`connect`](Self::connect), but does not block. Works on any executor, and is safe to
    /// cancel. It uses a thread of its own until it has connected.
    pub async fn connect_async(brokers: impl Into<Brokers>) -> Result<Self> {
        let brokers = brokers.into();
        BlockingPool::once(|| Self::connect(brokers)).await
    }

    /// Returns a log whose brokers are on `network`. The simulator passes its own network and
    /// clock.
    #[doc(hidden)]
    pub fn on_network(
        network: Arc<dyn BrokerNetwork>,
        clock: MonotonicClock,
        policy: ServerPolicyForClients,
    ) -> Self {
        let remote = RemoteLog::on_network(network, clock, policy);
        Self(LogBackend::Remote(remote, PerProcess::default()))
    }

    /// Returns the remote backend, if the log is reached through brokers.
    #[doc(hidden)]
    pub fn remote(&self) -> Option<RemoteLog> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(..) => None,
            LogBackend::Remote(remote, _) => Some(remote.clone()),
        }
    }
}

impl Log {
    /// Returns the log's state. Fails unless a sequencer is serving and its heartbeat advances.
    pub fn status(&self) -> Result<Status> {
        self.call_for(&AdminCall::Status)
    }

    /// Looks up a stream that the caller may use. Never creates the stream.
    pub fn stream(&self, name: &str) -> Result<Stream> {
        self.call_for(&stream_call(name)?)
    }

    /// Lists every stream, oldest first. A connection without a token gets only the public streams.
    pub fn streams(&self) -> Result<Vec<Stream>> {
        let rows = self.list_streams(false)?;
        Ok(rows.into_iter().map(|row| row.stream).collect())
    }

    /// Like [`streams`](Self::streams), with what the journal has of each stream. This reads a
    /// small file for each segment, and the entries of the last segment.
    pub fn stream_usage(&self) -> Result<Vec<StreamUsage>> {
        self.list_streams(true)
    }

    fn list_streams(&self, with_usage: bool) -> Result<Vec<StreamUsage>> {
        let mut call = self.admin_connection()?;
        let mut pages = StreamPages::new(with_usage);
        loop {
            if let Some(rows) = pages.add(FromReply::from_reply(call(&pages.next_call())?)?) {
                return Ok(rows);
            }
        }
    }

    /// Creates a stream, durably. A name is any 1 to 255 bytes of UTF-8. If a stream with this name
    /// and visibility exists already, returns that stream.
    pub fn create_stream(&self, name: &str, visibility: Visibility) -> Result<Stream> {
        only_row(self.create_streams([name], visibility)?)
    }

    /// Like [`create_stream`](Self::create_stream), but thousands of names share each disk sync.
    /// After an error some of the streams may exist, and the call can safely be repeated.
    pub fn create_streams(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        visibility: Visibility,
    ) -> Result<Vec<Stream>> {
        self.create_all(create_streams_calls(names, visibility, None)?)
    }

    /// Like [`create_streams`](Self::create_streams), for streams with settings of their own. Fails
    /// if one of the streams exists with other settings, unless it has neither settings nor
    /// records.
    pub fn create_streams_with(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        visibility: Visibility,
        settings: StreamSettings,
    ) -> Result<Vec<Stream>> {
        self.create_all(create_streams_calls(names, visibility, Some(settings))?)
    }

    fn create_all(&self, calls: Vec<AdminCall>) -> Result<Vec<Stream>> {
        let mut call = self.admin_connection()?;
        let mut streams = Vec::new();
        for next in &calls {
            streams.append(&mut FromReply::from_reply(call(next)?)?);
        }
        Ok(streams)
    }

    /// Makes an actor, such as `user:alice`, a member of a private stream, durably. The actor can
    /// then read the stream from its first record, and append to it. A tenant needs a grant for a
    /// public stream too.
    pub fn grant(&self, stream: &str, actor: &str) -> Result<()> {
        self.call_for(&grant_call(stream, actor, false))
    }

    /// Like [`grant`](Self::grant), but the actor cannot append, even if it could before.
    pub fn grant_read_only(&self, stream: &str, actor: &str) -> Result<()> {
        self.call_for(&grant_call(stream, actor, true))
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
        self.call_for(&AdminCall::Members {
            stream: stream.into(),
            read_only: false,
        })
    }

    /// Lists the members of a stream that cannot append, sorted by name.
    pub fn read_only_members(&self, stream: &str) -> Result<Vec<String>> {
        self.call_for(&AdminCall::Members {
            stream: stream.into(),
            read_only: true,
        })
    }

    /// Lists the members that a repair has suspended, sorted by stream. [`grant`](Self::grant)
    /// restores such a member, and [`revoke`](Self::revoke) removes it.
    pub fn suspended_members(&self) -> Result<Vec<SuspendedMember>> {
        self.call_for(&AdminCall::SuspendedMembers)
    }

    /// Lists every named client, sorted by name.
    pub fn clients(&self) -> Result<Vec<ClientInfo>> {
        self.call_for(&AdminCall::Clients)
    }

    /// Returns one named client. Names belong to actors, so `actor` is needed if several actors
    /// have used `name`.
    pub fn client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_for(&client_call(ClientAdminAction::Show, name, actor))
    }

    /// Declares an Order 4 client's current gap lost now. Returns the client as it was before.
    pub fn skip_gap(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_for(&client_call(ClientAdminAction::Skip, name, actor))
    }

    /// Forgets a client, ending its session and any ban. Returns the client as it was before.
    pub fn delete_client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_for(&client_call(ClientAdminAction::Delete, name, actor))
    }

    /// Makes a call whose reply is a list of clients.
    #[doc(hidden)]
    pub fn query_clients(&self, call: &AdminCall) -> Result<Vec<ClientInfo>> {
        self.call_for(call)
    }

    /// Lists every named cursor, sorted by name. A token without admin rights gets only its own
    /// actor's cursors.
    pub fn cursors(&self) -> Result<Vec<CursorInfo>> {
        self.call_for(&AdminCall::Cursors {
            caller: Some(local_caller()),
        })
    }

    /// Creates or moves one of the caller's cursors, durably. A reader that uses the cursor starts
    /// after the record `position`. A new cursor belongs to the default stream. Fails if the caller
    /// has cursors of this name in several streams.
    pub fn set_cursor(&self, name: &str, position: u64) -> Result<()> {
        self.call_for(&set_cursor_call(None, name, position))
    }

    /// Like [`set_cursor`](Self::set_cursor), for an admin that moves the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn set_cursor_of(&self, actor: &str, name: &str, position: u64) -> Result<()> {
        self.call_for(&set_cursor_call(Some(actor), name, position))
    }

    /// Deletes the caller's cursors of this name.
    pub fn delete_cursor(&self, name: &str) -> Result<()> {
        self.call_for(&delete_cursor_call(None, name))
    }

    /// Like [`delete_cursor`](Self::delete_cursor), for an admin that deletes the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn delete_cursor_of(&self, actor: &str, name: &str) -> Result<()> {
        self.call_for(&delete_cursor_call(Some(actor), name))
    }

    /// Returns the identity that decides which cursors belong to this handle.
    #[doc(hidden)]
    pub fn cursor_caller(&self) -> Result<CursorCallerIdentity> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(..) => Ok(local_caller()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => {
                // A broker's welcome names the connection's actor.
                let mut pool = BrokerPool::new(remote, BrokerConnectPolicy::One, remote.timeout)?;
                pool.wait_for_connection()?;
                Ok(CursorCallerIdentity {
                    has_token: !pool.actor.starts_with("system:"),
                    actor: pool.actor,
                    is_admin: false,
                    is_tenant: false,
                })
            }
        }
    }

    /// Returns the server's settings, as TOML.
    #[doc(hidden)]
    pub fn settings(&self) -> Result<String> {
        self.call_for(&AdminCall::Settings)
    }

    /// Lists every token, sorted by name.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        self.call_for(&AdminCall::Tokens)
    }

    /// Creates a token and returns its secret. The log keeps only a hash of the secret. A name has
    /// 1 to 36 bytes.
    pub fn create_token(&self, name: &str, kind: TokenKind) -> Result<String> {
        self.create_token_with(name, kind, TokenLimits::default())
    }

    /// Like [`create_token`](Self::create_token), for a token that is a tenant's, is read-only or
    /// has a rate limit.
    pub fn create_token_with(
        &self,
        name: &str,
        kind: TokenKind,
        limits: TokenLimits,
    ) -> Result<String> {
        self.call_for(&create_token_call(name, kind, limits))
    }

    /// Gives a token a new secret, and returns it. The earlier secrets stay valid for `grace` at
    /// most. Brokers then close the connections that have used them.
    pub fn rotate_token(&self, name: &str, grace: Duration) -> Result<String> {
        self.call_for(&rotate_token_call(name, grace))
    }

    /// Revokes a token. Brokers close the connections that use the token.
    pub fn revoke_token(&self, name: &str) -> Result<()> {
        self.call(&AdminCall::RevokeToken { name: name.into() })
            .map(drop)
    }

    /// Makes brokers accept a token again after a repair has [suspended](TokenInfo::suspended) it.
    pub fn resume_token(&self, name: &str) -> Result<()> {
        self.call(&AdminCall::ResumeToken { name: name.into() })
            .map(drop)
    }

    /// Fails unless `proof` was made with the secret of the token `name`.
    #[doc(hidden)]
    pub fn check_proof(&self, name: String, proof: TokenProof) -> Result<()> {
        self.call(&AdminCall::CheckProof { name, proof }).map(drop)
    }

    /// Makes `member` the active member of the log's committee or cluster, and blocks until it is
    /// active.
    pub fn hand_over(&self, member: &str) -> Result<()> {
        self.call(&AdminCall::Handover {
            member: member.into(),
        })
        .map(drop)
    }

    /// Adds a member to the log's cluster, or gives a member a new address. The member copies the
    /// log once it has been started, and votes once it has caught up.
    pub fn add_member(&self, name: &str, address: &str) -> Result<()> {
        self.call_for(&AdminCall::AddMember {
            member: name.into(),
            address: address.into(),
        })
    }

    /// Removes a member from the log's cluster, whether or not the member is running. A leader
    /// hands over first.
    pub fn remove_member(&self, name: &str) -> Result<()> {
        let mut handover = Ok(());
        for successor in successors_of(&self.status()?, name) {
            handover = self.hand_over(successor);
            if handover.is_ok() {
                break;
            }
        }
        handover?;
        self.call_for(&AdminCall::RemoveMember {
            member: name.into(),
        })
    }

    /// Makes one administrative call. An error in the reply is returned as `Err`.
    #[doc(hidden)]
    pub fn call(&self, call: &AdminCall) -> Result<AdminReply> {
        self.admin_connection()?(call)
    }

    pub(crate) fn call_for<T: FromReply>(&self, call: &AdminCall) -> Result<T> {
        T::from_reply(self.call(call)?)
    }

    /// Begins a call that the `Log`'s own threads carry out.
    pub(crate) fn begin_call(&self, call: AdminCall) -> Result<BlockingTask<Result<AdminReply>>> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, io) => {
                Ok(io.get_or_start(|| LocalIo::start(local))?.call(call))
            }
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, connection) => {
                let connection = connection.get_or_start(|| SharedConnection::start(remote))?;
                Ok(connection.with(|multiplexer| multiplexer.call(call)))
            }
        }
    }

    /// Returns a function for a series of calls. Over TCP, the calls share one connection.
    pub(crate) fn admin_connection(&self) -> Result<AdminCallFn<'_>> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => Ok(Box::new(|call| local.call(call))),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => {
                let mut client = RemoteAdminClient::new(remote, remote.timeout)?;
                Ok(Box::new(move |call| client.call(call)))
            }
        }
    }

    /// Returns the most bytes that the running server accepts in one record. Unlike
    /// [`status`](Self::status), this needs no admin token.
    pub fn max_record(&self) -> Result<usize> {
        Ok(self.policy()?.max_record as usize)
    }

    /// Returns the limits and options that the running server sets for its clients.
    #[doc(hidden)]
    pub fn policy(&self) -> Result<ServerPolicyForClients> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => Ok(local.served_region()?.policy()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => Ok(remote.policy()),
        }
    }

    pub(crate) fn known_history(&self) -> &IncarnationHistoryCache {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => &local.known_history,
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => &remote.known_history,
        }
    }

    pub(crate) fn clock(&self) -> &MonotonicClock {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => &local.clock,
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => &remote.clock,
        }
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut out = f.debug_struct("Log");
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local, _) => out.field("dir", &local.disk.location()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote, _) => out.field("brokers", &remote.network.broker_names()),
        };
        out.finish_non_exhaustive()
    }
}

/// Returns this process as the caller of a call about cursors. A broker replaces the caller with
/// the identity of the connection.
pub(crate) fn local_caller() -> CursorCallerIdentity {
    CursorCallerIdentity::local(process_actor())
}

/// The members that may be able to take over from `name`, if `name` leads a cluster. A handover
/// fails with `INVALID` if its member turns out to be unfit.
pub(crate) fn successors_of<'a>(status: &'a Status, name: &str) -> Vec<&'a str> {
    if status.cluster_member.is_none() || status.active != name {
        return Vec::new();
    }
    let standbys = status
        .members
        .iter()
        .filter(|member| member.state == MemberState::Standby);
    standbys.map(|member| member.name.as_str()).collect()
}

/// Selects the cursors of `owner`, or the caller's own, in whichever stream they are.
fn cursors_of(owner: Option<&str>) -> CursorSelector {
    CursorSelector::new(None, false, owner.map(Into::into), local_caller())
}

pub(crate) fn set_cursor_call(owner: Option<&str>, name: &str, position: u64) -> AdminCall {
    AdminCall::SetCursor(CursorMove {
        name: name.into(),
        of: cursors_of(owner),
        position,
        seen_in: None,
    })
}

pub(crate) fn delete_cursor_call(owner: Option<&str>, name: &str) -> AdminCall {
    AdminCall::DeleteCursor {
        name: name.into(),
        of: cursors_of(owner),
    }
}

pub(crate) fn client_call(action: ClientAdminAction, name: &str, actor: Option<&str>) -> AdminCall {
    AdminCall::Client {
        action,
        name: name.into(),
        actor: actor.map(Into::into),
    }
}

pub(crate) fn stream_call(name: &str) -> Result<AdminCall> {
    check_name("stream", name, StreamId::MAX_NAME)?;
    Ok(AdminCall::Stream {
        name: name.into(),
        actor: Some(process_actor()),
    })
}

pub(crate) fn grant_call(stream: &str, actor: &str, read_only: bool) -> AdminCall {
    AdminCall::Grant {
        stream: stream.into(),
        member: actor.into(),
        read_only,
        tenant: None,
    }
}

pub(crate) fn create_token_call(name: &str, kind: TokenKind, limits: TokenLimits) -> AdminCall {
    AdminCall::CreateToken {
        name: name.into(),
        user: kind.user,
        admin: kind.admin,
        limits,
    }
}

pub(crate) fn rotate_token_call(name: &str, grace: Duration) -> AdminCall {
    AdminCall::RotateToken {
        name: name.into(),
        grace_ms: grace.as_millis().try_into().unwrap_or(u64::MAX),
    }
}

/// Divides the names among calls that each fit in a frame.
pub(crate) fn create_streams_calls(
    names: impl IntoIterator<Item = impl Into<String>>,
    visibility: Visibility,
    settings: Option<StreamSettings>,
) -> Result<Vec<AdminCall>> {
    let private = visibility == Visibility::Private;
    calls_for_names(names, |names| AdminCall::CreateStreams {
        names,
        private,
        settings,
        tenant: None,
    })
}

/// Checks the names, and divides them among calls that each fit in a frame.
pub(crate) fn calls_for_names(
    names: impl IntoIterator<Item = impl Into<String>>,
    call: impl Fn(Vec<String>) -> AdminCall,
) -> Result<Vec<AdminCall>> {
    let names: Vec<String> = names.into_iter().map(Into::into).collect();
    for name in &names {
        check_name("stream", name, StreamId::MAX_NAME)?;
    }
    let mut names = names.into_iter().peekable();
    let mut calls = Vec::new();
    while names.peek().is_some() {
        calls.push(call(take_names_for_one_call(&mut names)));
    }
    Ok(calls)
}

/// Takes as many stream names as fit in the frame of one call.
fn take_names_for_one_call(names: &mut Peekable<impl Iterator<Item = String>>) -> Vec<String> {
    let mut room = wire::MAX_CALL_FRAME - wire::MAX_CONTROL_FRAME;
    let mut taken = Vec::new();
    while let Some(name) = names.peek() {
        // The name in JSON, and a comma.
        let len = serde_json::to_string(name).map_or(0, |json| json.len()) + 1;
        if len >= room {
            break;
        }
        room -= len;
        taken.extend(names.next());
    }
    taken
}
