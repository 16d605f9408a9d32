//! Describing a member, and bringing it up to date with its disk and its stream.

use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_client::remote::secret_in;
use embarcadero_io::net::tls::{Acceptor, Connector};
use embarcadero_io::net::{self, Address, Exposure, Tcp};
use embarcadero_protocol::admin::check_name;
use embarcadero_protocol::{Error, ErrorCode, Result, StreamSeq, Tick, Token, TokenProof};
use embarcadero_shm::fork::ProcessBound;
use xxhash_rust::xxh3::xxh3_64;

use crate::driver::Driver;
use crate::ledger::{Ledger, Sheaf};
use crate::machine::{Charter, Machine};
use crate::mesh::{Credentials, MAX_MEMBERS, Mesh};
use crate::store::{Owner, Store};
use crate::{MAX_SIZE, Member, State};

/// Describes a [`Member`]. It comes from [`Member::builder`].
///
/// Members refuse each other unless they have the same log, stream, names, [`endorsements`](Self::endorsements),
/// [`range`](Self::range) and [`dead_after`](Self::dead_after).
#[must_use]
pub struct MemberBuilder<S> {
    log: Log,
    stream: String,
    name: String,
    /// In order.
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

    /// How many members must endorse a record, its sender and its coordinator included. The default is all of them, so
    /// nothing ends while one is down.
    pub fn endorsements(self, members: usize) -> Self {
        Self {
            endorsements: members,
            ..self
        }
    }

    /// The number of records after which the members are ranked anew. The default is 100,000.
    pub fn range(self, records: u64) -> Self {
        Self {
            range: records,
            ..self
        }
    }

    /// How long a coordinator may leave a delegation unanswered, before the next-ranked member is used: 10 ms to
    /// an hour. Heartbeats are a tenth of it apart. A round trip between members should take under a thirtieth, and a call of
    /// the [`State`]'s, or its clone, under a third. The default is a second.
    pub fn dead_after(self, time: Duration) -> Self {
        Self {
            dead_after: time,
            ..self
        }
    }

    /// Says that the state which [`open`](Self::open) gets includes the records up to this one, as one that was saved from
    /// [`Member::state`] does. Without this it includes none.
    pub fn after(self, stream_seq: StreamSeq) -> Self {
        Self {
            after: stream_seq.0,
            ..self
        }
    }

    /// Listens on this `HOST:PORT`, and not on the address at which the others reach it.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self {
            listen: Some(address.into()),
            ..self
        }
    }

    /// Uses TLS with the other members. It shows the certificate in the first PEM file, whose key is in the second, and trusts those in the third.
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

    /// Proves to the other members that it holds this [token](Log::create_token) of the log's, which must have the member's
    /// name, and speaks only with members that prove theirs. The secret is not sent. Give every member a token, or none.
    pub fn token(self, secret: impl Into<String>) -> Self {
        Self {
            token: Some(secret.into()),
            ..self
        }
    }

    /// Lets it listen on an address other than loopback without [TLS](Self::tls) and a [token](Self::token).
    pub fn insecure(self) -> Self {
        Self {
            is_insecure: true,
            ..self
        }
    }

    /// Reads the stream's records into `state`, and joins the group. The intents that are stored in `dir` go on. The log must have a journal.
    pub fn open(self, dir: impl AsRef<Path>, state: S) -> Result<Member<S>> {
        let (charter, me) = self.charter()?;
        let ledger = Ledger {
            stream: self.log.stream(&self.stream)?,
            log: self.log.clone(),
        };
        let (log, last) = (ledger.stream.log(), ledger.stream.last_seq.0);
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
        let owner = Owner {
            log,
            stream: self.stream.clone(),
            member: self.name.clone(),
        };
        let store = Store::open(dir.as_ref(), owner, nonce)?;
        let max_record = MAX_SIZE.min(self.log.policy()?.max_record as usize);
        let mut machine = Machine::new(&charter, me, (state, self.after), max_record, nonce);
        catch_up(&mut machine, &store, &ledger)?;

        let agreed =
            postcard::to_allocvec(&(log, &self.stream, &charter)).expect("it is plain data");
        let mesh = self.mesh(xxh3_64(&agreed), charter.names.clone(), me)?;
        let store = Arc::new(Mutex::new(store));
        let kept = Arc::downgrade(&store);
        let tidy = move || {
            if let Some(Ok(mut store)) = kept.upgrade().as_deref().map(Mutex::try_lock) {
                store.tidy();
            }
        };
        Ok(Member {
            driver: ProcessBound::new(Driver::start(machine, mesh, ledger, tidy)?),
            store: ProcessBound::new(store),
            names: charter.names,
        })
    }

    /// With this member's index.
    fn charter(&self) -> Result<(Charter, usize)> {
        let Self {
            name,
            endorsements,
            dead_after,
            ..
        } = self;
        let names: Vec<_> = self.members.iter().map(|(name, _)| name.clone()).collect();
        names
            .iter()
            .try_for_each(|name| check_name("member", name, Token::MAX_NAME))?;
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
            let (endorsements, dead_after) = (*endorsements, *dead_after);
            return Ok((
                Charter {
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

    fn mesh(&self, group: u64, names: Vec<String>, me: usize) -> Result<Mesh> {
        let addresses = self
            .members
            .iter()
            .map(|(_, address)| Address::parse(address));
        let network = Tcp {
            addresses: addresses.collect::<Result<_>>()?,
            tls: self
                .tls
                .as_ref()
                .map(|[.., ca]| Connector::trusting(ca))
                .transpose()?,
        };
        let tls = self
            .tls
            .as_ref()
            .map(|[cert, key, _]| Acceptor::new(cert, key))
            .transpose()?;
        let token = self.token.as_deref().map(secret_in).transpose()?;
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
        let own = Address::parse(self.listen.as_ref().unwrap_or(&self.members[me].1))?;
        let help = "give it `tls` and `token`, or on a network that you trust `insecure`";
        let exposure = (!is_exempt).then_some(Exposure {
            lacking: "TLS and a token",
            help,
        });
        let listeners = net::listen(&own, exposure)?;
        let credentials = Credentials {
            group,
            names,
            me,
            token: token.map(Into::into),
        };
        Mesh::new(credentials, &network, (listeners, tls), &self.log)
    }
}

/// A stored intent may have ended before the record that the state ends with.
fn catch_up(machine: &mut Machine<impl State>, store: &Store, ledger: &Ledger) -> Result<()> {
    let mut after = machine.state().1;
    for (&id, stored) in store.intents() {
        machine.submit(id, stored.intent.clone());
        after = after.min(stored.after);
    }
    let help = match after < machine.state().1 {
        true => {
            "the stored intents may have ended in those; to give the intents up, remove the file `intents`"
        }
        false => "begin `after` a state that was saved later",
    };
    let mut read = || {
        let (mut reader, mut sheaf) = (ledger.reader(after).open()?, Sheaf::default());
        while sheaf.refill(&mut reader)? || !reader.is_finished() {
            sheaf.show_next(machine, Tick::default());
        }
        Ok(())
    };
    read().map_err(|error: Error| match error.code() {
        ErrorCode::Trimmed => error.with_help(help),
        _ => error,
    })
}
