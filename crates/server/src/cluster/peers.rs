//! The other members: where they are, what they last said of themselves, and how connections to
//! them are opened and authenticated.
//!
//! A member is whoever listens at that member's address and, with TLS, has a certificate for it.
//! The dialling end learns that from the connection itself. The accepting end gets a secret in the
//! hello, dials the address of the member that the hello names, and asks whether the secret is that
//! member's. So a member with an empty disk can join without any key having been handed to it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use embarcadero_io::SharedMutex;
use embarcadero_io::net::{AsyncSocket, tls::TlsConnector};
use embarcadero_io::net::{FramedSocket, HostPort, connected_socket};
use embarcadero_protocol::wire::{self, ClientFrame};
use embarcadero_protocol::{Error, ErrorCode, Result};
use tokio::net::{TcpStream, lookup_host};

use super::messages::{
    LogAndClusterIds, MemberList, PeerConnection, PeerDescription, PeerGreeting, PeerHello,
    PeerReply, PeerRequest, VERSION, unexpected_message, within,
};
use crate::region_lifecycle::random_id;
use crate::settings::ClusterSettings;

/// The most unused connections that are kept to each member.
const MAX_IDLE_CONNECTIONS: usize = 4;

/// One member's knowledge of the others. It outlives restarts of Raft within the process.
pub struct Peers {
    pub settings: ClusterSettings,
    pub relay_key: u128,
    tls: Option<TlsConnector>,
    /// Whether connections without TLS may leave this host.
    is_insecure: bool,
    state: SharedMutex<PeerState>,
}

#[derive(Default)]
struct PeerState {
    ids: LogAndClusterIds,
    /// This member's own list: its Raft log's, or else the configured one.
    own_list: MemberList,
    /// The secret that this process sends to each member, and that each has been verified to send.
    own_secrets: BTreeMap<String, u128>,
    verified_secrets: BTreeMap<String, u128>,
    reports: BTreeMap<String, PeerReport>,
    /// The last caller that has claimed to be in a cluster with this member, and when it called.
    last_cluster_caller: Option<(String, Instant)>,
    idle: BTreeMap<String, Vec<PeerConnection>>,
    /// Set when a copy of the log has found the disk full.
    next_copy_at: Option<Instant>,
}

/// The outcome of the last attempt to have a member describe itself.
struct PeerReport {
    result: Result<PeerDescription>,
    at: Instant,
}

impl PeerState {
    /// The newest list that another member has reported, if that is newer than this member's own. A
    /// member that has been down learns from it of the members that were added meanwhile.
    fn newer_list(&self) -> Option<&MemberList> {
        let reports = self.reports.values();
        let lists = reports.filter_map(|report| Some(&report.result.as_ref().ok()?.members));
        lists
            .filter(|list| list.version > self.own_list.version)
            .max_by_key(|list| list.version)
    }

    fn address_of(&self, name: &str) -> Option<&String> {
        let newer = self.newer_list().and_then(|list| list.addresses.get(name));
        newer.or_else(|| self.own_list.addresses.get(name))
    }
}

/// Knowing the members.
impl Peers {
    pub fn new(settings: ClusterSettings, is_insecure: bool) -> Result<Self> {
        let peers = Self {
            relay_key: random_id()?,
            tls: settings
                .ca_file
                .as_deref()
                .map(TlsConnector::trusting)
                .transpose()?,
            is_insecure,
            state: SharedMutex::default(),
            settings,
        };
        peers.set_ids(LogAndClusterIds::default(), None);
        for address in peers.settings.members.values() {
            peers.require_tls_beyond_loopback(address)?;
        }
        Ok(peers)
    }

    pub fn own_name(&self) -> &str {
        &self.settings.name
    }

    /// How long a member may be silent before it counts as down.
    pub fn silence_timeout(&self) -> Duration {
        2 * self.settings.election_timeout
    }

    /// Records what the directory belongs to, and its list of members if it has one.
    pub fn set_ids(&self, ids: LogAndClusterIds, list: Option<MemberList>) {
        let mut state = self.state.lock();
        state.ids = ids;
        state.reports.retain(|name, report| {
            let Ok(other) = &report.result else {
                return true;
            };
            let outcome = ids.require_same(self.own_name(), other.ids, name);
            outcome.is_ok()
        });
        drop(state);
        self.set_own_list(list.unwrap_or_else(|| MemberList {
            version: None,
            addresses: self.settings.members.clone(),
        }));
    }

    pub fn set_own_list(&self, list: MemberList) {
        let mut state = self.state.lock();
        state.own_list = list;
        // The connections may lead to old addresses, or have named another log or cluster.
        state.idle.clear();
    }

    /// Records that this member has no room for a copy of the log, for this long.
    pub fn postpone_copy(&self, delay: Duration) {
        self.state.lock().next_copy_at = Some(Instant::now() + delay);
    }

    pub fn lacks_room_for_copy(&self) -> bool {
        self.state.lock().next_copy_at > Some(Instant::now())
    }

    pub fn ids(&self) -> LogAndClusterIds {
        self.state.lock().ids
    }

