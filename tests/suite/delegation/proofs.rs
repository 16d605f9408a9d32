//! Members prove their tokens without revealing them, and a proof is good for one connection.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use embarcadero::delegation::Member;
use embarcadero::delegation::Outcome::Confirmed;
use embarcadero::{StreamSeq, TokenKind};
use embarcadero_protocol::wire::{DelegationFrame, LENGTH_BYTES, WireFrame};
use embarcadero_protocol::{TokenHash, TokenProof};
use tempfile::TempDir;

use super::{TestAccount, await_trouble, builder, roster, settle};
use crate::support::network::private_address;
use crate::support::{EmbeddedSequencer, TEST_TIMEOUT, wait_until};

/// The members `a` and `b`. The test listens at the address that the roster gives for `b`, and `b`
/// listens at another address.
struct InterceptedMemberPair {
    a: Member<TestAccount>,
    b: Member<TestAccount>,
    secrets: [String; 2],
    public_port_of_b: TcpListener,
    real_address_of_b: String,
    server: EmbeddedSequencer,
    _dir: TempDir,
}

impl InterceptedMemberPair {
    fn start() -> Self {
        let server = EmbeddedSequencer::start(&[]);
        let dir = tempfile::tempdir().unwrap();
        let log = &server.log;
        let roster = roster(log, &["a", "b"]);
        let secrets = ["a", "b"].map(|name| log.create_token(name, TokenKind::default()).unwrap());
        let public_port_of_b = TcpListener::bind(&roster[1].1).unwrap();
        let real_address_of_b = private_address();
        let a = builder(log, "a", &roster).token(&secrets[0]);
        let b = builder(log, "b", &roster)
            .token(&secrets[1])
            .listen(&real_address_of_b);
        Self {
            a: a.open(dir.path().join("a"), TestAccount(0)).unwrap(),
            b: b.open(dir.path().join("b"), TestAccount(0)).unwrap(),
            secrets,
            public_port_of_b,
            real_address_of_b,
            server,
            _dir: dir,
        }
    }

    /// Forwards connections from `a` to `b`. `alter` gets each frame in either direction, including
    /// the frame's length prefix.
    fn relay(&self, alter: impl Fn(&mut Vec<u8>) + Clone + Send + 'static) {
        let listener = self.public_port_of_b.try_clone().unwrap();
        let target = self.real_address_of_b.clone();
        thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok) {
                let Ok(far) = TcpStream::connect(&target) else {
                    return;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let mut from = from.try_clone().unwrap();
                    let mut to = to.try_clone().unwrap();
                    let alter = alter.clone();
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || {
                        while let Some(mut frame) = read_frame(&mut from) {
                            alter(&mut frame);
                            let _ = to.write_all(&frame);
                        }
                        let _ = to.shutdown(Shutdown::Write);
                    });
                }
            }
        });
    }
}

impl Drop for InterceptedMemberPair {
    /// Ends the relay's thread.
    fn drop(&mut self) {
        use std::os::fd::AsRawFd;

        use nix::sys::socket::{Shutdown, shutdown};
        let _ = shutdown(self.public_port_of_b.as_raw_fd(), Shutdown::Both);
    }
}

fn read_frame(socket: &mut TcpStream) -> Option<Vec<u8>> {
    let mut prefix = [0; LENGTH_BYTES];
    socket.read_exact(&mut prefix).ok()?;
    let mut body = vec![0; u32::from_le_bytes(prefix) as usize];
    socket.read_exact(&mut body).ok()?;
    Some([&prefix[..], &body].concat())
}

fn decode(frame: &[u8]) -> DelegationFrame<'_> {
    DelegationFrame::decode(&frame[LENGTH_BYTES..]).unwrap()
}

