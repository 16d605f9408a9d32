//! [`ShmTransport`]: a publisher's transport over shared memory. It stripes batches over the
//! publisher's lanes, and reads their verdicts and the session's notices.
//!
//! `reserve` finds room in a lane, `seal` copies the records there, and `send` writes the header
//! and publishes it to the sequencer. A lane keeps a payload until its verdict has been read, so
//! the lane holds the copy for a resend: a batch is copied out only if it is not committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use embarcadero_io::net::ProgressWaitHandle;
use embarcadero_protocol::admin::read_only_follower;
use embarcadero_protocol::{
    AppendConditions, BUCKETS, ClientIdentity, ClientSeq, Error, ErrorCode, GlobalSeq,
    MonotonicTime, OutgoingLaneHeader, RawVerdict, Result, SessionId, SessionNotice,
    SessionOpenParameters, Verdict, crc32c, crc32c_append,
};
use embarcadero_shm::crc::{AdaptivePayloadCopier, payload_crc};
use embarcadero_shm::{BroadcastRingReader, LaneWriter, MemberSlotView, Region};
use embarcadero_storage::local_log::LocalLog;
use embarcadero_storage::local_log::server_monitor::{ServerChangeEvent, ServerLivenessWatcher};

use super::errors::{self, PublisherFailure};
use super::retained::{
    BatchRef, OutgoingHeader, PayloadLayout, RetainedBatch, RetainedPayloadLocation,
};
use super::session::PublisherSessionState;
use super::transport::{
    LoneCommit, SendResult, SessionControlRequest, Transport, TransportEvent, TransportStatus,
};
use crate::batch::BatchOptions;
use crate::outbox::{BatchId, Outcome, TransportDeliveryGuarantee};

/// A send that follows an acknowledgement this closely does not poll again.
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(1);
/// How often a publisher that found no free lane tries again.
const CLAIM_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct ShmTransport {
    /// The client's name and actor, which start every payload.
    identity: ClientIdentity,
    monitor: ServerLivenessWatcher,
    wanted_lanes: usize,
    /// Empty between two regions.
    lanes: Vec<LaneWithRequestKinds>,
    /// `None` between two regions.
    slot_reader: Option<WatermarkAndNoticeReader>,
    /// The index of the lane in use. Each new batch moves on to the next lane. Resends stay on one
    /// lane, and so stay in order.
    current: usize,
    reserved: PayloadLayout,
    copier: AdaptivePayloadCopier,
    polled_at: MonotonicTime,
    /// True from a poll until `next_event` has reported all that the poll found.
    is_reporting: bool,
    /// The last poll's verdicts, in the order of the log.
    verdicts: Vec<VerdictWithRequestKind>,
    verdicts_reported: usize,
    /// What `check_health` has found. It takes effect after the verdicts and notices.
    pending_change: Option<RegionSwitchStep>,
}

/// A step that the transport must take because its server has been replaced or has gone.
enum RegionSwitchStep {
    /// Leave the current region, whose entries after `survivor` are lost, and then enter `next`.
    Leave {
        survivor: u64,
        next: Option<Region>,
    },
    /// Release the lanes, and claim new lanes if there is a new region yet.
    Enter(Option<Region>),
    Fail(PublisherFailure),
}

impl Transport for ShmTransport {
    fn reserve(
        &mut self,
        _: &PublisherSessionState,
        records_len: usize,
        options: &BatchOptions,
    ) -> bool {
        let identity_len = self.identity.as_bytes().len();
        let layout = PayloadLayout::new(identity_len, records_len, options);
        self.reserved = layout;
        self.current += 1;
        if self.current >= self.lanes.len() {
            self.current = 0;
        }
        let payload_len = layout.records().end + AppendConditions::encoded_len(layout.flags);
        if !self.reserve_in_any_lane(payload_len) {
            return false;
        }
        let payload = self.lanes[self.current].writer.payload();
        let (identity, rest) = payload.split_at_mut(identity_len);
        identity.copy_from_slice(self.identity.as_bytes());
        options.write(records_len, rest);
        true
    }

    fn client_identity(&self, _: &PublisherSessionState) -> ClientIdentity {
        self.identity
    }

    #[inline]
    fn reserved_records(&mut self) -> &mut [u8] {
        &mut self.lanes[self.current].writer.payload()[self.reserved.records()]
    }

    fn exchange_reserved(&mut self, _: &mut Vec<u8>) -> bool {
        false
    }