    pub fn own_list(&self) -> MemberList {
        self.state.lock().own_list.clone()
    }

    /// The other members' addresses. While no leader is known, these include the configured members
    /// that no list has, in case the listed ones have all been replaced.
    pub fn addresses_to_watch(&self) -> BTreeMap<String, String> {
        let mut addresses = BTreeMap::new();
        if self.leader().is_none() {
            addresses.clone_from(&self.settings.members);
        }
        let state = self.state.lock();
        addresses.extend(state.own_list.addresses.clone());
        addresses.extend(
            state
                .newer_list()
                .map(|it| it.addresses.clone())
                .unwrap_or_default(),
        );
        addresses.remove(self.own_name());
        addresses
    }

    /// Stores what a member has said of itself, this member included, or why it has not, and logs a
    /// change.
    pub fn record(&self, name: &str, result: Result<PeerDescription>) {
        let mut state = self.state.lock();
        // The connection may be from before either member knew its log and its cluster.
        let result = result.and_then(|other| {
            let own = state.ids;
            own.require_same(self.own_name(), other.ids, name)?;
            Ok(other)
        });
        let error = result.as_ref().err().cloned();
        let at = Instant::now();
        let previous = state.reports.insert(name.into(), PeerReport { result, at });
        drop(state);
        if name != self.own_name() {
            log_change(name, previous.map(|report| report.result), error);
        }
    }

    pub fn forget(&self, name: &str) {
        self.state.lock().reports.remove(name);
    }

    /// What a member has lately said of itself.
    pub fn description(&self, name: &str) -> Result<PeerDescription> {
        match self.state.lock().reports.get(name) {
            Some(report)
                if report.result.is_err() || report.at.elapsed() < self.silence_timeout() =>
            {
                report.result.clone()
            }
            _ => Err(Error::unavailable("the member does not answer")),
        }
    }

    /// The member that has lately said that it leads.
    pub fn leader(&self) -> Option<(String, PeerDescription)> {
        let names: Vec<_> = self.state.lock().reports.keys().cloned().collect();
        names.into_iter().find_map(|name| {
            let description = self.description(&name).ok().filter(|it| it.is_leader)?;
            Some((name, description))
        })
    }
}

/// Dialling.
impl Peers {
    /// Refuses an IP address beyond loopback unless there is TLS. A host name is checked whenever
    /// it has been resolved.
    pub fn require_tls_beyond_loopback(&self, address: &str) -> Result<()> {
        match HostPort::parse(address)?.host.parse() {
            Ok(ip) => self.require_tls_for(ip),
            Err(_) => Ok(()),
        }
    }

    fn require_tls_for(&self, ip: std::net::IpAddr) -> Result<()> {
        if self.tls.is_some() || self.is_insecure || ip.to_canonical().is_loopback() {
            return Ok(());
        }
        let why = format!("{ip} is not a loopback address, so the members need TLS");
        Err(Error::invalid(why).with_help(
            "set tls.cert and tls.key on every member, or on a network that you trust pass --insecure",
        ))
    }

    pub fn address_of(&self, name: &str) -> Result<String> {
        let address = self.state.lock().address_of(name).cloned();
        address.ok_or_else(|| not_a_member(name))
    }

    /// Opens a connection to a broker. Its error has the cause of a failed connect as its source.
    pub async fn dial(&self, address: &str) -> Result<AsyncSocket> {
        let io_error = |cause: std::io::Error| Error::unavailable(&cause).with_source(cause);
        let address = HostPort::parse(address)?;
        let connect = async {
            let resolved = lookup_host((address.host.as_str(), address.port)).await;
            let candidates: Vec<_> = resolved.map_err(io_error)?.collect();
            for candidate in &candidates {
                self.require_tls_for(candidate.ip())?;
            }
            TcpStream::connect(&candidates[..]).await.map_err(io_error)
        };
        let stream = within(self.silence_timeout(), connect).await?;
        // The kernel may give a socket the very port that it is dialling, if nobody listens there.
        if stream.local_addr().ok() == stream.peer_addr().ok() {
            return Err(Error::unavailable("the connection has been closed"));
        }
        let stream = stream.into_std().map_err(io_error)?;
        let socket =
            connected_socket(stream, &address.host, self.tls.as_ref()).map_err(io_error)?;
        AsyncSocket::new(FramedSocket::new(socket)).map_err(io_error)
    }

    async fn greet(&self, address: &str, greeting: PeerGreeting) -> Result<PeerConnection> {
        let mut connection = PeerConnection::new(self.dial(address).await?);
        connection
            .socket
            .socket
            .send(ClientFrame::Peer { magic: wire::MAGIC });
        match connection
            .call(&greeting, 2 * self.silence_timeout())
            .await?
        {
            PeerReply::Accepted => Ok(connection),
            _ => Err(unexpected_message()),
        }
    }

