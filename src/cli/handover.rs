//! `handover`: moves a committee's active role.

use clap::Args;

use super::{TargetFlags, output};
use crate::Result;

#[derive(Args)]
#[command(after_help = "Example:\n  embarcadero handover --dir /tmp/log-a b")]
pub struct HandoverArgs {
    #[command(flatten)]
    target: TargetFlags,
    /// The member that is to be active
    #[arg(value_name = "NAME")]
    member: String,
}

impl HandoverArgs {
    pub fn run(self) -> Result<()> {
        self.target.open()?.hand_over(&self.member)?;
        output::note(format_args!("{} is active", self.member));
        Ok(())
    }
}
