//! Groups: the calls that manage them, and the [`Worker`] that takes their records.

mod job;
mod threads;
mod worker;

use embarcadero_protocol::Result;
use embarcadero_protocol::admin::AdminCall;
use embarcadero_protocol::group::{GroupInfo, GroupSettings};
pub use job::Job;
pub use worker::Worker;

use crate::Log;

fn create_call(name: &str, settings: GroupSettings) -> AdminCall {
    AdminCall::CreateGroup {
        name: name.into(),
        settings,
        tenant: None,
    }
}

fn describe_call(name: Option<&str>) -> AdminCall {
    AdminCall::Groups {
        name: name.map(Into::into),
        prefix: String::new(),
    }
}

/// Groups. A *group* is a durable subscription whose records are shared among its workers. Managing
/// groups needs a directory, an admin token, or a token whose prefix the group's name has.
impl Log {
    /// Creates a group, durably. If the group exists with the same settings, this changes nothing.
    pub fn create_group(&self, name: &str, settings: GroupSettings) -> Result<()> {
        self.call_for(&create_call(name, settings))
    }

    /// Like [`create_group`](Self::create_group), but never blocks.
    pub async fn create_group_async(&self, name: &str, settings: GroupSettings) -> Result<()> {
        self.call_async(create_call(name, settings)).await
    }

    /// Describes a group, with its lag, leases and workers.
    pub fn group(&self, name: &str) -> Result<GroupInfo> {
        self.call_for(&describe_call(Some(name)))
    }

    /// Like [`group`](Self::group), but never blocks.
    pub async fn group_async(&self, name: &str) -> Result<GroupInfo> {
        self.call_async(describe_call(Some(name))).await
    }

    /// Describes every group, in the order of their names.
    pub fn groups(&self) -> Result<Vec<GroupInfo>> {
        self.call_for(&describe_call(None))
    }

    /// Like [`groups`](Self::groups), but never blocks.
    pub async fn groups_async(&self) -> Result<Vec<GroupInfo>> {
        self.call_async(describe_call(None)).await
    }

    /// Deletes a group, and leaves its streams as they are. Its workers get `UNKNOWN_GROUP`.
    pub fn delete_group(&self, name: &str) -> Result<()> {
        self.call_for(&AdminCall::DeleteGroup { name: name.into() })
    }

    /// Like [`delete_group`](Self::delete_group), but never blocks.
    pub async fn delete_group_async(&self, name: &str) -> Result<()> {
        let call = AdminCall::DeleteGroup { name: name.into() };
        self.call_async(call).await
    }

    /// Joins a group, and blocks until the server has answered.
    pub fn worker(&self, group: &str) -> Result<Worker> {
        let worker = Worker::start(self, group)?;
        worker.flush()?;
        Ok(worker)
    }

    /// Like [`worker`](Self::worker), but never blocks.
    pub async fn worker_async(&self, group: &str) -> Result<Worker> {
        let worker = Worker::start(self, group)?;
        worker.flush_async().await?;
        Ok(worker)
    }
}