    /// Opens an authenticated connection to the member `name` at `address`.
    pub async fn connect_at(&self, name: &str, address: &str) -> Result<PeerConnection> {
        let new_secret = random_id()?;
        let hello = {
            let mut state = self.state.lock();
            PeerHello {
                version: VERSION,
                from: self.own_name().into(),
                to: name.into(),
                secret: *state.own_secrets.entry(name.into()).or_insert(new_secret),
                ids: state.ids,
            }
        };
        let mut connection = self.greet(address, PeerGreeting::Hello(hello)).await?;
        connection.is_trusted = true;
        Ok(connection)
    }

    /// Returns an unused connection to a member, or else opens one.
    pub async fn connect(&self, name: &str) -> Result<PeerConnection> {
        loop {
            let idle = self.state.lock().idle.get_mut(name).and_then(Vec::pop);
            let Some(mut connection) = idle else {
                return self.connect_at(name, &self.address_of(name)?).await;
            };
            if connection.socket.is_quiet() {
                return Ok(connection);
            }
        }
    }

    /// Keeps a connection whose requests all have their replies, for a later call.
    pub fn release(&self, name: &str, connection: PeerConnection) {
        let mut state = self.state.lock();
        let idle = state.idle.entry(name.into()).or_default();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }

    /// Makes a request that a healthy member answers at once. Safe to cancel.
    pub async fn call(&self, name: &str, request: &PeerRequest) -> Result<PeerReply> {
        let mut connection = self.connect(name).await?;
        let reply = connection.call(request, self.silence_timeout()).await?;
        self.release(name, connection);
        Ok(reply)
    }
}

/// Accepting.
impl Peers {
    /// The name of a caller that has lately claimed to be in a cluster with this member. The claim
    /// is not verified.
    pub fn recent_cluster_caller(&self) -> Option<String> {
        let (name, called_at) = self.state.lock().last_cluster_caller.clone()?;
        (called_at.elapsed() < self.silence_timeout()).then_some(name)
    }

    /// Answers another member's question about a secret.
    pub fn confirm_secret(&self, asker: &str, secret: u128) -> Result<PeerReply> {
        if self.state.lock().own_secrets.get(asker) != Some(&secret) {
            return Err(Error::new(
                ErrorCode::Unauthenticated,
                "the member at this address did not send that secret",
            ));
        }
        Ok(PeerReply::Accepted)
    }

    /// Fails unless the hello is from the member that it names.
    pub async fn authenticate(&self, hello: &PeerHello) -> Result<()> {
        let PeerHello {
            from, to, secret, ..
        } = hello;
        if hello.version != VERSION {
            return Err(Error::invalid(format!(
                "member {from:?} speaks version {} of the members' protocol, and {to:?} speaks \
                 version {VERSION}",
                hello.version
            )));
        }
        if to != self.own_name() {
            let name = self.own_name();
            let why = format!("the member at this address is {name:?}, and not {to:?}");
            return Err(Error::invalid(why));
        }
        // The caller may be a member that the settings do not list, and that is refused below.
        if hello.ids.cluster.is_some() {
            self.state.lock().last_cluster_caller = Some((from.clone(), Instant::now()));
        }
        self.admit(hello)?;
        if self.state.lock().verified_secrets.get(from) == Some(secret) {
            return Ok(());
        }
        let address = self.address_of(from)?;
        let question = PeerGreeting::Verify {
            asker: self.own_name().into(),
            secret: *secret,
        };
        if let Err(error) = self.greet(&address, question).await {
            let why = error.message();
            let why =
                format!("the caller cannot be verified as member {from:?} at {address}: {why}");
            return Err(Error::new(ErrorCode::Unauthenticated, why));
        }
        self.state
            .lock()
            .verified_secrets
            .insert(from.clone(), *secret);
        Ok(())
    }

    /// Fails unless the sender of a hello belongs to this log and this cluster, as of now.
    pub fn admit(&self, hello: &PeerHello) -> Result<()> {
        let state = self.state.lock();
        let PeerHello { from, to, .. } = hello;
        hello.ids.require_same(from, state.ids, to)?;
        match state.address_of(from) {
            Some(_) => Ok(()),
            None => Err(not_a_member(from)),
        }
    }
}

fn log_change(name: &str, previous: Option<Result<PeerDescription>>, error: Option<Error>) {
    let is_refusal = |error: &Error| error.code() != ErrorCode::NoServer;
    match (previous, error) {
        (None | Some(Err(_)), None) => tracing::info!("member {name} is up"),
        (Some(Ok(_)), None) => {}
        (Some(Err(before)), Some(error)) if before.message() == error.message() => {}
        (_, Some(error)) if is_refusal(&error) => {
            tracing::warn!(
                help = error.help(),
                "member {name} refuses this member: {}",
                error.message()
            );
        }
        (Some(Ok(_)), Some(error)) => tracing::warn!("member {name} is down: {}", error.message()),
        (None | Some(Err(_)), Some(_)) => {}
    }
}

fn not_a_member(name: &str) -> Error {
    Error::new(
        ErrorCode::Unauthenticated,
        format!("{name:?} is not a member of the cluster"),
    )
    .with_help("add it with `embarcadero cluster add NAME ADDR`")
}
