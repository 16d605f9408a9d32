//! Configures a member, and brings it up to date with its disk and its stream before it joins its
//! group.

use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_io::net::tls::{TlsAcceptor, TlsConnector};
use embarcadero_io::net::{HostPort, Listener, LoopbackOnlyReason, TcpNetwork};
use embarcadero_protocol::admin::check_name;
use embarcadero_protocol::{
    Error, ErrorCode, MonotonicTime, Result, StoredToken, StreamSeq, TokenProof,
};
use embarcadero_shm::fork::NoDropAfterFork;
use xxhash_rust::xxh3::xxh3_64;

use super::Member;
use crate::driver::DelegationDriver;
use crate::group_stream::{DelegatedStream, DelegationReadAheadBuffer};
use crate::machine::{DelegationGroupConfig, DelegationStateMachine};
use crate::mesh::{DelegationCredentials, MAX_MEMBERS, PeerMesh};
use crate::store::{IntentFileOwner, IntentStore};
use crate::{MAX_SIZE, State};

/// The PEM files with which a member uses TLS.
struct DelegationTlsFiles {
    cert: PathBuf,
    key: PathBuf,
    ca: PathBuf,
}

/// Configures a [`Member`]. Get one from [`Member::builder`].
///
/// Members refuse each other unless they have the same log, stream, names,
/// [`endorsements`](Self::endorsements), [`range`](Self::range) and
/// [`dead_after`](Self::dead_after).
#[must_use]
pub struct MemberBuilder<S> {
    log: Log,
    stream: String,
    name: String,
    /// Each member's name and address, sorted by name.
    members: Vec<(String, String)>,
    endorsements: usize,
    range: u64,
    dead_after: Duration,
    after: u64,
    listen: Option<String>,
    tls: Option<DelegationTlsFiles>,
    token: Option<String>,
    is_insecure: bool,
    state: PhantomData<fn(S)>,
}

impl<S: State> MemberBuilder<S> {
    pub(super) fn new(
        log: &Log,
        stream: &str,
        name: &str,
        mut members: Vec<(String, String)>,
    ) -> Self {
        members.sort_unstable();
        Self {
            log: log.clone(),
            stream: stream.into(),
            name: name.into(),
            endorsements: members.len(),
            members,
            range: 100_000,
            dead_after: Duration::from_secs(1),
            after: 0,
            listen: None,
            tls: None,
            token: None,
            is_insecure: false,
            state: PhantomData,
        }
    }

    /// Sets how many members must endorse a record, its sender and its coordinator included. The
    /// default is all members, in which case no intent ends while any member is down.
    pub fn endorsements(self, members: usize) -> Self {
        Self {
            endorsements: members,
            ..self
        }
    }

    /// Sets the number of records after which the members are ranked again. The default is 100,000.
    pub fn range(self, records: u64) -> Self {
        Self {
            range: records,
            ..self
        }
    }

    /// Sets how long a coordinator may leave a delegation unanswered before the next-ranked member
    /// is used: from 10 ms to an hour. The default is a second.
    ///
    /// Heartbeats are a tenth of this time apart. A round trip between members should take under a
    /// thirtieth of it, and a call to a [`State`] method, or a clone of the state, under a third.
    pub fn dead_after(self, time: Duration) -> Self {
        Self {
            dead_after: time,
            ..self
        }
    }

    /// Declares that the state passed to [`open`](Self::open) already includes the records up to
    /// `stream_seq`, as a state saved from [`Member::state`] does. By default it includes none.
    pub fn after(self, stream_seq: StreamSeq) -> Self {
        Self {
            after: stream_seq.0,
            ..self
        }
    }

