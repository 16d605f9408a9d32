//! `serve`: runs the sequencer until it is asked to stop.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;

use super::Target;
use super::config::SettingsFlags;
use crate::sys::signals::StopSignal;
use crate::{Result, Sequencer, Settings};

#[derive(Args)]
#[command(
    after_help = "SIGTERM or Ctrl-C commits what has been published, removes the region and exits 0.\n\n\
    Example:\n  embarcadero serve --dir /tmp/log --set region.size=64MiB"
)]
pub struct Serve {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    settings: SettingsFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let (dir, settings) = (self.target.dir(), self.settings.over(Settings::default())?);
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .init();
        let stop = StopSignal::install()?;
        let sequencer = Sequencer::start(dir, &settings)?;
        tracing::info!("region: {}", describe_region(&sequencer));
        tracing::info!("sequencer: {}", sequencer.topology());
        tracing::info!(
            "serving {dir:?}; the journal is off, so the log lasts as long as this process"
        );
        while !stop.is_raised() {
            sequencer.check()?;
            std::thread::sleep(Duration::from_millis(50));
        }
        drop(sequencer);
        tracing::info!("stopped");
        Ok(())
    }
}

pub fn describe_region(sequencer: &Sequencer) -> String {
    let region = sequencer.log().region;
    let (path, size, backing) = (region.path(), ByteSize(region.size()), region.backing().name());
    format!("{path:?} ({size} of {backing}, {} lanes)", region.geometry().lanes)
}
