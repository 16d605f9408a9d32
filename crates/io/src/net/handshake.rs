//! The rules that the broker's and the delegation members' handshakes share.
//!
//! Until a peer has authenticated, it may send only frames of up to [`MAX_CONTROL_FRAME`] bytes, so
//! that it cannot make the other end allocate memory. A peer that is refused is told why in an
//! error frame, which has the same bytes in both protocols. Each protocol defines its own hello and
//! its own proof of identity.

use embarcadero_protocol::Error;
use embarcadero_protocol::wire::{BrokerFrame, MAX_CONTROL_FRAME, TrailingBytes, WireFrame};

use super::FramedSocket;

/// The first two bytes of a TLS record that carries a handshake message.
pub const TLS_HANDSHAKE_PREFIX: [u8; 2] = [0x16, 3];

/// The peer's next frame claims to be longer than any frame of a handshake. Most often the peer
/// speaks another protocol, such as TLS or HTTP.
pub struct HandshakeFrameTooLong;

/// Returns the next frame's body if all of it has been received, and leaves it in the socket's
/// buffer.
pub fn peek_frame(socket: &FramedSocket) -> Result<Option<&[u8]>, HandshakeFrameTooLong> {
    match socket.peek_frame() {
        Some((len, _)) if len > MAX_CONTROL_FRAME => Err(HandshakeFrameTooLong),
        Some((len, body)) if body.len() == len => Ok(Some(body)),
        _ => Ok(None),
    }
}

/// Reads from the socket until it has a whole frame, and takes that frame. Returns `None` if the
/// socket would block first.
pub fn receive_frame(socket: &mut FramedSocket) -> Result<Option<Vec<u8>>, HandshakeFrameTooLong> {
    while peek_frame(socket)?.is_none() {
        if !socket.receive(MAX_CONTROL_FRAME) {
            return Ok(None);
        }
    }
    let frame = socket.take_frame();
    Ok(Some(socket.frame_bytes(frame).to_vec()))
}

/// Queues the frame that tells the peer why its connection ends.
pub fn send_error(socket: &mut FramedSocket, error: &Error) {
    socket.write_buffer().append(&mut encode_error(error));
}

pub(super) fn encode_error(error: &Error) -> Vec<u8> {
    let json = TrailingBytes(&error.to_json());
    let mut frame = Vec::new();
    BrokerFrame::Error { json }.encode(&mut frame);
    frame
}

#[cfg(test)]
mod tests {
    use embarcadero_protocol::wire::{DelegationFrame, LENGTH_BYTES};

    use super::*;

    #[test]
    fn error_frame_is_the_same_in_both_protocols() {
        let error = Error::invalid("refused");
        let frame = encode_error(&error);
        let json = TrailingBytes(&error.to_json());
        assert_eq!(
            DelegationFrame::decode(&frame[LENGTH_BYTES..]),
            Ok(DelegationFrame::Error { json })
        );
    }
}