    fn seal(&mut self, batch: BatchRef) -> RetainedBatch {
        let layout = self.reserved;
        let records = layout.records();
        let payload = self.lanes[self.current].writer.payload();
        let mut crc = self
            .copier
            .copy_with_crc(&mut payload[..records.end], batch.bytes_to_copy);
        if records.end < payload.len() {
            AppendConditions::write_fingerprint(layout.flags, &mut payload[records.start..]);
            crc = crc32c_append(crc, &payload[records.end..]);
        }
        RetainedBatch::sealed(batch, layout, payload.len(), crc)
    }

    fn send(
        &mut self,
        header: &OutgoingHeader,
        batch: &mut RetainedBatch,
        _: MonotonicTime,
    ) -> SendResult {
        let request = OutgoingLaneHeader::Batch {
            session: header.session,
            client_seq: header.client_seq,
            crc: batch.crc,
            records: batch.records,
            stream: header.stream,
            flags: header.flags,
        };
        let kind = LaneRequestKind::Batch(header.batch);
        if let RetainedPayloadLocation::Reserved = batch.payload {
            let lane = &mut self.lanes[self.current];
            let offset = lane.push(request, kind);
            lane.writer.publish();
            batch.payload = RetainedPayloadLocation::InLane {
                lane: self.current,
                offset,
            };
        } else {
            // This is a resend, which `flush` will publish.
            self.copy_out(batch);
            let payload = batch.owned_payload();
            if !self.reserve_in_any_lane(payload.len()) {
                return SendResult::NoRoom;
            }
            let lane = &mut self.lanes[self.current];
            lane.writer.payload().copy_from_slice(payload);
            lane.push(request, kind);
        }
        SendResult::Sent(TransportDeliveryGuarantee::InLane)
    }

    fn send_lone_record(
        &mut self,
        header: &OutgoingHeader,
        record: &[u8],
    ) -> Option<RetainedBatch> {
        // Several lanes take turns, and a long record may have to bypass the caches.
        let ([lane], ..0x80) = (&mut self.lanes[..], record.len()) else {
            return None;
        };
        let identity = self.identity.as_bytes();
        let records_len = 1 + record.len();
        if !lane.writer.reserve(identity.len() + records_len) {
            return None;
        }
        let payload = lane.writer.payload();
        let (start, framed) = payload.split_at_mut(identity.len());
        start.copy_from_slice(identity);
        framed[0] = record.len() as u8;
        framed[1..].copy_from_slice(record);
        let crc = payload_crc(0, payload);
        let payload_len = payload.len() as u32;
        let request = OutgoingLaneHeader::Batch {
            session: header.session,
            client_seq: header.client_seq,
            crc,
            records: 1,
            stream: header.stream,
            flags: header.flags,
        };
        let offset = lane.push(request, LaneRequestKind::Batch(header.batch));
        lane.writer.publish();
        Some(RetainedBatch {
            stream: None,
            records: 1,
            layout: PayloadLayout::new(identity.len(), records_len, &BatchOptions::NONE),
            payload_len,
            payload: RetainedPayloadLocation::InLane { lane: 0, offset },
            crc,
            copies_sent: 1,
        })
    }

    fn send_control(&mut self, request: SessionControlRequest, _: MonotonicTime) -> SendResult {
        if !self.reserve_in_any_lane(0) {
            return SendResult::NoRoom;
        }
        let lane = &mut self.lanes[self.current];
        match request {
            SessionControlRequest::CannotRetry {
                batch,
                session,
                client_seq,
            } => {
                let request = OutgoingLaneHeader::CannotRetry {
                    session,
                    client_seq,
                };
                lane.push(request, LaneRequestKind::Batch(batch));
            }
            SessionControlRequest::Close(session) => {
                lane.push(
                    OutgoingLaneHeader::Close { session },
                    LaneRequestKind::Close,
                );
                lane.writer.publish();
            }
        }
        SendResult::Sent(TransportDeliveryGuarantee::InLane)
    }

    fn flush(&mut self, session: &PublisherSessionState, _: MonotonicTime) {
        let needs_session = session.outbox.session().is_none() || session.outbox.is_suspended();
        if needs_session && self.is_all_answered() {
            self.request_session(session);
        }
        for lane in &mut self.lanes {
            lane.writer.publish();
        }
    }

