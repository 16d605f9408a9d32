//! The handshake in which the members of a committee prove to each other that they hold its secret.
//!
//! Both ends derive one Ed25519 key from the secret, and run TLS 1.3 with it as a raw public key
//! (RFC 7250) in both directions. So the secret is never sent, a recorded handshake is of no use,
//! and whoever relays the connection can neither read it nor add to it.
//!
//! The end that dials sends a `Member` frame and then acts as the TLS *server*. The broker
//! therefore speaks next, and no byte of TLS can reach the broker before it has switched to TLS.

use std::io::{self, Read, Write};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::Ed25519KeyPair;
use embarcadero_protocol::wire::{self, BrokerFrame, ClientFrame, TrailingBytes, WireFrame};
use embarcadero_protocol::{BoxedError, Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, PrivatePkcs8KeyDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, DistinguishedName, ServerConfig,
    ServerConnection, SignatureScheme,
};

use super::Socket;
use super::handshake::TLS_HANDSHAKE_PREFIX;
use super::tls::{TlsSocket, provider};

/// The key that is derived from a committee's secret.
#[derive(Clone)]
pub struct CommitteeTlsKey {
    verifier: Arc<CommitteeTlsKeyVerifier>,
    for_dialer: Arc<ServerConfig>,
    for_broker: Arc<ClientConfig>,
}

impl PartialEq for CommitteeTlsKey {
    fn eq(&self, other: &Self) -> bool {
        self.verifier.public_key == other.verifier.public_key
    }
}

impl CommitteeTlsKey {
    pub fn new(secret: &str) -> Result<Self> {
        Self::derive(secret).map_err(Error::system("derive the committee's key"))
    }

    fn derive(secret: &str) -> Result<Self, BoxedError> {
        let seed = digest(
            &SHA256,
            format!("embarcadero committee key {secret}").as_bytes(),
        );
        let document = Ed25519KeyPair::from_seed_unchecked(seed.as_ref())?.to_pkcs8v1()?;
        let provider = provider();
        let private_key = PrivatePkcs8KeyDer::from(document.as_ref().to_vec());
        let signer = provider.key_provider.load_private_key(private_key.into())?;
        let public_key = signer
            .public_key()
            .ok_or("the derived key has no public half")?
            .into_owned();
        let identity = Arc::new(CertifiedKey::new(vec![public_key.to_vec().into()], signer));
        let verifier = Arc::new(CommitteeTlsKeyVerifier {
            public_key,
            algorithms: provider.signature_verification_algorithms,
        });

        let mut for_dialer = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(
                identity.clone(),
            )));
        for_dialer.send_tls13_tickets = 0;
        let mut for_broker = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(identity)));
        for_broker.resumption = Resumption::disabled();
        for_broker.enable_sni = false;
        Ok(Self {
            verifier,
            for_dialer: for_dialer.into(),
            for_broker: for_broker.into(),
        })
    }

    /// Secures a connection to a member's broker on which nothing has been sent yet.
    pub fn secure_dialed(&self, inner: Box<dyn Socket>) -> io::Result<Box<dyn Socket>> {
        let mut unsent = Vec::new();
        ClientFrame::Member { magic: wire::MAGIC }.encode(&mut unsent);
        let tls = ServerConnection::new(self.for_dialer.clone()).map_err(io::Error::other)?;
        let inner = Box::new(SocketSendingMemberFrame {
            inner,
            unsent,
            is_answered: false,
        });
        Ok(Box::new(TlsSocket::new(tls.into(), inner)))
    }

    /// Secures a connection on which a broker has just read the `Member` frame.
    pub fn secure_accepted(&self, inner: Box<dyn Socket>) -> io::Result<Box<dyn Socket>> {
        let name = ServerName::try_from("member").map_err(io::Error::other)?;
        let tls = ClientConnection::new(self.for_broker.clone(), name).map_err(io::Error::other)?;
        Ok(Box::new(TlsSocket::new(tls.into(), inner)))
    }
}

/// The dialer's socket beneath TLS. It sends the `Member` frame before its first read, and turns a
/// broker's plaintext refusal into an I/O error.
struct SocketSendingMemberFrame {
    inner: Box<dyn Socket>,
    unsent: Vec<u8>,
    is_answered: bool,
}

impl Read for SocketSendingMemberFrame {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if !self.unsent.is_empty() {
            let sent = self.inner.write(&self.unsent)?;
            self.unsent.drain(..sent);
        }
        let count = self.inner.read(into)?;
        let is_first = count > 0 && !std::mem::replace(&mut self.is_answered, true);
        if is_first
            && !into[..count]
                .iter()
                .zip(TLS_HANDSHAKE_PREFIX)
                .all(|(a, b)| *a == b)
        {
            let body = into[..count].get(wire::LENGTH_BYTES..).unwrap_or_default();
            let why = match BrokerFrame::decode(body) {
                Ok(BrokerFrame::Error {
                    json: TrailingBytes(json),
                }) => Error::from_json(json).message().into(),
                _ => "the peer does not answer as a member's broker would".to_owned(),
            };
            return Err(io::Error::other(why));
        }
        Ok(count)
    }
}

impl Write for SocketSendingMemberFrame {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[io::IoSlice]) -> io::Result<usize> {
        self.inner.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Socket for SocketSendingMemberFrame {
    fn shutdown_write(&mut self) {
        self.inner.shutdown_write();
    }
}

/// Accepts a peer only if it signs the handshake with this end's own key.
#[derive(Debug)]
struct CommitteeTlsKeyVerifier {
    public_key: SubjectPublicKeyInfoDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl CommitteeTlsKeyVerifier {
    fn verify_key(&self, presented: &CertificateDer) -> Result<(), rustls::Error> {
        if presented.as_ref() == self.public_key.as_ref() {
            return Ok(());
        }
        Err(rustls::Error::General(
            "the peer does not hold this committee's secret".into(),
        ))
    }

    fn verify_signature(
        &self,
        message: &[u8],
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &self.public_key, signed, &self.algorithms)
    }
}

impl ServerCertVerifier for CommitteeTlsKeyVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _chain: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify_key(presented)
            .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _presented: &CertificateDer,
        _signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _presented: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_signature(message, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

impl ClientCertVerifier for CommitteeTlsKeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _chain: &[CertificateDer],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.verify_key(presented)
            .map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _presented: &CertificateDer,
        _signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _presented: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_signature(message, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
