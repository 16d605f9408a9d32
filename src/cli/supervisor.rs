//! Telling systemd how a service is. Without its socket in the environment, this does nothing.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

pub struct Supervisor {
    /// How often its watchdog is to be fed, if it has one.
    appetite: Option<Duration>,
    /// When that was last done, and the heartbeat at that time.
    fed: (Instant, u64),
}

fn tell(news: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(news) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

impl Supervisor {
    pub fn ready() -> Self {
        tell(&[NotifyState::Ready, NotifyState::Status("serving")]);
        Self {
            appetite: sd_notify::watchdog_enabled().map(|limit| limit / 4),
            fed: (Instant::now(), 0),
        }
    }

    /// Feeds the watchdog, for as long as a heartbeat moves.
    pub fn vouch(&mut self, heartbeat: impl FnOnce() -> u64) {
        if self.appetite.is_some_and(|every| self.fed.0.elapsed() >= every) {
            let (_, before) = std::mem::replace(&mut self.fed, (Instant::now(), heartbeat()));
            if self.fed.1 != before {
                tell(&[NotifyState::Watchdog]);
            }
        }
    }

    pub fn stopping(self) {
        tell(&[NotifyState::Stopping]);
    }
}
