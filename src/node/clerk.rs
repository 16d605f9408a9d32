//! Answers the calls about checkpoints, cursors and tokens. A change goes through the server's own lane and
//! the log, like any batch, and is answered once it is durable.

use std::time::{Duration, Instant};

use embarcadero_shm::{Region, TokenMark};

use super::home::random_id;
use super::store::{Memo, Registry};
use crate::client::admin::{CursorInfo, Reply, TokenInfo};
use crate::protocol::{Origin, Policy, Request, SessionId, StreamSeq, Token, TokenHash};
use crate::sys::Shared;
use crate::{Error, ErrorCode, Result};

const MAX_CURSORS: usize = 65_536;
const MAX_TOKENS: usize = 65_536;
/// How long a change may take to reach the disk, while other callers wait.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Clerk {
    pub region: Region,
    pub registry: Shared<Registry>,
    pub mark: Shared<TokenMark>,
    /// Says whether the server still runs.
    pub is_running: Box<dyn Fn() -> bool + Send + Sync>,
}

fn check_name(what: &str, name: &str, longest: usize) -> Result<()> {
    match name.len() {
        len if (1..=longest).contains(&len) => Ok(()),
        len => Err(Error::invalid(format!(
            "a {what}'s name has 1 to {longest} bytes, and this one has {len}"
        ))),
    }
}

impl Clerk {
    fn has_journal(&self) -> bool {
        Policy::of(&self.region).journal
    }

    fn require_journal(&self) -> Result<()> {
        let error = || crate::client::no_journal("it keeps no cursors or checkpoints");
        self.has_journal().then_some(()).ok_or_else(error)
    }

    pub fn checkpoint(&self, session: SessionId) -> Result<Reply> {
        self.require_journal()?;
        Ok(Reply::Checkpoint(self.registry.lock().checkpoint(session)))
    }

    /// All of them, or the one of this name.
    pub fn cursors(&self, name: Option<&str>) -> Result<Reply> {
        self.require_journal()?;
        name.map(|name| check_name("cursor", name, Origin::MAX_NAME)).transpose()?;
        let registry = self.registry.lock();
        let describe = |(name, &position): (&String, &u64)| CursorInfo {
            name: name.clone(),
            position: StreamSeq(position),
            lag: registry.records.saturating_sub(position),
        };
        Ok(Reply::Cursors(match name {
            Some(name) => registry.cursors.get_key_value(name).map(describe).into_iter().collect(),
            None => registry.cursors.iter().map(describe).collect(),
        }))
    }

    pub fn set_cursor(&self, name: String, position: u64, seen_in: Option<u64>) -> Result<Reply> {
        self.require_journal()?;
        check_name("cursor", &name, Origin::MAX_NAME)?;
        if seen_in.is_some_and(|it| it != self.region.identity().incarnation) {
            return Err(Error::new(
                ErrorCode::NoServer,
                "the server has restarted since that record was read",
            ));
        }
        // The record may be ordered, and not yet counted.
        if position > self.registry.lock().records {
            let (seat, ordered) = (self.region.seat(), self.region.seat().committed());
            self.wait_until(|| seat.durable() >= ordered)?;
        }
        let registry = self.registry.lock();
        if position > registry.records {
            return Err(Error::invalid(format!(
                "a cursor cannot be at record {position}: the last is {}",
                registry.records
            )));
        }
        if registry.cursors.len() >= MAX_CURSORS && !registry.cursors.contains_key(&name) {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_CURSORS} cursors already"),
            )
            .with_help("forget one with `embarcadero cursor delete`"));
        }
        drop(registry);
        self.record(Memo::SetCursor { name, position })
    }

    pub fn delete_cursor(&self, name: String) -> Result<Reply> {
        self.require_journal()?;
        if !self.registry.lock().cursors.contains_key(&name) {
            return Err(Error::new(
                ErrorCode::UnknownCursor,
                format!("there is no cursor {name:?}"),
            ));
        }
        self.record(Memo::DeleteCursor { name })
    }

    pub fn tokens(&self) -> Reply {
        let describe =
            |it: &Token| TokenInfo { name: it.name.clone(), actor: it.actor(), admin: it.is_admin };
        Reply::Tokens(self.registry.lock().tokens.by_name.values().map(describe).collect())
    }

    pub fn token_hashes(&self) -> Reply {
        let tokens = &self.registry.lock().tokens;
        Reply::TokenHashes {
            digest: tokens.digest,
            tokens: tokens.by_name.values().cloned().collect(),
        }
    }

    pub fn create_token(&self, name: String, is_user: bool, is_admin: bool) -> Result<Reply> {
        check_name("token", &name, Token::MAX_NAME)?;
        let registry = self.registry.lock();
        if registry.tokens.by_name.contains_key(&name) {
            return Err(Error::invalid(format!("there is a token {name:?} already"))
                .with_help("revoke it first, to give the name a new secret"));
        }
        if registry.tokens.by_name.len() >= MAX_TOKENS {
            return Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has {MAX_TOKENS} tokens already"),
            ));
        }
        drop(registry);
        let secret = format!("emb_{:032x}{:032x}", random_id()?, random_id()?);
        self.record(Memo::CreateToken(Token {
            name,
            hash: TokenHash::of(&secret),
            is_user,
            is_admin,
        }))?;
        Ok(Reply::Secret(secret))
    }

    pub fn revoke_token(&self, name: String) -> Result<Reply> {
        if !self.registry.lock().tokens.by_name.contains_key(&name) {
            return Err(Error::new(ErrorCode::UnknownToken, format!("there is no token {name:?}")));
        }
        self.record(Memo::RevokeToken { name })
    }

    /// Lets the brokers know if the tokens have changed.
    pub fn announce_tokens(&self) {
        let mut mark = self.mark.lock();
        mark.publish(self.registry.lock().tokens.digest);
    }

    fn record(&self, memo: Memo) -> Result<Reply> {
        match self.has_journal() {
            true => self.write(&memo)?,
            // Nothing would ever fold it.
            false => self.registry.lock().note(memo),
        }
        self.announce_tokens();
        Ok(Reply::Done)
    }

    fn write(&self, memo: &Memo) -> Result<()> {
        let bytes = postcard::to_allocvec(memo).expect("a vector takes any value");
        let lane = self.region.claim_server_lane().map_err(Error::region)?;
        let mut lane = lane
            .ok_or_else(|| Error::system("use the server's lane")("it holds garbage; try again"))?;
        let seat = self.region.seat();
        self.wait_until(|| {
            lane.poll(seat.durable(), |_, _| {});
            lane.reserve(bytes.len())
        })?;
        lane.payload().copy_from_slice(&bytes);
        lane.push(Request::Memo { crc: crc32c::crc32c(&bytes) }.encode());
        lane.publish();
        self.wait_until(|| {
            lane.poll(seat.durable(), |_, _| {});
            lane.unanswered() == 0
        })
    }

    fn wait_until(&self, mut holds: impl FnMut() -> bool) -> Result<()> {
        let (bell, since) = (self.region.progress_bell(), Instant::now());
        loop {
            let alarm = bell.arm();
            if holds() {
                return Ok(());
            } else if !(self.is_running)() {
                return Err(Error::new(ErrorCode::NoServer, "the server is stopping"));
            } else if since.elapsed() > TIMEOUT {
                return Err(Error::new(
                    ErrorCode::OutcomeUnknown,
                    format!("the change has not reached the disk in {TIMEOUT:?}, and may yet"),
                )
                .with_help(
                    "see whether the disk is full, or a reliable reader is holding the log back",
                ));
            }
            alarm.wait(Duration::from_millis(10));
        }
    }
}
