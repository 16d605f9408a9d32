//! `status`: the state of a log that is being served.

use bytesize::ByteSize;
use clap::Args;
use embarcadero_protocol::Counter;

use super::TargetFlags;
use super::output::{self, grouped};
use crate::Result;

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero status --dir /tmp/log --json")]
pub struct StatusArgs {
    #[command(flatten)]
    target: TargetFlags,
    /// Print one object
    #[arg(long)]
    json: bool,
}

impl StatusArgs {
    pub fn run(self) -> Result<()> {
        let status = self.target.open()?.status()?;
        if self.json {
            return output::print_json(&status);
        }
        let region = &status.region;
        let mut rows = vec![
            (
                "active",
                format!("{}, in term {}", status.active, status.term),
            ),
            ("committed_seq", status.committed_seq.to_string()),
            (
                "durable_seq",
                match &status.durable_waits {
                    _ if !status.journal => format!("{} (the journal is off)", status.durable_seq),
                    None => status.durable_seq.to_string(),
                    Some(why) => format!("{} ({why}, and publishers wait)", status.durable_seq),
                },
            ),
            (
                "region",
                format!(
                    "{:?}, {} of {}",
                    region.path,
                    ByteSize(region.size),
                    region.backing
                ),
            ),
            (
                "lanes",
                format!(
                    "{} of {} in use, {} quarantined",
                    region.lanes_in_use, region.lanes, region.lanes_quarantined
                ),
            ),
            (
                "largest record",
                format!("{} bytes", grouped(status.max_record.into())),
            ),
            (
                "reliable readers",
                status.reliable_process.map_or("none".into(), |process| {
                    let count = status.reliable_readers;
                    let lag = grouped(status.reliable_lag);
                    format!("{count}; the slowest, in process {process}, is {lag} entries behind")
                }),
            ),
        ];
        let counted = Counter::ALL
            .iter()
            .filter(|(counter, _)| status.counters[*counter] > 0);
        rows.extend(counted.map(|&(counter, name)| (name, grouped(status.counters[counter]))));
        let refusals = status.refusals.iter().filter(|(_, count)| **count > 0);
        let refusals =
            refusals.map(|(code, &count)| [format!("refused with {code}"), grouped(count)]);
        let members = status.members.iter().map(|it| {
            [
                format!("member {}", it.name),
                it.describe(status.committed_seq),
            ]
        });
        let mut rows: Vec<_> = rows
            .into_iter()
            .map(|(name, value)| [name.into(), value])
            .chain(refusals)
            .collect();
        rows.splice(1..1, members);
        output::print(output::table(&rows))
    }
}
