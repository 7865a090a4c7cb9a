//! HTTP and TLS for the master and its clients, with bounds.

mod certificate;
mod client;
mod connections;
mod server;

pub use certificate::{Certificate, CertificateFiles};
pub use client::{Trust, agent, certificate_problem, client_config};
pub use connections::{Connection, network_of};
pub use server::{Limits, Server};

#[expect(deprecated, reason = "ring has no post-quantum key exchange; aws-lc is slow to build")]
fn crypto_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
