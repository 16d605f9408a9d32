//! The calls that change what a stream keeps.

use embarcadero_protocol::admin::{AdminReply, no_journal};
use embarcadero_protocol::{
    Error, OutgoingLaneHeader, Result, StreamAdminChangeKind, StreamId, StreamSettings,
};

use super::{AdminService, streams};

/// Fails unless the server can keep to these settings.
pub(super) fn check_settings(admin: &AdminService, settings: &StreamSettings) -> Result<()> {
    if !admin.writer.has_journal() && settings.has_own_retention() {
        return Err(no_journal("it has no retention or compaction for a stream"));
    }
    if !admin.writer.has_journal() && settings.key_ttl.is_some() {
        return Err(no_journal("all of its keys live for keys.ttl"));
    }
    if settings.key_ttl.is_some_and(|ttl| ttl.is_zero()) {
        return Err(Error::invalid("a key's lifetime must be more than zero"));
    }
    if settings.tombstone_delay.is_some() && !settings.compact {
        return Err(Error::invalid(
            "only a compacted stream has a tombstone delay",
        ));
    }
    if settings.retain_age.is_some_and(|age| age.is_zero()) || settings.retain_size == Some(0) {
        return Err(
            Error::invalid("a stream's age and size must be more than zero")
                .with_help("write \"forever\" for no limit"),
        );
    }
    Ok(())
}

/// Gives each of the streams these settings.
pub(super) fn configure_all(
    admin: &AdminService,
    ids: &[StreamId],
    settings: StreamSettings,
) -> Result<()> {
    let payloads = vec![settings.encode(); ids.len()];
    admin
        .writer
        .submit_each(&payloads, |index, crc| OutgoingLaneHeader::ChangeStream {
            kind: StreamAdminChangeKind::Configure,
            stream: ids[index],
            crc,
        })?;
    Ok(())
}

pub(super) fn configure(
    admin: &AdminService,
    name: String,
    settings: StreamSettings,
) -> Result<AdminReply> {
    check_settings(admin, &settings)?;
    let row = streams::find_row(admin, name)?;
    configure_all(admin, &[row.id], settings)?;
    streams::find(admin, row.name, None).map(AdminReply::Streams)
}
