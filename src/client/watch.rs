//! Telling a slow sequencer from one that has stopped, died or frozen.

use std::time::{Duration, Instant};

use embarcadero_shm::{Region, SeatState, SeatView};

use crate::{Error, ErrorCode};

/// How often a waiting client looks at the sequencer's health. A look is a system call.
pub const CHECK_EVERY: Duration = Duration::from_millis(50);
/// How long a client waits for a sequencer that shows no sign of life, unless it is told otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    Stopped,
    Died,
    /// It holds its seat, but its heartbeat has stood still for this long.
    Frozen(Duration),
}

impl Outage {
    /// Whether the sequencer has committed its last entry.
    pub fn of(region: &Region) -> Option<Self> {
        // The lock first: a clean stop writes its state before it lets go.
        let served = region.is_served();
        match region.seat().state() {
            SeatState::Stopped => Some(Self::Stopped),
            _ => (!served).then_some(Self::Died),
        }
    }

    pub fn error(self) -> Error {
        let (what, help) = match self {
            Self::Stopped => ("has stopped".into(), RESTART),
            Self::Died => ("has died".into(), RESTART),
            Self::Frozen(time) => (
                format!("has shown no sign of life for {time:?}"),
                "its process is alive: see whether it is paused or has no CPU",
            ),
        };
        Error::new(ErrorCode::NoServer, format!("the server {what}")).with_help(help)
    }
}

const RESTART: &str = "start it with `embarcadero serve`; with the journal off it begins a new log";

pub struct Watch {
    region: Region,
    seat: SeatView,
    timeout: Duration,
    heartbeat: u64,
    checked_at: Instant,
    silent_for: Duration,
}

impl Watch {
    pub fn new(region: &Region, timeout: Duration) -> Self {
        let seat = region.seat();
        Self {
            region: region.clone(),
            heartbeat: seat.heartbeat(),
            seat,
            timeout,
            checked_at: Instant::now(),
            silent_for: Duration::ZERO,
        }
    }

    /// Cheap enough to call after every wake-up.
    pub fn check(&mut self) -> Option<Outage> {
        let elapsed = self.checked_at.elapsed();
        if elapsed < CHECK_EVERY && self.seat.state() != SeatState::Stopped {
            return None;
        }
        self.checked_at += elapsed;
        let heartbeat = self.seat.heartbeat();
        if std::mem::replace(&mut self.heartbeat, heartbeat) == heartbeat {
            // If this process was paused too, that time is not held against the sequencer.
            self.silent_for += elapsed.min(4 * CHECK_EVERY);
        } else {
            self.silent_for = Duration::ZERO;
        }
        Outage::of(&self.region)
            .or((self.silent_for > self.timeout).then_some(Outage::Frozen(self.timeout)))
    }
}
