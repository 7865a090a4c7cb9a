//! IP addresses and networks, parsed, classified and printed as by Python's `ipaddress`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// An address with an optional zone and an optional prefix length.
#[derive(Clone)]
pub struct Address {
    pub ip: IpAddr,
    zone: Option<String>,
    pub length: Option<u8>,
}

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self { ip, zone: None, length: None }
    }
}

impl Address {
    /// After a slash comes a prefix length, or for IPv4 also a netmask or its inverse.
    pub fn parse(text: &str) -> Option<Self> {
        let (host, mask) = text.split_once('/').map_or((text, None), |(a, b)| (a, Some(b)));
        let (ip, zone) = match host.split_once('%') {
            Some((ip, zone)) if !zone.is_empty() && !zone.contains('%') => {
                (IpAddr::V6(ip.parse().ok()?), Some(zone.to_owned()))
            }
            _ => (host.parse().ok()?, None),
        };
        let length = match mask {
            Some(mask) => Some(prefix_length(ip, mask)?),
            None => None,
        };
        Some(Self { ip, zone, length })
    }

    /// A number of up to 32 bits is an IPv4 address.
    pub fn from_number(number: u128) -> Self {
        let narrow = u32::try_from(number).map(|it| IpAddr::from(Ipv4Addr::from(it)));
        narrow.unwrap_or(Ipv6Addr::from(number).into()).into()
    }

    /// The network that the address is in. Without a prefix length, it has only this address.
    pub fn network(&self) -> IpNet {
        let given = self.length.and_then(|length| IpNet::new(self.ip, length).ok());
        given.unwrap_or(self.ip.into()).trunc()
    }

    /// The network, if the address is its first.
    pub fn exact_network(&self) -> Option<IpNet> {
        Some(self.network()).filter(|network| network.addr() == self.ip)
    }

    /// The same address, with the full prefix length if it has none.
    pub fn with_length(self) -> Self {
        Self { length: Some(self.network().prefix_len()), ..self }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            IpAddr::V6(ip) if ip.to_ipv4_mapped().is_some() => {
                let [.., high, low] = ip.segments();
                write!(f, "::ffff:{high:x}:{low:x}")?;
            }
            ip => write!(f, "{ip}")?,
        }
        self.zone.iter().try_for_each(|zone| write!(f, "%{zone}"))?;
        self.length.iter().try_for_each(|length| write!(f, "/{length}"))
    }
}

fn prefix_length(ip: IpAddr, mask: &str) -> Option<u8> {
    if mask.bytes().all(|byte| byte.is_ascii_digit()) {
        return mask.parse().ok().filter(|length| IpNet::new(ip, *length).is_ok());
    }
    let mask = mask.parse::<Ipv4Addr>().ok().filter(|_| ip.is_ipv4())?;
    ipnet::ipv4_mask_to_prefix(mask).or_else(|_| ipnet::ipv4_mask_to_prefix(!mask)).ok()
}

/// Whether an address is in a range that is reserved from the internet. Shared address space,
/// 100.64.0.0/10, is not.
pub fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            let is_special = matches!(
                ip.octets(),
                [0 | 240.., ..] | [192, 0, 0, ..=7 | 170 | 171] | [198, 18 | 19, ..]
            );
            let is_local = ip.is_private() || ip.is_loopback() || ip.is_link_local();
            is_special || is_local || ip.is_documentation()
        }
        IpAddr::V6(ip) => {
            let is_special = matches!(
                ip.segments(),
                [0x100, 0, 0, 0, ..]
                    | [0x2001, ..=0x1ff | 0xdb8, ..]
                    | [0, 0, 0, 0, 0, 0, 0, 0 | 1]
            );
            is_special || ip.is_unique_local() || ip.is_unicast_link_local()
        }
    }
}

/// Every address of a network, in order.
pub fn all_in(network: IpNet) -> impl Iterator<Item = IpAddr> {
    let (first, last) = (network.network(), network.broadcast());
    let next = move |ip: &IpAddr| match *ip {
        _ if *ip == last => None,
        IpAddr::V4(ip) => Some(Ipv4Addr::from(ip.to_bits() + 1).into()),
        IpAddr::V6(ip) => Some(Ipv6Addr::from(ip.to_bits() + 1).into()),
    };
    std::iter::successors(Some(first), next)
}

/// The number of bits that tell a network's addresses apart.
pub fn host_bits(network: IpNet) -> u8 {
    network.max_prefix_len() - network.prefix_len()
}
