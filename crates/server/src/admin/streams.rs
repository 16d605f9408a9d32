//! The calls about streams and their members. The GOI writer has the only copy of those tables, so
//! these calls query it, a page at a time.

use std::sync::mpsc::RecvTimeoutError;
use std::time::Instant;

use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_protocol::admin::{AdminReply, StreamListing, SuspendedMember};
use embarcadero_protocol::{
    ActorName, ClientIdentity, Error, ErrorCode, GlobalSeq, LaneRequest, Refusal, Result,
    StreamChangeKind, StreamId, StreamRow, Verdict,
};
use embarcadero_sequencer::streams::StreamTable;

use super::{AdminService, SEQUENCER_TIMEOUT, check_name, stopping_error};

/// The most grants that one query of the GOI writer examines.
const GRANTS: usize = 8192;

pub(super) fn check_actor(actor: &str) -> Result<()> {
    let kind = actor
        .split_once(':')
        .filter(|(_, name)| !name.is_empty())
        .map(|(kind, _)| kind);
    if matches!(kind, Some("user" | "client" | "system"))
        && actor.len() <= ClientIdentity::MAX_ACTOR
    {
        return Ok(());
    }
    Err(Error::invalid(format!("{actor:?} is no actor")).with_help(
        "write user:NAME for a login or a --user token, or client:NAME for any other token",
    ))
}

impl AdminService {
    fn enquire<T: Send + 'static>(
        &self,
        look: impl FnOnce(&StreamTable, GlobalSeq) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, since) = (self.office()?.streams.lock().query(look), Instant::now());
        loop {
            match answer.recv_timeout(HEALTH_CHECK_INTERVAL) {
                Ok(answer) => return Ok(answer),
                _ if !(self.writer.is_running)() => return Err(stopping_error()),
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
        pick: impl FnOnce(&StreamTable) -> Vec<StreamRow> + Send + 'static,
    ) -> Result<StreamListing> {
        let identity = self.writer.region.identity();
        let mut listing =
            self.enquire(move |streams, seq| streams.listing(identity, seq, pick(streams)))?;
        let durable = GlobalSeq(self.writer.durable_in(&self.writer.region.active_slot()));
        listing.streams.retain(|row| row.created <= durable);
        Ok(listing)
    }

    /// Lists the one stream of this name. Fails if there is none, or the actor may not use it.
    pub(super) fn stream(&self, name: String, actor: Option<String>) -> Result<StreamListing> {
        let wanted = name.clone();
        let asker = actor.clone();
        let listing = self.list(move |streams| streams.rows_named(&wanted, asker.as_deref()))?;
        listing.require_access(&name, actor.as_deref())
    }

    pub(super) fn streams(
        &self,
        from: StreamId,
        count: u32,
        actor: Option<String>,
    ) -> Result<StreamListing> {
        self.list(move |streams| streams.page(from, count, actor.as_deref()))
    }

    /// The streams that have these numbers.
    pub(super) fn rows(&self, ids: Vec<StreamId>) -> Result<Vec<StreamRow>> {
        self.rows_for(&ids.into_iter().map(|id| (id, None)).collect::<Vec<_>>())
    }

    /// The streams that have these numbers, each with the rights of the actor paired with it.
    pub(super) fn rows_for(&self, wanted: &[(StreamId, Option<String>)]) -> Result<Vec<StreamRow>> {
        let mut rows = Vec::new();
        for page in wanted
            .chunks(StreamListing::PAGE_ROWS as usize)
            .map(<[_]>::to_vec)
        {
            // A repair can drop the newest streams but keep entries that mention them.
            let row = |streams: &StreamTable, (id, actor): (StreamId, Option<String>)| {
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

    pub(super) fn create_streams(&self, names: &[String], private: bool) -> Result<AdminReply> {
        names
            .iter()
            .try_for_each(|name| check_name("stream", name, StreamId::MAX_NAME))?;
        // An earlier call may have timed out with its creation pending. Wait until that shows.
        let ordered = self.writer.region.active_slot().committed();
        self.writer
            .wait_until(|| self.writer.durable_and_applied() >= ordered)?;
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
            StreamChangeKind::CreatePrivate
        } else {
            StreamChangeKind::CreatePublic
        };
        let verdicts = self.writer.submit(names, |crc| LaneRequest::ChangeStream {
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
            None => self.named(names).map(AdminReply::Streams),
        }
    }

    /// Lists the named streams that exist.
    fn named(&self, names: &[String]) -> Result<StreamListing> {
        let mut listing = self.list(|_| Vec::new())?;
        for names in names
            .chunks(StreamListing::PAGE_ROWS as usize)
            .map(<[_]>::to_vec)
        {
            let named = move |streams: &StreamTable| {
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
        if row.private {
            Ok(row)
        } else {
            Err(Error::invalid(format!(
                "stream {:?} is not private, so it has no members",
                row.name
            ))
            .with_help("anyone may use it; only `stream create --private` makes one that is"))
        }
    }

    pub(super) fn change_members(
        &self,
        kind: StreamChangeKind,
        stream: String,
        member: &str,
    ) -> Result<AdminReply> {
        check_actor(member)?;
        if kind == StreamChangeKind::Grant && member == ActorName::ANONYMOUS {
            return Err(Error::invalid(format!(
                "{member:?} cannot be a member: a connection without a token never uses a private stream"
            ))
            .with_help("make a token with `embarcadero token create`, and grant the stream to its actor"));
        }
        let StreamRow { id, name, .. } = self.private(stream)?;
        let verdicts = self
            .writer
            .submit(&[member], |crc| LaneRequest::ChangeStream {
                kind,
                stream: id,
                crc,
            });
        self.backlogs.invalidate(member);
        match verdicts?[..] {
            [Verdict::Noted] if kind == StreamChangeKind::Revoke => self.persist_revocation(),
            [Verdict::Noted] => Ok(AdminReply::Done),
            [Verdict::Refused(Refusal::NotAMember, _)] => Err(StreamListing::not_a_member(
                &name, member,
            )
            .with_help("there is nothing to revoke; `embarcadero stream members` shows who is")),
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
        list: fn(&StreamTable) -> &[(StreamId, ActorName)],
        is_wanted: impl Fn(StreamId) -> bool + Copy + Send + 'static,
    ) -> Result<Vec<(StreamId, ActorName)>> {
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

    pub(super) fn members(&self, stream: String) -> Result<AdminReply> {
        let wanted = self.private(stream)?.id;
        let grants = self.grants(StreamTable::grants, move |id| id == wanted)?;
        let mut members: Vec<_> = grants
            .iter()
            .map(|(_, actor)| actor.as_str().into())
            .collect();
        members.sort_unstable();
        Ok(AdminReply::Members(members))
    }

    pub(super) fn suspended_members(&self) -> Result<AdminReply> {
        let grants = self.grants(StreamTable::suspended_grants, |_| true)?;
        let rows = self.rows(grants.iter().map(|(id, _)| *id).collect())?;
        let mut members = Vec::new();
        for (row, (_, actor)) in rows.into_iter().zip(grants) {
            members.push(SuspendedMember::new(row.name, actor.as_str().into()));
        }
        members.sort_unstable();
        Ok(AdminReply::SuspendedMembers(members))
    }
}
