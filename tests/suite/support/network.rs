//! Brokers as real processes, and a client that writes its frames by hand.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use embarcadero::{ClientSeq, Log, Order, SessionId};
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{StreamId, Verdict, crc32c_append, records};

use super::process::{ChildProcess, ProcessOutput, TestServer, command};
use super::{TEST_TIMEOUT, wait_until};

/// Turns each function into two tests, one for each I/O backend. The function takes the backend's
/// setting.
macro_rules! on_both_backends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn uring() {
                match embarcadero_io::socket_ring::SocketUring::new(1) {
                    Ok(_) => super::$test("io.backend=uring"),
                    Err(error) => embarcadero_test_skip::skip("io-uring", error),
                }
            }

            #[test]
            fn poll() {
                super::$test("io.backend=poll");
            }
        }
    )*};
}
pub(crate) use on_both_backends;

/// A loopback address that nothing else uses, so that a broker can come back on it.
pub fn private_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let [high, middle, low, _] = (std::process::id() << 10).to_be_bytes();
    format!(
        "127.{high}.{middle}.{}:{}",
        low | 2,
        7400 + TAKEN.fetch_add(1, Relaxed)
    )
}

/// A server and its brokers, each a process.
pub struct ServerWithBrokers {
    pub site: TestServer,
    pub brokers: Vec<ChildProcess>,
    pub addresses: Vec<String>,
    settings: Vec<String>,
}

impl ServerWithBrokers {
    /// The brokers take their settings from the server.
    pub fn start(brokers: usize, settings: &[&str]) -> Self {
        let site = TestServer::serving(settings);
        let addresses = (0..brokers).map(|_| private_address()).collect();
        let mut cluster = Self {
            site,
            brokers: Vec::new(),
            addresses,
            settings: settings.iter().map(|&it| it.into()).collect(),
        };
        cluster.brokers = (0..brokers).map(|index| cluster.spawn(index)).collect();
        for index in 0..brokers {
            cluster.await_broker(index);
        }
        cluster
    }

    fn spawn(&self, index: usize) -> ChildProcess {
        self.site
            .start(&["broker", "--listen", &self.addresses[index]])
    }

    fn await_broker(&mut self, index: usize) {
        let broker = &mut self.brokers[index];
        wait_until("the broker serves", || {
            assert!(!broker.has_ended(), "the broker has ended");
            broker.stderr().contains("serving")
        });
    }

    pub fn kill(&mut self, index: usize) {
        self.brokers[index].signal(nix::sys::signal::SIGKILL);
        self.brokers[index].wait();
    }

    pub fn restart_broker(&mut self, index: usize) {
        self.brokers[index] = self.spawn(index);
        self.await_broker(index);
    }

    /// Starts the server again, once it has been stopped or killed.
    pub fn serve(&mut self) {
        self.site
            .serve(&self.settings.iter().map(String::as_str).collect::<Vec<_>>());
    }

    pub fn broker_list(&self) -> String {
        self.addresses.join(",")
    }

    pub fn log(&self) -> Log {
        Log::connect(self.broker_list()).unwrap()
    }

    pub fn client(&self, arguments: &[&str]) -> ChildProcess {
        client(&self.broker_list(), arguments)
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> ProcessOutput {
        self.client(arguments).wait()
    }

    #[track_caller]
    pub fn run_with_input(&self, arguments: &[&str], input: &[u8]) -> ProcessOutput {
        self.run(&[arguments, &[self.site.file(input).to_str().unwrap()]].concat())
    }
}

/// A command that uses these brokers.
pub fn client(brokers: &str, arguments: &[&str]) -> ChildProcess {
    ChildProcess::start(command(arguments).args(["--brokers", brokers]))
}

/// A connection to a broker on which a test writes and reads single frames.
pub struct RawWireClient {
    pub socket: TcpStream,
    frame: Vec<u8>,
    pub seed: u32,
}

pub fn encoded(frame: ClientFrame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

pub fn hello(token: &str) -> ClientFrame<'_> {
    ClientFrame::Hello {
        magic: wire::MAGIC,
        version: wire::VERSION,
        incarnation: 0,
        token,
    }
}

pub fn open(order: Order, client: &str, replaces: SessionId) -> ClientFrame<'_> {
    ClientFrame::Open {
        order,
        durable: false,
        window: 10_000,
        window_bytes: u32::MAX,
        replaces,
        checkpoint: None,
        stream: StreamId::DEFAULT,
        client,
    }
}

