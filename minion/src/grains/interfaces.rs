//! Lists the host's network interfaces, for the grains and for `network.*`.

use std::net::IpAddr;

use indexmap::IndexMap;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

/// The interfaces by name, in the kernel's order.
pub(crate) type Interfaces = IndexMap<String, Interface>;

#[derive(Default)]
pub(crate) struct Interface {
    pub(crate) is_up: bool,
    /// The MAC address, such as `02:fc:00:00:00:01`.
    pub(crate) hardware: Option<String>,
    pub(crate) addresses: Vec<Address>,
}

pub(crate) struct Address {
    pub(crate) ip: IpAddr,
    pub(crate) netmask: Option<IpAddr>,
    pub(crate) broadcast: Option<IpAddr>,
    /// The interface's name, or an alias such as `eth0:1`.
    pub(crate) label: String,
}

pub(crate) fn list() -> nix::Result<Interfaces> {
    let mut interfaces = Interfaces::new();
    for entry in getifaddrs()? {
        // `eth0:1` is a label on an address of `eth0`.
        let name = entry.interface_name.split(':').next().unwrap_or_default();
        interfaces.entry(name.to_owned()).or_default().add(entry);
    }
    Ok(interfaces)
}

impl Interface {
    fn add(&mut self, entry: InterfaceAddress) {
        self.is_up |= entry.flags.contains(InterfaceFlags::IFF_UP);
        if let Some(ip) = ip_of(entry.address) {
            self.addresses.push(Address {
                ip,
                netmask: ip_of(entry.netmask),
                // The C library repeats the address where there is no broadcast address.
                broadcast: ip_of(entry.broadcast).filter(|it| *it != ip && !it.is_unspecified()),
                label: entry.interface_name,
            });
        } else if let Some(link) = entry.address.as_ref().and_then(|it| it.as_link_addr()) {
            let octets = link.addr().filter(|_| link.halen() == 6);
            self.hardware = octets.map(|it| it.map(|octet| format!("{octet:02x}")).join(":"));
        }
    }
}

fn ip_of(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address?;
    let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|it| it.ip().into()))
}
