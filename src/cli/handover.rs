//! `handover`: makes another member of a cluster or a committee the active one.

use clap::Args;

use super::{TargetLogFlags, output};
use crate::Result;

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero handover --dir /tmp/log-a b")]
pub struct HandoverCommandArgs {
    #[command(flatten)]
    target: TargetLogFlags,
    /// The member that should become active
    #[arg(value_name = "NAME")]
    member: String,
}

impl HandoverCommandArgs {
    pub fn run(self) -> Result<()> {
        self.target.open()?.hand_over(&self.member)?;
        output::note(format_args!("{} is active", self.member));
        Ok(())
    }
}
