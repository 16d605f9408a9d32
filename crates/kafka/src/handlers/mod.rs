//! Answers the requests that need the log's server. Each handler decodes its whole request before
//! it acts, and blocks while it calls the server through [`LogAccess`].

mod committed_offsets;
mod configs;
mod group_admin;
mod list_offsets;
mod membership;
mod metadata;
mod topic_admin;
mod topic_lookup;
mod topic_settings;

use std::collections::BTreeSet;
use std::task::Poll;

use embarcadero_protocol::admin::{AdminCall, AdminReply};
use embarcadero_protocol::{ErrorCode, Result, StreamDescription};
use serde::de::DeserializeOwned;
pub use topic_lookup::{FoundStream, find_partitions};

use crate::KafkaError;
use crate::api::{Api, Request, RequestHeader};
use crate::listeners::{Announcement, ListenerList};
use crate::server_call::{
    Caller, ConsumerGroupAction, ConsumerGroupCall, ConsumerGroupCallResult, GroupOutcome,
    ServerCall, decode_reply,
};
use crate::wire::{Encoder, malformed};

/// The log, as one client's requests use it.
pub trait LogAccess {
    /// Makes a call with the client's own rights.
    fn call_as_client(&self, call: AdminCall) -> Result<AdminReply>;

    /// Makes a call that already says who the client is.
    fn call_as_listener(&self, call: &AdminCall) -> Result<AdminReply>;

    /// The offset after the stream's last durable record.
    fn end_offset(&self, stream: &FoundStream) -> Result<u64>;

    /// Finds the first record whose timestamp is at least `min_timestamp`. A search that takes long
    /// is `Pending`, and goes on when it is repeated.
    fn find_record(
        &self,
        stream: &StreamDescription,
        min_timestamp: i64,
    ) -> Result<Poll<Option<FoundRecord>>>;

    /// Counts what a group has written to the log against the rate of the client's token.
    fn charge_group_write(&self, bytes: usize);

    fn random(&self) -> Result<u128>;
}

#[derive(Clone, Copy)]
pub struct FoundRecord {
    pub offset: u64,
    pub timestamp: i64,
}

/// The settings `kafka.auto_create` and `kafka.partitions`.
#[derive(Clone, Copy, Debug)]
pub struct TopicDefaults {
    pub auto_create: bool,
    pub partitions: u32,
}

/// All that a handler knows apart from its request.
pub struct RequestContext<'a> {
    pub log: &'a dyn LogAccess,
    pub caller: Caller,
    pub client_host: String,
    pub listener: Announcement,
    pub defaults: TopicDefaults,
    /// The most bytes in a batch.
    pub max_batch: usize,
}

pub enum Answer {
    /// The response's frame.
    Response(Vec<u8>),
    Waiting(WaitingRequest),
}

/// A request that cannot be answered yet.
pub struct WaitingRequest(WaitingKind);

enum WaitingKind {
    Join(membership::PendingJoin),
    Sync(membership::PendingSync),
    Offsets(list_offsets::PendingListOffsets),
}

impl WaitingRequest {
    /// Repeats the request. For `JoinGroup` and `SyncGroup`, that also renews the member's session.
    pub fn resume(self, context: &RequestContext) -> Result<Answer> {
        match self.0 {
            WaitingKind::Join(join) => Ok(join.resume(context)),
            WaitingKind::Sync(sync) => Ok(sync.resume(context)),
            WaitingKind::Offsets(offsets) => offsets.resume(context),
        }
    }
}

/// An error must close the connection. The client then asks another listener, or asks again.
pub fn answer(request: Request, context: &RequestContext) -> Result<Answer> {
    match request.header.api {
        Api::Metadata => metadata::describe(request, context),
        Api::FindCoordinator => metadata::find_coordinator(request, context),
        Api::InitProducerId => metadata::new_producer_id(request, context),
        Api::ListOffsets => list_offsets::list(request, context),
        Api::OffsetForLeaderEpoch => list_offsets::end_of_epoch(request, context),
        Api::JoinGroup => membership::join(request, context),
        Api::SyncGroup => membership::sync(request, context),
        Api::Heartbeat => membership::heartbeat(request, context),
        Api::LeaveGroup => membership::leave(request, context),
        Api::ConsumerGroupHeartbeat => Ok(membership::refuse_new_protocol(request.header)),
        Api::OffsetCommit => committed_offsets::commit(request, context),
        Api::OffsetFetch => committed_offsets::fetch(request, context),
        Api::OffsetDelete => committed_offsets::delete(request, context),
        Api::DescribeGroups => group_admin::describe(request, context),
        Api::ListGroups => group_admin::list(request, context),
        Api::DeleteGroups => group_admin::delete(request, context),
        Api::CreateTopics => topic_admin::create(request, context),
        Api::CreatePartitions => topic_admin::add_partitions(request, context),
        Api::DeleteTopics => topic_admin::delete(request, context),
        Api::DeleteRecords => topic_admin::delete_records(request, context),
        Api::DescribeConfigs => configs::describe(request, context),
        Api::AlterConfigs | Api::IncrementalAlterConfigs => configs::alter(request, context),
        api @ (Api::Produce
        | Api::Fetch
        | Api::ApiVersions
        | Api::SaslHandshake
        | Api::SaslAuthenticate) => Err(malformed(format_args!("{api:?} is not expected now"))),
    }
}

fn respond(header: RequestHeader, write: impl FnOnce(&mut Encoder)) -> Answer {
    let mut frame = Vec::new();
    header.respond(&mut frame, write);
    Answer::Response(frame)
}

/// The longest name of a group.
const MAX_GROUP_NAME: usize = 255;

impl RequestContext<'_> {
    fn ask<T: DeserializeOwned>(&self, call: &ServerCall) -> Result<T> {
        decode_reply(self.log.call_as_listener(&call.encode())?)
    }

    fn listeners(&self) -> Result<ListenerList> {
        self.ask(&ServerCall::Announce(self.listener.clone()))
    }

    fn split_topics(&self) -> Result<BTreeSet<String>> {
        self.ask(&ServerCall::SplitTopics)
    }

    /// Every failure to reach the coordinator is one after which clients retry.
    fn ask_group(&self, group: &str, action: ConsumerGroupAction) -> GroupOutcome {
        if !(1..=MAX_GROUP_NAME).contains(&group.len()) {
            return Err(KafkaError::InvalidGroupId);
        }
        let call = ServerCall::Group(ConsumerGroupCall {
            caller: self.caller.clone(),
            group: group.into(),
            action,
        });
        let answer: ConsumerGroupCallResult =
            self.ask(&call).map_err(|error| match error.code() {
                ErrorCode::TableFull => KafkaError::CoordinatorLoadInProgress,
                _ => KafkaError::CoordinatorNotAvailable,
            })?;
        self.log.charge_group_write(answer.written);
        answer.outcome
    }
}
