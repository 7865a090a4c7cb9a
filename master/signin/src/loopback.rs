//! Tells URLs that need no encryption.

use std::net::IpAddr;

use brine_runtime::url::Url;

pub(crate) fn is_loopback(url: &Url<'_>) -> bool {
    let host = match url.host.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => url.host.split(':').next(),
    };
    host.is_some_and(|host| {
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}
