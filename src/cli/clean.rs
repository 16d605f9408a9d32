//! `clean`: has every server rewrite its journal without the removed records.

use clap::Args;

use super::TargetLogFlags;
use super::output::{self, escaped};
use crate::{Error, Result};

#[derive(Args)]
#[command(
    after_help = "clean waits for every member that it can reach, and names each place that may \
    still have removed records. It exits 1 if one of those is a member's own journal. Backups are \
    never cleaned, and the region in shared memory keeps bytes until they are overwritten or the \
    server stops.\n\n\
    Example:\n  embarcadero clean --dir /tmp/log"
)]
pub struct CleanCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// Print the places as one JSON object, with the lists `not_cleaned` and `copies`
    #[arg(long)]
    json: bool,
}

impl CleanCommandArgs {
    pub fn run(self) -> Result<()> {
        let report = self.target.open()?.clean()?;
        if self.json {
            output::print_json(&report)?;
        } else {
            for copy in &report.copies {
                output::note(format_args!("note: {}", escaped(copy)));
            }
        }
        if report.not_cleaned.is_empty() {
            return Ok(());
        }
        let why = format!(
            "not everything is cleaned: {}",
            escaped(&report.not_cleaned.join("; "))
        );
        Err(Error::unavailable(why).with_help(
            "start the member, free some space, or repair the damage; then run `clean` again",
        ))
    }
}
