//! The functions of `network` and `netaddress` that only calculate.

use std::net::IpAddr;

use brine_jinja::text::hex;
use brine_jinja::{Arguments, Error, Result, Value, fail};
use ipnet::IpNet;

use super::portable::{PortableFunction, function};
use crate::address::{Address, all_in, is_private};
use crate::template::filters::addresses::{parse, single, texts};
use crate::template::filters::maps::record;

pub(super) const FUNCTIONS: &[PortableFunction] = &[
    function(
        "network.calc_net",
        "ip_addr! netmask!",
        "Returns the network that an address is in, given its prefix length or netmask.",
        |arguments| {
            let [address, netmask] = arguments.bind(["ip_addr", "netmask"])?;
            let address = match netmask.or(()) {
                Value::None => address.take()?,
                netmask => format!("{}/{}", address.value()?.text()?, netmask.text()?).into(),
            };
            Ok(network_of(&address)?.to_string().into())
        },
    ),
    function(
        "network.convert_cidr",
        "cidr!",
        "Returns the first address, the netmask and the broadcast address of a network.",
        |arguments| {
            let it = cidr(arguments)?;
            let parts = [
                ("network", it.network()),
                ("netmask", it.netmask()),
                ("broadcast", it.broadcast()),
            ];
            record(parts.map(|(name, ip)| (name, text(ip))))
        },
    ),
    function(
        "network.ip_in_subnet",
        "ip_addr cidr!",
        "Returns whether an address, or any of a list, is in a network. An invalid network, such \
         as 10.0.0.1/8, has none.",
        is_in_subnet,
    ),
    function(
        "network.is_private",
        "ip_addr!",
        "Returns whether an address is reserved from the internet.",
        |arguments| Ok(is_private(address(arguments)?).into()),
    ),
    function(
        "network.is_loopback",
        "ip_addr!",
        "Returns whether an address is a loopback address.",
        |arguments| Ok(address(arguments)?.is_loopback().into()),
    ),
    function(
        "network.reverse_ip",
        "ip_addr!",
        "Returns the name of an address's PTR record.",
        reverse_name,
    ),
    function("network.iphexval", "ip!", "Returns an IPv4 address in hexadecimal.", |arguments| {
        match single(arguments.bind(["ip"])?[0].value()?)? {
            IpAddr::V4(ip) => Ok(format!("{:08X}", ip.to_bits()).into()),
            IpAddr::V6(_) => fail!("this is not an IPv4 address"),
        }
    }),
    function(
        "netaddress.list_cidr_ips",
        "cidr!",
        "Lists every address of a network.",
        |arguments| texts(all_in(cidr(arguments)?)),
    ),
    function("netaddress.cidr_netmask", "cidr!", "Returns a network's netmask.", |arguments| {
        Ok(text(cidr(arguments)?.netmask()))
    }),
    function(
        "netaddress.cidr_broadcast",
        "cidr!",
        "Returns a network's last address.",
        |arguments| Ok(text(cidr(arguments)?.broadcast())),
    ),
];

fn text(ip: IpAddr) -> Value {
    Address::from(ip).to_string().into()
}

fn address(arguments: Arguments) -> Result<IpAddr> {
    single(arguments.bind(["ip_addr"])?[0].value()?)
}

fn cidr(arguments: Arguments) -> Result<IpNet> {
    network_of(arguments.bind(["cidr"])?[0].value()?)
}

fn network_of(address: &Value) -> Result<IpNet> {
    let network = parse(address)?.map(|address| address.network());
    network.ok_or_else(|| Error::new("this is not an address or a network such as 10.0.0.0/8"))
}

fn is_in_subnet(arguments: Arguments) -> Result {
    let [addresses, network] = arguments.bind(["ip_addr", "cidr"])?;
    let Some(network) = parse(network.value()?)?.and_then(|it| it.exact_network()) else {
        return Ok(false.into());
    };
    let addresses = match addresses.take()? {
        all if all.as_sequence().is_some() => all.members()?,
        one => vec![one],
    };
    let mut all = addresses.iter();
    all.try_fold(false, |found, it| Ok(found || network.contains(&single(it)?))).map(Value::from)
}

fn reverse_name(arguments: Arguments) -> Result {
    let (parts, zone) = match address(arguments)? {
        IpAddr::V4(ip) => (ip.octets().map(|octet| octet.to_string()).to_vec(), "in-addr.arpa"),
        IpAddr::V6(ip) => (hex(&ip.octets()).chars().map(String::from).collect(), "ip6.arpa"),
    };
    Ok((String::from_iter(parts.into_iter().rev().map(|part| part + ".")) + zone).into())
}
