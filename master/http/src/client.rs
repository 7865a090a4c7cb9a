//! A blocking HTTPS client, and the choice of servers that it trusts.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore,
    SignatureScheme, StreamOwned,
};
use ureq::Agent;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, TcpConnector,
    Transport, TransportAdapter,
};

use crate::certificate::{fingerprint, read_certificates};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Which certificates a client accepts.
#[derive(Debug, Clone, Copy)]
pub enum Trust<'a> {
    /// Those that the host's certificate authorities have signed.
    System,
    /// Those in a PEM file, and those that they have signed.
    CaFile(&'a Path),
    /// The one with this SHA-256 fingerprint, whatever its names and dates. Colons are optional.
    Fingerprint(&'a str),
}

pub fn client_config(trust: Trust<'_>) -> Result<Arc<ClientConfig>> {
    let provider = crate::crypto_provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let builder = match trust {
        Trust::System => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            builder.with_root_certificates(roots)
        }
        Trust::CaFile(path) => {
            let listed = read_certificates(path)?;
            for certificate in &listed {
                let context = || format!("cannot use a certificate in {}", path.display());
                roots.add(certificate.clone()).with_context(context)?;
            }
            let verifier =
                Arc::new(Verifier { trusted: Trusted::File { listed, roots }, algorithms });
            builder.dangerous().with_custom_certificate_verifier(verifier)
        }
        Trust::Fingerprint(text) => {
            let digits = text.trim().replace(':', "").to_ascii_uppercase();
            ensure!(
                digits.len() == 64 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()),
                "a certificate's fingerprint has 64 hexadecimal digits (SHA-256)"
            );
            let verifier = Arc::new(Verifier { trusted: Trusted::Fingerprint(digits), algorithms });
            builder.dangerous().with_custom_certificate_verifier(verifier)
        }
    };
    Ok(Arc::new(builder.with_no_client_auth()))
}

/// A client that uses no proxy, follows no redirect and takes no status for an error. `timeout`
/// covers a whole call, including reading the body.
pub fn agent(trust: Trust<'_>, timeout: Option<Duration>) -> Result<Agent> {
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .proxy(None)
        .user_agent(concat!("brine/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_global(timeout)
        .build();
    let connector = ().chain(TcpConnector::default()).chain(TlsConnector(client_config(trust)?));
    Ok(Agent::with_parts(config, connector, DefaultResolver::default()))
}

/// Why the server's certificate was refused, if that is what `error` is about.
pub fn certificate_problem(error: &ureq::Error) -> Option<String> {
    let ureq::Error::Io(error) = error else { return None };
    match error.get_ref()?.downcast_ref::<rustls::Error>()? {
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer) => {
            Some("no trusted authority has signed it".into())
        }
        error if is_an_authority(error) => Some("it is self-signed".into()),
        rustls::Error::InvalidCertificate(problem) => Some(problem.to_string()),
        rustls::Error::General(problem) => Some(problem.clone()),
        _ => None,
    }
}

/// Whether a server's certificate was refused for being marked as an authority, as those of
/// `openssl req -x509` are. Its dates have been checked by then.
fn is_an_authority(error: &rustls::Error) -> bool {
    matches!(error, rustls::Error::InvalidCertificate(CertificateError::Other(why))
        if format!("{why:?}").contains("CaUsedAsEndEntity"))
}

#[derive(Debug)]
struct Verifier {
    trusted: Trusted,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
enum Trusted {
    File {
        listed: Vec<CertificateDer<'static>>,
        roots: RootCertStore,
    },
    /// In upper case, without colons.
    Fingerprint(String),
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match &self.trusted {
            Trusted::File { listed, roots } => {
                let parsed = ParsedCertificate::try_from(certificate)?;
                let is_listed = listed.iter().any(|it| it[..] == certificate[..]);
                let algorithms = self.algorithms.all;
                match verify_server_cert_signed_by_trust_anchor(
                    &parsed, roots, chain, now, algorithms,
                ) {
                    Err(error) if is_listed && is_an_authority(&error) => {}
                    signed => signed?,
                }
                verify_server_name(&parsed, name)?;
            }
            Trusted::Fingerprint(digits) => {
                let found = fingerprint(certificate);
                if found.replace(':', "") != *digits {
                    return Err(rustls::Error::General(format!(
                        "the server's certificate has another fingerprint, {found}"
                    )));
                }
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// ureq's own connector takes no [`ClientConfig`], so it cannot pin a certificate.
#[derive(Debug)]
struct TlsConnector(Arc<ClientConfig>);

impl<Tcp: Transport> Connector<Tcp> for TlsConnector {
    type Out = Either<Tcp, TlsTransport>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        tcp: Option<Tcp>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        let Some(tcp) = tcp else { return Ok(None) };
        if !details.needs_tls() {
            return Ok(Some(Either::A(tcp)));
        }
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned());
        let name = name.map_err(|_| ureq::Error::Tls("the host's name is not valid"))?;
        let mut tls = ClientConnection::new(self.0.clone(), name)?;
        let tcp: Box<dyn Transport> = Box::new(tcp);
        let mut socket = TransportAdapter::new(tcp, details.current_time.clone());
        socket.set_timeout(details.timeout);
        tls.complete_io(&mut socket)?;
        let config = details.config;
        let buffers = LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size());
        Ok(Some(Either::B(TlsTransport { buffers, stream: StreamOwned::new(tls, socket) })))
    }
}

struct TlsTransport {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl std::fmt::Debug for TlsTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TlsTransport")
    }
}
