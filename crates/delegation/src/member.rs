//! A member as programs see it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use embarcadero_client::Log;
use embarcadero_protocol::{Error, ErrorCode, Key, Result, StreamSeq};
use embarcadero_shm::fork::ProcessBound;

use crate::driver::{Driver, Running};
use crate::machine::{Counts, MAX_PENDING};
use crate::store::Store;
use crate::{End, MemberBuilder, State};

/// One party to a stream's state, with threads of its own. A program's threads can share it.
///
/// It halts when it has been without the log for 30 seconds, cannot read the stream, or when [`State::apply`]
/// panics on a committed record. Its calls then return that error. Neither a halt, nor a drop, nor a crash loses an intent: open it again.
/// In a forked child its calls fail or do nothing, and so does dropping it.
///
/// The [module](super) has an example.
pub struct Member<S: State> {
    pub(super) driver: ProcessBound<Arc<Driver<S>>>,
    pub(super) store: ProcessBound<Arc<Mutex<Store>>>,
    pub(super) names: Vec<String>,
}

/// How a [`Member`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The member that it delegates to.
    pub coordinator: String,
    /// Its own intents that have not ended.
    pub pending: usize,
    /// What may hold intents up: whom the coordinator waits for, why this member cannot reach another or has
    /// refused one, and why it cannot append.
    pub troubles: Vec<Error>,
}

impl<S: State> Member<S> {
    /// Begins to describe the member `name` of the group that updates a stream. `members` has the name and the `HOST:PORT` of
    /// each, this one included. There are at most 64, and a name has 1 to 36 bytes.
    pub fn builder(
        log: &Log,
        stream: &str,
        name: &str,
        members: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> MemberBuilder<S> {
        let members = members
            .into_iter()
            .map(|(name, address)| (name.into(), address.into()));
        MemberBuilder::new(log, stream, name, members.collect())
    }

    /// Stores an intent of up to 64 KiB on the member's disk, and returns its id. From then on it has exactly one
    /// [end](Self::next_end). Intents may end in another order than they were submitted in.
    ///
    /// A member keeps up to 4,096 intents, of 4 MiB, until they are [forgotten](Self::forget). Beyond that the error is
    /// [`TableFull`](crate::ErrorCode::TableFull).
    pub fn submit(&self, intent: impl AsRef<[u8]>) -> Result<Key> {
        self.submit_all([intent]).map(|ids| ids[0])
    }

    /// Like [`submit`](Self::submit), but they share one wait for the disk. It takes all of them, or none.
    pub fn submit_all(
        &self,
        intents: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Key>> {
        // The iterator is the program's, and may call this member.
        let intents: Vec<_> = intents.into_iter().take(MAX_PENDING + 1).collect();
        let mut store = self.store()?;
        let ids = store.add(intents, self.driver()?.look(|it| it.machine.state().1)?)?;
        // They are stored, so a halt only puts them off.
        let _ = self.driver.tell(|it, _| {
            ids.iter()
                .for_each(|id| it.machine.submit(*id, store.intents()[id].intent.clone()));
        });
        Ok(ids)
    }

    fn store(&self) -> Result<MutexGuard<'_, Store>> {
        self.store
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        Ok(self.store.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn driver(&self) -> Result<&Driver<S>> {
        self.driver
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        Ok(&self.driver)
    }

    /// The intents that are stored and not forgotten, with their ids. After a crash in [`submit`](Self::submit), or its
    /// [`OutcomeUnknown`](ErrorCode::OutcomeUnknown), open the member again and look here before you submit anew.
    pub fn intents(&self) -> Vec<(Key, Vec<u8>)> {
        let Ok(store) = self.store() else {
            return Vec::new();
        };
        store
            .intents()
            .iter()
            .map(|(&id, stored)| (id, stored.intent.clone()))
            .collect()
    }

    /// The next of this member's intents to end, unless `timeout` passes first. Each is returned once, and then once
    /// more each time that the member is opened, until it is [forgotten](Self::forget).
    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        self.driver()?.next_end(timeout)
    }

    /// Says that the program is done with an end. That is stored within about a second, or as the member is dropped.
    pub fn forget(&self, end: &End) {
        if let Ok(mut store) = self.store() {
            store.forget(&end.id);
        }
    }

    /// Shows the state after the durable records that the member has read, and the number of the last. They include
    /// that of every end which has been returned. The member waits meanwhile, so `look` must not call it.
    pub fn state<T>(&self, look: impl FnOnce(&S, StreamSeq) -> T) -> Result<T> {
        self.driver()?.look(|it| {
            let (state, height) = it.machine.state();
            look(state, StreamSeq(height))
        })
    }

    /// How it is doing. Look here when intents do not end.
    pub fn status(&self) -> Result<Status> {
        self.driver()?.look(
            |Running {
                 machine,
                 mesh,
                 trouble,
                 ..
             }| {
                let coordinator = self.names[machine.choice()].clone();
                let awaited = machine.awaited().iter().map(|&member| {
                    let why = format!(
                        "the coordinator {coordinator:?} waits for {:?}",
                        self.names[member]
                    );
                    Error::new(ErrorCode::NoServer, why)
                        .with_help("see whether that one runs, and the status of both")
                });
                let troubles = awaited
                    .chain(mesh.troubles())
                    .chain(trouble.clone())
                    .collect();
                Status {
                    coordinator,
                    pending: machine.pending(),
                    troubles,
                }
            },
        )
    }

    /// For the harness.
    #[doc(hidden)]
    pub fn counts(&self) -> Result<Counts> {
        self.driver()?.look(|it| it.machine.counts())
    }
}

impl<S: State> Drop for Member<S> {
    fn drop(&mut self) {
        let Ok(driver) = self.driver() else { return };
        driver.halt(Error::invalid("the member has been dropped"));
        // If this fails, the next run only repeats some ends.
        let _ = self.store().and_then(|mut store| store.save());
    }
}

impl<S: State> std::fmt::Debug for Member<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Member")
            .field("status", &self.status())
            .finish_non_exhaustive()
    }
}
