//! A server's certificate: generating, loading and replacing it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_runtime::reloadable::Reloadable;
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// PEM files. The same file may hold both the certificate and the key.
#[derive(Debug, Clone)]
pub struct CertificateFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Intermediate certificates, if they do not follow the server's own in its file.
    pub chain: Option<PathBuf>,
}

/// The certificate that a server presents. Clones see a reload.
#[derive(Clone)]
pub struct Certificate {
    files: CertificateFiles,
    current: Reloadable<CertifiedKey>,
}

impl Certificate {
    /// Makes a self-signed certificate for host names and addresses. Returns it and its key as PEM.
    pub fn generate(names: Vec<String>) -> Result<(String, String)> {
        let mut params = CertificateParams::new(names)?;
        // Clients look a trusted certificate up by its subject, so each has a different one.
        let unique = u64::from_le_bytes(brine_wire::random());
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, format!("Brine API {unique:016x}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn load(files: CertificateFiles) -> Result<Self> {
        Ok(Self { current: Reloadable::new(read_certified_key(&files)?), files })
    }

    /// Reads the files again. If that fails, the certificate stays as it was.
    pub fn reload(&self) -> Result<()> {
        read_certified_key(&self.files).map(|key| self.current.replace(key))
    }

    pub fn path(&self) -> &Path {
        &self.files.certificate
    }

    /// SHA-256, as `openssl x509 -fingerprint -sha256` prints it.
    pub fn fingerprint(&self) -> String {
        fingerprint(&self.current.get().cert[0])
    }

    pub(crate) fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let config = ServerConfig::builder_with_provider(crate::crypto_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(self.clone()));
        Ok(Arc::new(config))
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.get())
    }
}

impl fmt::Debug for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

pub(crate) fn fingerprint(certificate: &CertificateDer<'_>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
    Vec::from_iter(digest.as_ref().iter().map(|byte| format!("{byte:02X}"))).join(":")
}

/// Reads at least one certificate.
pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read_pem(path)?).collect();
    let found = found.with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{} has no certificate in PEM form", path.display());
    Ok(found)
}

fn read_certified_key(files: &CertificateFiles) -> Result<CertifiedKey> {
    let mut chain = read_certificates(&files.certificate)?;
    if let Some(path) = &files.chain {
        chain.extend(read_certificates(path)?);
    }
    let (key_path, certificate_path) = (files.key.display(), files.certificate.display());
    // The parser's error may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&read_pem(&files.key)?).ok();
    let key = key.with_context(|| format!("{key_path} has no unencrypted key in PEM form"))?;
    CertifiedKey::from_der(chain, key, &crate::crypto_provider())
        .with_context(|| format!("cannot use the key {key_path} for {certificate_path}"))
}

/// Reads a file without its byte order mark.
fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec())
}