    /// Listens on this `HOST:PORT` instead of the address at which the others reach this member.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self {
            listen: Some(address.into()),
            ..self
        }
    }

    /// Uses TLS with the other members. The three PEM files hold this member's certificate, its
    /// private key, and the certificates to trust.
    pub fn tls(
        self,
        cert: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
        ca: impl Into<PathBuf>,
    ) -> Self {
        Self {
            tls: Some(DelegationTlsFiles {
                cert: cert.into(),
                key: key.into(),
                ca: ca.into(),
            }),
            ..self
        }
    }

    /// Authenticates with a [token](Log::create_token) of the log, which must have this member's
    /// name. The member proves to the others that it holds the token, without sending the secret,
    /// and talks only to members that prove theirs. Give a token to every member, or to none.
    pub fn token(self, secret: impl Into<String>) -> Self {
        Self {
            token: Some(secret.into()),
            ..self
        }
    }

    /// Allows listening on an address other than loopback without [TLS](Self::tls) and a
    /// [token](Self::token).
    pub fn insecure(self) -> Self {
        Self {
            is_insecure: true,
            ..self
        }
    }

    /// Applies the stream's records to `state`, and joins the group. Intents that are stored in
    /// `dir` are resumed. The log must have a journal.
    pub fn open(self, dir: impl AsRef<Path>, state: S) -> Result<Member<S>> {
        let (config, me) = self.group_config()?;
        let group_stream = DelegatedStream {
            stream: self.log.stream(&self.stream)?,
            log: self.log.clone(),
        };
        let log_id = group_stream.stream.log_id();
        let last = group_stream.stream.last_seq.0;
        if self.after > last {
            let why = format!(
                "the state is after record {}, and the stream ends with {last}",
                self.after
            );
            return Err(Error::new(ErrorCode::Rewound, why)
                .with_help("open the member with a state that was saved earlier"));
        }
        let nonce = getrandom::u64().map_err(Error::system("draw a random number"))?;
        let owner = IntentFileOwner {
            log: log_id,
            stream: self.stream.clone(),
            member: self.name.clone(),
        };
        let store = IntentStore::open(dir.as_ref(), owner, nonce)?;
        let max_record = MAX_SIZE.min(self.log.max_record()?);
        let mut machine =
            DelegationStateMachine::new(&config, me, state, self.after, max_record, nonce);
        catch_up(&mut machine, &store, &group_stream)?;

        let agreed = postcard::to_allocvec(&(log_id, &self.stream, &config))
            .expect("writing to a vector cannot fail");
        let mesh = self.open_mesh(xxh3_64(&agreed), config.names.clone(), me)?;
        let store = Arc::new(Mutex::new(store));
        // The reference is weak, so that dropping the member unlocks its directory at once.
        let weak_store = Arc::downgrade(&store);
        let save_store = move || {
            if let Some(store) = weak_store.upgrade()
                && let Ok(mut store) = store.try_lock()
            {
                store.save_if_due();
            }
        };
        let driver = DelegationDriver::start(machine, mesh, group_stream, save_store)?;
        Ok(Member {
            driver: NoDropAfterFork::new(driver),
            store: NoDropAfterFork::new(store),
            names: config.names,
        })
    }

    /// Validates the settings, and returns them with this member's index.
    fn group_config(&self) -> Result<(DelegationGroupConfig, usize)> {
        let names: Vec<_> = self.members.iter().map(|(name, _)| name.clone()).collect();
        for name in &names {
            check_name("member", name, StoredToken::MAX_NAME)?;
        }
        let Some(me) = names.iter().position(|name| *name == self.name) else {
            let why = format!("{:?} is not among the members", self.name);
            return Err(Error::invalid(why));
        };
        if names.len() > MAX_MEMBERS {
            return Err(Error::invalid(format!(
                "a group has at most {MAX_MEMBERS} members, and this one has {}",
                names.len()
            )));
        }
        if let Some([name, _]) = names.array_windows().find(|[a, b]| a == b) {
            return Err(Error::invalid(format!(
                "the member {name:?} is named twice"
            )));
        }
        if !(1..=names.len()).contains(&self.endorsements) {
            return Err(Error::invalid(format!(
                "a record needs 1 to {} endorsements, and not {}",
                names.len(),
                self.endorsements
            )));
        }
        if !(Duration::from_millis(10)..=Duration::from_secs(3600)).contains(&self.dead_after) {
            return Err(Error::invalid(format!(
                "dead_after must be from 10 ms to an hour, not {:?}",
                self.dead_after
            )));
        }
        let Some(range) = NonZeroU64::new(self.range) else {
            return Err(Error::invalid("a range must have at least one record"));
        };
        let config = DelegationGroupConfig {
            names,
            range,
            endorsements: self.endorsements,
            dead_after: self.dead_after,
        };
        Ok((config, me))
    }

    fn open_mesh(&self, group_digest: u64, names: Vec<String>, me: usize) -> Result<PeerMesh> {
        let addresses = self
            .members
            .iter()
            .map(|(_, address)| HostPort::parse(address));
        let network = TcpNetwork {
            addresses: addresses.collect::<Result<_>>()?,
            tls: self
                .tls
                .as_ref()
                .map(|files| TlsConnector::trusting(&files.ca))
                .transpose()?,
        };
        let tls = self
            .tls
            .as_ref()
            .map(|files| TlsAcceptor::new(&files.cert, &files.key))
            .transpose()?;
        let token = self
            .token
            .as_deref()
            .map(StoredToken::parse_secret)
            .transpose()?;
        if let Some(token) = token {
            // Check this member's own token now, so that a wrong one fails `open`. The proof is
            // useless for a handshake, whose challenge is always a SHA-256 digest.
            let proof = TokenProof::new(token, [0; 32]);
            self.log
                .check_proof(self.name.clone(), proof)
                .map_err(|error| {
                    if error.code() == ErrorCode::Unauthenticated {
                        error.with_help("give each member the token that has its name")
                    } else {
                        error
                    }
                })?;
        }
        let is_exempt = self.is_insecure || tls.is_some() && token.is_some();
        let (_, own_address) = &self.members[me];
        let own = HostPort::parse(self.listen.as_ref().unwrap_or(own_address))?;
        let help = "give the member `tls` and `token`, or on a network that you trust `insecure`";
        let missing = (!is_exempt).then_some(LoopbackOnlyReason {
            description: "TLS and a token",
            help,
        });
        let listener = Listener::bind(&own, missing, tls)?;
        let credentials = DelegationCredentials {
            group_digest,
            names,
            own_index: me,
            token: token.map(Into::into),
        };
        PeerMesh::new(credentials, &network, listener, &self.log)
    }
}

/// Submits the stored intents, and reads the stream to its end. A stored intent may have ended
/// before the state's last record, so reading starts at the oldest intent's position.
fn catch_up(
    machine: &mut DelegationStateMachine<impl State>,
    store: &IntentStore,
    group_stream: &DelegatedStream,
) -> Result<()> {
    let mut after = machine.height();
    for (&id, stored) in store.intents() {
        machine.submit(id, stored.intent.clone());
        after = after.min(stored.after);
    }
    let help = if after < machine.height() {
        "the stored intents may have ended in the records that are gone; to give the intents up, \
         remove the file `intents`"
    } else {
        "open the member with a state that was saved later, and pass its position to `after`"
    };
    let mut read = || {
        let mut reader = group_stream.reader(after).open()?;
        let mut records = DelegationReadAheadBuffer::default();
        while records.refill(&mut reader)? || !reader.is_finished() {
            records.deliver_next(machine, MonotonicTime::default());
        }
        Ok(())
    };
    read().map_err(|error: Error| match error.code() {
        ErrorCode::Trimmed => error.with_help(help),
        _ => error,
    })
}
