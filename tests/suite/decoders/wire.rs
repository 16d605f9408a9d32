//! Checks of the wire protocol's decoders, and of the brokers and clients that act on the frames.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embarcadero::{
    Batch, ClientSeq, GlobalSeq, Item, Order, SessionId, Settings, SteppedSequencer,
};
use embarcadero_io::MonotonicClock;
use embarcadero_io::net::{BrokerNetwork, Dialer, ProgressWaitHandle, Socket, SocketReadiness};
use embarcadero_protocol::wire::{
    self, BrokerFrame, ClientFrame, DelegationFrame, ReadStart, WireFrame,
};
use embarcadero_protocol::{ServerPolicyForClients, StreamId, Verdict, crc32c, crc32c_append};
use embarcadero_server::broker::{BrokerCore, BrokerLimits, UnbatchedSocketIo};

pub fn frames(bytes: &[u8]) {
    let mut to = Vec::new();
    let mut from = Vec::new();
    let mut among = Vec::new();
    if let Ok(frame) = ClientFrame::decode(bytes) {
        frame.encode(&mut to);
        assert_eq!(ClientFrame::decode(&to[wire::LENGTH_BYTES..]), Ok(frame));
    }
    if let Ok(frame) = BrokerFrame::decode(bytes) {
        frame.encode(&mut from);
        assert_eq!(BrokerFrame::decode(&from[wire::LENGTH_BYTES..]), Ok(frame));
    }
    if let Ok(frame) = DelegationFrame::decode(bytes) {
        frame.encode(&mut among);
        assert_eq!(
            DelegationFrame::decode(&among[wire::LENGTH_BYTES..]),
            Ok(frame)
        );
    }
    assert!(
        [to, from, among]
            .iter()
            .all(|it| it.len() <= wire::LENGTH_BYTES + bytes.len())
    );
}

/// Cuts `bytes` into frames, each of which follows a one-byte length. `mend` adjusts each frame so
/// that it is more likely to be accepted. After a length of 255, the remaining bytes are copied
/// unchanged.
fn framed(mut bytes: &[u8], out: &mut Vec<u8>, mend: impl Fn(&mut Vec<u8>)) {
    while let Some((&len, rest)) = bytes.split_first().filter(|(len, _)| **len < 255) {
        let (body, rest) = rest.split_at(rest.len().min(usize::from(len) + 1));
        let mut body = body.to_vec();
        mend(&mut body);
        out.extend((body.len() as u32).to_le_bytes().into_iter().chain(body));
        bytes = rest;
    }
    out.extend(bytes.iter().skip(1));
}

/// A socket that has a fixed sequence of bytes to read, and records what is written to it.
#[derive(Clone, Default)]
struct ScriptedSocket(Arc<Mutex<ScriptedSocketState>>);

#[derive(Default)]
struct ScriptedSocketState {
    input: VecDeque<u8>,
    output: Vec<u8>,
    has_ended: bool,
}

impl Read for ScriptedSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let ScriptedSocketState {
            input, has_ended, ..
        } = &mut *self.0.lock().unwrap();
        if input.is_empty() && !*has_ended {
            Err(ErrorKind::WouldBlock.into())
        } else {
            input.read(into)
        }
    }
}

impl Write for ScriptedSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for ScriptedSocket {}

impl ScriptedSocket {
    fn of(input: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(ScriptedSocketState {
            input: input.into(),
            ..ScriptedSocketState::default()
        })))
    }
}

struct FuzzedBroker {
    hub: BrokerCore,
    sequencer: SteppedSequencer,
    _dir: tempfile::TempDir,
}