fn encode(frame: DelegationFrame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

#[test]
fn recorded_connection_has_no_secret_and_no_record_and_cannot_be_replayed() {
    let pair = InterceptedMemberPair::start();
    let recorded = Arc::new(Mutex::new(Vec::new()));
    let recorder = recorded.clone();
    pair.relay(move |frame| recorder.lock().unwrap().push(frame.clone()));
    assert_eq!(settle(&pair.a, "1 confidential"), Confirmed(StreamSeq(1)));

    let frames = recorded.lock().unwrap().clone();
    let bytes = frames.concat();
    let has = |part: &[u8]| bytes.windows(part.len()).any(|window| window == part);
    assert!(!has(b"confidential"));
    for secret in &pair.secrets {
        assert!(!has(&secret.as_bytes()[4..20]) && !has(&TokenHash::of(secret).0));
    }

    let hello = &frames[0];
    let proof = &frames[2];
    assert!(matches!(
        (decode(hello), decode(proof)),
        (DelegationFrame::Hello { .. }, DelegationFrame::Proof { .. })
    ));
    let mut replay = TcpStream::connect(&pair.real_address_of_b).unwrap();
    replay.write_all(&[&hello[..], proof].concat()).unwrap();
    assert!(matches!(
        decode(&read_frame(&mut replay).unwrap()),
        DelegationFrame::Challenge { .. }
    ));
    assert!(String::from_utf8_lossy(&read_frame(&mut replay).unwrap()).contains("UNAUTHENTICATED"));
}

#[test]
fn relay_that_replaces_a_public_key_spoils_the_proof() {
    let pair = InterceptedMemberPair::start();
    pair.relay(|frame| {
        if matches!(decode(frame), DelegationFrame::Hello { .. }) {
            let last_of_key = frame.len() - 1;
            frame[last_of_key] ^= 1;
        }
    });
    pair.a.submit("1").unwrap();
    await_trouble(&pair.a, "the member \"b\": the token of \"a\" is unknown");
}

#[test]
fn relay_that_passes_the_handshake_on_can_neither_change_nor_repeat_a_message() {
    let alterations: [fn(&mut Vec<u8>); 2] = [
        |frame| frame[LENGTH_BYTES + 1] ^= 1,
        |frame| frame.extend_from_within(..),
    ];
    for alter in alterations {
        let pair = InterceptedMemberPair::start();
        pair.relay(move |frame| {
            if matches!(decode(frame), DelegationFrame::Encrypted { .. }) {
                alter(frame);
            }
        });
        pair.a.submit("1").unwrap();
        await_trouble(&pair.b, "a message has been damaged on its way");
    }
}

#[test]
fn process_that_has_taken_a_members_port_is_sent_no_message() {
    for reflects_the_proof in [false, true] {
        let pair = InterceptedMemberPair::start();
        pair.a.submit("1").unwrap();
        let (mut socket, _) = pair.public_port_of_b.accept().unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let hello = read_frame(&mut socket).unwrap();
        let DelegationFrame::Hello { key, .. } = decode(&hello) else {
            panic!("that is no hello")
        };
        if reflects_the_proof {
            socket
                .write_all(&encode(DelegationFrame::Challenge { key }))
                .unwrap();
            let proof = read_frame(&mut socket).unwrap();
            socket.write_all(&proof).unwrap();
        } else {
            socket
                .write_all(&encode(DelegationFrame::Welcome {}))
                .unwrap();
        }
        assert_eq!(read_frame(&mut socket), None);
        let why = if reflects_the_proof {
            "the token of \"b\""
        } else {
            "has not proved its token"
        };
        await_trouble(&pair.a, why);
    }
}

#[test]
fn member_whose_token_is_revoked_is_cut_off_from_open_connections() {
    let pair = InterceptedMemberPair::start();
    pair.relay(|_| {});
    assert_eq!(settle(&pair.a, "1"), Confirmed(StreamSeq(1)));
    pair.server.log.revoke_token("b").unwrap();
    wait_until("a refuses b", || {
        if pair.a.status().unwrap().pending == 0 {
            pair.a.submit("1").unwrap();
        }
        if let Some(end) = pair
            .a
            .next_end(std::time::Duration::from_millis(100))
            .unwrap()
        {
            pair.a.forget(&end);
        }
        thread::sleep(std::time::Duration::from_millis(50));
        let troubles = pair.a.status().unwrap().troubles;
        troubles.iter().any(|trouble| {
            trouble
                .to_string()
                .contains("the token of \"b\" is unknown")
        })
    });
}

#[test]
fn proof_needs_the_secret_and_answers_one_challenge() {
    let secret = format!("emb_{}", "ab".repeat(32));
    let hash = TokenHash::of(&secret);
    let proof = TokenProof::new(&secret, [1; 32]);
    assert!(proof.matches(&hash));
    assert!(!proof.matches(&TokenHash::of("another")));
    assert!(
        !TokenProof {
            challenge: [2; 32],
            ..proof.clone()
        }
        .matches(&hash)
    );
    for len in [0, 67, 69, 10_000] {
        let mut resized = proof.clone();
        resized.masked_secret.resize(len, 0);
        assert!(!resized.matches(&hash));
    }
}
