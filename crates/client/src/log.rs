//! [`Log`], the handle on one log, and its administrative calls.
//!
//! `Log::publisher` and `Log::reader` are defined beside the builders that they return, so that
//! this file depends on neither.

use std::iter::Peekable;
#[cfg(feature = "shm")]
use std::path::Path;
use std::sync::Arc;

#[cfg(feature = "tcp")]
use embarcadero_io::net::BrokerNetwork;
use embarcadero_io::{BlockingPool, MonotonicClock, process_actor};
#[cfg(feature = "tcp")]
use embarcadero_protocol::Error;
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, ClientAdminAction, ClientInfo, CursorCallerIdentity, CursorInfo,
    CursorSelector, StreamListing, SuspendedMember, TokenInfo, TokenKind, check_name,
    unexpected_reply,
};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{Result, ServerPolicyForClients, StreamId, TokenProof, wire};
use embarcadero_storage::history::inherited_entries::IncarnationHistoryCache;
#[cfg(feature = "shm")]
use embarcadero_storage::{journal::Disk, local_log::LocalLog};

#[cfg(feature = "shm")]
use crate::relay::call_active_member;
#[cfg(feature = "tcp")]
use crate::remote::{BrokerConnectPolicy, BrokerPool, Brokers, RemoteAdminClient, RemoteLog};
use crate::streams::{Stream, Visibility};

/// A log, reached through shared memory or through brokers. The handle stays valid across restarts
/// of the server and of the brokers. Clones are cheap.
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
    Local(LocalLog),
    #[cfg(feature = "tcp")]
    Remote(RemoteLog),
}

/// Makes one administrative call and returns the reply.
type AdminCallFn<'a> = Box<dyn FnMut(&AdminCall) -> Result<AdminReply> + 'a>;

#[cfg(feature = "shm")]
impl Log {
    /// Attaches to the log in the data directory `dir`. The log can be read while no server runs.
    pub fn attach(dir: impl AsRef<Path>) -> Result<Self> {
        let local = LocalLog::attach(dir.as_ref(), call_active_member)?;
        Ok(Self(LogBackend::Local(local)))
    }

    /// Like [`attach`](Self::attach). A query about streams waits `timeout` for the server, and
    /// then reads the journal instead.
    #[doc(hidden)]
    pub fn attach_with_timeout(dir: &Path, timeout: std::time::Duration) -> Result<Self> {
        let local = LocalLog::attach(dir, call_active_member)?;
        Ok(Self(LogBackend::Local(local.with_timeout(timeout))))
    }

    /// Attaches to the log on `disk` without checking that one exists. The simulator passes its own
    /// disk and clock.
    #[doc(hidden)]
    pub fn on_disk(disk: Arc<dyn Disk>, clock: MonotonicClock) -> Self {
        let local = LocalLog::new(disk, clock, call_active_member);
        Self(LogBackend::Local(local))
    }

    /// Returns the local backend, for operations that brokers cannot do.
    #[doc(hidden)]
    pub fn local(&self) -> Result<&LocalLog> {
        match &self.0 {
            LogBackend::Local(local) => Ok(local),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(_) => Err(Error::invalid(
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
        Ok(Self(LogBackend::Remote(remote)))
    }

    /// Like [`connect`](Self::connect), but does not block. Works on any executor.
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
        Self(LogBackend::Remote(remote))
    }

    /// Returns the remote backend, if the log is reached through brokers.
    #[doc(hidden)]
    pub fn remote(&self) -> Option<RemoteLog> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(_) => None,
            LogBackend::Remote(remote) => Some(remote.clone()),
        }
    }
}

impl Log {
    /// Returns the log's state. Fails unless a sequencer is serving and its heartbeat advances.
    pub fn status(&self) -> Result<Status> {
        match self.call(&AdminCall::Status)? {
            AdminReply::Status(status) => Ok(*status),
            _ => Err(unexpected_reply()),
        }
    }

