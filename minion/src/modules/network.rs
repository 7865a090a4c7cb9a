//! `network.*`: the host's interfaces and addresses, as the kernel lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use brine_matchers::Pattern;
use brine_runtime::config::OneOrMany;
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::exec::{CallContext, functions};
use crate::grains::interfaces::{self as host, Address};

functions! {
    impl Interfaces, IpAddrs;
}

#[derive(Deserialize)]
struct Interfaces {}

impl Function<CallContext, Return> for Interfaces {
    const NAME: &str = "network.interfaces";
    const HELP: &str = "Describes each network interface and its addresses.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(brine_wire::value::to_value(blocking(interfaces).await?)?))
    }
}

#[derive(Deserialize)]
struct IpAddrs {
    interface: Option<OneOrMany<String>>,
    #[serde(default)]
    include_loopback: bool,
    cidr: Option<String>,
    #[serde(rename = "type")]
    kind: Option<Kind>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Public,
    Private,
}

impl Function<CallContext, Return> for IpAddrs {
    const NAME: &str = "network.ip_addrs";
    const HELP: &str = "Lists the IPv4 addresses, of all interfaces or of those that match `interface`. `cidr` \
        and type=public or private narrow them.";

    async fn run(self, _: CallContext) -> Result<Return> {
        Ok(Return::ok(brine_wire::value::to_value(self.pick(&blocking(interfaces).await?)?)?))
    }
}

impl IpAddrs {
    fn pick(&self, interfaces: &BTreeMap<String, Interface>) -> Result<BTreeSet<Ipv4Addr>> {
        let subnet = self.cidr.as_deref().map(subnet).transpose()?;
        let named = self.interface.iter().flat_map(|OneOrMany(texts)| texts);
        let named = Vec::from_iter(named.flat_map(|text| text.split(',')));
        let is_named = |name: &str| {
            named.iter().any(|glob| matches!(Pattern::glob(glob).matches(name), Ok(true)))
        };
        let chosen = interfaces.iter().filter(|(name, _)| named.is_empty() || is_named(name));
        let addresses = chosen.flat_map(|(_, each)| each.inet.iter().chain(&each.secondary));
        Ok(addresses
            .map(|inet| inet.address)
            .filter(|address| !address.is_loopback() || self.include_loopback)
            .filter(|address| subnet.is_none_or(|subnet| subnet.contains(address)))
            .filter(|address| self.kind.is_none_or(|wanted| wanted == kind(*address)))
            .collect())
    }
}

fn subnet(text: &str) -> Result<Ipv4Net> {
    let subnet = text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)).ok();
    subnet
        .with_context(|| format!("`cidr` must be a subnet such as 10.0.0.0/8, and {text:?} is not"))
}

/// Classifies an address as Python does: ranges reserved from the internet are private, but shared
/// address space is public.
fn kind(address: Ipv4Addr) -> Kind {
    let is_reserved =
        matches!(address.octets(), [0 | 240.., ..] | [192, 0, 0, _] | [198, 18..=19, ..]);
    let is_local = address.is_private() || address.is_loopback() || address.is_link_local();
    if is_local || is_reserved || address.is_documentation() { Kind::Private } else { Kind::Public }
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

fn interfaces() -> Result<BTreeMap<String, Interface>> {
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
    use brine_wire::value::{Value, json};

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
        let pick = |arguments: Value| {
            json!(
                brine_wire::value::from_value::<IpAddrs>(arguments)
                    .unwrap()
                    .pick(&sample_interfaces())
                    .unwrap()
            )
        };
        assert_eq!(pick(json!({})), json!(["8.1.1.1", "10.0.0.9", "10.0.0.10"]));
        assert_eq!(
            pick(json!({"interface": "w*,lo", "include_loopback": true})),
            json!(["8.1.1.1", "127.0.0.1"])
        );
        assert_eq!(pick(json!({"cidr": "10.0.0.8/31"})), json!(["10.0.0.9"]));
        assert_eq!(pick(json!({"type": "public", "include_loopback": true})), json!(["8.1.1.1"]));
        assert_eq!(json!(sample_interfaces())["eth0"]["secondary"][0]["address"], "10.0.0.9");
    }
}