    fn copy_out(&mut self, batch: &mut RetainedBatch) {
        let payload = match batch.payload {
            RetainedPayloadLocation::Reserved => self.lanes[self.current].writer.payload().to_vec(),
            RetainedPayloadLocation::InLane { lane, offset } => {
                let mut payload = vec![0; batch.payload_len as usize];
                self.lanes[lane].writer.copy_back(offset, &mut payload);
                payload
            }
            RetainedPayloadLocation::Owned(_) => return,
        };
        batch.payload = RetainedPayloadLocation::Owned(payload);
    }

    fn release(&mut self, _: BatchId, _: Vec<u8>) {}

    fn next_event(
        &mut self,
        session: &PublisherSessionState,
        now: MonotonicTime,
    ) -> Result<Option<TransportEvent>, PublisherFailure> {
        let session_id = session.outbox.session();
        if !self.is_reporting {
            self.polled_at = now;
            // A session's id must not be used before it is sure never to be given out again.
            let durable = session.config.durable || session_id.is_none();
            if let Some(slot_reader) = &mut self.slot_reader {
                slot_reader.refresh(durable);
            }
            self.read_verdicts();
        }
        while let Some(verdict) = self.verdicts.get(self.verdicts_reported) {
            self.verdicts_reported += 1;
            if let Some(event) = verdict.to_event() {
                return Ok(Some(event));
            }
        }
        if let Some(slot_reader) = &mut self.slot_reader
            && let Some(event) = slot_reader.next_notice(session_id)
        {
            return Ok(Some(event));
        }
        if self.pending_change.is_some()
            && let Some(event) = self.change_region(session)?
        {
            return Ok(Some(event));
        }
        self.is_reporting = false;
        Ok(None)
    }

    fn check_health(
        &mut self,
        is_waiting: bool,
        _: MonotonicTime,
    ) -> Result<bool, PublisherFailure> {
        let failure = |may_be_committed, error| {
            let outcome = if may_be_committed {
                Outcome::Unknown
            } else {
                Outcome::Invalidated
            };
            PublisherFailure::new(outcome, error)
        };
        let change = match self.monitor.check(is_waiting) {
            Some(ServerChangeEvent::RegionReplaced {
                next,
                survivor,
                is_exact: true,
            }) => {
                if let Some(slot_reader) = &mut self.slot_reader {
                    slot_reader.follow_takeover();
                    slot_reader.watermark = survivor;
                }
                self.read_verdicts();
                RegionSwitchStep::Leave { survivor, next }
            }
            Some(ServerChangeEvent::RegionReplaced { .. }) => {
                return Err(failure(
                    self.slot_reader.is_some(),
                    errors::history_unknown(),
                ));
            }
            Some(ServerChangeEvent::Failed { error, is_final }) => {
                RegionSwitchStep::Fail(failure(!is_final, error))
            }
            None if self.lanes.iter().any(|lane| lane.writer.is_quarantined()) => {
                let why = "the server found garbage in this publisher's lane, and ignores the lane";
                let error = Error::new(ErrorCode::SessionInvalidated, why);
                RegionSwitchStep::Fail(failure(true, error))
            }
            None => return Ok(false),
        };
        self.pending_change = Some(change);
        Ok(true)
    }

    fn disconnect(&mut self) {
        self.lanes.clear();
        self.slot_reader = None;
        self.pending_change = None;
        self.monitor.release_region();
    }

    /// Reads only cache lines that change when there may be a verdict.
    #[inline]
    fn has_unread_verdict(&self, durable: bool) -> bool {
        if durable {
            self.slot_reader
                .as_ref()
                .is_some_and(|slot_reader| slot_reader.durable() != slot_reader.watermark)
        } else {
            self.lanes
                .iter()
                .any(|lane| lane.writer.has_unread_verdict())
        }
    }

    fn spin_for_commit(&mut self, durable: bool, spins: u32) -> Option<LoneCommit> {
        let slot_reader = self.slot_reader.as_ref()?;
        let LaneWithRequestKinds { writer, kinds } = self.lanes.get_mut(self.current)?;
        let position = writer.only_unanswered()?;
        let LaneRequestKind::Batch(batch) = kinds[position as usize & (kinds.len() - 1)] else {
            return None;
        };
        // The watermark and the verdict must come from the same member's slot.
        writer.follow(&slot_reader.slot);
        for _ in 0..spins {
            let watermark = slot_reader.read_watermark(durable);
            if let Some(raw) = writer.peek_verdict(watermark) {
                let Verdict::Committed(first) = Verdict::of(raw) else {
                    return None;
                };
                writer.consume_verdict(raw);
                return Some(LoneCommit {
                    batch,
                    entry: GlobalSeq(raw.global_seq),
                    first,
                    durable: slot_reader.durable(),
                });
            }
            std::hint::spin_loop();
        }
        None
    }

