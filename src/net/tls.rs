//! TLS through rustls, around any stream.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, DigitallySignedStruct,
    RootCertStore, ServerConfig, ServerConnection, SignatureScheme,
};

use super::Stream;
use crate::{Error, Result};

/// A system's whole bundle of authorities is a twentieth of this.
const MAX_PEM: u64 = 4 << 20;

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let mut pem = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM + 1).read_to_end(&mut pem))
        .map_err(Error::file("read", path))?;
    if pem.len() as u64 > MAX_PEM {
        return Err(Error::file("read", path)("it is over 4 MiB, so it is not a PEM file"));
    }
    Ok(pem.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&pem).to_vec())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    Some(found.map_err(Error::file("read", path))?)
        .filter(|found| !found.is_empty())
        .ok_or_else(|| Error::file("read", path)("it has no PEM certificate"))
}

/// A client's side.
#[derive(Clone)]
pub struct Connector(Arc<ClientConfig>);

impl Connector {
    /// One that trusts the certificates in this file, and no others.
    pub fn trusting(path: &Path) -> Result<Self> {
        let (trusted, mut roots) = (certificates(path)?, RootCertStore::empty());
        roots.add_parsable_certificates(trusted.iter().cloned());
        let chains =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build();
        let verifier = Verifier { chains: chains.map_err(Error::file("trust", path))?, trusted };
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::system("use TLS"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(Self(Arc::new(config.with_no_client_auth())))
    }

    pub fn connect(&self, host: &str, inner: Box<dyn Stream>) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tls = ClientConnection::new(self.0.clone(), name).map_err(io::Error::other)?;
        Ok(Box::new(Tls { tls: tls.into(), inner }))
    }
}

/// The usual checks, but a broker may also present one of the trusted certificates itself. Those that
/// `openssl req -x509` makes are authorities, which the usual checks refuse as a server's own.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Checked<ServerCertVerified> {
        match self.chains.verify_server_cert(own, chain, name, ocsp, now) {
            // Its dates are checked before this, and have errors of their own.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(own) =>
            {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if chain.is_empty() =>
            {
                Err(CertificateError::UnknownIssuer.into())
            }
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.chains.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        self.chains.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// A broker's side.
#[derive(Clone)]
pub struct Acceptor(Arc<ServerConfig>);

impl Acceptor {
    pub fn new(certificate: &Path, key: &Path) -> Result<Self> {
        let chain = certificates(certificate)?;
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
            .map_err(|_| Error::file("read", key)("it has no unencrypted PEM private key"))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => "the key is not that certificate's".into(),
                error => error.to_string(),
            })
            .map_err(Error::system(&format!("use {certificate:?} with {key:?}")))?;
        Ok(Self(Arc::new(config)))
    }

    pub fn accept(&self, inner: Box<dyn Stream>) -> io::Result<Box<dyn Stream>> {
        let tls = ServerConnection::new(self.0.clone()).map_err(io::Error::other)?;
        Ok(Box::new(Tls { tls: tls.into(), inner }))
    }
}

struct Tls {
    tls: Connection,
    inner: Box<dyn Stream>,
}

impl Tls {
    /// Writes the records that wait, and says whether that was all of them.
    fn push(&mut self) -> io::Result<bool> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.inner) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                written => written?,
            };
        }
        Ok(true)
    }

    fn pull(&mut self) -> io::Result<()> {
        self.tls.read_tls(&mut self.inner)?;
        let processed = self.tls.process_new_packets();
        // The handshake's next message, or an alert. If that fails, so does the next read.
        let _ = self.push();
        processed.map(drop).map_err(|error| {
            let why = match error {
                rustls::Error::InvalidMessage(_) if self.tls.is_handshaking() => {
                    "the peer does not speak TLS".into()
                }
                rustls::Error::InvalidCertificate(
                    CertificateError::UnknownIssuer | CertificateError::BadSignature,
                ) => "its TLS certificate is not signed by any that this client trusts (--tls-ca)"
                    .into(),
                error => format!("TLS has failed: {error}"),
            };
            io::Error::new(ErrorKind::InvalidData, why)
        })
    }
}

impl Read for Tls {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    /// The end of the stream and a failure both last, so either can wait for the next call.
    fn read_vectored(&mut self, mut parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut total = 0;
        while let Some(part) = parts.first_mut() {
            let pulled = match self.tls.reader().read(part) {
                Ok(0) => break,
                Ok(count) => {
                    total += count;
                    IoSliceMut::advance_slices(&mut parts, count);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.pull(),
                Err(error) => Err(error),
            };
            match pulled {
                Err(_) if total > 0 => break,
                pulled => pulled?,
            }
        }
        Ok(total)
    }
}

impl Write for Tls {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let (mut parts, mut total) = (parts.to_vec(), 0);
        let mut parts = &mut parts[..];
        while self.push()? && !parts.is_empty() {
            let count = self.tls.writer().write_vectored(parts)?;
            if count == 0 {
                break;
            }
            total += count;
            IoSlice::advance_slices(&mut parts, count);
        }
        Ok(total)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.push().map(drop)
    }
}

impl Stream for Tls {
    fn finish(&mut self) {
        self.tls.send_close_notify();
        if self.push().unwrap_or(true) {
            self.inner.finish();
        }
    }
}
