//! Salt's filters on IP and MAC addresses.

use std::net::IpAddr;

use brine_jinja::{
    Argument, Arguments, Dict, Error, Result, Table, Value, fail, parse_whole, spend,
};
use ipnet::IpNet;

use crate::address::{Address, all_in, host_bits, is_private};

pub(super) const FILTERS: Table = &[
    ("is_ip", |arguments| is_address(arguments, &[4, 6])),
    ("is_ipv4", |arguments| is_address(arguments, &[4])),
    ("is_ipv6", |arguments| is_address(arguments, &[6])),
    ("ipaddr", |arguments| keep_addresses(arguments, &[4, 6])),
    ("ipv4", |arguments| keep_addresses(arguments, &[4])),
    ("ipv6", |arguments| keep_addresses(arguments, &[6])),
    ("ip_host", |arguments| describe(arguments, |it| Ok(it.with_length().to_string().into()))),
    ("network_hosts", |arguments| describe(arguments, hosts)),
    ("network_size", |arguments| {
        describe(arguments, |it| {
            let binary = format!("1{}", "0".repeat(host_bits(it.network()).into()));
            Ok(parse_whole(&binary, 2).unwrap_or_default())
        })
    }),
    ("ipwrap", |arguments| match arguments.bind(["data"])?[0].value()? {
        all if all.as_sequence().is_some() => {
            all.members()?.iter().map(bracketed).collect::<Result<_>>().map(Value::list)
        }
        one => bracketed(one),
    }),
    ("filter_by_networks", filter_by_networks),
    ("mac_str_to_bytes", mac_bytes),
];

/// Like Python, it also accepts an integer.
pub(in crate::template) fn parse(value: &Value) -> Result<Option<Address>> {
    if let Value::Bool(_) | Value::Int(_) | Value::Big(_) = value {
        return Ok(value.plus(&Value::Int(0))?.text()?.parse().ok().map(Address::from_number));
    }
    Ok(Address::parse(&value.text()?))
}

/// An address without a prefix length.
pub(in crate::template) fn single(value: &Value) -> Result<IpAddr> {
    let address = parse(value)?.filter(|it| it.length.is_none());
    address.map(|it| it.ip).ok_or_else(|| Error::new("this is not an IP address"))
}

/// A list of addresses as text.
pub(in crate::template) fn texts(addresses: impl Iterator<Item = IpAddr>) -> Result {
    let text = |ip| spend(256).map(|()| Address::from(ip).to_string().into());
    addresses.map(text).collect::<Result<_>>().map(Value::list)
}

fn version(address: &Address) -> i64 {
    if address.ip.is_ipv4() { 4 } else { 6 }
}

/// Whether an address is of every kind in a comma-separated list. As in Salt, an unknown kind
/// holds.
fn is_of_kinds(address: &Address, options: &Argument) -> Result<bool> {
    let kinds = if options.flag(false)? { options.text()? } else { "" };
    let (ip, is_single) = (address.ip, host_bits(address.network()) == 0);
    Ok(kinds.split(',').all(|kind| match (kind.trim(), ip) {
        ("global" | "public", _) => !is_private(ip),
        ("private", _) => is_private(ip),
        ("link-local" | "linklocal" | "link_local" | "ll", IpAddr::V4(ip)) => ip.is_link_local(),
        ("link-local" | "linklocal" | "link_local" | "ll", IpAddr::V6(ip)) => {
            ip.is_unicast_link_local()
        }
        ("loopback" | "lo", _) => ip.is_loopback() && (ip.is_ipv4() || is_single),
        ("multicast", _) => ip.is_multicast(),
        ("reserved", IpAddr::V4(ip)) => ip.octets()[0] >= 240,
        ("reserved", IpAddr::V6(ip)) => {
            matches!(ip.segments()[0], ..0x2000 | 0x4000..0xfc00 | 0xfe00..0xfe80)
        }
        ("site-local" | "site_local" | "sl", _) => {
            matches!(ip, IpAddr::V6(ip) if ip.segments()[0] & 0xffc0 == 0xfec0)
        }
        ("unspecified", IpAddr::V4(_)) => ip.is_unspecified() && address.length.is_none(),
        ("unspecified", IpAddr::V6(_)) => ip.is_unspecified() && is_single,
        _ => true,
    }))
}

fn is_address(arguments: Arguments, versions: &[i64]) -> Result {
    let [value, options] = arguments.bind(["ip_addr", "options"])?;
    let address = parse(value.value()?)?.filter(|it| versions.contains(&version(it)));
    address.map_or(Ok(false), |it| is_of_kinds(&it, &options)).map(Value::from)
}

