//! Decides who a Kafka client is. It may authenticate with SASL before its first request other than
//! `ApiVersions`, and must if the broker needs tokens.

use embarcadero_kafka::api::{Api, Request, RequestHeader};
use embarcadero_kafka::sasl::{self, Credentials};
use embarcadero_protocol::Result;

use super::connection::ConnectionParts;
use crate::broker::auth::{Principal, unauthenticated};
use crate::broker::context::BrokerContext;

const HOW_TO: &str =
    "use the SASL mechanism PLAIN, with a token's name as the user and its secret as the password";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum AuthenticationStage {
    #[default]
    Start,
    /// The client must send `SaslAuthenticate`.
    AwaitsRequest,
    /// The client has shaken hands in version 0, so its next frame is its bare credentials.
    AwaitsBareFrame,
    Done,
}

/// What has become of a connection's next frame.
pub enum AuthenticationOutcome {
    Answered,
    /// The frame waits until the broker has the latest tokens.
    Waiting,
    /// The connection has a principal, and the frame is an ordinary request.
    Passed,
}

impl AuthenticationStage {
    /// Answers the next frame if it belongs to the connection's greeting, and does not consume it.
    pub fn handle_frame(
        &mut self,
        parts: &mut ConnectionParts,
        context: &mut BrokerContext,
    ) -> Result<AuthenticationOutcome> {
        let (_, frame) = parts.socket.peek_frame().expect("the frame has arrived");
        if *self == Self::AwaitsBareFrame {
            let message = frame.to_vec();
            return self.authenticate(None, &message, parts, context);
        }
        if parts.principal.is_none() && !context.needs_token() {
            *parts.principal = Some(context.authenticator.authenticate("", false)?);
        }
        let request = Request::decode(frame)?;
        let header = request.header;
        match (header.api, *self) {
            (Api::ApiVersions, _) => header.respond_with_versions(parts.socket.write_buffer()),
            (Api::SaslHandshake, _) => {
                let mut response = Vec::new();
                if sasl::answer_handshake(request, *self == Self::Start, &mut response)? {
                    *self = if header.version == 0 {
                        Self::AwaitsBareFrame
                    } else {
                        Self::AwaitsRequest
                    };
                }
                parts.socket.write_buffer().append(&mut response);
            }
            (Api::SaslAuthenticate, Self::AwaitsRequest) => {
                let message = sasl::authentication_message(request)?.to_vec();
                return self.authenticate(Some(header), &message, parts, context);
            }
            (_, Self::Start | Self::Done) if parts.principal.is_some() => {
                *self = Self::Done;
                return Ok(AuthenticationOutcome::Passed);
            }
            _ => {
                return Err(unauthenticated(&format!(
                    "the Kafka client has not authenticated; {HOW_TO}"
                )));
            }
        }
        Ok(AuthenticationOutcome::Answered)
    }

    fn authenticate(
        &mut self,
        header: Option<RequestHeader>,
        message: &[u8],
        parts: &mut ConnectionParts,
        context: &mut BrokerContext,
    ) -> Result<AuthenticationOutcome> {
        if !parts.poll_latest_tokens(context)? {
            return Ok(AuthenticationOutcome::Waiting);
        }
        let outcome = check_credentials(message, context).and_then(|principal| {
            if let Some(tenant) = principal.tenant() {
                *parts.tenant_share = Some(context.reserve_connection(tenant)?);
            }
            Ok(principal)
        });
        let refusal = outcome.as_ref().err().map(|error| error.message());
        sasl::answer_authentication(header, refusal, parts.socket.write_buffer());
        *parts.principal = Some(outcome?);
        *self = Self::Done;
        Ok(AuthenticationOutcome::Answered)
    }
}

fn check_credentials(message: &[u8], context: &BrokerContext) -> Result<Principal> {
    let credentials = Credentials::parse(message).ok_or_else(|| unauthenticated(HOW_TO))?;
    let principal = context
        .authenticator
        .authenticate(credentials.password, true)?;
    if principal
        .actor
        .split_once(':')
        .is_none_or(|(_, name)| name != credentials.user)
    {
        return Err(unauthenticated(
            "the SASL user must be the name of the token",
        ));
    }
    Ok(principal)
}
