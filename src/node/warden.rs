//! The system calls that the sequencer must not make: finding dead clients, and a region that has
//! been deleted. A thread of its own makes them, and leaves the results where the agents look.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use embarcadero_shm::{PinWatch, Region};

use crate::protocol::LaneId;

/// The longest that a dead client goes unnoticed.
pub const ROUND: Duration = Duration::from_millis(100);

/// For each lane, the generation of the last owner that is known to be gone.
#[derive(Clone)]
pub struct Vacancies(Arc<[AtomicU32]>);

impl Vacancies {
    pub fn new(region: &Region) -> Self {
        Self(region.lane_ids().map(|_| AtomicU32::new(0)).collect())
    }

    pub fn last_dead(&self, lane: LaneId) -> u32 {
        // Acquire: pairs with the Release in `Warden::patrol`.
        self.0[lane.index()].load(Acquire)
    }
}

pub struct Warden {
    region: Region,
    vacancies: Vacancies,
    pins: PinWatch,
    is_deleted: bool,
    quarantined: Vec<bool>,
}

impl Warden {
    pub fn new(region: Region, vacancies: Vacancies, pins: PinWatch) -> Self {
        Self {
            quarantined: vec![false; region.lane_ids().len()],
            region,
            vacancies,
            pins,
            is_deleted: false,
        }
    }

    pub fn patrol(&mut self) {
        let path = self.region.path();
        if !self.is_deleted && matches!(path.try_exists(), Ok(false)) {
            self.is_deleted = true;
            tracing::error!(
                "the region {path:?} has been deleted (by logind's RemoveIPC?): no new client can attach until a restart"
            );
        }
        self.pins.sweep();
        let seat = self.region.seat();
        for lane in self.region.lane_ids() {
            // An owner locks before it takes a generation. So the one read first is dead if the lock
            // is free afterwards, and the one before it is dead in any case.
            let generation = self.region.lane(lane).generation();
            if generation != self.vacancies.last_dead(lane) {
                let dead = generation.wrapping_sub(self.region.is_owned(lane).into());
                self.vacancies.0[lane.index()].store(dead, Release);
            }
            let quarantined = seat.is_quarantined(lane);
            if !std::mem::replace(&mut self.quarantined[lane.index()], quarantined) && quarantined {
                tracing::warn!(
                    "lane {lane} holds garbage, and is ignored until it has a new owner"
                );
            }
        }
    }
}
