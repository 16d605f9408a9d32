//! TLS around any [`Socket`], through rustls, with certificates that are reloaded when they change.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use embarcadero_protocol::{Error, Result};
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
use x509_cert::der::Decode;
use x509_cert::time::Validity;

use super::Socket;
use crate::SharedMutex;
use crate::tcp::TcpInfo;

/// The largest PEM file that is read. A system's whole CA bundle is a twentieth of this.
const MAX_PEM_BYTES: u64 = 4 << 20;
/// How often a server checks whether the files of its certificate and key have changed.
const RELOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let mut pem = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_PEM_BYTES + 1).read_to_end(&mut pem))
        .map_err(Error::file("read", path))?;
    if pem.len() as u64 > MAX_PEM_BYTES {
        return Err(Error::file("read", path)(
            "it is over 4 MiB, so it is not a PEM file",
        ));
    }
    Ok(pem
        .strip_prefix("\u{FEFF}".as_bytes())
        .unwrap_or(&pem)
        .to_vec())
}

fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    let certificates = found.map_err(Error::file("read", path))?;
    if certificates.is_empty() {
        return Err(Error::file("read", path)("it has no PEM certificate"));
    }
    Ok(certificates)
}

fn validity(certificate: &CertificateDer) -> x509_cert::der::Result<Validity> {
    Ok(*x509_cert::Certificate::from_der(certificate)?
        .tbs_certificate()
        .validity())
}

/// Changes when a file is written or replaced, or a symbolic link is pointed at another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FileChangeStamp {
    inode: u64,
    len: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl FileChangeStamp {
    /// Returns `None` for a missing file, and for one that cannot be read twice, such as a pipe.
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some(Self {
            inode: metadata.ino(),
            len: metadata.len(),
            changed_seconds: metadata.ctime(),
            changed_nanoseconds: metadata.ctime_nsec(),
        })
    }
}

/// The client's side of TLS. Each new connection trusts the certificates that the CA file has at
/// that time, so a follower or a member that runs for years follows its peers' renewals.
#[derive(Clone)]
pub struct TlsConnector {
    path: Arc<Path>,
    trust: SharedMutex<TrustedCertificates>,
}

/// The client configuration that was built from one version of the CA file.
struct TrustedCertificates {
    version: Option<FileChangeStamp>,
    config: Arc<ClientConfig>,
}

impl TrustedCertificates {
    fn load(path: &Path) -> Result<Self> {
        let version = FileChangeStamp::of(path);
        let trusted = read_certificates(path)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let chains =
            WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider()).build();
        let verifier = BrokerCertificateVerifier {
            chains: chains.map_err(Error::file("trust", path))?,
            trusted,
        };
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::system("use TLS"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(Self {
            version,
            config: Arc::new(config.with_no_client_auth()),
        })
    }
}

impl TlsConnector {
    /// Makes a connector that trusts the certificates in the PEM file `path`, and no others.
    pub fn trusting(path: &Path) -> Result<Self> {
        let trust = SharedMutex::new(TrustedCertificates::load(path)?);
        let path = std::path::absolute(path).map_err(Error::file("read", path))?;
        Ok(Self {
            path: path.into(),
            trust,
        })
    }

    /// Returns the configuration for a new connection, and reloads the CA file if it has changed.
    /// While the file is missing or half written, the certificates last loaded stay trusted.
    fn config(&self) -> Arc<ClientConfig> {
        let version = FileChangeStamp::of(&self.path);
        let mut trust = self.trust.lock();
        if version.is_some()
            && version != trust.version
            && let Ok(reloaded) = TrustedCertificates::load(&self.path)
        {
            *trust = reloaded;
        }
        trust.config.clone()
    }

    pub(super) fn connect(
        &self,
        host: &str,
        inner: Box<dyn Socket>,
    ) -> io::Result<Box<dyn Socket>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let tls = ClientConnection::new(self.config(), name).map_err(io::Error::other)?;
        Ok(Box::new(TlsSocket {
            tls: tls.into(),
            inner,
        }))
    }
}

/// Does the WebPKI checks, but also lets a broker present one of the trusted certificates itself,
/// whoever issued it. WebPKI would refuse such a certificate if its issuer is not trusted, or if it
/// is a CA certificate, which is what `openssl req -x509` makes.
#[derive(Debug)]
struct BrokerCertificateVerifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