impl FuzzedBroker {
    fn start() -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let settings = [
            ("journal.enabled", "false"),
            ("region.size", "2MiB"),
            ("region.lanes", "1"),
            ("sessions.ttl", "1s"),
            ("region.path", dir.path().to_str().unwrap()),
        ];
        let settings = settings
            .iter()
            .try_fold(Settings::default(), |it, (key, value)| it.with(key, value));
        let sequencer =
            SteppedSequencer::start(dir.path().join("log"), &settings.unwrap()).unwrap();
        let limits = BrokerLimits {
            needs_tokens: false,
            max_connections: 1,
            max_subscriptions: 100,
            timeout: Duration::MAX,
            large_frame_bytes: 1,
            frames_per_epoch: u32::MAX,
        };
        Self {
            hub: BrokerCore::new(&sequencer.log(), limits, None).unwrap(),
            sequencer,
            _dir: dir,
        }
    }
}

/// Feeds `bytes` to a broker. The first byte selects how far a well-behaved client gets before the
/// remaining bytes arrive.
pub fn broker(bytes: &[u8]) {
    thread_local!(static SERVER: RefCell<FuzzedBroker> = RefCell::new(FuzzedBroker::start()));
    let Some((&stage, bytes)) = bytes.split_first() else {
        return;
    };
    let order = Order::try_from(stage >> 2 & 7).unwrap_or_default();
    let replaces = SessionId(0);
    let opening = [
        ClientFrame::Hello {
            magic: wire::MAGIC,
            version: wire::VERSION,
            incarnation: 0,
            token: "",
        },
        ClientFrame::Open {
            order,
            durable: false,
            window: 9,
            window_bytes: 9,
            replaces,
            checkpoint: None,
            stream: StreamId::DEFAULT,
            client: "",
        },
    ];
    let mut input = Vec::new();
    for frame in opening.iter().take(usize::from(stage & 3)) {
        frame.encode(&mut input);
    }
    framed(bytes, &mut input, |body| match body.first() {
        Some(&wire::BATCH_KIND) if body.len() >= wire::BATCH_HEAD_BYTES => {
            let crc = crc32c_append(
                crc32c(b"\0\x10system:anonymous"),
                &body[wire::BATCH_HEAD_BYTES..],
            );
            body[wire::BATCH_HEAD_BYTES - 4..wire::BATCH_HEAD_BYTES]
                .copy_from_slice(&crc.to_le_bytes());
        }
        // A valid call would wait for the sequencer, which shares this thread, so the call is made
        // unparsable.
        Some(&wire::CALL_KIND) => body.insert(1, b'!'),
        // A read of any stream but the default stream would also wait for the sequencer.
        Some(7) => body.iter_mut().skip(1).take(4).for_each(|byte| *byte = 0),
        _ => {}
    });
    let script = ScriptedSocket::of(input);
    SERVER.with_borrow_mut(|FuzzedBroker { hub, sequencer, .. }| {
        let before = sequencer.log().region().unwrap().active_slot().committed();
        let id = hub.add_connection(Box::new(script.clone()), "the script".into());
        for has_ended in [false, true] {
            script.0.lock().unwrap().has_ended = has_ended;
            hub.set_ready(
                id,
                SocketReadiness {
                    closed: has_ended,
                    ..SocketReadiness::ASSUMED
                },
            );
            while hub.step(&mut UnbatchedSocketIo) | sequencer.step() {}
        }
        for record in sequencer
            .log()
            .reader()
            .from_entry(before + 1)
            .start()
            .unwrap()
        {
            assert_eq!(record.unwrap().actor, "system:anonymous");
        }
    });
    let mut output = &script.0.lock().unwrap().output[..];
    while let Some((len, rest)) = output.split_first_chunk() {
        let (body, rest) = rest.split_at(u32::from_le_bytes(*len) as usize);
        BrokerFrame::decode(body).expect("the broker writes only frames");
        output = rest;
    }
}

/// A fake broker that sends these bytes on every connection.
#[derive(Clone)]
struct CannedReplyNetwork(Vec<u8>);

impl BrokerNetwork for CannedReplyNetwork {
    fn broker_names(&self) -> Vec<String> {
        vec!["one".into(), "another".into()]
    }

    fn dialer(&self) -> io::Result<Box<dyn Dialer>> {
        Ok(Box::new(self.clone()))
    }
}

