//! `status`: prints the state of a log that is being served.

use bytesize::ByteSize;
use clap::Args;
use embarcadero_protocol::Counter;
use embarcadero_protocol::member_status::{MemberHealth, MemberState};

use super::TargetLogFlags;
use super::output::{self, grouped};
use crate::{Error, Result, Status};

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero status --dir /tmp/log --json")]
pub struct StatusCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// Print the status as one JSON object
    #[arg(long)]
    json: bool,
}

impl StatusCommandArgs {
    pub fn run(self) -> Result<()> {
        let status = self.target.open()?.status()?;
        if self.json {
            output::print_json(&status)?;
        } else {
            output::print(output::align_columns(&rows(&status)))?;
        }
        if lacks_leader(&status) {
            let why = "this member reaches no leader that has a majority, or the cluster is \
                       still forming";
            return Err(Error::unavailable(why));
        }
        Ok(())
    }
}

fn lacks_leader(status: &Status) -> bool {
    let is_active = |member: &MemberHealth| member.state == MemberState::Active;
    status.cluster_member.is_some() && !status.members.iter().any(is_active)
}

/// The status as pairs of a name and a value. Counters that are zero are left out.
fn rows(status: &Status) -> Vec<[String; 2]> {
    let mut rows = Vec::new();
    let mut add = |name: &str, value: String| rows.push([name.into(), value]);

    let active = if lacks_leader(status) {
        "none"
    } else {
        &status.active
    };
    add("active", format!("{active}, in term {}", status.term));
    for member in &status.members {
        let state = member.describe(status.committed_seq);
        add(&format!("member {}", member.name), state);
    }

    add("committed_seq", status.committed_seq.to_string());
    let durable = if !status.journal {
        format!("{} (the journal is off)", status.durable_seq)
    } else if let Some(why) = &status.durable_waits {
        format!("{} ({why}, and publishers wait)", status.durable_seq)
    } else {
        status.durable_seq.to_string()
    };
    add("durable_seq", durable);

    let region = &status.region;
    let size = ByteSize(region.size);
    add(
        "region",
        format!("{:?}, {size} of {}", region.path, region.backing),
    );
    let lanes = format!(
        "{} of {} in use, {} quarantined",
        region.lanes_in_use, region.lanes, region.lanes_quarantined
    );
    add("lanes", lanes);
    let max_record = grouped(status.max_record.into());
    add("largest record", format!("{max_record} bytes"));

    let readers = match status.reliable_process {
        Some(process) => {
            let count = status.reliable_readers;
            let lag = grouped(status.reliable_lag);
            format!("{count}; the slowest, in process {process}, is {lag} entries behind")
        }
        None => "none".into(),
    };
    add("reliable readers", readers);

    for &(counter, name) in Counter::ALL.iter() {
        if status.counters[counter] > 0 {
            add(name, grouped(status.counters[counter]));
        }
    }
    for (code, &count) in &status.refusals {
        if count > 0 {
            add(&format!("refused with {code}"), grouped(count));
        }
    }
    rows
}
