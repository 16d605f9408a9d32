//! How two members prove that they hold their tokens, and then encrypt their connection.
//!
//! 1. The dialer's `Hello` and the listener's `Challenge` each carry a new X25519 public key.
//! 2. The dialer sends a [`TokenProof`], and the listener has the log check it.
//! 3. The listener sends its own proof, and the dialer has the log check that.
//! 4. The dialer sends its messages, encrypted with a key that is derived from the exchange.
//!
//! Each proof answers a digest of the group, both names, both public keys and the prover's role, so
//! the proof is good for no other connection. A relay that replaces a public key invalidates the
//! proofs. A relay that passes both keys on cannot derive the encryption key, so it can neither
//! read nor forge a message.

use std::task::Waker;
use std::time::Duration;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use aws_lc_rs::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::rand::SystemRandom;
use embarcadero_client::Log;
use embarcadero_io::{BlockingPool, BlockingTask};
use embarcadero_protocol::{Error, ErrorCode, MonotonicTime, Result, TokenProof};

use super::DelegationCredentials;

/// The most proofs that wait for the log's answer.
const MAX_CHECKS: usize = 256;
/// How often a connection that carries messages has its peer's token checked for revocation.
const RECHECK_EVERY: Duration = Duration::from_secs(5);

pub fn unauthenticated(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}

/// Which end of a connection a member is.
#[derive(Clone, Copy)]
pub enum HandshakeRole {
    Dialer,
    Listener,
}

/// One end's half of a key exchange.
pub struct DiffieHellmanExchange {
    private_key: EphemeralPrivateKey,
    pub public_key: Vec<u8>,
}

/// One end's state after the keys have been exchanged, and before the peer's proof has arrived.
pub struct TokenProofExchange {
    /// The proof to send to the peer.
    pub own_proof: Vec<u8>,
    peer_name: String,
    /// What the peer's proof must answer.
    peer_challenge: [u8; 32],
    cipher: MessageCipher,
}

impl DiffieHellmanExchange {
    pub fn new() -> Result<Self> {
        let generate = || {
            let private_key = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new())?;
            let public_key = private_key.compute_public_key()?.as_ref().to_vec();
            Ok::<_, aws_lc_rs::error::Unspecified>(Self {
                private_key,
                public_key,
            })
        };
        generate().map_err(Error::system("generate a key"))
    }

    /// Completes the exchange with the member whose index is `peer`. This member must have a token.
    pub fn finish(
        self,
        credentials: &DelegationCredentials,
        role: HandshakeRole,
        peer: usize,
        peer_key: &[u8],
    ) -> Result<TokenProofExchange> {
        let secret = credentials
            .token
            .as_deref()
            .expect("only a member with a token exchanges keys");
        let own = (
            &credentials.names[credentials.own_index],
            &self.public_key[..],
        );
        let other = (&credentials.names[peer], peer_key);
        let (dialer, listener, own_label, peer_label) = match role {
            HandshakeRole::Dialer => (own, other, "dialer's proof", "listener's proof"),
            HandshakeRole::Listener => (other, own, "listener's proof", "dialer's proof"),
        };
        let transcript = |label: &str| -> [u8; 32] {
            let fields = (
                "embarcadero delegation",
                label,
                credentials.group_digest,
                dialer,
                listener,
            );
            let bytes = postcard::to_allocvec(&fields).expect("a vector takes any value");
            digest(&SHA256, &bytes)
                .as_ref()
                .try_into()
                .expect("SHA-256 has 32 bytes")
        };
        let key = agreement::agree_ephemeral(
            self.private_key,
            UnparsedPublicKey::new(&X25519, peer_key),
            unauthenticated("the handshake has no valid public key"),
            |shared_secret| {
                let extracted =
                    Salt::new(HKDF_SHA256, &transcript("messages")).extract(shared_secret);
                let key = extracted
                    .expand(&[], &CHACHA20_POLY1305)
                    .expect("HKDF gives 32 bytes");
                Ok(LessSafeKey::new(key.into()))
            },
        )?;
        Ok(TokenProofExchange {
            own_proof: TokenProof::new(secret, transcript(own_label)).masked_secret,
            peer_name: credentials.names[peer].clone(),
            peer_challenge: transcript(peer_label),
            cipher: MessageCipher { key, messages: 0 },
        })
    }
}