fn is_many(value: &Value) -> bool {
    value.as_sequence().is_some() || value.is_lazy()
}

/// The addresses in a text or a list that pass the options, with IPv4 first.
fn select(value: &Value, versions: &[i64], options: &Argument) -> Result<Vec<Address>> {
    let candidates = match is_many(value) {
        true => value.members()?,
        false => Vec::from_iter(value.defined()?.as_str().map(Value::from)),
    };
    let mut found = Vec::new();
    for candidate in &candidates {
        if let Some(address) = parse(candidate)?.filter(|it| versions.contains(&version(it)))
            && is_of_kinds(&address, options)?
        {
            found.push(address);
        }
    }
    found.sort_by_key(version);
    if value.is_lazy() && versions.len() > 1 && !found.is_empty() {
        brine_jinja::note_difference("addresses from a lazy sequence, of which Salt loses some");
    }
    Ok(found)
}

/// A list for a list, and otherwise the only result or `None`.
fn shaped_as(input: &Value, mut results: Vec<Value>) -> Value {
    if is_many(input) { Value::list(results) } else { results.pop().unwrap_or_default() }
}

fn keep_addresses(arguments: Arguments, versions: &[i64]) -> Result {
    let [value, options] = arguments.bind(["value", "options"])?;
    let found = select(value.value()?, versions, &options)?;
    Ok(shaped_as(value.value()?, found.iter().map(|it| it.to_string().into()).collect()))
}

fn describe(arguments: Arguments, describe: fn(Address) -> Result) -> Result {
    let [value, options, version] = arguments.bind(["value", "options", "version"])?;
    let versions = if version.flag(false)? { vec![version.integer()?] } else { vec![4, 6] };
    let found = select(value.value()?, &versions, &options)?;
    if found.is_empty() {
        return Ok(Value::None);
    }
    Ok(shaped_as(value.value()?, found.into_iter().map(describe).collect::<Result<_>>()?))
}

/// Leaves out the first address, and IPv4's broadcast address, unless there are at most two.
fn hosts(address: Address) -> Result {
    let network = address.network();
    let is_reserved =
        |ip: &IpAddr| *ip == network.network() || ip.is_ipv4() && *ip == network.broadcast();
    texts(all_in(network).filter(|ip| host_bits(network) <= 1 || !is_reserved(ip)))
}

fn bracketed(value: &Value) -> Result {
    match parse(value)?.filter(|it| it.ip.is_ipv6()) {
        Some(address) if address.length.is_none() => Ok(format!("[{address}]").into()),
        Some(_) => fail!("an address with a prefix length cannot be put in brackets"),
        None => Ok(value.clone()),
    }
}

fn filter_by_networks(arguments: Arguments) -> Result {
    let [values, networks] = arguments.bind(["values", "networks"])?;
    if matches!(networks.value()?, Value::None) {
        return values.take();
    }
    let network = |value: Result| {
        let network = parse(&value?)?.and_then(|it| it.exact_network());
        network.ok_or_else(|| Error::new("each network must be such as 10.0.0.0/8"))
    };
    let networks = networks.value()?.items()?.map(network).collect::<Result<Vec<IpNet>>>()?;
    // As in Salt, an address is listed once for each network that has it.
    let keep = |all: &Value| {
        let mut kept = Vec::new();
        for address in all.members()? {
            spend(networks.len() * size_of::<Value>())?;
            for network in &networks {
                kept.extend(network.contains(&single(&address)?).then(|| address.clone()));
            }
        }
        Ok(Value::list(kept))
    };
    match values.value()? {
        Value::Dict(all) => {
            let entries = all.iter().map(|(name, addresses)| Ok((name, keep(&addresses)?)));
            Dict::new(entries.collect::<Result<Vec<_>>>()?, false).map(Value::from)
        }
        all if all.as_sequence().is_some() => keep(all),
        _ => Err(values.expected("a list or a map")),
    }
}

fn mac_bytes(arguments: Arguments) -> Result {
    let [address] = arguments.bind(["mac_str"])?;
    let text = address.text()?;
    let separator = text.chars().nth(2).filter(|_| text.len() == 17);
    let digits = text.replace(|c| Some(c) == separator, "");
    match u64::from_str_radix(&digits, 16) {
        Ok(number) if digits.len() == 12 => Ok(Value::bytes(&number.to_be_bytes()[2..])),
        _ => fail!("this is not a MAC address"),
    }
}