    fn polled_recently(&self, now: MonotonicTime) -> bool {
        now.since(self.polled_at) < MIN_POLL_INTERVAL && self.is_all_answered()
    }

    fn has_unsent(&self) -> bool {
        false
    }

    fn durable(&self) -> u64 {
        self.slot_reader
            .as_ref()
            .map_or(0, WatermarkAndNoticeReader::durable)
    }

    fn stamp(&self) -> u64 {
        self.slot_reader
            .as_ref()
            .map_or(0, |slot_reader| slot_reader.slot.stamp())
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        self.monitor.wait_handle()
    }

    fn status(&self, session: &PublisherSessionState) -> TransportStatus {
        TransportStatus {
            uses_shared_memory: true,
            needs_clock: false,
            is_resuming: session.outbox.is_suspended() && self.slot_reader.is_some(),
            is_closed: self.is_all_answered(),
            must_wait_for_close: false,
            // The transport reads every verdict of a region before it leaves the region.
            outcome_if_abandoned: Outcome::Invalidated,
        }
    }
}

impl ShmTransport {
    /// Claims `wanted_lanes` lanes of the log's region, waiting up to `timeout` for them. Returns
    /// the transport and that region.
    pub fn connect(
        log: &LocalLog,
        identity: ClientIdentity,
        wanted_lanes: usize,
        timeout: Duration,
    ) -> Result<(Self, Region)> {
        let (region, writers) = claim_lanes(log, wanted_lanes, timeout)?;
        let mut transport = Self {
            identity,
            monitor: ServerLivenessWatcher::new(log, &region, timeout),
            wanted_lanes,
            lanes: Vec::new(),
            slot_reader: None,
            current: 0,
            reserved: PayloadLayout::default(),
            copier: AdaptivePayloadCopier::default(),
            polled_at: MonotonicTime(0),
            is_reporting: false,
            verdicts: Vec::new(),
            verdicts_reported: 0,
            pending_change: None,
        };
        transport.attach(&region, writers);
        Ok((transport, region))
    }

    fn attach(&mut self, region: &Region, writers: Vec<LaneWriter>) {
        let slots = region.geometry().lane_slots as usize;
        let tag_lane = |writer| LaneWithRequestKinds {
            writer,
            kinds: vec![LaneRequestKind::Close; slots].into(),
        };
        self.lanes = writers.into_iter().map(tag_lane).collect();
        self.current = 0;
        self.slot_reader = Some(WatermarkAndNoticeReader::new(region));
    }

    /// Reserves one header and `len` payload bytes in the first lane from `current` on that has
    /// room, and makes that lane the current lane.
    #[inline]
    fn reserve_in_any_lane(&mut self, len: usize) -> bool {
        let current = self.lanes.get_mut(self.current);
        current.is_some_and(|lane| lane.writer.reserve(len)) || self.reserve_in_other_lane(len)
    }

    fn reserve_in_other_lane(&mut self, len: usize) -> bool {
        let count = self.lanes.len();
        for index in (self.current + 1..count).chain(0..self.current.min(count)) {
            if self.lanes[index].writer.reserve(len) {
                self.current = index;
                return true;
            }
        }
        false
    }

    /// True if the verdict on every header has been read.
    fn is_all_answered(&self) -> bool {
        self.lanes.iter().all(|lane| lane.writer.unanswered() == 0)
    }

    /// Asks to open a session, or to resume the current session in a new region. The request goes
    /// through the first lane, and the server ends the session when that lane loses its owner.
    fn request_session(&mut self, session: &PublisherSessionState) {
        let Some(lane) = self.lanes.first_mut() else {
            return;
        };
        let owner = lane.writer.generation();
        if let Some(id) = session.outbox.session() {
            if lane.writer.reserve(0) {
                let request = OutgoingLaneHeader::Resume {
                    session: id,
                    owner,
                    broken: session.has_lost_outcomes,
                };
                lane.push(request, LaneRequestKind::Resume);
            }
            return;
        }
        let payload = self
            .identity
            .open_payload(session.config.checkpoint, session.own_stream());
        if !lane.writer.reserve(payload.len()) {
            return;
        }
        lane.writer.payload().copy_from_slice(&payload);
        let bucket = match self.identity.client() {
            Some(name) => ClientIdentity::bucket_of(name),
            None => lane.writer.id().index() % BUCKETS,
        };
        let request = OutgoingLaneHeader::Open {
            bucket: bucket as u8,
            terms: SessionOpenParameters {
                owner: Some(owner),
                ..session.config.terms
            },
            replaces: None,
            crc: crc32c(&payload),
        };
        lane.push(request, LaneRequestKind::Open);
    }

