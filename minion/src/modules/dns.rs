//! `dig.*` and `dnsutil.*`: DNS lookups.

use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brine_runtime::process::which;
use brine_system::Exec;
use brine_system::command::SystemCommand;

use crate::exec::{BlockingContext, functions};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

functions! {
    /// Lists the IPv4 addresses of a name, with dig.
    "dig.A"(ctx, host: String, nameserver: Option<String>) {
        Dig(ctx, nameserver).addresses(&host, "A")
    }

    /// Lists the IPv6 addresses of a name, with dig.
    "dig.AAAA"(ctx, host: String, nameserver: Option<String>) {
        Dig(ctx, nameserver).addresses(&host, "AAAA")
    }

    /// Returns the name that an alias stands for, with dig.
    "dig.CNAME"(ctx, host: String, nameserver: Option<String>) {
        Ok(Dig(ctx, nameserver).records(&host, "CNAME")?.join("\n"))
    }

    /// Lists the preference and the name of each mail server, or with `resolve` its address.
    "dig.MX"(ctx, domain: String, #[serde(default)] resolve: bool, nameserver: Option<String>) {
        Dig(ctx, nameserver).mail_servers(&domain, resolve)
    }

    /// Lists the addresses of a domain's name servers, or with resolve=False their names.
    "dig.NS"(ctx, domain: String, resolve: Option<bool>, nameserver: Option<String>) {
        Dig(ctx, nameserver).name_servers(&domain, resolve)
    }

    /// Lists the names of an address, with dig.
    "dig.PTR"(ctx, host: String, nameserver: Option<String>) {
        let name = ctx.call_with("network.reverse_ip", [host.into()], [])?.value;
        Dig(ctx, nameserver).records(name.as_str().unwrap_or_default(), "PTR")
    }

    /// Lists the TXT records of a name, with dig.
    "dig.TXT"(ctx, host: String, nameserver: Option<String>) {
        Dig(ctx, nameserver).records(&host, "TXT")
    }

    /// Like dig.A. Without dig it asks the system's resolver.
    "dnsutil.A"(ctx, host: String, nameserver: Option<String>) {
        Dig(ctx, nameserver).addresses_by_any_means(&host, "A")
    }

    /// Like dig.AAAA. Without dig it asks the system's resolver.
    "dnsutil.AAAA"(ctx, host: String, nameserver: Option<String>) {
        Dig(ctx, nameserver).addresses_by_any_means(&host, "AAAA")
    }

    /// The same as dig.MX.
    "dnsutil.MX"(ctx, domain: String, #[serde(default)] resolve: bool, nameserver: Option<String>) {
        Dig(ctx, nameserver).mail_servers(&domain, resolve)
    }

    /// The same as dig.NS.
    "dnsutil.NS"(ctx, domain: String, resolve: Option<bool>, nameserver: Option<String>) {
        Dig(ctx, nameserver).name_servers(&domain, resolve)
    }

    /// Returns the first address of a name that accepts a connection on `port`, or else its first
    /// address. IPv6 is in brackets. This is the `dns_check` filter, whose `safe` has no effect.
    "dnsutil.check"(_, addr: String, port: u16, safe: Option<bool>, ipv6: Option<bool>) {
        let _ = safe;
        let mut all = resolve(&addr, port, ipv6);
        if all.is_empty() && ipv6 == Some(true) {
            all = resolve(&addr, port, Some(false));
        }
        let open = all.iter().find(|it| TcpStream::connect_timeout(it, CONNECT_TIMEOUT).is_ok());
        Ok(match open.or(all.first()).with_context(|| format!("cannot resolve {addr}"))?.ip() {
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => format!("[{ip}]"),
        })
    }
}

/// Asks the system's resolver, for one family or for both. A failure gives no address.
pub(super) fn resolve(host: &str, port: u16, is_ipv6: Option<bool>) -> Vec<SocketAddr> {
    let all = (host, port).to_socket_addrs().into_iter().flatten();
    all.filter(|it| is_ipv6.is_none_or(|wanted| wanted == it.is_ipv6())).collect()
}

/// Runs dig, against a name server if one is given.
struct Dig<'a>(&'a BlockingContext, Option<String>);

impl Dig<'_> {
    /// Fails if no server answers, so that an outage is not mistaken for a name without records.
    fn records(&self, name: &str, kind: &str) -> Result<Vec<String>> {
        let Self(ctx, server) = self;
        let dig = SystemCommand::new("dig").args(server.iter().map(|server| format!("@{server}")));
        let output = ctx.output(dig.args(["+short", "-t", kind, "-q", name]))?;
        Ok(output.lines().filter(|line| !line.starts_with(';')).map(String::from).collect())
    }

    fn addresses(&self, name: &str, kind: &str) -> Result<Vec<IpAddr>> {
        Ok(self.records(name, kind)?.iter().filter_map(|record| record.parse().ok()).collect())
    }

    fn addresses_by_any_means(&self, name: &str, kind: &str) -> Result<Vec<IpAddr>> {
        if self.1.is_some() || which("dig".as_ref()).is_some() {
            return self.addresses(name, kind);
        }
        ensure!(!resolve(name, 0, None).is_empty(), "cannot resolve {name}");
        Ok(resolve(name, 0, Some(kind == "AAAA")).iter().map(SocketAddr::ip).collect())
    }

    fn name_servers(&self, domain: &str, resolves: Option<bool>) -> Result<Vec<String>> {
        let names = self.records(domain, "NS")?;
        if resolves == Some(false) {
            return Ok(names);
        }
        let all = names.iter().map(|name| self.addresses(name, "A")).collect::<Result<Vec<_>>>()?;
        Ok(all.iter().flatten().map(IpAddr::to_string).collect())
    }

    fn mail_servers(&self, domain: &str, resolves: bool) -> Result<Vec<[String; 2]>> {
        let records = self.records(domain, "MX")?;
        let entry = |(preference, name): (&str, &str)| {
            if !resolves {
                return Ok([preference.into(), name.into()]);
            }
            let address = self.addresses(name, "A")?.first().map(IpAddr::to_string);
            Ok([preference.into(), address.with_context(|| format!("{name} has no address"))?])
        };
        records.iter().filter_map(|record| record.split_once(' ')).map(entry).collect()
    }
}
