//! `follow`: keeps a copy of a log on a host that does not share its region, and serves reads from
//! the copy.

use clap::Args;
use embarcadero_client::remote::RemoteLog;
use embarcadero_server::{ServerRole, serve};

use super::service::{ServerProcess, ServerProcessFlags};
use super::target::LogLocationFlags;
use crate::{Result, Settings};

#[derive(Args)]
#[command(
    after_help = "--brokers names the log to copy, and --dir holds the copy. Copying needs an \
    admin token once the log has had a token or a private stream. \
    If the log is lost, stop the follower and run `serve` on the copy. --insecure also lets \
    the follower send its token without TLS to an address other than loopback.\n\n\
    Example:\n  embarcadero follow --brokers 127.0.0.1:7400 --dir /tmp/copy --listen 127.0.0.1:7500"
)]
pub struct FollowCommandArgs {
    #[command(flatten)]
    location: LogLocationFlags,
    #[command(flatten)]
    service: ServerProcessFlags,
}

impl FollowCommandArgs {
    pub fn run(self) -> Result<()> {
        self.service.logging.run_with_logging(|| self.follow())
    }

    fn follow(&self) -> Result<()> {
        if self.service.listen.kafka.is_some() {
            super::exit_with_usage_error(
                "a follower cannot serve Kafka's clients, which must be able to write",
            );
        }
        let (brokers, dir) = self
            .location
            .brokers_and_copy_dir(self.service.listen.insecure)?;
        let source = RemoteLog::new(&brokers)?;
        let settings = self.service.settings.apply_to(Settings::default())?;
        let shown_dir = dir.clone();
        let mut service = ServerProcess::bind(&self.service, &settings, move |server| {
            tracing::info!(
                "serving {shown_dir:?} as a follower, after entry {}",
                server.region.active_slot().durable()
            );
        })?;
        let log = service.open(&dir, &settings)?;
        let role = ServerRole::Follower { source };
        let result = serve(&role, &dir, Some(&log), &settings, &mut service);
        service.shut_down(result)
    }
}