impl Dialer for CannedReplyNetwork {
    fn dial(&mut self, _: usize) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(ShortReadSocket(ScriptedSocket::of(
            self.0.clone(),
        ))))
    }

    fn wait_handle(&self) -> ProgressWaitHandle {
        ProgressWaitHandle::Doorbell(embarcadero_shm::Doorbell::private())
    }

    fn jitter(&mut self) -> u64 {
        0
    }
}

/// A socket that returns a few bytes for each read, so that the client acts between frames.
struct ShortReadSocket(ScriptedSocket);

impl Read for ShortReadSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(&mut into[..24])
    }
}

impl Write for ShortReadSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket for ShortReadSocket {}

/// Feeds `bytes` to clients. The first byte selects how far a well-behaved broker gets before the
/// remaining bytes arrive.
pub fn clients(bytes: &[u8]) {
    let Some((&stage, bytes)) = bytes.split_first() else {
        return;
    };
    let entry = GlobalSeq(1);
    let verdict = Verdict::Opened(SessionId(1));
    let opening = [
        BrokerFrame::Welcome {
            version: 1,
            log: 1,
            incarnation: 1,
            survivor: 0,
            is_exact: true,
            journal: true,
            max_record: 99,
            max_window: 9,
            resend_after: 1 << 26,
            actor: "",
            needs_token: false,
            incarnation_history: &[],
        },
        BrokerFrame::Pulse {
            heartbeat: 1,
            durable: 1,
        },
        BrokerFrame::Session {
            entry,
            verdict,
            previous: ClientSeq(0),
            seed: 0,
        },
        BrokerFrame::Position {
            restart: ReadStart::FirstKept,
            end: 9,
            rests_on: 0,
            next_record: 1,
        },
    ];
    let mut said = Vec::new();
    for frame in opening.iter().take(if stage & 3 == 0 { 0 } else { 4 }) {
        frame.encode(&mut said);
    }
    framed(bytes, &mut said, |body| {
        body.resize(body.len().max(60), 0);
        body[0] |= 128;
        if let Ok(BrokerFrame::Records { payload, .. }) = BrokerFrame::decode(body) {
            let crc = crc32c(payload.0);
            body[46..50].copy_from_slice(&crc.to_le_bytes());
        }
    });
    let clock = Arc::<AtomicU64>::default();
    let policy = ServerPolicyForClients {
        max_record: 99,
        max_window: 9,
        has_journal: true,
        ..ServerPolicyForClients::default()
    };
    let log = embarcadero::Log::on_network(
        Arc::new(CannedReplyNetwork(said)),
        MonotonicClock::Virtual(clock.clone()),
        policy,
    );
    let (reports, outcomes) = std::sync::mpsc::channel();
    let mut batch = Batch::new();
    let mut sent = 0;
    batch.push(b"record");
    let order = Order::try_from(stage >> 2 & 7).unwrap_or_default();
    let (mut publisher, _) = log
        .publisher()
        .order(order)
        .outcomes(reports)
        .build_core()
        .unwrap();
    let mut reader = log.reader().follow().events().start().ok();
    for _ in 0..60 {
        clock.fetch_add(20_000_000, Relaxed);
        publisher.check_health();
        sent += u64::from(matches!(publisher.try_send_batch(&batch), Ok(Some(_))));
        if let Some(Ok(Some(Item::Batch(batch)))) = reader
            .as_mut()
            .map(|it| it.next_item_within(Duration::ZERO))
        {
            assert!(batch.records().map(<[u8]>::len).sum::<usize>() <= bytes.len());
        }
    }
    let reported: Vec<_> = outcomes.try_iter().map(|report| report.batch.0).collect();
    assert!(
        reported.iter().copied().eq(1..=reported.len() as u64),
        "each batch has one outcome: {reported:?}"
    );
    assert!(publisher.require_alive().is_ok() || reported.len() as u64 == sent);
}
