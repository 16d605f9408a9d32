//! Writing a record in place, where that holds up nobody else.

use embarcadero_io::BiasedMutexGuard;
use embarcadero_protocol::Result;
use embarcadero_shm::fork::ForkGeneration;

use super::tender::State;
use super::{Publisher, block_on};
use crate::BatchId;

impl Publisher {
    /// Lends `len` bytes to write a record in, waiting for room if need be.
    ///
    /// If this is the session's only handle and the log is attached through its directory, the bytes are
    /// in shared memory, and are never copied. Otherwise they are a buffer that [`Claim::commit`] copies,
    /// so that the other handles can send meanwhile, even from the same thread or task. The record takes
    /// its place in the session's order when it is committed.
    ///
    /// ```
    /// # let dir = tempfile::tempdir()?;
    /// # let settings = embarcadero::Settings::default().with("region.size", "16MiB")?;
    /// # let server = embarcadero::Sequencer::start(&dir, &settings)?;
    /// # let mut publisher = server.log().publisher().open()?;
    /// let mut claim = publisher.claim(8)?;
    /// claim.bytes().copy_from_slice(&42u64.to_le_bytes());
    /// claim.commit();
    /// # assert_eq!(publisher.flush()?.records, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn claim(&mut self, len: usize) -> Result<Claim<'_>> {
        let owner = self.tender.owner;
        // The claim borrows this handle, so no clone can appear while it lasts.
        if self.session.is_local && self.is_alone() {
            let tender = &self.tender;
            return block_on(tender, &mut self.idler, || {
                let mut state = tender.lock();
                let at = state.core.try_claim(len)?;
                Ok(at.map(|at| Claim {
                    storage: Storage::Lane { state, at },
                    owner,
                }))
            });
        }
        // The room is not kept, but waiting for it here checks the size, and makes a wait in `commit` rare.
        self.block_on(|core| core.try_claim(len))?;
        self.claim_buffer.resize(len, 0);
        Ok(Claim {
            storage: Storage::Buffer(self),
            owner,
        })
    }

    fn send_claim_buffer(&mut self) -> BatchId {
        let record = std::mem::take(&mut self.claim_buffer);
        let sent =
            self.block_on(|core| Ok(core.try_claim(record.len())?.map(|_| core.commit(&record))));
        let id =
            sent.unwrap_or_else(|error| self.tender.with(|core| core.hand_back(&record, error)));
        self.claim_buffer = record;
        id
    }
}

/// Room for one record, from [`Publisher::claim`]. Dropping it sends nothing.
///
/// # Panics
/// Its methods panic in a child that was forked while it was held.
#[must_use = "a claim sends nothing until it is committed"]
pub struct Claim<'a> {
    storage: Storage<'a>,
    owner: ForkGeneration,
}

enum Storage<'a> {
    /// The record begins at `at` in the lane's reserved batch. The publisher stays locked meanwhile.
    Lane {
        state: BiasedMutexGuard<'a, State>,
        at: usize,
    },
    /// The record is in the handle's `claim_buffer`, and nothing is locked.
    Buffer(&'a mut Publisher),
}

impl Claim<'_> {
    /// The record. Until they are written, its bytes are whatever the lane or the buffer held before.
    pub fn bytes(&mut self) -> &mut [u8] {
        self.owner
            .require_current()
            .expect("a claim cannot be used after a fork");
        match &mut self.storage {
            Storage::Lane { state, at } => &mut state.core.link.framed()[*at..],
            Storage::Buffer(publisher) => &mut publisher.claim_buffer,
        }
    }

    /// Sends the record as a batch of its own. If other handles have used up the room since the claim,
    /// it waits for more, as [`send`](Publisher::send) does. If the session has ended since, the record is
    /// [handed back](Publisher::take_uncommitted), and the next call that can fail says why.
    pub fn commit(self) -> BatchId {
        self.owner
            .require_current()
            .expect("a claim cannot be used after a fork");
        match self.storage {
            Storage::Lane { mut state, .. } => {
                let id = state.core.commit(&[]);
                state.nudge();
                id
            }
            Storage::Buffer(publisher) => publisher.send_claim_buffer(),
        }
    }
}
