//! The async forms of a [`Log`]'s administrative calls.

use std::time::Duration;

use embarcadero_protocol::admin::{
    AdminCall, ClientAdminAction, ClientInfo, CursorInfo, SuspendedMember, TokenInfo, TokenKind,
};
use embarcadero_protocol::status::Status;
use embarcadero_protocol::tenant::TokenLimits;
use embarcadero_protocol::{Result, StreamSettings};

use crate::log::{
    FromReply, Log, client_call, create_streams_calls, create_token_call, delete_cursor_call,
    grant_call, local_caller, rotate_token_call, set_cursor_call, stream_call,
};
use crate::streams::{Stream, StreamPages, Visibility};

/// The async calls never block, start no thread of their own, and work on any executor. Any number
/// can be under way at once, and those may take effect in any order.
///
/// ```
/// # async fn look_up(log: embarcadero::Log) -> embarcadero::Result<()> {
/// let lookups = ["lobby", "launch"].map(|name| log.stream_async(name));
/// let rooms = futures_util::future::try_join_all(lookups).await?;
/// # Ok(()) }
/// ```
impl Log {
    /// Like [`status`](Self::status). Safe to cancel.
    pub async fn status_async(&self) -> Result<Status> {
        self.call_async(AdminCall::Status).await
    }

    /// Like [`stream`](Self::stream). Safe to cancel.
    pub async fn stream_async(&self, name: &str) -> Result<Stream> {
        self.call_async(stream_call(name)?).await
    }

    /// Like [`create_stream`](Self::create_stream). If it is cancelled it may still take effect,
    /// and can be repeated.
    pub async fn create_stream_async(&self, name: &str, visibility: Visibility) -> Result<Stream> {
        self.call_async(create_streams_calls([name], visibility, None)?.remove(0))
            .await
    }

    /// Like [`grant`](Self::grant). If it is cancelled it may still take effect, and can be
    /// repeated.
    pub async fn grant_async(&self, stream: &str, actor: &str) -> Result<()> {
        self.call_async(grant_call(stream, actor, false)).await
    }

    /// Like [`grant_read_only`](Self::grant_read_only). If it is cancelled it may still take
    /// effect, and can be repeated.
    pub async fn grant_read_only_async(&self, stream: &str, actor: &str) -> Result<()> {
        self.call_async(grant_call(stream, actor, true)).await
    }

    /// Like [`revoke`](Self::revoke). If it is cancelled it may still take effect, and a second
    /// call then fails.
    pub async fn revoke_async(&self, stream: &str, actor: &str) -> Result<()> {
        self.call_async(AdminCall::Revoke {
            stream: stream.into(),
            member: actor.into(),
        })
        .await
    }

    /// Like [`members`](Self::members). Safe to cancel.
    pub async fn members_async(&self, stream: &str) -> Result<Vec<String>> {
        self.call_async(AdminCall::Members {
            stream: stream.into(),
            read_only: false,
        })
        .await
    }

    /// Like [`read_only_members`](Self::read_only_members). Safe to cancel.
    pub async fn read_only_members_async(&self, stream: &str) -> Result<Vec<String>> {
        self.call_async(AdminCall::Members {
            stream: stream.into(),
            read_only: true,
        })
        .await
    }

    /// Like [`suspended_members`](Self::suspended_members). Safe to cancel.
    pub async fn suspended_members_async(&self) -> Result<Vec<SuspendedMember>> {
        self.call_async(AdminCall::SuspendedMembers).await
    }

    /// Like [`clients`](Self::clients). Safe to cancel.
    pub async fn clients_async(&self) -> Result<Vec<ClientInfo>> {
        self.call_async(AdminCall::Clients).await
    }

    /// Like [`client`](Self::client). Safe to cancel.
    pub async fn client_async(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_async(client_call(ClientAdminAction::Show, name, actor))
            .await
    }

    /// Like [`skip_gap`](Self::skip_gap). If it is cancelled it may still take effect, and a second
    /// call then skips the next gap.
    pub async fn skip_gap_async(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_async(client_call(ClientAdminAction::Skip, name, actor))
            .await
    }

    /// Like [`delete_client`](Self::delete_client). If it is cancelled it may still take effect,
    /// and a second call then fails.
    pub async fn delete_client_async(&self, name: &str, actor: Option<&str>) -> Result<ClientInfo> {
        self.call_async(client_call(ClientAdminAction::Delete, name, actor))
            .await
    }

    /// Like [`cursors`](Self::cursors). Safe to cancel.
    pub async fn cursors_async(&self) -> Result<Vec<CursorInfo>> {
        self.call_async(AdminCall::Cursors {
            caller: Some(local_caller()),
        })
        .await
    }

    /// Like [`set_cursor`](Self::set_cursor). If it is cancelled it may still take effect, and can
    /// be repeated.
    pub async fn set_cursor_async(&self, name: &str, position: u64) -> Result<()> {
        self.call_async(set_cursor_call(None, name, position)).await
    }

    /// Like [`set_cursor_of`](Self::set_cursor_of). If it is cancelled it may still take effect,
    /// and can be repeated.
    pub async fn set_cursor_of_async(&self, actor: &str, name: &str, position: u64) -> Result<()> {
        self.call_async(set_cursor_call(Some(actor), name, position))
            .await
    }

