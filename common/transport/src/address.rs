//! A host and a port, as settings name them.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use super::LinkError;

/// `host`, `host:port`, an IPv6 address, or `[address]:port`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Address {
    host: String,
    port: Option<u16>,
}

impl Address {
    /// Applies a default port.
    pub fn or_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port: self.port.or(Some(port)) }
    }

    /// Resolves the host name, without caching.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>, LinkError> {
        let found = tokio::net::lookup_host((self.host.as_str(), self.port.unwrap_or(0))).await;
        Ok(found.map_err(|error| LinkError::Unresolved(error.to_string()))?.collect())
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, Some(port)),
            _ => (text, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name =
            !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        if !is_name && host.parse::<Ipv6Addr>().is_err() {
            return Err(format!(
                "{text:?} is not an address; write HOST, HOST:PORT or [IPV6]:PORT"
            ));
        }
        let port = port.map(str::parse::<std::num::NonZeroU16>).transpose();
        let port =
            port.map_err(|_| format!("the port in {text:?} is not a number from 1 to 65535"))?;
        Ok(Self { host: host.to_owned(), port: port.map(Into::into) })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            None => f.write_str(&self.host),
            Some(port) if self.host.contains(':') => write!(f, "[{}]:{port}", self.host),
            Some(port) => write!(f, "{}:{port}", self.host),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_families_take_the_default_port_unless_they_have_their_own() {
        let shown = ["m1", "m2:4507", "10.0.0.1", "::1", "[::1]", "[fd00::2]:9"]
            .map(|text| text.parse::<Address>().unwrap().or_port(4506).to_string());
        assert_eq!(
            shown,
            ["m1:4506", "m2:4507", "10.0.0.1:4506", "[::1]:4506", "[::1]:4506", "[fd00::2]:9"]
        );
        for wrong in ["", "m1:", "m1:0", "m1:99999", "tcp://m1:4506", "m1, m2", ":4506"] {
            assert!(wrong.parse::<Address>().is_err(), "{wrong}");
        }
    }
}
