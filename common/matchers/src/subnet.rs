//! Targets by address or network.

use std::net::{IpAddr, Ipv4Addr};

use brine_wire::value::{Map, Value};
use ipnet::IpNet;

use super::error::SpanError;

/// A network. A lone address is the network that holds only it.
#[derive(Debug, Clone, Copy)]
pub struct Subnet(IpNet);

impl Subnet {
    pub(super) fn parse(text: &str) -> Result<Self, SpanError> {
        let (host, mask) =
            text.split_once('/').map_or((text, None), |(host, mask)| (host, Some(mask)));
        let address: IpAddr =
            host.parse().map_err(|_| SpanError::new(0..host.len(), "this is not an IP address"))?;
        let Some(mask) = mask else { return Ok(Self(address.into())) };
        let network = prefix_len(address, mask).and_then(|len| IpNet::new(address, len).ok());
        let network = network.ok_or_else(|| {
            SpanError::new(host.len() + 1..text.len(), "this is neither a prefix length nor a mask")
        })?;
        if network != network.trunc() {
            let reason = format!("host bits are set; the network is {}", network.trunc());
            return Err(SpanError::new(0..host.len(), reason));
        }
        Ok(Self(network))
    }

    /// The grain that has the addresses of this family.
    pub fn grain(&self) -> &'static str {
        if self.0.addr().is_ipv4() { "ipv4" } else { "ipv6" }
    }

    /// A text prefix that every address in the network shares.
    pub fn prefix(&self) -> String {
        let IpNet::V4(network) = self.0 else { return String::new() };
        let fixed = usize::from(network.prefix_len() / 8).min(3);
        network.addr().octets()[..fixed].iter().map(|octet| format!("{octet}.")).collect()
    }

    /// Whether `text` is an address in the network. An IPv6 zone, as in `fe80::1%eth0`, is ignored.
    pub fn contains(&self, text: &str) -> bool {
        let zoned = text.split_once('%').filter(|_| self.0.addr().is_ipv6());
        let address = zoned.map_or(text, |(address, _)| address).parse::<IpAddr>();
        address.is_ok_and(|address| self.0.contains(&address))
    }

    pub(super) fn matches(&self, grains: &Map) -> bool {
        let contains = |value: &Value| value.as_str().is_some_and(|text| self.contains(text));
        match grains.get(self.grain()) {
            Some(Value::Array(addresses)) => addresses.iter().any(contains),
            lone => lone.is_some_and(contains),
        }
    }
}

/// Reads `24`, `255.255.255.0` or `0.0.0.255`.
fn prefix_len(address: IpAddr, mask: &str) -> Option<u8> {
    if mask.bytes().all(|byte| byte.is_ascii_digit()) {
        return mask.parse().ok();
    }
    let mask: Ipv4Addr = mask.parse().ok().filter(|_| address.is_ipv4())?;
    ipnet::ipv4_mask_to_prefix(mask).or_else(|_| ipnet::ipv4_mask_to_prefix(!mask)).ok()
}

#[cfg(test)]
mod tests {
    use brine_wire::value::json;

    use super::*;

    fn matches(subnet: &str, grains: Value) -> bool {
        Subnet::parse(subnet).unwrap().matches(grains.as_object().unwrap())
    }

    #[test]
    fn an_address_matches_however_it_is_spelled() {
        assert!(matches("2001:db8::1", json!({"ipv6": ["2001:0DB8:0:0:0:0:0:1"]})));
        assert!(matches("fe80::1", json!({"ipv6": ["fe80::1%eth0"]})));
        assert!(!matches("2001:db8::1", json!({"ipv6": ["2001:db8::10"]})));
    }

    #[test]
    fn a_grain_may_be_one_address_and_invalid_addresses_are_ignored() {
        assert!(matches("10.0.0.0/0.0.0.255", json!({"ipv4": "10.0.0.7"})));
        assert!(!matches("10.0.0.7", json!({"ipv4": "10.0.0.70"})));
        assert!(matches("10.0.0.0/8", json!({"ipv4": [null, "none", "10.0.0.7"]})));
    }
}
