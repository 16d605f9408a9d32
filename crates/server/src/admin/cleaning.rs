//! The call that asks every server to clean its journal, and that reports how far they have come.

use embarcadero_protocol::admin::{AdminReply, CleanCallReply};
use embarcadero_protocol::member_status::{MemberHealth, MemberState};
use embarcadero_protocol::{GlobalSeq, MetadataRecord, Result};
use embarcadero_storage::journal::CleaningStatus;
use embarcadero_storage::local_log::read_status;

use super::AdminService;
use crate::persistence::UncleanedCopies;

/// Without `entry`, this first appends a new request.
pub(super) fn clean(admin: &AdminService, entry: Option<GlobalSeq>) -> Result<AdminReply> {
    let mut progress = CleanCallReply::default();
    let Some(catalog) = &admin.catalog else {
        return Ok(AdminReply::Cleaning(progress));
    };
    progress.entry = match entry {
        Some(entry) => entry,
        None => {
            admin.write_metadata(MetadataRecord::Clean)?;
            GlobalSeq(admin.metadata.lock().clean_requested)
        }
    };
    let journal = catalog.journal();
    progress.report.copies = UncleanedCopies::find(journal.disk())?.describe(journal.disk());

    let region = &admin.writer.region;
    let mut status = read_status(region);
    if let Some(cluster) = &admin.cluster {
        cluster.complete_status(&mut status);
    }
    if status.members.is_empty() {
        add_server(&mut progress, "the server", *catalog.cleaning.lock());
    }
    for (slot, member) in status.members.iter().enumerate() {
        let cleaning = match (&admin.cluster, region.committee()) {
            (Some(cluster), _) => cluster.cleaning_status(&member.name),
            (None, committee) => committee.map(|committee| {
                let (answered, leftovers) = committee.members[slot].cleaning();
                CleaningStatus {
                    answered,
                    leftovers,
                }
            }),
        };
        add_member(&mut progress, member, cleaning.unwrap_or_default());
    }
    Ok(AdminReply::Cleaning(progress))
}

fn add_member(progress: &mut CleanCallReply, member: &MemberHealth, cleaning: CleaningStatus) {
    let subject = format!("member {:?}", member.name);
    if cleaning.answered < progress.entry.0 {
        let is_behind = member.synced_seq < progress.entry.0;
        let problem = if member.state == MemberState::Down {
            Some("is down, and cleans its journal when it returns")
        } else if member.disk_stalled {
            Some("has a disk that does not answer")
        } else if member.disk_full && is_behind {
            Some("has no room on its disk for the request")
        } else {
            None
        };
        if let Some(problem) = problem {
            progress
                .report
                .not_cleaned
                .push(format!("{subject} {problem}"));
            return;
        }
    }
    add_server(progress, &subject, cleaning);
    // The active member has named its own copies already.
    if member.state != MemberState::Active {
        for (kind, what) in [
            (
                CleaningStatus::FILES_SET_ASIDE,
                "files named damaged.*, aside-* or torn-*, which stay until they are removed by hand",
            ),
            (
                CleaningStatus::FOLLOWER,
                "files named follower-*, for followers that clean their copies only while they run",
            ),
        ] {
            if cleaning.leftovers & kind != 0 {
                progress
                    .report
                    .copies
                    .push(format!("the directory of {subject} has {what}"));
            }
        }
    }
}

fn add_server(progress: &mut CleanCallReply, subject: &str, cleaning: CleaningStatus) {
    if cleaning.answered < progress.entry.0 {
        progress.is_working = true;
        return;
    }
    for (obstacle, problem) in [
        (
            CleaningStatus::DISK_FULL,
            "has too little free space to rewrite a segment",
        ),
        (
            CleaningStatus::DAMAGED_SEGMENT,
            "has a damaged segment, which `embarcadero verify` names",
        ),
    ] {
        if cleaning.leftovers & obstacle != 0 {
            progress
                .report
                .not_cleaned
                .push(format!("{subject} {problem}"));
        }
    }
}