    /// Looks up a stream that the caller may use. Never creates the stream.
    pub fn stream(&self, name: &str) -> Result<Stream> {
        check_name("stream", name, StreamId::MAX_NAME)?;
        let call = AdminCall::Stream {
            name: name.into(),
            actor: Some(process_actor()),
        };
        stream_handles(self.call(&call)?)?
            .into_iter()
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
        for name in &names {
            check_name("stream", name, StreamId::MAX_NAME)?;
        }
        let mut call = self.admin_connection()?;
        let mut streams = Vec::with_capacity(names.len());
        let mut names = names.into_iter().peekable();
        while names.peek().is_some() {
            streams.extend(stream_handles(call(&AdminCall::CreateStreams {
                names: take_names_for_one_call(&mut names),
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

    /// Lists every named client, sorted by name.
    pub fn clients(&self) -> Result<Vec<ClientInfo>> {
        self.query_clients(&AdminCall::Clients)
    }

    /// Returns one named client. Names belong to actors, so `actor` is needed if several actors
    /// have used `name`.
    pub fn client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAdminAction::Show, name, actor)
    }

    /// Declares an Order 4 client's current gap lost now. Returns the client as it was before.
    pub fn skip_gap(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAdminAction::Skip, name, actor)
    }

    /// Forgets a client, ending its session and any ban. Returns the client as it was before.
    pub fn delete_client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAdminAction::Delete, name, actor)
    }

    fn act_on_client(
        &self,
        action: ClientAdminAction,
        name: &str,
        actor: Option<&str>,
    ) -> Result<ClientInfo> {
        let call = AdminCall::Client {
            action,
            name: name.into(),
            actor: actor.map(Into::into),
        };
        self.query_clients(&call)?
            .pop()
            .ok_or_else(unexpected_reply)
    }

    /// Makes a call whose reply is a list of clients.
    #[doc(hidden)]
    pub fn query_clients(&self, call: &AdminCall) -> Result<Vec<ClientInfo>> {
        match self.call(call)? {
            AdminReply::Clients(clients) => Ok(clients),
            _ => Err(unexpected_reply()),
        }
    }

    /// Lists every named cursor, sorted by name. A token without admin rights gets only its own
    /// actor's cursors.
    pub fn cursors(&self) -> Result<Vec<CursorInfo>> {
        self.query_cursors(&AdminCall::Cursors {
            caller: Some(local_caller()),
        })
    }

    /// Creates or moves one of the caller's cursors, durably. A reader that uses the cursor starts
    /// after the record `position`. A new cursor belongs to the default stream. Fails if the caller
    /// has cursors of this name in several streams.
    pub fn set_cursor(&self, name: &str, position: u64) -> Result<()> {
        self.call(&AdminCall::SetCursor {
            name: name.into(),
            of: cursors_of(None),
            position,
            seen_in: None,
        })
        .map(drop)
    }

    /// Like [`set_cursor`](Self::set_cursor), for an admin that moves the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn set_cursor_of(&self, actor: &str, name: &str, position: u64) -> Result<()> {
        self.call(&AdminCall::SetCursor {
            name: name.into(),
            of: cursors_of(Some(actor)),
            position,
            seen_in: None,
        })
        .map(drop)
    }

    /// Deletes the caller's cursors of this name.
    pub fn delete_cursor(&self, name: &str) -> Result<()> {
        self.call(&AdminCall::DeleteCursor {
            name: name.into(),
            of: cursors_of(None),
        })
        .map(drop)
    }

