//! The rules by which the GOI writer accepts or refuses an administrator's change to a stream.

use embarcadero_protocol::tenant::Confinement;
use embarcadero_protocol::{
    ClientIdentity, Refusal, StreamAdminChange, StreamAdminChangeKind, StreamId, StreamSeq,
    StreamSettings,
};

use crate::limits::SequencerLimits;
use crate::streams::StreamTable;

/// The change as it goes into the log, or `None` if it is already in effect.
type Decision = Result<Option<StreamAdminChange>, Refusal>;

pub(crate) fn check_change(
    streams: &StreamTable,
    limits: &SequencerLimits,
    change: StreamAdminChange,
    payload: &[u8],
) -> Decision {
    if payload.is_empty() || !change.payload.crc_matches(payload) {
        return Err(Refusal::Malformed);
    }
    let text = || str::from_utf8(payload).map_err(|_| Refusal::Malformed);
    match change.kind {
        StreamAdminChangeKind::CreatePublic | StreamAdminChangeKind::CreatePrivate => {
            check_creation(streams, limits, change, text()?)
        }
        StreamAdminChangeKind::Grant
        | StreamAdminChangeKind::GrantReadOnly
        | StreamAdminChangeKind::Revoke => check_member_change(streams, limits, change, text()?),
        StreamAdminChangeKind::Delete => check_deletion(streams, change, text()?),
        StreamAdminChangeKind::Trim | StreamAdminChangeKind::Erase => {
            check_removal(streams, limits, change, payload)
        }
        StreamAdminChangeKind::Confine => {
            let is_valid =
                Confinement::decode(payload).is_some() && change.stream == StreamId::DEFAULT;
            is_valid.then_some(Some(change)).ok_or(Refusal::Malformed)
        }
        StreamAdminChangeKind::Configure => {
            let settings = StreamSettings::decode(payload).ok_or(Refusal::Malformed)?;
            if !streams.exists(change.stream) {
                return Err(Refusal::UnknownStream);
            }
            Ok((streams.settings(change.stream) != settings).then_some(change))
        }
    }
}

fn check_creation(
    streams: &StreamTable,
    limits: &SequencerLimits,
    change: StreamAdminChange,
    name: &str,
) -> Decision {
    if streams.find(name).is_some() {
        return Ok(None);
    }
    match streams.next_id() {
        Some(stream) if streams.stream_count() < limits.max_streams => {
            Ok(Some(StreamAdminChange { stream, ..change }))
        }
        _ => Err(Refusal::TableFull),
    }
}

fn check_member_change(
    streams: &StreamTable,
    limits: &SequencerLimits,
    change: StreamAdminChange,
    actor: &str,
) -> Decision {
    let stream = change.stream;
    let is_member = streams.has_member(stream, actor);
    let is_suspended = streams.is_suspended(stream, actor);
    // Only a tenant needs a grant for a public stream.
    let concerns_actor = is_member || is_suspended || streams.tenants().contains_key(actor);
    if !streams
        .count(stream)
        .is_some_and(|it| it.is_private() || concerns_actor)
    {
        return Err(Refusal::UnknownStream);
    }
    if actor.len() > ClientIdentity::MAX_ACTOR {
        return Err(Refusal::Malformed);
    }
    if change.kind == StreamAdminChangeKind::Revoke {
        if !is_member && !is_suspended {
            return Err(Refusal::NotAMember);
        }
    } else if is_member {
        let wants_read_only = change.kind == StreamAdminChangeKind::GrantReadOnly;
        if streams.is_read_only(stream, actor) == wants_read_only {
            return Ok(None);
        }
    } else if streams.grants().len() >= limits.max_members as usize {
        return Err(Refusal::TableFull);
    }
    Ok(Some(change))
}

fn check_deletion(streams: &StreamTable, change: StreamAdminChange, name: &str) -> Decision {
    let stream = streams.find(name).ok_or(Refusal::UnknownStream)?;
    if stream == StreamId::DEFAULT {
        return Err(Refusal::Malformed);
    }
    Ok(Some(StreamAdminChange {
        stream,
        was_private: streams.count(stream).is_some_and(|it| it.is_private()),
        ..change
    }))
}

/// Only records that exist can be removed, so no removal affects a later append.
fn check_removal(
    streams: &StreamTable,
    limits: &SequencerLimits,
    change: StreamAdminChange,
    payload: &[u8],
) -> Decision {
    let range = StreamAdminChange::decode_range(payload).ok_or(Refusal::Malformed)?;
    let stream = change.stream;
    let count = streams.count(stream).ok_or(Refusal::UnknownStream)?;
    let first = (*range.start()).max(streams.trimmed_through(stream) + 1);
    let last = *range.end();
    if last > count.last().0 {
        return Err(Refusal::Mismatch(count.last()));
    }
    if first > last {
        return Ok(None);
    }
    if change.kind == StreamAdminChangeKind::Erase {
        if streams.erasures().covers(stream, first..=last) {
            return Ok(None);
        }
        if streams.erasures().range_count() >= limits.max_erased_ranges as usize {
            return Err(Refusal::TableFull);
        }
    }
    Ok(Some(StreamAdminChange {
        first: StreamSeq(first),
        last: StreamSeq(last),
        ..change
    }))
}
