//! The kernel's routes, for the grains and for `network.*`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use brine_wire::value::{Map, Value};
use ipnet::IpNet;

/// The grains look no further for the default route, since a router may have a million.
const MAX_SEARCHED: usize = 10_000;

/// `RTF_REJECT`, which marks a route to nowhere.
const REJECTS: u32 = 0x200;

pub(crate) struct Route {
    pub(crate) destination: IpNet,
    /// Unspecified if the destination is on the link.
    pub(crate) gateway: IpAddr,
    pub(crate) interface: String,
}

impl Route {
    pub(crate) fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }
}

/// The routes of one family. There are none if the kernel lacks the family.
pub(crate) fn list(is_ipv6: bool) -> impl Iterator<Item = Route> {
    let file = File::open(if is_ipv6 { "/proc/net/ipv6_route" } else { "/proc/net/route" }).ok();
    let lines =
        file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    lines.filter_map(|line| parse(&line))
}

fn parse(line: &str) -> Option<Route> {
    let number = |text: &str| u32::from_str_radix(text, 16).ok();
    let v4 = |text: &str| Some(IpAddr::from(Ipv4Addr::from(number(text)?.to_ne_bytes())));
    let v6 = |text: &str| Some(IpAddr::from(Ipv6Addr::from(u128::from_str_radix(text, 16).ok()?)));
    let (destination, gateway, flags, interface) = match Vec::from_iter(line.split_whitespace())[..]
    {
        [interface, address, gateway, flags, _, _, _, mask, _, _, _] => {
            (IpNet::with_netmask(v4(address)?, v4(mask)?).ok()?, v4(gateway)?, flags, interface)
        }
        [address, length, _, _, gateway, _, _, _, flags, interface] => {
            (IpNet::new(v6(address)?, number(length)? as u8).ok()?, v6(gateway)?, flags, interface)
        }
        _ => return None,
    };
    let route = Route { destination, gateway, interface: interface.into() };
    (number(flags)? & REJECTS == 0).then_some(route)
}

/// The default route of IPv4, and that of IPv6.
pub(super) fn defaults() -> [Option<Route>; 2] {
    [false, true].map(|is_ipv6| list(is_ipv6).take(MAX_SEARCHED).find(Route::is_default))
}

/// A gateway grain is the address, or else whether there is a default route.
pub(super) fn grains(defaults: &[Option<Route>; 2]) -> Map {
    let [v4, v6] = defaults.each_ref().map(|route| match route {
        Some(route) if !route.gateway.is_unspecified() => Value::from(route.gateway.to_string()),
        _ => route.is_some().into(),
    });
    let has_any = defaults.iter().any(Option::is_some);
    Map::from_iter([("ip_gw", has_any.into()), ("ip4_gw", v4), ("ip6_gw", v6)])
}
