//! `follow`: keeps a copy of a log on a host that does not share its region, and serves reads from
//! the copy.

use clap::Args;
use embarcadero_client::remote::Remote;
use embarcadero_server::follower;

use super::service::{Service, ServiceFlags};
use super::target::Location;
use crate::{Result, Settings};

#[derive(Args)]
#[command(
    after_help = "--brokers is the log, for which it needs an admin token, and --dir the copy. If the log is lost, stop this \
    and `serve` the copy. --insecure also lets it send its token without TLS to an address other than loopback.\n\n\
    Example:\n  embarcadero follow --brokers 127.0.0.1:7400 --dir /tmp/copy --listen 127.0.0.1:7500"
)]
pub struct Follow {
    #[command(flatten)]
    location: Location,
    #[command(flatten)]
    service: ServiceFlags,
}

impl Follow {
    pub fn run(self) -> Result<()> {
        self.service.logs.around(|| self.follow())
    }

    fn follow(&self) -> Result<()> {
        let (brokers, dir) = self.location.both(self.service.listen.insecure)?;
        let (source, settings) = (
            Remote::new(&brokers)?,
            self.service.settings.over(Settings::default())?,
        );
        let shown = dir.clone();
        let mut service = Service::bind(&self.service, &settings, move |node| {
            tracing::info!(
                "serving {shown:?} as a follower, from entry {}",
                node.region.seat().durable()
            );
        })?;
        let log = service.open(&dir, &settings)?;
        let result = follower::run(&source, &dir, &log, &settings, &mut service);
        service.end(result)
    }
}
