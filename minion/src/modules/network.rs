//! `network.*`: the host's interfaces and addresses, as the kernel lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use brine_matchers::Pattern;
use brine_runtime::config::OneOrMany;
use brine_sls::address::{self, host_bits, is_private};
use brine_wire::value::{Value, json};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::exec::functions;
use crate::grains::interfaces::{self as host, Address};

type Interfaces = BTreeMap<String, Interface>;

/// Globs of interface names, as a list or with commas between them.
type Globs = Option<OneOrMany<String>>;

functions! {
    /// Describes each network interface and its addresses.
    "network.interfaces"(_) {
        interfaces()
    }

    /// Describes the IPv4 addresses of an interface.
    "network.interface"(_, iface: String) {
        Ok(named(&iface)?.inet)
    }

    /// Returns the first IPv4 address of an interface, or empty text.
    "network.interface_ip"(_, iface: String) {
        Ok(named(&iface)?.inet.first().map(|it| it.address.to_string()).unwrap_or_default())
    }

    /// Returns the MAC address of an interface, or empty text.
    "network.hw_addr"(_, iface: String) {
        Ok(named(&iface)?.hwaddr.unwrap_or_default())
    }

    /// The same as network.hw_addr.
    "network.hwaddr"(_, iface: String) {
        Ok(named(&iface)?.hwaddr.unwrap_or_default())
    }

    /// Lists the interfaces that have an IPv4 address that starts with a text.
    "network.ifacestartswith"(_, cidr: String) {
        let all = interfaces()?.into_values().flat_map(|each| each.inet);
        Ok(Vec::from_iter(all.filter(|it| it.address.to_string().starts_with(&cidr)).map(|it| it.label)))
    }

    /// Lists the IPv4 addresses, of all interfaces or of those that match `interface`. `cidr` and
    /// type=public or private narrow them.
    "network.ip_addrs"(_, interface: Globs, #[serde(default)] include_loopback: bool, cidr: Option<String>, r#type: Option<Kind>) {
        narrow(assigned(&interfaces()?, interface, include_loopback, false), cidr, r#type)
    }

    /// The same as network.ip_addrs.
    "network.ipaddrs"(_, interface: Globs, #[serde(default)] include_loopback: bool, cidr: Option<String>, r#type: Option<Kind>) {
        narrow(assigned(&interfaces()?, interface, include_loopback, false), cidr, r#type)
    }

    /// Like network.ip_addrs, for IPv6.
    "network.ip_addrs6"(_, interface: Globs, #[serde(default)] include_loopback: bool, cidr: Option<String>) {
        narrow(assigned(&interfaces()?, interface, include_loopback, true), cidr, None)
    }

    /// The same as network.ip_addrs6.
    "network.ipaddrs6"(_, interface: Globs, #[serde(default)] include_loopback: bool, cidr: Option<String>) {
        narrow(assigned(&interfaces()?, interface, include_loopback, true), cidr, None)
    }

    /// Lists the IPv4 networks that the host is in. With `verbose` it describes each.
    "network.ip_networks"(_, interface: Globs, #[serde(default)] include_loopback: bool, #[serde(default)] verbose: bool) {
        Ok(networks(assigned(&interfaces()?, interface, include_loopback, false), verbose))
    }

    /// Like network.ip_networks, for IPv6.
    "network.ip_networks6"(_, interface: Globs, #[serde(default)] include_loopback: bool, #[serde(default)] verbose: bool) {
        Ok(networks(assigned(&interfaces()?, interface, include_loopback, true), verbose))
    }

    /// Lists the IPv4 networks of all interfaces, or of those named.
    "network.subnets"(_, interfaces: Globs) {
        Ok(networks(assigned(&self::interfaces()?, interfaces, false, false), false))
    }

    /// Lists the IPv6 networks of all interfaces.
    "network.subnets6"(_) {
        Ok(networks(assigned(&interfaces()?, None, false, true), false))
    }

    /// Returns whether the host has an address in a network. An invalid network, such as
    /// 10.0.0.1/8, has none.
    "network.in_subnet"(_, cidr: String) {
        let Some(subnet) = address::Address::parse(&cidr).and_then(|it| it.exact_network()) else {
            return Ok(false);
        };
        let own = assigned(&interfaces()?, None, false, subnet.addr().is_ipv6());
        Ok(own.iter().any(|it| subnet.contains(&it.addr())))
    }

    /// Returns the host's name.
    "network.get_hostname"(_) {
        Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
    }

    /// Returns the host's fully qualified name, from /etc/hosts.
    "network.get_fqdn"(_) {
        Ok(crate::grains::fqdn())
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Public,
    Private,
}

fn named(name: &str) -> Result<Interface> {
    let mut all = interfaces()?;
    all.remove(name).with_context(|| {
        let known = Vec::from_iter(all.into_keys()).join(", ");
        format!("there is no interface {name:?}; the host has {known}")
    })
}

/// The addresses of one family, with their prefix lengths.
fn assigned(
    interfaces: &Interfaces,
    globs: Globs,
    has_loopback: bool,
    is_ipv6: bool,
) -> Vec<IpNet> {
    let globs = globs.iter().flat_map(|OneOrMany(texts)| texts);
    let globs = Vec::from_iter(globs.flat_map(|text| text.split(',')).map(Pattern::glob));
    let is_named = |name: &str| globs.iter().any(|glob| matches!(glob.matches(name), Ok(true)));
    let chosen = interfaces.iter().filter(|(name, _)| globs.is_empty() || is_named(name));
    let all = chosen.flat_map(|(_, each)| {
        let v4 = each.inet.iter().chain(&each.secondary);
        let v4 = v4.map(|it| IpNet::with_netmask(it.address.into(), it.netmask.into()).ok());
        v4.chain(
            each.inet6
                .iter()
                .map(|it| IpNet::new(it.address.into(), it.prefixlen.parse().ok()?).ok()),
        )
    });
    let is_wanted = |ip: IpAddr| ip.is_ipv6() == is_ipv6 && (has_loopback || !ip.is_loopback());
    all.flatten().filter(|it| is_wanted(it.addr())).collect()
}

fn narrow(
    assigned: Vec<IpNet>,
    cidr: Option<String>,
    kind: Option<Kind>,
) -> Result<BTreeSet<IpAddr>> {
    let subnet = cidr.map(|text| {
        let subnet = address::Address::parse(&text).map(|it| it.network());
        subnet.with_context(|| {
            format!("`cidr` must be a subnet such as 10.0.0.0/8, and {text:?} is not")
        })
    });
    let (subnet, all) = (subnet.transpose()?, assigned.iter().map(IpNet::addr));
    Ok(all
        .filter(|ip| subnet.is_none_or(|subnet| subnet.contains(ip)))
        .filter(|ip| kind.is_none_or(|kind| (kind == Kind::Private) == is_private(*ip)))
        .collect())
}

fn networks(assigned: Vec<IpNet>, is_verbose: bool) -> Value {
    let all = BTreeSet::from_iter(assigned.iter().map(IpNet::trunc));
    if !is_verbose {
        return all.iter().map(IpNet::to_string).collect();
    }
    let describe = |network: &IpNet| {
        let size = 1_u128.checked_shl(host_bits(*network).into()).unwrap_or(u128::MAX).to_string();
        let size = brine_runtime::yaml::scalar::resolve(&size);
        let mut about = json!({
            "address": network.addr(), "netmask": network.netmask(), "prefixlen": network.prefix_len(),
        });
        about["num_addresses"] = size.into();
        (network.to_string(), about)
    };
    all.iter().map(describe).collect()
}

#[derive(Default, Serialize)]
struct Interface {
    up: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    hwaddr: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inet: Vec<Inet>,
    /// Additional addresses in a subnet where the interface already has one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    secondary: Vec<Inet>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    inet6: Vec<Inet6>,
}

#[derive(Serialize)]
struct Inet {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    family: Option<&'static str>,
    address: Ipv4Addr,
    netmask: Ipv4Addr,
    broadcast: Option<Ipv4Addr>,
    label: String,
}

#[derive(Serialize)]
struct Inet6 {
    address: Ipv6Addr,
    prefixlen: String,
    scope: &'static str,
}

fn interfaces() -> Result<Interfaces> {
    let listed = host::list().context("cannot list the network interfaces")?;
    Ok(listed.into_iter().map(|(name, each)| (name, Interface::new(each))).collect())
}

impl Interface {
    fn new(listed: host::Interface) -> Self {
        let mut interface = Self { up: listed.is_up, hwaddr: listed.hardware, ..Self::default() };
        listed.addresses.into_iter().for_each(|address| interface.add(address));
        interface
    }

    fn add(&mut self, Address { ip, netmask, broadcast, label }: Address) {
        match (ip, netmask) {
            (IpAddr::V4(address), Some(IpAddr::V4(netmask))) => {
                let broadcast = match broadcast {
                    Some(IpAddr::V4(broadcast)) => Some(broadcast),
                    _ => None,
                };
                self.add_inet(Inet { family: None, address, netmask, broadcast, label });
            }
            (IpAddr::V6(address), Some(IpAddr::V6(netmask))) => {
                let scope = match address {
                    Ipv6Addr::LOCALHOST => "host",
                    _ if address.is_unicast_link_local() => "link",
                    _ => "global",
                };
                let prefixlen = netmask.to_bits().count_ones().to_string();
                self.inet6.push(Inet6 { address, prefixlen, scope });
            }
            _ => {}
        }
    }

    fn add_inet(&mut self, inet: Inet) {
        let subnet = |inet: &Inet| (inet.address & inet.netmask, inet.netmask);
        if self.inet.iter().any(|primary| subnet(primary) == subnet(&inet)) {
            self.secondary.push(Inet { family: Some("inet"), ..inet });
        } else {
            self.inet.push(inet);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample_interfaces() -> BTreeMap<String, Interface> {
        let mut interfaces = BTreeMap::<_, Interface>::new();
        for (name, address) in
            [("lo", "127.0.0.1"), ("eth0", "10.0.0.10"), ("eth0", "10.0.0.9"), ("wan", "8.1.1.1")]
        {
            interfaces.entry(name.to_owned()).or_default().add_inet(Inet {
                family: None,
                address: address.parse().unwrap(),
                netmask: Ipv4Addr::new(255, 0, 0, 0),
                broadcast: None,
                label: name.into(),
            });
        }
        interfaces
    }

    #[test]
    fn addresses_are_in_numeric_order_and_narrowed_by_each_argument() {
        let pick = |globs: &[&str], has_loopback, cidr: Option<&str>, kind| {
            let globs = Some(OneOrMany(globs.iter().map(|it| it.to_string()).collect()));
            let all = assigned(&sample_interfaces(), globs, has_loopback, false);
            json!(narrow(all, cidr.map(String::from), kind).unwrap())
        };
        assert_eq!(pick(&[], false, None, None), json!(["8.1.1.1", "10.0.0.9", "10.0.0.10"]));
        assert_eq!(pick(&["w*,lo"], true, None, None), json!(["8.1.1.1", "127.0.0.1"]));
        assert_eq!(pick(&[], false, Some("10.0.0.8/31"), None), json!(["10.0.0.9"]));
        assert_eq!(pick(&[], true, None, Some(Kind::Public)), json!(["8.1.1.1"]));
        assert_eq!(json!(sample_interfaces())["eth0"]["secondary"][0]["address"], "10.0.0.9");
    }
}
