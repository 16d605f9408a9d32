//! `serve`: runs the sequencer and the journal until it is asked to stop.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use embarcadero_shm::Region;

use super::Target;
use super::config::SettingsFlags;
use crate::sys::signals::StopSignal;
use crate::{Result, Sequencer, Settings};

#[derive(Args)]
#[command(
    after_help = "SIGTERM or Ctrl-C commits what has been published, syncs it, removes the region and exits 0.\n\n\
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
        tracing::info!("region: {}", describe_region(&sequencer.node.region));
        tracing::info!("sequencer: {}", sequencer.topology());
        match sequencer.node.backend {
            Some(backend) => {
                let entries = sequencer.node.region.seat().committed();
                tracing::info!(
                    "serving {dir:?} from entry {entries}; the journal is written with {backend}"
                );
            }
            None => tracing::info!(
                "serving {dir:?}; the journal is off, so the log lasts as long as this process"
            ),
        }
        while !stop.is_raised() && sequencer.check().is_ok() {
            std::thread::sleep(Duration::from_millis(20));
        }
        sequencer.stop()?;
        tracing::info!("stopped");
        Ok(())
    }
}

pub fn describe_region(region: &Region) -> String {
    let (path, size, backing) = (region.path(), ByteSize(region.size()), region.backing().name());
    format!("{path:?} ({size} of {backing}, {} lanes)", region.geometry().client_lanes())
}
