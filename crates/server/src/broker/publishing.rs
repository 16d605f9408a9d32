//! A connection that publishes: its frames become headers and payloads in the broker's lane.

use embarcadero_io::net::FramedSocket;
use embarcadero_protocol::records::RecordIter;
use embarcadero_protocol::wire::{BrokerFrame, ClientFrame, TrailingBytes};
use embarcadero_protocol::{
    AppendConditions, BUCKETS, BatchFingerprint, BatchHeader, Checkpoint, ClientIdentity,
    ClientPolicy, ClientSeq, Error, ErrorCode, LaneRequest, Refusal, Result, SessionId,
    SessionTerms, Verdict, crc32c, crc32c_append,
};

use super::port::{Addressee, Port, Subject};
use super::{ConnectionId, violation};

/// What is read beyond a payload that goes straight to the lane: enough for the next frame's head.
pub const PEEK: usize = 64;

pub struct Publishing {
    addressee: Addressee,
    origin: ClientIdentity,
    /// The checksum of the origin, from which that of each payload goes on.
    seed: u32,
    pub session: Option<SessionId>,
    /// An open or a join awaits its answer, and the frames behind it wait too.
    pub is_asking: bool,
    /// The answers that are to come.
    pub owed: u32,
}

/// What became of a frame.
#[derive(PartialEq, Eq)]
pub enum Lodging {
    Done,
    /// The lane has no room for it.
    NoRoom,
    /// The rest of it has yet to come.
    Incomplete,
}

impl Publishing {
    /// Asks for what an open or a join does. `None` if the lane has no room for that.
    pub fn begin(
        frame: ClientFrame,
        connection: ConnectionId,
        actor: &str,
        port: &mut Port,
    ) -> Result<Option<Self>> {
        let (ClientFrame::Open {
            client, durable, ..
        }
        | ClientFrame::Join {
            client, durable, ..
        }) = frame
        else {
            return Err(violation("a session begins with an open or a join"));
        };
        let origin = ClientIdentity::new(Some(client).filter(|name| !name.is_empty()), actor)
            .ok_or_else(|| {
                violation(format_args!(
                    "a client's name has {} bytes at most",
                    ClientIdentity::MAX_NAME
                ))
            })?;
        let payload = match frame {
            ClientFrame::Open {
                checkpoint, stream, ..
            } => origin.open_payload(checkpoint, stream),
            _ => origin.as_bytes().into(),
        };
        let Some(room) = port.reserve(payload.len()) else {
            return Ok(None);
        };
        room.copy_from_slice(&payload);
        let addressee = Addressee {
            connection,
            durable,
        };
        let crc = crc32c(&payload);
        let session = match frame {
            ClientFrame::Open {
                order,
                window,
                window_bytes,
                replaces,
                ..
            } => {
                let bucket = origin
                    .client()
                    .map_or(connection as usize % BUCKETS, ClientIdentity::bucket_of)
                    as u8;
                let terms = SessionTerms {
                    order,
                    window,
                    window_bytes,
                    owner: None,
                };
                // A session's id must not be used before it is sure never to be given out again.
                let addressee = Addressee {
                    durable: true,
                    ..addressee
                };
                port.push(
                    LaneRequest::Open {
                        bucket,
                        terms,
                        replaces: Some(replaces),
                        crc,
                    },
                    addressee,
                    Subject::Session,
                );
                None
            }
            ClientFrame::Join {
                session, broken, ..
            } => {
                port.push(
                    LaneRequest::Join {
                        session,
                        broken,
                        crc,
                    },
                    addressee,
                    Subject::Session,
                );
                Some(session)
            }
            _ => None,
        };
        let seed = crc32c(origin.as_bytes());
        Ok(Some(Self {
            addressee,
            origin,
            seed,
            session,
            is_asking: true,
            owed: 1,
        }))
    }