    /// Like [`delete_cursor`](Self::delete_cursor). If it is cancelled it may still take effect,
    /// and a second call then fails.
    pub async fn delete_cursor_async(&self, name: &str) -> Result<()> {
        self.call_async(delete_cursor_call(None, name)).await
    }

    /// Like [`delete_cursor_of`](Self::delete_cursor_of). If it is cancelled it may still take
    /// effect, and a second call then fails.
    pub async fn delete_cursor_of_async(&self, actor: &str, name: &str) -> Result<()> {
        self.call_async(delete_cursor_call(Some(actor), name)).await
    }

    /// Like [`tokens`](Self::tokens). Safe to cancel.
    pub async fn tokens_async(&self) -> Result<Vec<TokenInfo>> {
        self.call_async(AdminCall::Tokens).await
    }

    /// Like [`create_token`](Self::create_token). Not safe to cancel: the token may then exist with
    /// a secret that nobody knows, and must be revoked.
    pub async fn create_token_async(&self, name: &str, kind: TokenKind) -> Result<String> {
        self.create_token_with_async(name, kind, TokenLimits::default())
            .await
    }

    /// Like [`create_token_with`](Self::create_token_with). Not safe to cancel: the token may then
    /// exist with a secret that nobody knows, and must be revoked.
    pub async fn create_token_with_async(
        &self,
        name: &str,
        kind: TokenKind,
        limits: TokenLimits,
    ) -> Result<String> {
        self.call_async(create_token_call(name, kind, limits)).await
    }

    /// Like [`rotate_token`](Self::rotate_token). Not safe to cancel: the new secret may then be
    /// lost, and the token must be rotated again within `grace`.
    pub async fn rotate_token_async(&self, name: &str, grace: Duration) -> Result<String> {
        self.call_async(rotate_token_call(name, grace)).await
    }

    /// Like [`revoke_token`](Self::revoke_token). If it is cancelled it may still take effect, and
    /// a second call then fails.
    pub async fn revoke_token_async(&self, name: &str) -> Result<()> {
        self.call_async(AdminCall::RevokeToken { name: name.into() })
            .await
    }

    /// Like [`resume_token`](Self::resume_token). If it is cancelled it may still take effect, and
    /// can be repeated.
    pub async fn resume_token_async(&self, name: &str) -> Result<()> {
        self.call_async(AdminCall::ResumeToken { name: name.into() })
            .await
    }

    /// Like [`hand_over`](Self::hand_over). If it is cancelled it may still take effect, and can be
    /// repeated.
    pub async fn hand_over_async(&self, member: &str) -> Result<()> {
        self.call_async(AdminCall::Handover {
            member: member.into(),
        })
        .await
    }

    /// Like [`add_member`](Self::add_member). If it is cancelled it may still take effect, and can
    /// be repeated.
    pub async fn add_member_async(&self, name: &str, address: &str) -> Result<()> {
        self.call_async(AdminCall::AddMember {
            member: name.into(),
            address: address.into(),
        })
        .await
    }

    /// Like [`remove_member`](Self::remove_member). If it is cancelled it may still take effect.
    pub async fn remove_member_async(&self, name: &str) -> Result<()> {
        let mut handover = Ok(());
        for successor in crate::log::successors_of(&self.status_async().await?, name) {
            handover = self.hand_over_async(successor).await;
            if handover.is_ok() {
                break;
            }
        }
        handover?;
        self.call_async(AdminCall::RemoveMember {
            member: name.into(),
        })
        .await
    }

    /// Like [`streams`](Self::streams). Safe to cancel.
    pub async fn streams_async(&self) -> Result<Vec<Stream>> {
        let mut pages = StreamPages::new(false);
        loop {
            if let Some(rows) = pages.add(self.call_async(pages.next_call()).await?) {
                return Ok(rows.into_iter().map(|row| row.stream).collect());
            }
        }
    }

    /// Like [`create_streams`](Self::create_streams). If it is cancelled it may still take effect,
    /// and can be repeated.
    pub async fn create_streams_async(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        visibility: Visibility,
    ) -> Result<Vec<Stream>> {
        self.create_all_async(create_streams_calls(names, visibility, None)?)
            .await
    }

    /// Like [`create_streams_with`](Self::create_streams_with). If it is cancelled it may still
    /// take effect, and can be repeated.
    pub async fn create_streams_with_async(
        &self,
        names: impl IntoIterator<Item = impl Into<String>>,
        visibility: Visibility,
        settings: StreamSettings,
    ) -> Result<Vec<Stream>> {
        self.create_all_async(create_streams_calls(names, visibility, Some(settings))?)
            .await
    }

    async fn create_all_async(&self, calls: Vec<AdminCall>) -> Result<Vec<Stream>> {
        let mut streams = Vec::new();
        for call in calls {
            streams.append(&mut self.call_async(call).await?);
        }
        Ok(streams)
    }

    pub(crate) async fn call_async<T: FromReply>(&self, call: AdminCall) -> Result<T> {
        T::from_reply(self.begin_call(call)?.await?)
    }
}