    /// Like [`delete_cursor`](Self::delete_cursor), for an admin that deletes the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn delete_cursor_of(&self, actor: &str, name: &str) -> Result<()> {
        self.call(&AdminCall::DeleteCursor {
            name: name.into(),
            of: cursors_of(Some(actor)),
        })
        .map(drop)
    }

    /// Returns the identity that decides which cursors belong to this handle.
    #[doc(hidden)]
    pub fn cursor_caller(&self) -> Result<CursorCallerIdentity> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(_) => Ok(local_caller()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => {
                // A broker's welcome names the connection's actor.
                let mut pool = BrokerPool::new(remote, BrokerConnectPolicy::One, remote.timeout)?;
                pool.wait_for_connection()?;
                Ok(CursorCallerIdentity {
                    has_token: !pool.actor.starts_with("system:"),
                    actor: pool.actor,
                    is_admin: false,
                })
            }
        }
    }

    /// Makes a call whose reply is a list of cursors.
    pub(crate) fn query_cursors(&self, call: &AdminCall) -> Result<Vec<CursorInfo>> {
        match self.call(call)? {
            AdminReply::Cursors(cursors) => Ok(cursors),
            _ => Err(unexpected_reply()),
        }
    }

    /// Returns the server's settings, as TOML.
    #[doc(hidden)]
    pub fn settings(&self) -> Result<String> {
        match self.call(&AdminCall::Settings)? {
            AdminReply::Settings(settings) => Ok(settings),
            _ => Err(unexpected_reply()),
        }
    }

    /// Lists every token, sorted by name.
    pub fn tokens(&self) -> Result<Vec<TokenInfo>> {
        match self.call(&AdminCall::Tokens)? {
            AdminReply::Tokens(tokens) => Ok(tokens),
            _ => Err(unexpected_reply()),
        }
    }

    /// Creates a token and returns its secret. The log keeps only a hash of the secret. A name has
    /// 1 to 36 bytes.
    pub fn create_token(&self, name: &str, kind: TokenKind) -> Result<String> {
        match self.call(&AdminCall::CreateToken {
            name: name.into(),
            user: kind.user,
            admin: kind.admin,
        })? {
            AdminReply::Secret(secret) => Ok(secret),
            _ => Err(unexpected_reply()),
        }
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

    /// Makes `member` the active member of the log's committee, and blocks until it is active.
    pub fn hand_over(&self, member: &str) -> Result<()> {
        self.call(&AdminCall::Handover {
            member: member.into(),
        })
        .map(drop)
    }

    /// Makes one administrative call. An error in the reply is returned as `Err`.
    #[doc(hidden)]
    pub fn call(&self, call: &AdminCall) -> Result<AdminReply> {
        self.admin_connection()?(call)
    }

    /// Returns a function for a series of calls. Over TCP, the calls share one connection.
    fn admin_connection(&self) -> Result<AdminCallFn<'_>> {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local) => Ok(Box::new(|call| local.call(call))),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => {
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
            LogBackend::Local(local) => Ok(local.served_region()?.policy()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => Ok(remote.policy()),
        }
    }

    pub(crate) fn known_history(&self) -> &IncarnationHistoryCache {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local) => &local.known_history,
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => &remote.known_history,
        }
    }

    pub(crate) fn clock(&self) -> &MonotonicClock {
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local) => &local.clock,
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => &remote.clock,
        }
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut out = f.debug_struct("Log");
        match &self.0 {
            #[cfg(feature = "shm")]
            LogBackend::Local(local) => out.field("dir", &local.disk.location()),
            #[cfg(feature = "tcp")]
            LogBackend::Remote(remote) => out.field("brokers", &remote.network.broker_names()),
        };
        out.finish_non_exhaustive()
    }
}

/// Returns this process as the caller of a call about cursors. A broker replaces the caller with
/// the identity of the connection.
pub(crate) fn local_caller() -> CursorCallerIdentity {
    CursorCallerIdentity::local(process_actor())
}

/// Selects the cursors of `owner`, or the caller's own, in whichever stream they are.
fn cursors_of(owner: Option<&str>) -> CursorSelector {
    CursorSelector::new(None, false, owner.map(Into::into), local_caller())
}

fn stream_handles(reply: AdminReply) -> Result<Vec<Stream>> {
    match reply {
        AdminReply::Streams(listing) => Ok(Stream::from_listing(listing)),
        _ => Err(unexpected_reply()),
    }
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