fn verify_dates(certificate: &CertificateDer, now: UnixTime) -> Result<(), CertificateError> {
    let validity = validity(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let not_before = UnixTime::since_unix_epoch(validity.not_before.to_unix_duration());
    let not_after = UnixTime::since_unix_epoch(validity.not_after.to_unix_duration());
    if now < not_before {
        return Err(CertificateError::NotValidYetContext {
            time: now,
            not_before,
        });
    }
    if now > not_after {
        return Err(CertificateError::ExpiredContext {
            time: now,
            not_after,
        });
    }
    Ok(())
}

impl ServerCertVerifier for BrokerCertificateVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.trusted.contains(presented) {
            verify_dates(presented, now)?;
            verify_server_name(&ParsedCertificate::try_from(presented)?, name)?;
            return Ok(ServerCertVerified::assertion());
        }
        match self
            .chains
            .verify_server_cert(presented, chain, name, ocsp, now)
        {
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
        presented: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains
            .verify_tls12_signature(message, presented, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        presented: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains
            .verify_tls13_signature(message, presented, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// The server's side of TLS. Until the last clone is dropped, a thread reloads the certificate and
/// the key when their files change. Open connections keep the certificate with which they began.
#[derive(Clone)]
pub struct TlsAcceptor {
    files: Arc<CertificateFiles>,
    loaded: SharedMutex<LoadedCertificate>,
    reload_requests: Sender<()>,
}

struct CertificateFiles {
    certificate: PathBuf,
    key: PathBuf,
}

/// A certificate with its key, as they were loaded.
struct LoadedCertificate {
    versions: CertificateChangeStamps,
    validity: Validity,
    config: Arc<ServerConfig>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct CertificateChangeStamps {
    certificate: Option<FileChangeStamp>,
    key: Option<FileChangeStamp>,
}

impl CertificateFiles {
    fn versions(&self) -> CertificateChangeStamps {
        CertificateChangeStamps {
            certificate: FileChangeStamp::of(&self.certificate),
            key: FileChangeStamp::of(&self.key),
        }
    }

    /// Reads both files. It refuses a certificate that has expired, since every client would.
    fn load(&self) -> Result<LoadedCertificate> {
        let Self { certificate, key } = self;
        // Read the versions before the contents, so that the next check sees a change in between.
        let versions = self.versions();
        let chain = read_certificates(certificate)?;
        let validity = validity(&chain[0]).map_err(Error::file("read", certificate))?;
        if validity.not_after.to_system_time() < SystemTime::now() {
            let why = format!(
                "the certificate {certificate:?} expired at {}",
                validity.not_after
            );
            return Err(Error::invalid(why).with_help("renew it, or correct this host's clock"));
        }
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
            .map_err(|_| Error::file("read", key)("it has no unencrypted PEM private key"))?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder
                    .with_no_client_auth()
                    .with_single_cert(chain, secret)
            })
            .map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => "the key is not that certificate's".into(),
                error => error.to_string(),
            })
            .map_err(Error::system(&format!("use {certificate:?} with {key:?}")))?;
        Ok(LoadedCertificate {
            versions,
            validity,
            config: Arc::new(config),
        })
    }

    /// Replaces `loaded` with the files' contents, unless clients would refuse that certificate.
    fn reload(&self, loaded: &SharedMutex<LoadedCertificate>) -> Result<Validity> {
        let renewed = self.load()?;
        let validity = renewed.validity;
        if validity.not_before.to_system_time() > SystemTime::now() {
            return Err(Error::invalid(format!(
                "the certificate {:?} is not valid before {}",
                self.certificate, validity.not_before
            )));
        }
        *loaded.lock() = renewed;
        Ok(validity)
    }

    /// Reloads on each request and on each change, until all senders of `requests` are gone.
    /// Unusable files are tried again at each check, since a renewal writes the certificate and the
    /// key one after the other.
    fn watch(&self, loaded: &SharedMutex<LoadedCertificate>, requests: &Receiver<()>) {
        let mut last_failure = None;
        loop {
            match requests.recv_timeout(RELOAD_CHECK_INTERVAL) {
                Ok(()) => last_failure = None,
                Err(RecvTimeoutError::Timeout) => {
                    let loaded_versions = loaded.lock().versions;
                    if self.versions() == loaded_versions {
                        continue;
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let outcome = self.reload(loaded);
            let failure = outcome.as_ref().err().map(Error::to_string);
            if failure.is_none() || failure != last_failure {
                self.log(&outcome);
                last_failure = failure;
            }
        }
    }

    fn log(&self, outcome: &Result<Validity>) {
        match outcome {
            Ok(validity) => tracing::info!(
                "reloaded the certificate {:?}, which expires at {}",
                self.certificate,
                validity.not_after
            ),
            Err(error) => {
                tracing::warn!(
                    "keeping the certificate that is in use: {}",
                    error.message()
                )
            }
        }
    }
}

impl TlsAcceptor {
    pub fn new(certificate: &Path, key: &Path) -> Result<Self> {
        let absolute = |path| std::path::absolute(path).map_err(Error::file("read", path));
        let files = Arc::new(CertificateFiles {
            certificate: absolute(certificate)?,
            key: absolute(key)?,
        });
        let loaded = SharedMutex::new(files.load()?);
        let (reload_requests, requests) = mpsc::channel();
        let acceptor = Self {
            files: files.clone(),
            loaded: loaded.clone(),
            reload_requests,
        };
        crate::spawn("emb-certificate", move || files.watch(&loaded, &requests))?;
        Ok(acceptor)
    }

    /// Asks the reloading thread to read the files again, even if they seem unchanged. This does
    /// not wait for the reload.
    pub fn request_reload(&self) {
        let _ = self.reload_requests.send(());
    }

    pub fn certificate_path(&self) -> &Path {
        &self.files.certificate
    }

    /// When the certificate that is in use expires, in seconds since 1970.
    pub fn expiry_unix_seconds(&self) -> u64 {
        self.loaded
            .lock()
            .validity
            .not_after
            .to_unix_duration()
            .as_secs()
    }

    pub(super) fn accept(&self, inner: Box<dyn Socket>) -> io::Result<Box<dyn Socket>> {
        let config = self.loaded.lock().config.clone();
        let tls = ServerConnection::new(config).map_err(io::Error::other)?;
        Ok(Box::new(TlsSocket {
            tls: tls.into(),
            inner,
        }))
    }
}

/// A TLS session, as client or server, over another socket.
pub(super) struct TlsSocket {
    tls: Connection,
    inner: Box<dyn Socket>,
}

impl TlsSocket {
    pub(super) fn new(tls: Connection, inner: Box<dyn Socket>) -> Self {
        Self { tls, inner }
    }

    /// Writes the pending TLS records. Returns false if the inner socket could not take them all.
    fn write_records(&mut self) -> io::Result<bool> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut self.inner) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                // An inner socket that is itself TLS writes nothing in place of `WouldBlock`.
                Ok(0) => return Ok(false),
                written => written?,
            };
        }
        self.inner.flush().map(|()| true)
    }

    fn read_records(&mut self) -> io::Result<()> {
        self.tls.read_tls(&mut self.inner)?;
        let processed = self.tls.process_new_packets();
        // Send the handshake's next message, or an alert. If this write fails, so will the next
        // read.
        let _ = self.write_records();
        processed.map(drop).map_err(|error| {
            let why = match error {
                rustls::Error::InvalidMessage(_) if self.tls.is_handshaking() => {
                    "the peer does not speak TLS".into()
                }
                rustls::Error::InvalidCertificate(
                    CertificateError::UnknownIssuer | CertificateError::BadSignature,
                ) => "its TLS certificate is not signed by any that this client trusts (--tls-ca, or on a member tls.ca)"
                    .into(),
                error => format!("TLS has failed: {error}"),
            };
            io::Error::new(ErrorKind::InvalidData, why)
        })
    }
}

impl Read for TlsSocket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    /// If the connection ends or fails after some bytes, this returns the bytes. Both conditions
    /// persist, so the next call reports them.
    fn read_vectored(&mut self, mut parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let mut total = 0;
        while let Some(part) = parts.first_mut() {
            let result = match self.tls.reader().read(part) {
                Ok(0) => break,
                Ok(count) => {
                    total += count;
                    IoSliceMut::advance_slices(&mut parts, count);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.read_records(),
                Err(error) => Err(error),
            };
            match result {
                Err(_) if total > 0 => break,
                result => result?,
            }
        }
        Ok(total)
    }
}

impl Write for TlsSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        let mut parts = parts.to_vec();
        let mut total = 0;
        let mut parts = &mut parts[..];
        while self.write_records()? && !parts.is_empty() {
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
        self.write_records().map(drop)
    }
}

impl Socket for TlsSocket {
    fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.poll_fd()
    }

    fn tcp_info(&self) -> Option<TcpInfo> {
        self.inner.tcp_info()
    }

    fn shutdown_write(&mut self) {
        self.tls.send_close_notify();
        if self.write_records().unwrap_or(true) {
            self.inner.shutdown_write();
        }
    }
}
