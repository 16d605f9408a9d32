//! `broker`: serves a log over TCP from a separate process.

use std::time::Duration;

use clap::Args;
use embarcadero_io::HEALTH_CHECK_INTERVAL;
use embarcadero_server::LifecycleHooks;

use super::service::{ServerProcess, ServerProcessFlags};
use super::{DataDirFlag, exit_with_usage_error};
use crate::{ErrorCode, Log, Result, Settings};

#[derive(Args)]
#[command(
    after_help = "The broker takes its default settings from the log's server, and waits for a \
    server if none is running.\n\n\
    Example:\n  embarcadero broker --dir /tmp/log --listen 127.0.0.1:7401"
)]
pub struct BrokerCommandArgs {
    #[command(flatten)]
    directory: DataDirFlag,
    #[command(flatten)]
    service: ServerProcessFlags,
}

impl BrokerCommandArgs {
    pub fn run(self) -> Result<()> {
        self.service.logging.run_with_logging(|| self.serve())
    }

    fn serve(&self) -> Result<()> {
        let flags = &self.service;
        if flags.listen.is_empty() {
            exit_with_usage_error(
                "say where to listen with --listen HOST:PORT or --kafka HOST:PORT",
            );
        }
        // Report a bad setting now, and not after the wait for a server.
        flags.settings.apply_to(Settings::default())?;
        let mut service = ServerProcess::start(flags)?;
        let Some((log, inherited)) = self.wait_for_server(&mut service)? else {
            return Ok(());
        };
        // The server's own listener has the address that the server advertises.
        let inherited = inherited.with("kafka.advertise", "auto")?;
        service.listen(&flags.listen, &flags.settings.apply_to(inherited)?)?;
        service.start_brokers(&log)?;
        service.brokers_started(&log);
        tracing::info!("serving {:?}", self.directory.path());
        while !service.should_stop()? {
            std::thread::sleep(Duration::from_millis(20));
        }
        service.shut_down(Ok(()))
    }

    /// Returns the log and its server's settings, or `None` if a stop signal comes first.
    fn wait_for_server(&self, service: &mut ServerProcess) -> Result<Option<(Log, Settings)>> {
        let dir = self.directory.path();
        let mut has_logged = false;
        while !service.should_stop()? {
            let attached = Log::attach(dir).and_then(|log| {
                let settings = Settings::from_server_output(&log.settings()?);
                Ok((log, settings))
            });
            match attached {
                Ok(attached) => return Ok(Some(attached)),
                Err(error) if error.code() == ErrorCode::NoServer => {}
                Err(error) => return Err(error),
            }
            if !has_logged {
                let note = if dir.exists() {
                    ""
                } else {
                    ", which does not exist yet"
                };
                tracing::info!("waiting for a server of {dir:?}{note}");
                has_logged = true;
            }
            std::thread::sleep(HEALTH_CHECK_INTERVAL);
        }
        Ok(None)
    }
}
