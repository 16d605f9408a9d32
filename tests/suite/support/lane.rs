//! A lane that a test writes header by header, as a broker would for any number of sessions.

use std::collections::VecDeque;

use embarcadero::{ClientSeq, Log, Order, SessionId};
use embarcadero_protocol::{
    AppendConditions, BUCKETS, ClientIdentity, OutgoingLaneHeader, SessionOpenParameters, StreamId,
    Verdict, crc32c, records,
};
use embarcadero_shm::{LaneWriter, MemberSlotView};

use super::wait_until;

pub struct ScriptedLane {
    pub lane: LaneWriter,
    slot: MemberSlotView,
    opens: usize,
    /// Verdicts that have been read, with their headers' positions.
    pub verdicts: VecDeque<(u64, Verdict)>,
}

fn origin(name: Option<&str>) -> ClientIdentity {
    ClientIdentity::new(name, "user:test").unwrap()
}

impl ScriptedLane {
    pub fn new(log: &Log) -> Self {
        let region = log.region().unwrap();
        let lane = region.claim_lane().unwrap().expect("a lane is free");
        Self {
            lane,
            slot: region.active_slot(),
            opens: 0,
            verdicts: VecDeque::new(),
        }
    }

    pub fn poll(&mut self) {
        self.lane.poll(self.slot.committed(), |position, raw| {
            self.verdicts
                .push_back((position, Verdict::decode(raw.code, raw.detail).unwrap()));
        });
    }

    /// Writes a payload and its header, and returns the header's position, or `None` if the lane is
    /// full. `request` gets the payload's checksum.
    pub fn write(
        &mut self,
        payload: &[u8],
        request: impl Fn(u32) -> OutgoingLaneHeader,
    ) -> Option<u64> {
        self.poll();
        self.lane.reserve(payload.len()).then_some(())?;
        self.lane.payload().copy_from_slice(payload);
        let (position, _) = self.lane.push(request(crc32c(payload)).encode());
        self.lane.publish();
        Some(position)
    }

    pub fn try_open(&mut self, name: Option<&str>, order: Order, window: u16) -> Option<u64> {
        let bucket = name.map_or(self.opens % BUCKETS, ClientIdentity::bucket_of) as u8;
        let terms = SessionOpenParameters {
            order,
            window,
            window_bytes: u32::MAX,
            owner: None,
            is_tenant: false,
        };
        let position = self.write(origin(name).as_bytes(), |crc| OutgoingLaneHeader::Open {
            bucket,
            terms,
            replaces: None,
            crc,
        })?;
        self.opens += 1;
        Some(position)
    }

    /// Sends a batch whose one record is its number.
    pub fn try_send(&mut self, session: SessionId, number: u64) -> Option<u64> {
        self.try_send_to(StreamId::DEFAULT, 0, session, number)
    }

    /// Like `try_send`, to any stream. If `flags` ask for a key, the key is the batch's number too.
    pub fn try_send_to(
        &mut self,
        stream: StreamId,
        flags: u8,
        session: SessionId,
        number: u64,
    ) -> Option<u64> {
        let mut payload = origin(None).as_bytes().to_vec();
        records::append(&mut payload, number.to_string().as_bytes());
        payload.extend(
            [number.to_le_bytes(); 4]
                .as_flattened()
                .iter()
                .take(AppendConditions::encoded_len(flags)),
        );
        AppendConditions::write_fingerprint(flags, &mut payload[origin(None).as_bytes().len()..]);
        let client_seq = ClientSeq(number);
        self.write(&payload, |crc| OutgoingLaneHeader::Batch {
            session,
            client_seq,
            crc,
            records: 1,
            stream,
            flags,
        })
    }

    pub fn verdict(&mut self, position: u64) -> Option<Verdict> {
        self.poll();
        self.verdicts
            .iter()
            .rfind(|verdict| verdict.0 == position)
            .map(|verdict| verdict.1)
    }

    /// Opens a session, on a sequencer that has threads of its own.
    pub fn open(&mut self, name: Option<&str>, order: Order) -> SessionId {
        let position = self.try_open(name, order, 10_000).unwrap();
        wait_until("the open is answered", || self.verdict(position).is_some());
        let Some(Verdict::Opened(session)) = self.verdict(position) else {
            panic!("it is refused")
        };
        session
    }

    /// Sends a batch, to a sequencer that has threads of its own.
    pub fn send(&mut self, session: SessionId, number: u64) {
        wait_until("the lane has room", || {
            self.try_send(session, number).is_some()
        });
    }
}
