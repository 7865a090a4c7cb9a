//! A host's names and addresses, determined without network queries.

use std::collections::BTreeSet;
use std::net::IpAddr;

use brine_wire::value::{Map, Value, json};
use indexmap::IndexSet;

use super::interfaces::{Interface, Interfaces};
use super::object;
use super::routes::Route;

/// Returns the canonical name of `hostname` in the text of /etc/hosts, or else `hostname` itself.
/// Ignores names such as `localhost`, which every host has.
pub(super) fn qualified<'a>(hostname: &'a str, hosts: &'a str) -> &'a str {
    let canonical = hosts.lines().filter_map(|line| {
        let mut names = line.split('#').next()?.split_whitespace().skip(1).peekable();
        let first = *names.peek()?;
        names.any(|name| name.eq_ignore_ascii_case(hostname)).then_some(first)
    });
    canonical
        .into_iter()
        .find(|name| !name.starts_with("localhost") && !name.starts_with("ip6-"))
        .unwrap_or(hostname)
}

pub(crate) fn names(hostname: &str, hosts: &str) -> Map {
    let fqdn = qualified(hostname, hosts);
    let (host, domain) = fqdn.split_once('.').unwrap_or((fqdn, ""));
    object(json!({"localhost": hostname, "fqdn": fqdn, "host": host, "domain": domain}))
}

pub(super) fn addresses(interfaces: &Interfaces) -> Map {
    let ips = |each: &Interface, wanted: fn(&IpAddr) -> bool| -> Vec<_> {
        each.addresses.iter().map(|address| address.ip).filter(wanted).collect()
    };
    let all = |wanted: fn(&IpAddr) -> bool| -> BTreeSet<_> {
        interfaces.values().flat_map(|each| ips(each, wanted)).collect()
    };
    let by_name = |wanted: fn(&IpAddr) -> bool| -> Map {
        interfaces.iter().map(|(name, each)| (name.clone(), json!(ips(each, wanted)))).collect()
    };
    let hardware = interfaces
        .iter()
        .filter_map(|(name, each)| Some((name.clone(), each.hardware.clone()?.into())));
    object(json!({
        "ipv4": all(IpAddr::is_ipv4),
        "ipv6": all(IpAddr::is_ipv6),
        "ip_interfaces": by_name(|_| true),
        "ip4_interfaces": by_name(IpAddr::is_ipv4),
        "ip6_interfaces": by_name(IpAddr::is_ipv6),
        "hwaddr_interfaces": hardware.collect::<Map>(),
    }))
}

/// `fqdn_ip4` and `fqdn_ip6`: the addresses of the host's name in /etc/hosts. If it is not there,
/// DNS most likely has those of the interfaces with a default route, so these are used.
pub(super) fn named_addresses(
    hostname: &str,
    hosts: &str,
    interfaces: &Interfaces,
    default_routes: &[Option<Route>],
) -> Map {
    let fqdn = qualified(hostname, hosts);
    let listed = hosts.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse::<IpAddr>().ok()?;
        words.any(|name| name.eq_ignore_ascii_case(fqdn)).then_some(address)
    });
    let mut all = IndexSet::<IpAddr>::from_iter(listed);
    if all.is_empty() {
        let routed = default_routes.iter().flatten().filter_map(|it| interfaces.get(&it.interface));
        all.extend(routed.flat_map(|interface| &interface.addresses).map(|address| address.ip));
        all.retain(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    }
    let (v4, v6): (Vec<IpAddr>, Vec<IpAddr>) = all.into_iter().partition(IpAddr::is_ipv4);
    object(json!({"fqdn_ip4": v4, "fqdn_ip6": v6}))
}

/// The `dns` grain, from the text of resolv.conf.
pub(super) fn resolver(resolv_conf: &str) -> Value {
    let (mut servers, mut options, mut sortlist) = (Vec::new(), Vec::new(), Vec::new());
    let (mut domain, mut search) = ("", Vec::new());
    for line in resolv_conf.lines() {
        let words: Vec<_> =
            line.split_whitespace().take_while(|word| !word.starts_with(['#', ';'])).collect();
        match words[..] {
            ["nameserver", server, ..] if !servers.contains(&server) => servers.push(server),
            ["domain", name, ..] => domain = name,
            ["search", ref names @ ..] => search = names.to_vec(),
            ["sortlist", ref networks @ ..] => sortlist.extend_from_slice(networks),
            ["options", ref words @ ..] => options.extend_from_slice(words),
            _ => {}
        }
    }
    let (v6, v4): (Vec<&str>, Vec<&str>) = servers.iter().partition(|server| server.contains(':'));
    json!({
        "nameservers": servers,
        "ip4_nameservers": v4,
        "ip6_nameservers": v6,
        "sortlist": sortlist,
        "domain": domain,
        "search": search,
        "options": options,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grains::interfaces::Address;

    #[test]
    fn the_hosts_file_qualifies_a_name_but_never_as_localhost() {
        let hosts = "127.0.0.1 localhost web db\n# 10.0.0.9 old.example web\n10.0.0.1\tweb.example.com WEB # db\n";
        let expected = json!({"localhost": "web", "fqdn": "web.example.com", "host": "web", "domain": "example.com"});
        assert_eq!(names("web", hosts), object(expected));
        assert_eq!(qualified("db", hosts), "db");
        assert_eq!(names("db", "")["domain"], "");
    }

    #[test]
    fn addresses_are_listed_by_family_and_by_interface() {
        let interface = |name: &str, hardware: Option<&str>, ips: &[&str]| {
            let addresses = ips.iter().map(|ip| Address {
                ip: ip.parse().unwrap(),
                netmask: None,
                broadcast: None,
                label: name.into(),
            });
            let (hardware, addresses) = (hardware.map(String::from), addresses.collect());
            (name.to_owned(), Interface { is_up: true, hardware, addresses })
        };
        let grains = addresses(&Interfaces::from([
            interface("eth0", Some("02:fc:00:00:00:01"), &["10.0.0.10", "10.0.0.9", "fd00::2"]),
            interface("tun0", None, &["10.0.0.9"]),
        ]));
        let expected = json!({
            "ipv4": ["10.0.0.9", "10.0.0.10"],
            "ipv6": ["fd00::2"],
            "ip_interfaces": {"eth0": ["10.0.0.10", "10.0.0.9", "fd00::2"], "tun0": ["10.0.0.9"]},
            "ip4_interfaces": {"eth0": ["10.0.0.10", "10.0.0.9"], "tun0": ["10.0.0.9"]},
            "ip6_interfaces": {"eth0": ["fd00::2"], "tun0": []},
            "hwaddr_interfaces": {"eth0": "02:fc:00:00:00:01"},
        });
        assert_eq!(grains, object(expected));
    }

    #[test]
    fn the_resolver_has_each_server_once_and_the_last_search_list() {
        let text = "; note\nnameserver 10.0.0.2 # a\nnameserver fd00::1\nnameserver 10.0.0.2\nnameserver\n\
                    search old\nsearch a.example b.example\noptions edns0 ndots:2\n";
        let expected = json!({
            "nameservers": ["10.0.0.2", "fd00::1"], "ip4_nameservers": ["10.0.0.2"],
            "ip6_nameservers": ["fd00::1"], "sortlist": [], "domain": "",
            "search": ["a.example", "b.example"], "options": ["edns0", "ndots:2"],
        });
        assert_eq!(resolver(text), expected);
    }
}
