//! SASL with the mechanism PLAIN, in which the user is a token's name and the password its secret.

use embarcadero_protocol::Result;

use crate::KafkaError;
use crate::api::{Request, RequestHeader};

const MECHANISM: &str = "PLAIN";

/// Answers `SaslHandshake`, and returns true if the client may go on to authenticate.
pub fn answer_handshake(
    mut request: Request,
    is_expected: bool,
    out: &mut Vec<u8>,
) -> Result<bool> {
    let error = if request.body.string()? != MECHANISM {
        Some(KafkaError::UnsupportedSaslMechanism)
    } else {
        (!is_expected).then_some(KafkaError::IllegalSaslState)
    };
    request.header.respond(out, |out| {
        out.error(error);
        out.len(1);
        out.string(MECHANISM);
    });
    Ok(error.is_none())
}

/// The message in a `SaslAuthenticate` request.
pub fn authentication_message(mut request: Request<'_>) -> Result<&[u8]> {
    request.body.bytes()
}

/// Answers `SaslAuthenticate`. Without a header, the client has shaken hands in version 0, has sent
/// its message as a bare frame, and learns of a refusal only by the close.
pub fn answer_authentication(
    header: Option<RequestHeader>,
    refusal: Option<&str>,
    out: &mut Vec<u8>,
) {
    let Some(header) = header else {
        if refusal.is_none() {
            out.extend(0i32.to_be_bytes());
        }
        return;
    };
    header.respond(out, |out| {
        out.failure(
            refusal
                .map(|why| KafkaError::SaslAuthenticationFailed.because(why))
                .as_ref(),
        );
        out.bytes(&[]);
        if header.version >= 1 {
            // The session has no lifetime. The broker closes it if its token is revoked.
            out.i64(0);
        }
    });
}

/// The contents of a PLAIN message, as RFC 4616 defines it.
pub struct Credentials<'a> {
    pub user: &'a str,
    pub password: &'a str,
}

impl<'a> Credentials<'a> {
    /// Returns `None` if the message is malformed, or asks to act for another user.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (acts_for, rest) = str::from_utf8(message).ok()?.split_once('\0')?;
        let (user, password) = rest.split_once('\0')?;
        (acts_for.is_empty() || acts_for == user).then_some(Self { user, password })
    }
}