impl RawWireClient {
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket
            .set_read_timeout(Some(TEST_TIMEOUT))
            .and(socket.set_nodelay(true))
            .unwrap();
        Self {
            socket,
            frame: Vec::new(),
            seed: 0,
        }
    }

    #[track_caller]
    pub fn greeted(address: &str, token: &str) -> Self {
        let mut peer = Self::connect(address);
        peer.send(hello(token));
        let welcome = peer.next();
        assert!(
            matches!(welcome, Some(BrokerFrame::Welcome { .. })),
            "{welcome:?}"
        );
        peer
    }

    /// Connects, and opens a new session.
    #[track_caller]
    pub fn opened(address: &str, order: Order, client: &str) -> (Self, SessionId) {
        let mut peer = Self::greeted(address, "");
        let Verdict::Opened(session) = peer.ask(open(order, client, SessionId(0))) else {
            panic!("it is not opened")
        };
        (peer, session)
    }

    #[track_caller]
    pub fn joined(address: &str, session: SessionId, client: &str) -> Self {
        let mut peer = Self::greeted(address, "");
        assert_eq!(
            peer.ask(ClientFrame::Join {
                session,
                durable: false,
                broken: false,
                client
            }),
            Verdict::Noted
        );
        peer
    }

    pub fn send(&mut self, frame: ClientFrame) {
        self.socket.write_all(&encoded(frame)).unwrap();
    }

    /// The next frame that is not a `Pulse`, or `None` if the connection ends first.
    pub fn next(&mut self) -> Option<BrokerFrame<'_>> {
        loop {
            let mut len = [0; wire::LENGTH_BYTES];
            let read = self.socket.read_exact(&mut len);
            read.inspect_err(|error| {
                assert_ne!(
                    error.kind(),
                    std::io::ErrorKind::WouldBlock,
                    "no frame has come"
                )
            })
            .ok()?;
            self.frame.resize(u32::from_le_bytes(len) as usize, 0);
            self.socket.read_exact(&mut self.frame).ok()?;
            if !matches!(
                BrokerFrame::decode(&self.frame),
                Ok(BrokerFrame::Pulse { .. })
            ) {
                return Some(BrokerFrame::decode(&self.frame).unwrap());
            }
        }
    }

    /// The next verdict, past any notices.
    #[track_caller]
    pub fn verdict(&mut self) -> Verdict {
        loop {
            match self.next().expect("the connection has ended") {
                BrokerFrame::Verdict { verdict, .. } => return verdict,
                BrokerFrame::Session { verdict, seed, .. } => {
                    self.seed = seed;
                    return verdict;
                }
                BrokerFrame::Error { json } => panic!("{}", json.0.escape_ascii()),
                _ => {}
            }
        }
    }

    #[track_caller]
    pub fn ask(&mut self, frame: ClientFrame) -> Verdict {
        self.send(frame);
        self.verdict()
    }

    /// The frame of a batch with this one record.
    pub fn batch_to(&self, stream: StreamId, number: u64, record: &[u8]) -> Vec<u8> {
        let mut payload = Vec::new();
        records::append(&mut payload, record);
        let client_seq = ClientSeq(number);
        let crc = crc32c_append(self.seed, &payload);
        encoded(ClientFrame::Batch {
            client_seq,
            flags: 0,
            stream,
            records: 1,
            crc,
            payload: TrailingBytes(&payload),
        })
    }

    pub fn batch(&self, number: u64, record: &[u8]) -> Vec<u8> {
        self.batch_to(StreamId::DEFAULT, number, record)
    }

    /// Sends a batch whose one record is its number.
    pub fn publish(&mut self, number: u64) {
        let frame = self.batch(number, number.to_string().as_bytes());
        self.socket.write_all(&frame).unwrap();
    }

    /// Reads to the end of the connection, and returns the error that came last.
    pub fn final_error(&mut self) -> String {
        let mut error = String::new();
        while let Some(frame) = self.next() {
            if let BrokerFrame::Error { json } = frame {
                error = String::from_utf8_lossy(json.0).into();
            }
        }
        error
    }
}
