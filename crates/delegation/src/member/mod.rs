//! The public handle of a group's member.

mod builder;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use builder::MemberBuilder;
use embarcadero_client::Log;
use embarcadero_protocol::{Error, Key, Result, StreamSeq};
use embarcadero_shm::fork::NoDropAfterFork;

use crate::driver::DelegationDriver;
use crate::machine::{CoordinatorDispatchCounts, MAX_PENDING};
use crate::store::IntentStore;
use crate::{End, State};

/// One party to a stream's state, with threads of its own. A program's threads can share it.
///
/// The member halts when it has been without the log for 30 seconds, when it cannot read the
/// stream, or when [`State::apply`] panics on a committed record. Its calls then return that error.
/// No halt, drop or crash loses an intent: open the member again to resume. In a forked child the
/// member's calls fail or do nothing, and dropping it does nothing.
///
/// The [module](crate) has an example.
pub struct Member<S: State> {
    driver: NoDropAfterFork<Arc<DelegationDriver<S>>>,
    store: NoDropAfterFork<Arc<Mutex<IntentStore>>>,
    names: Vec<String>,
}

/// How a [`Member`] is doing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The member that this member delegates to.
    pub coordinator: String,
    /// The number of this member's own intents that have not ended.
    pub pending: usize,
    /// What may hold intents up: the members that the coordinator waits for, why this member cannot
    /// reach another or has refused one, and why it cannot append.
    pub troubles: Vec<Error>,
}

impl<S: State> Member<S> {
    /// Starts configuring the member `name` of the group that updates `stream`. `members` has the
    /// name and the `HOST:PORT` of each member, this one included. A group has at most 64 members,
    /// and a name has 1 to 36 bytes.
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

    /// Stores an intent of up to 64 KiB on the member's disk, and returns its id. From then on the
    /// intent has exactly one [end](Self::next_end). Intents may end in a different order than they
    /// were submitted in.
    ///
    /// A member keeps up to 4,096 intents, of 4 MiB in all, until they are
    /// [forgotten](Self::forget). Beyond that the error is
    /// [`TableFull`](embarcadero_protocol::ErrorCode::TableFull).
    pub fn submit(&self, intent: impl AsRef<[u8]>) -> Result<Key> {
        self.submit_all([intent]).map(|ids| ids[0])
    }

    /// Like [`submit`](Self::submit), with one wait for the disk. Stores all the intents or none.
    pub fn submit_all(
        &self,
        intents: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Vec<Key>> {
        // Collect before locking, because the program's iterator may call this member.
        let intents: Vec<_> = intents.into_iter().take(MAX_PENDING + 1).collect();
        let mut store = self.store()?;
        let height = self.driver()?.inspect(|running| running.machine.height())?;
        let ids = store.add(intents, height)?;
        // The intents are stored, so if the member has halted they resume when it is next opened.
        let _ = self.driver.update(|running, _| {
            for id in &ids {
                running
                    .machine
                    .submit(*id, store.intents()[id].intent.clone());
            }
        });
        Ok(ids)
    }

    fn store(&self) -> Result<MutexGuard<'_, IntentStore>> {
        self.store
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        Ok(self.store.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn driver(&self) -> Result<&DelegationDriver<S>> {
        self.driver
            .owner()
            .require_current()
            .map_err(Error::inherited)?;
        Ok(&self.driver)
    }

    /// The intents that are stored and not forgotten, with their ids. If [`submit`](Self::submit)
    /// crashed or returned [`OutcomeUnknown`](embarcadero_protocol::ErrorCode::OutcomeUnknown),
    /// open the member again and check this list before you submit the intent again.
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

    /// Waits for the next of this member's intents to end. Returns `None` if `timeout` passes
    /// first. Each end is returned once, and once more each time that the member is opened, until
    /// it is [forgotten](Self::forget).
    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        self.driver()?.next_end(timeout)
    }

    /// Declares that the program is done with an end. The intent leaves the member's disk within
    /// about a second, or when the member is dropped.
    pub fn forget(&self, end: &End) {
        if let Ok(mut store) = self.store() {
            store.forget(&end.id);
        }
    }

    /// Calls `look` with the state after the durable records that the member has read, and with the
    /// number of the last record. The state includes the record of every end returned so far. The
    /// member is locked meanwhile, so `look` must not call it.
    pub fn state<T>(&self, look: impl FnOnce(&S, StreamSeq) -> T) -> Result<T> {
        self.driver()?
            .inspect(|running| look(running.machine.state(), StreamSeq(running.machine.height())))
    }

    /// Reports how the member is doing. Check this when intents do not end.
    pub fn status(&self) -> Result<Status> {
        self.driver()?.inspect(|running| {
            let coordinator = self.names[running.machine.chosen_coordinator()].clone();
            let mut troubles = Vec::new();
            for &member in running.machine.awaited() {
                let name = &self.names[member];
                let why = format!("the coordinator {coordinator:?} waits for {name:?}");
                let help = format!("check that {name:?} is running, and read both members' status");
                troubles.push(Error::unavailable(why).with_help(help));
            }
            troubles.extend(running.mesh.errors());
            troubles.extend(running.append_error.clone());
            Status {
                coordinator,
                pending: running.machine.pending(),
                troubles,
            }
        })
    }

    /// The member's appends as a coordinator, for the load harness.
    #[doc(hidden)]
    pub fn counts(&self) -> Result<CoordinatorDispatchCounts> {
        self.driver()?.inspect(|running| running.machine.counts())
    }
}

impl<S: State> Drop for Member<S> {
    fn drop(&mut self) {
        let Ok(driver) = self.driver() else { return };
        driver.halt(Error::invalid("the member has been dropped"));
        // If the save fails, the member only repeats some ends when it is next opened.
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