    /// Takes in an answer or a notice, and returns it as the client is to get it.
    #[inline]
    pub fn hear(&mut self, frame: BrokerFrame<'static>, port: &mut Port) -> BrokerFrame<'static> {
        self.owed -= u32::from(matches!(
            frame,
            BrokerFrame::Verdict { .. } | BrokerFrame::Session { .. }
        ));
        let BrokerFrame::Session {
            entry,
            verdict,
            previous,
            ..
        } = frame
        else {
            return frame;
        };
        self.session = match verdict {
            Verdict::Opened(session) => Some(session),
            // A session that has ended may still repeat its outcomes.
            Verdict::Noted | Verdict::Refused(Refusal::Ended(_), _) => self.session,
            _ => None,
        };
        self.is_asking = false;
        self.session
            .inspect(|&session| port.enrol(session, self.addressee));
        BrokerFrame::Session {
            entry,
            verdict,
            previous,
            seed: self.seed,
        }
    }

    fn session(&self) -> Result<SessionId> {
        self.session
            .ok_or_else(|| violation("the connection has no session"))
    }

    /// A cannot-retry for a batch or, with none, a close.
    pub fn relay(&mut self, client_seq: Option<ClientSeq>, port: &mut Port) -> Result<Lodging> {
        let session = self.session()?;
        if port.reserve(0).is_none() {
            return Ok(Lodging::NoRoom);
        }
        let request = client_seq.map_or(LaneRequest::Close { session }, |client_seq| {
            LaneRequest::CannotRetry {
                session,
                client_seq,
            }
        });
        port.push(
            request,
            self.addressee,
            Subject::Batch(client_seq.unwrap_or_default()),
        );
        self.owed += 1;
        Ok(Lodging::Done)
    }

    /// Lodges the batch that is the channel's next frame. What has not come of it yet is read from the
    /// socket straight into the lane, and is put back in the channel if it is not all there.
    #[inline]
    pub fn lodge(
        &mut self,
        frame: ClientFrame,
        channel: &mut FramedSocket,
        policy: &ClientPolicy,
        port: &mut Port,
    ) -> Result<Lodging> {
        let ClientFrame::Batch {
            client_seq,
            flags,
            stream,
            records,
            crc,
            ..
        } = frame
        else {
            unreachable!("it is a batch")
        };
        let session = self.session()?;
        let origin = self.origin.as_bytes();
        let (len, body) = channel.peek_frame().expect("its head has come");
        let arrived = &body[embarcadero_protocol::wire::BATCH_HEAD_BYTES..];
        let lacking = len - body.len();
        let preamble = origin.len()
            + usize::from(flags & BatchHeader::CHECKPOINT != 0) * size_of::<Checkpoint>();
        // The broker adds a key's fingerprint itself, so that no client needs the hash, or can forge it.
        let sent = origin.len() + arrived.len() + lacking;
        let total =
            sent + usize::from(flags & BatchHeader::KEY != 0) * size_of::<BatchFingerprint>();
        let framed = preamble..total.saturating_sub(AppendConditions::encoded_len(flags));
        if framed.len() > policy.max_batch() {
            return Err(too_large(framed.len(), policy));
        }
        let Some(whole) = port.reserve(total) else {
            return Ok(Lodging::NoRoom);
        };
        let payload = &mut whole[..sent];
        payload[..origin.len()].copy_from_slice(origin);
        payload[origin.len()..sent - lacking].copy_from_slice(arrived);
        if lacking == 0 {
            channel.take_frame();
        } else if !channel.receive_rest_into(&mut payload[sent - lacking..], PEEK) {
            return Ok(Lodging::Incomplete);
        }
        if crc32c(payload) != crc {
            return Err(Error::new(
                ErrorCode::Corrupt,
                format!("batch {client_seq} fails its checksum"),
            ));
        }
        let is_whole = payload
            .get(framed)
            .is_some_and(|framed| RecordIter(framed).has_exactly(records));
        if records == 0 || !is_whole || flags & !BatchHeader::ALL_FLAGS != 0 {
            return Err(violation(format_args!(
                "batch {client_seq} is not {records} records, or has unknown flags"
            )));
        }
        let fingerprint = AppendConditions::write_fingerprint(flags, &mut whole[preamble..]);
        let crc = fingerprint.map_or(crc, |it| crc32c_append(crc, &it.0));
        port.push(
            LaneRequest::Batch {
                session,
                client_seq,
                crc,
                records,
                stream,
                flags,
            },
            self.addressee,
            Subject::Batch(client_seq),
        );
        self.owed += 1;
        Ok(Lodging::Done)
    }
}

/// A batch's frame without its payload, which no longer borrows from the channel.
pub fn head_of(frame: ClientFrame) -> Option<ClientFrame<'static>> {
    let ClientFrame::Batch {
        client_seq,
        flags,
        stream,
        records,
        crc,
        ..
    } = frame
    else {
        return None;
    };
    Some(ClientFrame::Batch {
        client_seq,
        flags,
        stream,
        records,
        crc,
        payload: TrailingBytes(&[]),
    })
}

pub fn too_large(size: usize, policy: &ClientPolicy) -> Error {
    Error::new(
        ErrorCode::TooLarge,
        format!(
            "a batch of {size} bytes is over the limit of {}",
            policy.max_record
        ),
    )
    .with_number(policy.max_record.into())
}
