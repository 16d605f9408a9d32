//! The calls about streams and their members. The GOI writer has the only copy of those tables, so
//! these calls query it, a page at a time.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Instant;

use embarcadero_io::CHECK_EVERY;
use embarcadero_protocol::admin::{Listing, Reply, SuspendedMember};
use embarcadero_protocol::{
    Actor, ChangeKind, Error, ErrorCode, GlobalSeq, Origin, Refusal, Request, Result, StreamId,
    StreamRow, Verdict,
};
use embarcadero_sequencer::streams::Streams;

use super::{Admin, SEQUENCER_TIMEOUT, check_name, stopping};

/// The most grants that one query of the GOI writer examines.
const GRANTS: usize = 8192;

pub(super) fn check_actor(actor: &str) -> Result<()> {
    let kind = actor
        .split_once(':')
        .filter(|(_, name)| !name.is_empty())
        .map(|(kind, _)| kind);
    if matches!(kind, Some("user" | "client" | "system")) && actor.len() <= Origin::MAX_ACTOR {
        return Ok(());
    }
    Err(Error::invalid(format!("{actor:?} is no actor")).with_help(
        "write user:NAME for a login or a --user token, or client:NAME for any other token",
    ))
}

impl Admin {
    fn enquire<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Streams, GlobalSeq) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, since) = (self.office()?.window.lock().enquire(look), Instant::now());
        loop {
            match answer.recv_timeout(CHECK_EVERY) {
                Ok(answer) => return Ok(answer),
                _ if !(self.clerk.is_running)() => return Err(stopping()),
                Err(RecvTimeoutError::Timeout)
                    if since.elapsed() < SEQUENCER_TIMEOUT && self.office().is_ok() => {}
                Err(_) => {
                    return Err(Error::new(
                        ErrorCode::NoServer,
                        "the sequencer does not answer",
                    ));
                }
            }
        }
    }

    /// Lists the streams that `pick` chooses, except those whose creation is not durable yet. After
    /// a crash, such a stream's number could be given to another stream.
    fn list(
        &self,
        pick: impl FnOnce(&Streams) -> Vec<StreamRow> + Send + 'static,
    ) -> Result<Listing> {
        let identity = self.clerk.region.identity();
        let mut listing =
            self.enquire(move |streams, seq| streams.listing(identity, seq, pick(streams)))?;
        let durable = GlobalSeq(self.clerk.durable_in(&self.clerk.region.seat()));
        listing.streams.retain(|row| row.created <= durable);
        Ok(listing)
    }

    /// Lists the one stream of this name. Fails if there is none, or the actor may not use it.
    pub(super) fn stream(&self, name: String, actor: Option<String>) -> Result<Listing> {
        let (wanted, asker) = (name.clone(), actor.clone());
        let listing = self.list(move |streams| streams.rows_named(&wanted, asker.as_deref()))?;
        listing.require(&name, actor.as_deref())
    }

    pub(super) fn streams(
        &self,
        from: StreamId,
        count: u32,
        actor: Option<String>,
    ) -> Result<Listing> {
        self.list(move |streams| streams.page(from, count, actor.as_deref()))
    }

    /// The streams that have these numbers.
    pub(super) fn rows(&self, ids: Vec<StreamId>) -> Result<Vec<StreamRow>> {
        self.rows_for(&ids.into_iter().map(|id| (id, None)).collect::<Vec<_>>())
    }

    /// The streams that have these numbers, each with the rights of the actor paired with it.
    pub(super) fn rows_for(&self, wanted: &[(StreamId, Option<String>)]) -> Result<Vec<StreamRow>> {
        let mut rows = Vec::new();
        for page in wanted.chunks(Listing::PAGE as usize).map(<[_]>::to_vec) {
            // A repair can drop the newest streams but keep entries that mention them.
            let row = |streams: &Streams, (id, actor): (StreamId, Option<String>)| {
                let found = streams.row(id, actor.as_deref());
                found.unwrap_or_else(|| StreamRow {
                    id,
                    ..StreamRow::default()
                })
            };
            rows.extend(self.enquire(move |streams, _| {
                page.into_iter()
                    .map(|wanted| row(streams, wanted))
                    .collect::<Vec<_>>()
            })?);
        }
        Ok(rows)
    }

    pub(super) fn create_streams(&self, names: &[String], private: bool) -> Result<Reply> {
        names
            .iter()
            .try_for_each(|name| check_name("stream", name, StreamId::MAX_NAME))?;
        // An earlier call may have timed out with its creation pending. Wait until that shows.
        let ordered = self.clerk.region.seat().committed();
        self.clerk.wait_until(|| self.clerk.durable() >= ordered)?;
        let clash = self
            .named(names)?
            .streams
            .into_iter()
            .find(|row| row.private != private);
        if let Some(StreamRow { name, private, .. }) = clash {
            let is = if private { "private" } else { "not private" };
            return Err(Error::invalid(format!(
                "there is a stream {name:?} already, and it is {is}"
            )));
        }
        let kind = if private {
            ChangeKind::CreatePrivate
        } else {
            ChangeKind::CreatePublic
        };
        let verdicts = self.clerk.submit(names, |crc| Request::Change {
            kind,
            stream: StreamId::DEFAULT,
            crc,
        })?;
        match names
            .iter()
            .zip(verdicts)
            .find(|(_, verdict)| *verdict != Verdict::Noted)
        {
            Some((name, _)) => Err(Error::new(
                ErrorCode::TableFull,
                format!("the log has no room for the stream {name:?}, or any after it"),
            )
            .with_help("raise streams.max")),
            None => self.named(names).map(Reply::Streams),
        }
    }

    /// Lists the named streams that exist.
    fn named(&self, names: &[String]) -> Result<Listing> {
        let mut listing = self.list(|_| Vec::new())?;
        for names in names.chunks(Listing::PAGE as usize).map(<[_]>::to_vec) {
            let named = move |streams: &Streams| {
                names
                    .iter()
                    .flat_map(|name| streams.rows_named(name, None))
                    .collect()
            };
            listing.streams.extend(self.list(named)?.streams);
        }
        Ok(listing)
    }

    fn private(&self, name: String) -> Result<StreamRow> {
        let row = self.stream(name, None)?.streams.remove(0);
        match row.private {
            true => Ok(row),
            false => Err(Error::invalid(format!(
                "stream {:?} is not private, so it has no members",
                row.name
            ))
            .with_help("anyone may use it; only `stream create --private` makes one that is")),
        }
    }

    pub(super) fn change_members(
        &self,
        kind: ChangeKind,
        stream: String,
        member: &str,
    ) -> Result<Reply> {
        check_actor(member)?;
        if kind == ChangeKind::Grant && member == Actor::ANONYMOUS {
            return Err(Error::invalid(format!(
                "{member:?} cannot be a member: a connection without a token never uses a private stream"
            ))
            .with_help("make a token with `embarcadero token create`, and grant the stream to its actor"));
        }
        let StreamRow { id, name, .. } = self.private(stream)?;
        let verdicts = self.clerk.submit(&[member], |crc| Request::Change {
            kind,
            stream: id,
            crc,
        });
        self.backlogs.forget(member);
        match verdicts?[..] {
            [Verdict::Noted] if kind == ChangeKind::Revoke => self.vouch_for_revocation(),
            [Verdict::Noted] => Ok(Reply::Done),
            [Verdict::Refused(Refusal::NotAMember, _)] => Err(Listing::not_a_member(&name, member)
                .with_help(
                    "there is nothing to revoke; `embarcadero stream members` shows who is",
                )),
            _ => Err(Error::new(
                ErrorCode::TableFull,
                "the log has no room for another member",
            )
            .with_help("raise streams.max_members")),
        }
    }

    /// The grants in `list` whose stream `is_wanted`. Paging is safe because grants and revocations
    /// queue behind this call.
    fn grants(
        &self,
        list: fn(&Streams) -> &[(StreamId, Actor)],
        is_wanted: impl Fn(StreamId) -> bool + Copy + Send + 'static,
    ) -> Result<Vec<(StreamId, Actor)>> {
        let mut grants = Vec::new();
        for page in 0.. {
            let found = self.enquire(move |streams, _| {
                let page = list(streams).chunks(GRANTS).nth(page)?;
                Some(
                    page.iter()
                        .copied()
                        .filter(|(id, _)| is_wanted(*id))
                        .collect::<Vec<_>>(),
                )
            })?;
            let Some(found) = found else { break };
            grants.extend(found);
        }
        Ok(grants)
    }

    pub(super) fn members(&self, stream: String) -> Result<Reply> {
        let wanted = self.private(stream)?.id;
        let grants = self.grants(Streams::grants, move |id| id == wanted)?;
        let mut members: Vec<_> = grants
            .iter()
            .map(|(_, actor)| actor.as_str().into())
            .collect();
        members.sort_unstable();
        Ok(Reply::Members(members))
    }

    pub(super) fn suspended_members(&self) -> Result<Reply> {
        let grants = self.grants(Streams::suspended_grants, |_| true)?;
        let rows = self.rows(grants.iter().map(|(id, _)| *id).collect())?;
        let mut members = Vec::new();
        for (row, (_, actor)) in rows.into_iter().zip(grants) {
            members.push(SuspendedMember::new(row.name, actor.as_str().into()));
        }
        members.sort_unstable();
        Ok(Reply::SuspendedMembers(members))
    }
}
