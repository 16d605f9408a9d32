//! The first frames of a connection, which say who its client is.

use std::time::Duration;

use embarcadero_io::net::handshake;
use embarcadero_protocol::wire::{self, ClientFrame};
use embarcadero_protocol::{Error, Result};

use super::{BrokerConnection, ConnectionRole, decode_next_frame};
use crate::broker::attachment::BrokerRegionAttachment;
use crate::broker::auth::Principal;
use crate::broker::context::{BrokerContext, ConnectionWaitReason};
use crate::broker::{ELECTION_GRACE, protocol_error};

/// How long a hello waits for the broker to find a server that has just started.
const SERVER_START_GRACE: Duration = Duration::from_millis(150);

impl BrokerConnection {
    /// Processes a hello, or a frame with which a member precedes or replaces its hello.
    pub(super) fn process_handshake_frame(
        &mut self,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let frame = decode_next_frame(&self.socket);
        if frame == Ok(ClientFrame::Member { magic: wire::MAGIC }) && self.committee_key.is_none() {
            return self.begin_member_handshake(context);
        }
        if let Ok(ClientFrame::Peer { magic: wire::MAGIC }) = frame {
            if context.gateway.is_none() {
                return Err(Error::invalid(
                    "the broker at this address belongs to no cluster's member",
                ));
            }
            self.socket.take_frame();
            self.role = ConnectionRole::Peer;
            return Ok(Some(ConnectionWaitReason::Event));
        }
        if let Some(refusal) = self.refusal.take() {
            return Err(refusal);
        }
        if let Ok(ClientFrame::Relay {
            magic: wire::MAGIC,
            key,
            actor,
            token_hash,
        }) = frame
        {
            if context
                .gateway
                .as_ref()
                .is_none_or(|gateway| gateway.relay_key != key)
            {
                return Err(Error::unavailable(
                    "the relaying member does not have this member's key",
                ));
            }
            self.relayed = Some(Principal::relayed(actor, token_hash));
            self.socket.take_frame();
            return Ok(None);
        }
        let Ok(ClientFrame::Hello {
            magic: wire::MAGIC,
            version: version @ 1..,
            incarnation,
            token,
        }) = frame
        else {
            return Err(not_a_hello(self.socket.unread()));
        };
        let Some(attachment) = context
            .attachment
            .as_ref()
            .filter(|attachment| self.may_enter(attachment))
        else {
            return self.wait_for_server(context);
        };
        let needs_token = context.needs_token();
        let principal = if self.committee_key.is_some() {
            Principal::committee_member()
        } else if context
            .authenticator
            .is_current(attachment.slot.token_digest())
        {
            let outcome = match self.relayed.take() {
                Some(relayed) => context.authenticator.admit_relayed(relayed),
                None => {
                    let outcome = context.authenticator.authenticate(token, needs_token);
                    // The token may be newer than what this member has applied.
                    if outcome.is_err()
                        && attachment.policy.is_cluster
                        && !token.is_empty()
                        && !self.read_barrier.pass(
                            &self.socket,
                            &mut context.read_barriers,
                            &self.waker,
                        )?
                    {
                        return Ok(Some(ConnectionWaitReason::Event));
                    }
                    outcome
                }
            };
            outcome?
        } else {
            return Ok(Some(ConnectionWaitReason::Event));
        };
        if let Some(tenant) = principal.tenant() {
            self.tenant_share = Some(context.reserve_connection(tenant)?);
        }
        self.socket.take_frame();
        self.socket
            .send(attachment.welcome(version, incarnation, &principal.actor, needs_token));
        self.principal = Some(principal);
        Ok(None)
    }

    pub(super) fn may_enter(&self, attachment: &BrokerRegionAttachment) -> bool {
        let is_admitted = if self.committee_key.is_some() {
            // If the region has been replaced since the handshake, the new one has another secret.
            attachment.committee_key == self.committee_key
        } else if self.relayed.is_some() {
            // The relaying member may have learned of an election before this member has its
            // region.
            !attachment.policy.is_follower
        } else {
            attachment.admits_clients()
        };
        attachment.is_served() && is_admitted
    }

    /// Begins the TLS handshake in which the client proves that it holds the committee's secret.
    fn begin_member_handshake(
        &mut self,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let Some(attachment) = context
            .attachment
            .as_ref()
            .filter(|attachment| attachment.is_served())
        else {
            return self.wait_for_server(context);
        };
        let Some(key) = attachment.committee_key.clone() else {
            return Err(Error::unavailable("the broker's log has no committee"));
        };
        self.socket.take_frame();
        if !self.socket.unread().is_empty() {
            return Err(protocol_error(
                "a member must wait for the broker to begin the handshake",
            ));
        }
        self.socket
            .wrap(|socket| key.secure_accepted(socket))
            .map_err(Error::system("begin a handshake"))?;
        self.committee_key = Some(key);
        Ok(None)
    }

    /// Makes a connection's first frame wait a moment, in case a server has just started.
    pub(super) fn wait_for_server(
        &self,
        context: &mut BrokerContext,
    ) -> Result<Option<ConnectionWaitReason>> {
        let grace = if context.is_cluster {
            ELECTION_GRACE
        } else {
            SERVER_START_GRACE
        };
        if self.timers.age < grace {
            context.has_waiting_hello = true;
            Ok(Some(ConnectionWaitReason::Event))
        } else {
            Err(Error::unavailable("no server is serving the broker's log"))
        }
    }
}

/// The error for a connection that begins with `bytes` instead of a hello.
pub(super) fn not_a_hello(bytes: &[u8]) -> Error {
    if bytes.starts_with(&handshake::TLS_HANDSHAKE_PREFIX) {
        return protocol_error("the client speaks TLS, and this broker has no tls.cert");
    }
    let start = bytes[..bytes.len().min(16)].escape_ascii();
    protocol_error(format_args!(
        "the connection begins with \"{start}\", which is no hello"
    ))
}
