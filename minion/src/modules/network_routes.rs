//! The `network.*` functions about reaching other hosts.

use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, ensure};
use brine_system::Exec;
use brine_system::command::SystemCommand;
use brine_wire::value::{Value, json};
use serde::Deserialize;

use super::dns::resolve;
use crate::exec::functions;
use crate::grains::routes::{self, Route};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    #[serde(alias = "ipv4")]
    Inet,
    #[serde(alias = "ipv6")]
    Inet6,
}

functions! {
    /// Lists the routes, of both families or of inet or inet6.
    "network.routes"(_, family: Option<Family>) {
        Ok(Vec::from_iter(routes_of(family).map(describe)))
    }

    /// Lists the default routes, of both families or of inet or inet6.
    "network.default_route"(_, family: Option<Family>) {
        Ok(Vec::from_iter(routes_of(family).filter(Route::is_default).map(describe)))
    }

    /// Returns the gateway, interface and source address that packets to an address would use.
    "network.get_route"(ctx, ip: String) {
        let address = ip.parse::<IpAddr>().with_context(|| format!("{ip:?} is not an IP address"))?;
        let line = ctx.output(SystemCommand::new("ip").args(["route", "get"]).arg(address.to_string()))?;
        let after = |word: &str| line.split_whitespace().skip_while(|it| *it != word).nth(1);
        Ok(json!({"destination": ip, "gateway": after("via"), "interface": after("dev"), "source": after("src")}))
    }

    /// Sends four pings, and returns the output or, with `return_boolean`, whether any was answered.
    "network.ping"(ctx, host: String, #[serde(default)] timeout: Value, #[serde(default)] return_boolean: bool) {
        let seconds = timeout.as_f64().filter(|seconds| *seconds > 0.0);
        ensure!(seconds.is_some() || !brine_runtime::python::is_true(&timeout), "`timeout` must be a number of seconds");
        let wait = seconds.into_iter().flat_map(|seconds| ["-W".into(), seconds.to_string()]);
        let result = ctx.run(SystemCommand::new("ping").args(wait).args(["-c", "4", "--"]).arg(host))?;
        Ok(match return_boolean {
            true => Value::from(result.succeeded()),
            false => [result.stdout, result.stderr].join("\n").trim().into(),
        })
    }

    /// Tests whether a TCP port accepts a connection within `timeout` seconds, by default 5.
    "network.connect"(_, host: String, port: u16, proto: Option<String>, timeout: Option<f64>, family: Option<Family>) {
        ensure!(proto.is_none_or(|proto| proto == "tcp"), "`proto` is supported only as tcp");
        let timeout = Duration::try_from_secs_f64(timeout.unwrap_or(5.0)).context("`timeout` is not a length of time")?;
        let (result, comment) = match resolve(&host, port, family.map(|it| it == Family::Inet6)).first() {
            None => (false, format!("{host} cannot be resolved")),
            Some(address) => match TcpStream::connect_timeout(address, timeout) {
                Ok(_) => (true, format!("Connected to {host} at {address}")),
                Err(error) => (false, format!("No connection to {host} at {address}: {error}")),
            },
        };
        Ok(json!({"result": result, "comment": comment}))
    }
}

fn routes_of(family: Option<Family>) -> impl Iterator<Item = Route> {
    let families = family.map_or(vec![Family::Inet, Family::Inet6], |one| vec![one]);
    families.into_iter().flat_map(|family| routes::list(family == Family::Inet6))
}

fn describe(Route { destination, gateway, interface }: Route) -> Value {
    let (family, destination, netmask) = match gateway {
        IpAddr::V4(_) => {
            ("inet", destination.addr().to_string(), destination.netmask().to_string())
        }
        IpAddr::V6(_) => ("inet6", destination.to_string(), String::new()),
    };
    let flags = if gateway.is_unspecified() { "U" } else { "UG" };
    json!({
        "addr_family": family, "destination": destination, "gateway": gateway, "netmask": netmask,
        "flags": flags, "interface": interface,
    })
}
