//! A member as programs see it.

use std::sync::Arc;
use std::time::Duration;

use super::driver::{Driver, Running};
use super::store::Store;
use super::{End, MemberBuilder, State};
use crate::sys::Shared;
use crate::{Error, Key, Log, Result, StreamSeq};

/// One party to a stream's state, with threads of its own. A program's threads can share it.
///
/// It halts when it has been without the log for 30 seconds, cannot read the stream, or when a function of its [`State`]
/// panics. Its calls then return that error. Neither a halt, nor a drop, nor a crash loses an intent: open it again.
///
/// The [module](super) has an example.
pub struct Member<S: State> {
    pub(super) driver: Arc<Driver<S>>,
    pub(super) store: Shared<Store>,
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
    /// The appends that it has made as a coordinator, since it was opened.
    pub appends: u64,
    /// Those of them that were refused, followed a refusal, or had an unknown outcome.
    pub refused: u64,
    /// What may hold intents up: why it cannot reach some members, or cannot append.
    pub troubles: Vec<Error>,
}

impl<S: State> Member<S> {
    /// Begins to describe the member `name` of the group that updates a stream. `members` has the name and the `HOST:PORT` of
    /// each, this one included. There are at most 64, and a name has 1 to 32 bytes.
    pub fn builder(
        log: &Log,
        stream: &str,
        name: &str,
        members: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> MemberBuilder<S> {
        let members = members.into_iter().map(|(name, address)| (name.into(), address.into()));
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
        let mut store = self.store.lock();
        let ids = store.add(intents, self.driver.look(|it| it.machine.state().1)?)?;
        // They are stored, so a halt only puts them off.
        let _ = self.driver.tell(|it, _| {
            ids.iter().for_each(|id| it.machine.submit(*id, store.intents()[id].intent.clone()));
        });
        Ok(ids)
    }

    /// The next of this member's intents to end, unless `timeout` passes first. Each is returned once, and then once
    /// more each time that the member is opened, until it is [forgotten](Self::forget).
    pub fn next_end(&self, timeout: Duration) -> Result<Option<End>> {
        self.driver.next_end(timeout)
    }

    /// Says that the program is done with an end. That is stored with the next submission, or as the member is dropped.
    pub fn forget(&self, end: &End) {
        self.store.lock().forget(&end.id);
    }

    /// Shows the state after the durable records that the member has read, and the number of the last. They include
    /// that of every end which has been returned. The member waits meanwhile, so `look` must not call it.
    pub fn state<T>(&self, look: impl FnOnce(&S, StreamSeq) -> T) -> Result<T> {
        self.driver.look(|it| {
            let (state, height) = it.machine.state();
            look(state, StreamSeq(height))
        })
    }

    /// How it is doing. Look here when intents do not end.
    pub fn status(&self) -> Result<Status> {
        self.driver.look(|Running { machine, mesh, trouble, .. }| Status {
            coordinator: self.names[machine.choice()].clone(),
            pending: machine.pending(),
            appends: machine.counts().dispatched,
            refused: machine.counts().refused,
            troubles: mesh.outbound.troubles().chain(trouble.clone()).collect(),
        })
    }
}

impl<S: State> Drop for Member<S> {
    fn drop(&mut self) {
        self.driver.halt(Error::invalid("the member has been dropped"));
    }
}

impl<S: State> std::fmt::Debug for Member<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Member").field("status", &self.status()).finish_non_exhaustive()
    }
}