    /// Reads all lanes' verdicts up to the watermark into `verdicts`, in the order of the log.
    fn read_verdicts(&mut self) {
        self.is_reporting = true;
        self.verdicts.clear();
        self.verdicts_reported = 0;
        let Some(slot_reader) = &self.slot_reader else {
            return;
        };
        for LaneWithRequestKinds { writer, kinds } in &mut self.lanes {
            let start = self.verdicts.len();
            writer.follow(&slot_reader.slot);
            writer.poll(slot_reader.watermark, |position, raw| {
                self.verdicts.push(VerdictWithRequestKind {
                    raw,
                    kind: kinds[position as usize & (kinds.len() - 1)],
                    position,
                    extra: 0,
                });
            });
            for verdict in &mut self.verdicts[start..] {
                if matches!(verdict.kind, LaneRequestKind::Open)
                    || Verdict::of(verdict.raw).original().is_some()
                {
                    verdict.extra = writer.extra(verdict.position);
                }
            }
        }
        if self.verdicts.len() > 1 {
            self.verdicts
                .sort_unstable_by_key(|verdict| verdict.raw.global_seq);
        }
    }

    /// Takes the step in `pending_change`.
    #[cold]
    fn change_region(
        &mut self,
        session: &PublisherSessionState,
    ) -> Result<Option<TransportEvent>, PublisherFailure> {
        match self.pending_change.take() {
            None => Ok(None),
            Some(RegionSwitchStep::Fail(failure)) => Err(failure),
            Some(RegionSwitchStep::Leave { survivor, next }) => {
                // The lanes stay until the core has copied the retained payloads out of them.
                self.slot_reader = None;
                self.pending_change = Some(RegionSwitchStep::Enter(next));
                Ok(Some(TransportEvent::LeavingRegion { survivor }))
            }
            Some(RegionSwitchStep::Enter(next)) => {
                self.lanes.clear();
                let Some(region) = next.filter(|_| session.outbox.end().is_none()) else {
                    return Ok(None);
                };
                // Fewer lanes than before will do. With none, the monitor reports the region again.
                let writers: Vec<_> = std::iter::from_fn(|| region.claim_lane().ok().flatten())
                    .take(self.wanted_lanes)
                    .collect();
                if !writers.is_empty() {
                    self.attach(&region, writers);
                    self.monitor.switch_region(&region);
                }
                Ok(Some(TransportEvent::Connected {
                    identity: self.monitor.identity(),
                    policy: region.policy(),
                }))
            }
        }
    }
}

/// Claims all `count` lanes or none, so that publishers that want several cannot starve each other.
fn claim_lanes(
    log: &LocalLog,
    count: usize,
    timeout: Duration,
) -> Result<(Region, Vec<LaneWriter>)> {
    let started = Instant::now();
    loop {
        let region = log.served_region()?;
        let total = region.local_lanes().len();
        if region.policy().is_follower {
            return Err(read_only_follower());
        }
        if !(1..=total).contains(&count) {
            let why = format!("cannot stripe over {count} of {total} lanes");
            return Err(Error::invalid(why));
        }
        let writers = std::iter::from_fn(|| region.claim_lane().transpose())
            .take(count)
            .collect::<Result<Vec<_>, _>>()?;
        if writers.len() == count {
            return Ok((region, writers));
        }
        drop(writers);
        if started.elapsed() >= timeout {
            let why = format!("none of the region's {total} lanes came free in {timeout:?}");
            return Err(Error::new(ErrorCode::NoFreeLane, why)
                .with_help("stop another publisher, or raise region.lanes"));
        }
        std::thread::sleep(CLAIM_RETRY_INTERVAL);
    }
}

/// What a lane's header asked for, so that its verdict can be matched to the request.
#[derive(Clone, Copy)]
enum LaneRequestKind {
    /// A copy of this batch, or its cannot-retry.
    Batch(BatchId),
    Open,
    Resume,
    Close,
}

/// A lane, with a [`LaneRequestKind`] for each of its header slots.
struct LaneWithRequestKinds {
    writer: LaneWriter,
    /// Indexed like the lane's headers, whose number is a power of two.
    kinds: Box<[LaneRequestKind]>,
}

