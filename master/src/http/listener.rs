//! The API's port: its limits and its certificate.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_http::{Certificate, CertificateFiles, Limits};
use brine_runtime::storage;

use super::settings::ApiSettings;

const MAX_CONNECTIONS: u64 = 8192;

/// The limits for a process that may open this many files.
pub(crate) fn limits(open_files: u64) -> Limits {
    Limits {
        connections: MAX_CONNECTIONS.min(open_files / 4) as usize,
        // A client may open hundreds of streams at once, and each counts until it is authenticated.
        connections_per_address: 1024,
        header_bytes: 32 << 10,
        headers: 100,
        header_time: Duration::from_secs(15),
        stall_time: Duration::from_secs(60),
        keep_alive: true,
    }
}

impl ApiSettings {
    /// `None` if the settings name no certificate, or it is not used.
    pub(crate) fn load_certificate(&self) -> Result<Option<Certificate>> {
        let files = self.certificate.clone().filter(|_| !self.disable_ssl);
        let why =
            "cannot use the API's ssl_crt and ssl_key (without them the master makes its own)";
        files.map(Certificate::load).transpose().context(why)
    }
}

/// Loads the certificate of the settings, or else the master's own, which it makes once.
pub(super) fn certificate(
    settings: &ApiSettings,
    address: SocketAddr,
    pki: &Path,
) -> Result<Certificate> {
    if let Some(certificate) = settings.load_certificate()? {
        return Ok(certificate);
    }
    let (certificate, key) = (pki.join("api.crt"), pki.join("api.key"));
    // The certificate is written last, so a crash cannot leave it without its key.
    if !certificate.try_exists()? {
        let (certificate_pem, key_pem) = Certificate::generate(own_names(settings, address)?)?;
        storage::replace(&key, key_pem.as_bytes())?;
        storage::replace(&certificate, certificate_pem.as_bytes())?;
    }
    let advice = format!("cannot use the API's certificate; delete {}", certificate.display());
    Certificate::load(CertificateFiles { certificate, key, chain: None }).context(advice)
}

/// The names and addresses by which clients may reach this host.
fn own_names(settings: &ApiSettings, address: SocketAddr) -> Result<Vec<String>> {
    let host_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let mut names = vec![host_name, "localhost".into(), "127.0.0.1".into(), "::1".into()];
    if address.ip().is_unspecified() {
        let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
        });
        names.extend(addresses.map(|address| address.to_string()));
    } else {
        names.extend([settings.host.clone(), address.ip().to_string()]);
    }
    names.retain(|name| name.is_ascii() && !name.is_empty());
    names.sort();
    names.dedup();
    Ok(names)
}
