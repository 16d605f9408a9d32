//! Describing a member, and bringing it up to date with its disk and its stream.

use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_client::remote::parse_secret;
use embarcadero_io::net::tls::{TlsAcceptor, TlsConnector};
use embarcadero_io::net::{self, HostPort, MissingProtection, TcpNetwork};
use embarcadero_protocol::admin::check_name;
use embarcadero_protocol::{
    Error, ErrorCode, MonotonicTime, Result, StoredToken, StreamSeq, TokenProof,
};
use embarcadero_shm::fork::ProcessBound;
use xxhash_rust::xxh3::xxh3_64;

use crate::driver::MemberDriver;
use crate::group_stream::{GroupStream, ReadAheadRecords};
use crate::machine::{GroupConfig, MemberMachine};
use crate::mesh::{GroupCredentials, MAX_MEMBERS, PeerMesh};
use crate::store::{IntentOwner, IntentStore};
use crate::{MAX_SIZE, Member, State};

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
    tls: Option<[PathBuf; 3]>,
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
            tls: Some([cert.into(), key.into(), ca.into()]),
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
        let (charter, me) = self.group_config()?;
        let ledger = GroupStream {
            stream: self.log.stream(&self.stream)?,
            log: self.log.clone(),
        };
        let log = ledger.stream.log_id();
        let last = ledger.stream.last_seq.0;
        if self.after > last {
            let why = format!(
                "the state is after record {}, and the stream ends with {last}",
                self.after
            );
            return Err(
                Error::new(ErrorCode::Rewound, why).with_help("begin with an earlier state")
            );
        }
        let nonce = getrandom::u64().map_err(Error::system("draw a random number"))?;
        let owner = IntentOwner {
            log,
            stream: self.stream.clone(),
            member: self.name.clone(),
        };
        let store = IntentStore::open(dir.as_ref(), owner, nonce)?;
        let max_record = MAX_SIZE.min(self.log.policy()?.max_record as usize);
        let mut machine = MemberMachine::new(&charter, me, (state, self.after), max_record, nonce);
        catch_up(&mut machine, &store, &ledger)?;

        let agreed =
            postcard::to_allocvec(&(log, &self.stream, &charter)).expect("it is plain data");
        let mesh = self.open_mesh(xxh3_64(&agreed), charter.names.clone(), me)?;
        let store = Arc::new(Mutex::new(store));
        let kept = Arc::downgrade(&store);
        let tidy = move || {
            if let Some(Ok(mut store)) = kept.upgrade().as_deref().map(Mutex::try_lock) {
                store.save_if_due();
            }
        };
        Ok(Member {
            driver: ProcessBound::new(MemberDriver::start(machine, mesh, ledger, tidy)?),
            store: ProcessBound::new(store),
            names: charter.names,
        })
    }

    /// Validates the settings, and returns them with this member's index.
    fn group_config(&self) -> Result<(GroupConfig, usize)> {
        let Self {
            name,
            endorsements,
            dead_after,
            ..
        } = self;
        let names: Vec<_> = self.members.iter().map(|(name, _)| name.clone()).collect();
        names
            .iter()
            .try_for_each(|name| check_name("member", name, StoredToken::MAX_NAME))?;
        let me = names.iter().position(|it| it == name);
        let me = me.ok_or_else(|| Error::invalid(format!("{name:?} is not among the members")))?;
        let why = if names.len() > MAX_MEMBERS {
            format!(
                "a group has at most {MAX_MEMBERS} members, and this one has {}",
                names.len()
            )
        } else if let Some([twin, _]) = names.array_windows().find(|[a, b]| a == b) {
            format!("the member {twin:?} is named twice")
        } else if !(1..=names.len()).contains(endorsements) {
            format!(
                "a record needs 1 to {} endorsements, and not {endorsements}",
                names.len()
            )
        } else if !(Duration::from_millis(10)..=Duration::from_secs(3600)).contains(dead_after) {
            format!("dead_after is 10 ms to an hour, and not {dead_after:?}")
        } else if let Some(range) = NonZeroU64::new(self.range) {
            let endorsements = *endorsements;
            let dead_after = *dead_after;
            return Ok((
                GroupConfig {
                    names,
                    range,
                    endorsements,
                    dead_after,
                },
                me,
            ));
        } else {
            "a range has at least one record".into()
        };
        Err(Error::invalid(why))
    }

    fn open_mesh(&self, group: u64, names: Vec<String>, me: usize) -> Result<PeerMesh> {
        let addresses = self
            .members
            .iter()
            .map(|(_, address)| HostPort::parse(address));
        let network = TcpNetwork {
            addresses: addresses.collect::<Result<_>>()?,
            tls: self
                .tls
                .as_ref()
                .map(|[.., ca]| TlsConnector::trusting(ca))
                .transpose()?,
        };
        let tls = self
            .tls
            .as_ref()
            .map(|[cert, key, _]| TlsAcceptor::new(cert, key))
            .transpose()?;
        let token = self.token.as_deref().map(parse_secret).transpose()?;
        if let Some(token) = token {
            // No handshake has this challenge, since each of those is a SHA-256 digest.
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
        let own = HostPort::parse(self.listen.as_ref().unwrap_or(&self.members[me].1))?;
        let help = "give it `tls` and `token`, or on a network that you trust `insecure`";
        let exposure = (!is_exempt).then_some(MissingProtection {
            description: "TLS and a token",
            help,
        });
        let listeners = net::listen(&own, exposure)?;
        let credentials = GroupCredentials {
            group_digest: group,
            names,
            own_index: me,
            token: token.map(Into::into),
        };
        PeerMesh::new(credentials, &network, (listeners, tls), &self.log)
    }
}

/// Submits the stored intents, and reads the stream to its end. A stored intent may have ended
/// before the state's last record, so reading starts at the oldest intent's position.
fn catch_up(
    machine: &mut MemberMachine<impl State>,
    store: &IntentStore,
    ledger: &GroupStream,
) -> Result<()> {
    let mut after = machine.state().1;
    for (&id, stored) in store.intents() {
        machine.submit(id, stored.intent.clone());
        after = after.min(stored.after);
    }
    let help = if after < machine.state().1 {
        "the stored intents may have ended in those; to give the intents up, remove the file `intents`"
    } else {
        "begin `after` a state that was saved later"
    };
    let mut read = || {
        let mut reader = ledger.reader(after).open()?;
        let mut sheaf = ReadAheadRecords::default();
        while sheaf.refill(&mut reader)? || !reader.is_finished() {
            sheaf.deliver_next(machine, MonotonicTime::default());
        }
        Ok(())
    };
    read().map_err(|error: Error| match error.code() {
        ErrorCode::Trimmed => error.with_help(help),
        _ => error,
    })
}