impl TokenProofExchange {
    /// Takes the peer's proof, and begins to check it.
    pub fn accept(self, proof: &[u8], verifier: &TokenProofVerifier) -> Result<AuthenticatedPeer> {
        let proof = TokenProof {
            challenge: self.peer_challenge,
            masked_secret: proof.to_vec(),
        };
        Ok(AuthenticatedPeer {
            check: Some(verifier.start(&self.peer_name, &proof)?),
            peer_name: self.peer_name,
            peer_proof: proof,
            checked_at: None,
            is_in_use: false,
            cipher: self.cipher,
        })
    }
}

/// Encrypts or decrypts one connection's messages, which all go from the dialer to the listener.
struct MessageCipher {
    key: LessSafeKey,
    /// The number of messages so far. This count is the next nonce, so a repeated or reordered
    /// message fails to decrypt.
    messages: u128,
}

impl MessageCipher {
    fn next_nonce(&mut self) -> Nonce {
        let nonce = *self
            .messages
            .to_le_bytes()
            .first_chunk()
            .expect("a nonce has 12 bytes");
        self.messages += 1;
        Nonce::assume_unique_for_key(nonce)
    }
}

/// A peer that has sent its token proof, with the cipher for its messages. The peer is trusted only
/// once [`is_verified`](Self::is_verified) is true.
pub struct AuthenticatedPeer {
    peer_name: String,
    peer_proof: TokenProof,
    check: Option<BlockingTask<Result<()>>>,
    /// When the last check ended. `None` until the log has accepted the proof.
    checked_at: Option<MonotonicTime>,
    /// True if a message has passed since the last check began.
    is_in_use: bool,
    cipher: MessageCipher,
}

impl AuthenticatedPeer {
    /// Whether the log has accepted the peer's proof. No message may pass before that.
    pub fn is_verified(&self) -> bool {
        self.checked_at.is_some()
    }

    /// Collects the log's answer about the proof, and starts a new check when one is due. Fails if
    /// the proof is wrong, or if the token has since been revoked.
    pub fn poll(&mut self, verifier: &TokenProofVerifier, now: MonotonicTime) -> Result<()> {
        let is_due = self
            .checked_at
            .is_some_and(|at| now.since(at) >= RECHECK_EVERY);
        if is_due && self.is_in_use && self.check.is_none() {
            self.check = verifier.start(&self.peer_name, &self.peer_proof).ok();
            self.is_in_use = false;
        }
        let Some(answer) = self
            .check
            .as_mut()
            .and_then(|check| check.try_take(&verifier.waker))
        else {
            return Ok(());
        };
        self.check = None;
        // An outage of the log does not end a connection that the log has accepted before.
        if let Err(error) = answer
            && (!self.is_verified() || error.code() == ErrorCode::Unauthenticated)
        {
            return Err(error);
        }
        self.checked_at = Some(now);
        Ok(())
    }

    /// Encrypts a message in place.
    pub fn encrypt(&mut self, message: &mut Vec<u8>) {
        assert!(self.is_verified());
        self.is_in_use = true;
        let nonce = self.cipher.next_nonce();
        let sealed = self
            .cipher
            .key
            .seal_in_place_append_tag(nonce, Aad::empty(), message);
        sealed.expect("a message is far below the cipher's limit");
    }

    /// Decrypts a message in place. Returns `None` unless it is the peer's next message, unchanged.
    pub fn decrypt<'a>(&mut self, message: &'a mut [u8]) -> Option<&'a [u8]> {
        assert!(self.is_verified());
        self.is_in_use = true;
        let nonce = self.cipher.next_nonce();
        Some(
            self.cipher
                .key
                .open_in_place(nonce, Aad::empty(), message)
                .ok()?,
        )
    }
}

/// Asks the log whether token proofs are valid, on a thread of its own.
pub struct TokenProofVerifier {
    log: Log,
    pool: BlockingPool,
    /// Woken when a check ends.
    waker: Waker,
}

impl TokenProofVerifier {
    pub fn new(log: &Log, has_token: bool, waker: Waker) -> Result<Self> {
        let pool = BlockingPool::start("emb-verifier", has_token.into())?;
        Ok(Self {
            log: log.clone(),
            pool,

            waker,
        })
    }

    fn start(&self, name: &str, proof: &TokenProof) -> Result<BlockingTask<Result<()>>> {
        if self.pool.pending_jobs() >= MAX_CHECKS {
            return Err(Error::new(
                ErrorCode::TableFull,
                "too many token proofs are waiting to be checked",
            ));
        }
        let log = self.log.clone();
        let name = name.to_owned();
        let proof = proof.clone();

        Ok(self.pool.run(move || log.check_proof(name, proof)))
    }
}
