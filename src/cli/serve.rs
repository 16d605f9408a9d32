//! `serve`: runs the sequencer and the journal until it is asked to stop.

use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use embarcadero_shm::Region;

use super::Directory;
use super::broker::{self, Listen};
use super::config::SettingsFlags;
use super::logging::LogFlags;
use super::supervisor::Supervisor;
use crate::node::Exporter;
use crate::sys::cores;
use crate::sys::signals::StopSignal;
use crate::{Broker, Result, Sequencer, Settings};

#[derive(Args)]
#[command(
    after_help = "SIGTERM or Ctrl-C commits what has been published, syncs it, removes the region and exits 0.\n\n\
    Example:\n  embarcadero serve --dir /tmp/log --listen 127.0.0.1:7400 --set region.size=64MiB"
)]
pub struct Serve {
    #[command(flatten)]
    directory: Directory,
    #[command(flatten)]
    listen: Listen,
    /// Serve Prometheus metrics at /metrics, and a health check at /health, on this HOST:PORT
    #[arg(long, value_name = "ADDR", value_parser = broker::address)]
    metrics: Option<String>,
    #[command(flatten)]
    settings: SettingsFlags,
    #[command(flatten)]
    logs: LogFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        self.logs.around(|| self.serve())
    }

    fn serve(&self) -> Result<()> {
        let (dir, settings) = (self.directory.path(), self.settings.over(Settings::default())?);
        let stop = StopSignal::install()?;
        // First, so that a mistake costs no log, and early clients wait in the kernel's queue.
        let bound = self.listen.bind(&settings)?;
        let exporter = self.metrics.as_deref().map(Exporter::start).transpose()?;
        let (our_threads, sequencer) = (cores::threads(), Sequencer::start(dir, &settings)?);
        our_threads.into_iter().for_each(|it| _ = cores::confine(it, &sequencer.node.spare_cores));
        if let Some(exporter) = &exporter {
            exporter.watch(&sequencer);
            tracing::info!(address = %exporter.address(), "exporting /metrics and /health");
        }
        tracing::info!("region: {}", describe_region(&sequencer.node.region));
        tracing::info!("sequencer: {}", sequencer.topology());
        let brokers = broker::start_all(bound, &sequencer.log())?;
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
        let check_brokers = || brokers.iter().try_for_each(Broker::check);
        let mut supervisor = Supervisor::ready();
        while !stop.is_raised() && sequencer.check().and(check_brokers()).is_ok() {
            supervisor.vouch(|| sequencer.node.region.seat().heartbeat());
            std::thread::sleep(Duration::from_millis(20));
        }
        supervisor.stopping();
        // The brokers last, so that they pass on its final verdicts.
        sequencer.stop().and(check_brokers())?;
        drop(brokers);
        tracing::info!("stopped");
        Ok(())
    }
}

pub fn describe_region(region: &Region) -> String {
    let (path, size, backing) = (region.path(), ByteSize(region.size()), region.backing().name());
    format!("{path:?} ({size} of {backing}, {} lanes)", region.geometry().client_lanes())
}