impl LaneWithRequestKinds {
    /// Writes the header of the reserved payload, and returns the payload's offset in the lane.
    #[inline(always)]
    fn push(&mut self, request: OutgoingLaneHeader, kind: LaneRequestKind) -> u64 {
        let (position, payload_offset) = self.writer.push(request.encode());
        self.kinds[position as usize & (self.kinds.len() - 1)] = kind;
        payload_offset
    }
}

/// A verdict from a lane, with the kind of the header that it answers.
struct VerdictWithRequestKind {
    raw: RawVerdict,
    kind: LaneRequestKind,
    /// The header's position in its lane.
    position: u64,
    /// The verdict's third word, if it has one.
    extra: u64,
}

impl VerdictWithRequestKind {
    #[inline]
    fn to_event(&self) -> Option<TransportEvent> {
        let entry = GlobalSeq(self.raw.global_seq);
        let verdict = Verdict::of(self.raw).with_original(|| self.extra);
        match (self.kind, verdict) {
            (LaneRequestKind::Batch(batch), _) => Some(TransportEvent::Verdict {
                batch,
                verdict,
                entry,
            }),
            (LaneRequestKind::Open, Verdict::Opened(session)) => {
                Some(TransportEvent::SessionOpened {
                    session,
                    entry,
                    previous: ClientSeq(self.extra),
                })
            }
            (LaneRequestKind::Open, Verdict::Refused(refusal, last)) => {
                Some(TransportEvent::OpenRefused { refusal, last })
            }
            (LaneRequestKind::Resume, _) => Some(TransportEvent::ResumeAnswered(verdict)),
            (LaneRequestKind::Open | LaneRequestKind::Close, _) => None,
        }
    }
}

/// Reads the watermarks and the notices in the active sequencer's member slot.
struct WatermarkAndNoticeReader {
    slot: MemberSlotView,
    has_journal: bool,
    /// Verdicts and events count up to this entry.
    watermark: u64,
    notices: BroadcastRingReader,
    unread_notices: Range<u64>,
    /// Events of the session, each with the entry that the watermark has yet to cover.
    deferred_events: VecDeque<(GlobalSeq, SessionNotice)>,
}

impl WatermarkAndNoticeReader {
    fn new(region: &Region) -> Self {
        let slot = region.active_slot();
        let notices = slot.notices();
        let head = notices.head();
        Self {
            slot,
            has_journal: region.policy().has_journal,
            watermark: 0,
            notices,
            unread_notices: head..head,
            deferred_events: VecDeque::new(),
        }
    }

    /// With no journal, an entry is as durable as it will ever be once it is ordered.
    #[inline]
    fn durable(&self) -> u64 {
        if self.has_journal {
            self.slot.durable()
        } else {
            self.slot.committed()
        }
    }

    /// Switches to the slot of the member that has taken over, if one has.
    #[inline]
    fn follow_takeover(&mut self) {
        if self.slot.follow() {
            self.notices = self.slot.notices();
        }
    }

    /// Reads how far the notices reach, and only then the watermark.
    fn refresh(&mut self, durable: bool) {
        self.follow_takeover();
        self.unread_notices.end = self.notices.head();
        self.watermark = self.read_watermark(durable);
    }

    #[inline]
    fn read_watermark(&self, durable: bool) -> u64 {
        if durable {
            self.durable()
        } else {
            self.slot.committed()
        }
    }

    /// Returns the next notice for `session`. A retry request counts at once, and an event only
    /// when the watermark covers it. The verdicts up to the watermark must have been applied.
    fn next_notice(&mut self, session: Option<SessionId>) -> Option<TransportEvent> {
        while let Some(position) = self.unread_notices.next() {
            let mut words = [[0; 8]];
            if self.notices.copy(position, &mut words).is_err() {
                // The sequencer has overwritten this notice.
                self.unread_notices.start = self.notices.oldest();
                continue;
            }
            match SessionNotice::decode(words[0]) {
                Some(notice) if Some(notice.session()) != session => {}
                Some(event @ SessionNotice::Event(_)) => {
                    let entry = SessionNotice::preceding_entry(&words[0]);
                    self.deferred_events.push_back((entry, event));
                }
                Some(notice) => {
                    let entry = GlobalSeq(0);
                    return Some(TransportEvent::Notice { notice, entry });
                }
                None => {}
            }
        }
        let (entry, notice) = self
            .deferred_events
            .pop_front_if(|(entry, _)| entry.0 <= self.watermark)?;
        Some(TransportEvent::Notice { notice, entry })
    }
}
