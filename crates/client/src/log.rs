//! [`Log`], the handle on one log, and its administrative calls.

use std::path::Path;
use std::sync::Arc;

use embarcadero_io::net::Network;
use embarcadero_io::{BlockingPool, MonotonicClock};
use embarcadero_protocol::admin::{
    AdminCall, AdminReply, ClientAction, ClientInfo, CursorCaller, CursorInfo, CursorSelector,
    TokenInfo, TokenKind, unexpected_reply,
};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::{ClientPolicy, Error, Result};
use embarcadero_shm::Region;
use embarcadero_storage::history::inherited_entries::IncarnationHistoryCache;
use embarcadero_storage::journal::Disk;
use embarcadero_storage::local_log::LocalLog;

use crate::remote::{RemoteAdminClient, RemoteLog};
use crate::{Brokers, PublisherBuilder, ReaderBuilder};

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
pub struct Log(#[doc(hidden)] pub LogBackend);

/// How a [`Log`] reaches its log: through the data directory and the region, or through brokers.
#[derive(Clone)]
#[doc(hidden)]
pub enum LogBackend {
    Local(LocalLog),
    Remote(RemoteLog),
}

/// Makes one administrative call and returns the reply.
type AdminCallFn<'a> = Box<dyn FnMut(&AdminCall) -> Result<AdminReply> + 'a>;

impl Log {
    /// Attaches to the log in the data directory `dir`. The log can be read while no server runs.
    pub fn attach(dir: impl AsRef<Path>) -> Result<Self> {
        LocalLog::attach(dir.as_ref(), crate::relay::call_active_member)
            .map(|local| Self(LogBackend::Local(local)))
    }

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
    pub fn connect_reporting_absent(brokers: &Brokers, absent: impl FnMut(Error)) -> Result<Self> {
        let (remote, errors) = RemoteLog::connect(brokers)?;
        errors.into_iter().for_each(absent);
        Ok(Self(LogBackend::Remote(remote)))
    }

    /// Like [`connect`](Self::connect), but does not block. Works on any executor.
    pub async fn connect_async(brokers: impl Into<Brokers>) -> Result<Self> {
        let brokers = brokers.into();
        BlockingPool::once(|| Self::connect(brokers)).await
    }

    /// Attaches to the log on `disk` without checking that one exists. The simulator passes its own
    /// disk and clock.
    #[doc(hidden)]
    pub fn on_disk(disk: Arc<dyn Disk>, stopwatch: MonotonicClock) -> Self {
        Self(LogBackend::Local(LocalLog::new(
            disk,
            stopwatch,
            crate::relay::call_active_member,
        )))
    }

    /// A log behind brokers on any network and any clock, for the simulator.
    #[doc(hidden)]
    pub fn over(
        network: Arc<dyn Network>,
        stopwatch: MonotonicClock,
        policy: ClientPolicy,
    ) -> Self {
        Self(LogBackend::Remote(RemoteLog::on_network(
            network, stopwatch, policy,
        )))
    }

    /// The region of a log on this host, for tests and benchmarks.
    #[doc(hidden)]
    pub fn region(&self) -> Result<Region> {
        self.local()?.region()
    }

    /// Returns a builder for a publisher.
    pub fn publisher(&self) -> PublisherBuilder {
        PublisherBuilder::new(self)
    }

    /// Returns a builder for a reader.
    pub fn reader(&self) -> ReaderBuilder {
        ReaderBuilder::new(self)
    }

    /// Returns the log's state. Fails unless a sequencer is serving and its heartbeat advances.
    pub fn status(&self) -> Result<Status> {
        match self.call(&AdminCall::Status)? {
            AdminReply::Status(status) => Ok(*status),
            _ => Err(unexpected_reply()),
        }
    }

    /// Lists every named client, sorted by name.
    pub fn clients(&self) -> Result<Vec<ClientInfo>> {
        self.query_clients(&AdminCall::List)
    }

    /// Returns one named client. Names belong to actors, so `actor` is needed if several actors
    /// have used `name`.
    pub fn client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAction::Show, name, actor)
    }

    /// Declares an Order 4 client's current gap lost now. Returns the client as it was before.
    pub fn skip_gap(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAction::Skip, name, actor)
    }

    /// Forgets a client, ending its session and any ban. Returns the client as it was before.
    pub fn delete_client(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.act_on_client(ClientAction::Delete, name, actor)
    }

    fn act_on_client(
        &self,
        action: ClientAction,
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
            caller: Some(CursorCaller::local(embarcadero_io::process_actor())),
        })
    }

    /// Creates or moves one of the caller's cursors, durably. A reader that uses the cursor starts
    /// after the record `position`. A new cursor belongs to the default stream. Fails if the caller
    /// has cursors of this name in several streams.
    pub fn set_cursor(&self, name: &str, position: u64) -> Result<()> {
        let of = CursorSelector::new(
            None,
            false,
            None,
            CursorCaller::local(embarcadero_io::process_actor()),
        );
        self.call(&AdminCall::SetCursor {
            name: name.into(),
            of,
            position,
            seen_in: None,
        })
        .map(drop)
    }

    /// Like [`set_cursor`](Self::set_cursor), for an admin that moves the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn set_cursor_of(&self, actor: &str, name: &str, position: u64) -> Result<()> {
        let of = CursorSelector::new(
            None,
            false,
            Some(actor.into()),
            CursorCaller::local(embarcadero_io::process_actor()),
        );
        self.call(&AdminCall::SetCursor {
            name: name.into(),
            of,
            position,
            seen_in: None,
        })
        .map(drop)
    }

    /// Deletes the caller's cursors of this name.
    pub fn delete_cursor(&self, name: &str) -> Result<()> {
        let of = CursorSelector::new(
            None,
            false,
            None,
            CursorCaller::local(embarcadero_io::process_actor()),
        );
        self.call(&AdminCall::DeleteCursor {
            name: name.into(),
            of,
        })
        .map(drop)
    }

    /// Like [`delete_cursor`](Self::delete_cursor), for an admin that deletes the cursor of another
    /// [actor](CursorInfo::actor).
    pub fn delete_cursor_of(&self, actor: &str, name: &str) -> Result<()> {
        let of = CursorSelector::new(
            None,
            false,
            Some(actor.into()),
            CursorCaller::local(embarcadero_io::process_actor()),
        );
        self.call(&AdminCall::DeleteCursor {
            name: name.into(),
            of,
        })
        .map(drop)
    }

    /// Returns the identity that decides which cursors belong to this handle.
    #[doc(hidden)]
    pub fn cursor_caller(&self) -> Result<CursorCaller> {
        let LogBackend::Remote(remote) = &self.0 else {
            return Ok(CursorCaller::local(embarcadero_io::process_actor()));
        };
        let mut fleet =
            super::remote::BrokerPool::new(remote, super::remote::ConnectTo::One, remote.timeout)?;
        fleet.wait_for_connection()?;
        let has_token = !fleet.actor.starts_with("system:");
        Ok(CursorCaller {
            actor: fleet.actor,
            has_token,
            is_admin: false,
        })
    }

    pub(super) fn query_cursors(&self, call: &AdminCall) -> Result<Vec<CursorInfo>> {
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
    pub fn check_proof(&self, name: String, proof: embarcadero_protocol::TokenProof) -> Result<()> {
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
    pub(super) fn admin_connection(&self) -> Result<AdminCallFn<'_>> {
        Ok(match &self.0 {
            LogBackend::Local(local) => Box::new(|call| local.call(call)),
            LogBackend::Remote(remote) => {
                let mut caller = RemoteAdminClient::new(remote, remote.timeout)?;
                Box::new(move |call| caller.call(call))
            }
        })
    }

    /// Returns the local backend, for operations that brokers cannot do.
    #[doc(hidden)]
    pub fn local(&self) -> Result<&LocalLog> {
        match &self.0 {
            LogBackend::Local(local) => Ok(local),
            LogBackend::Remote(_) => Err(Error::invalid(
                "this needs the log's data directory, and not its brokers",
            )),
        }
    }

    /// Returns the remote backend, if the log is reached through brokers.
    #[doc(hidden)]
    pub fn remote(&self) -> Option<RemoteLog> {
        if let LogBackend::Remote(remote) = &self.0 {
            Some(remote.clone())
        } else {
            None
        }
    }

    /// Returns the limits and options that the running server sets for its clients.
    #[doc(hidden)]
    pub fn policy(&self) -> Result<ClientPolicy> {
        match &self.0 {
            LogBackend::Local(local) => Ok(local.served_region()?.policy()),
            LogBackend::Remote(remote) => Ok(remote.policy()),
        }
    }

    pub(super) fn known_history(&self) -> &IncarnationHistoryCache {
        match &self.0 {
            LogBackend::Local(local) => &local.known_history,
            LogBackend::Remote(remote) => &remote.known_history,
        }
    }

    pub(super) fn clock(&self) -> &MonotonicClock {
        match &self.0 {
            LogBackend::Local(LocalLog {
                clock: stopwatch, ..
            })
            | LogBackend::Remote(RemoteLog {
                clock: stopwatch, ..
            }) => stopwatch,
        }
    }
}

impl std::fmt::Debug for Log {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut out = f.debug_struct("Log");
        match &self.0 {
            LogBackend::Local(local) => out.field("dir", &local.disk.location()),
            LogBackend::Remote(remote) => out.field("brokers", &remote.network.broker_names()),
        }
        .finish_non_exhaustive()
    }
}
