//! Builds a host's core grains from the output of one shell script.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, anyhow, ensure};
use brine_wire::types::packed;
use brine_wire::value::{Map, json};

use crate::grains::network;
use crate::grains::system::{self, PackageManager, ReleaseFiles, Uname};

/// Well below the record size limit, so that one host cannot make the whole roster fail.
const MAX_BYTES: usize = 64 << 10;

/// Prints each section followed by a NUL. A section is empty if the host does not have it.
pub(super) const SCRIPT: &str = r#"PATH=$PATH:/usr/sbin:/sbin
for flag in s n r v m; do uname -$flag; printf '\000'; done
cat /etc/os-release || cat /usr/lib/os-release; printf '\000'
for file in etc/lsb-release etc/centos-release proc/cpuinfo proc/meminfo etc/hosts etc/machine-id
do cat /$file; printf '\000'; done
ip -o address || ifconfig -a; printf '\000'
cat /etc/debian_version; printf '\000'
dpkg --print-architecture; printf '\000'
rpm --eval '%{_host_cpu}'; printf '\000'"#;

pub(super) fn grains(output: &[u8]) -> Result<Map> {
    let output = String::from_utf8_lossy(output);
    let texts: Vec<_> = output.split_terminator('\0').map(str::trim).collect();
    let texts: [&str; 16] = texts.try_into().map_err(|_| anyhow!("its output is malformed"))?;
    let [kernel, nodename, release, version, machine, rest @ .., debian_version, dpkg, rpm] = texts;
    let [os_release, lsb_release, centos_release, cpuinfo, meminfo, hosts, id, interfaces] = rest;

    let mut grains = system::kernel(&Uname { kernel, nodename, release, version, machine });
    // The remaining parsers are Linux-specific, and would report another system as a Linux with no
    // processors.
    if kernel == "Linux" {
        let releases = ReleaseFiles { os_release, lsb_release, centos_release };
        grains.extend(system::distribution(&releases, machine));
        system::add_packaging_grains(&mut grains, debian_version, |manager| match manager {
            PackageManager::Dpkg => Some(dpkg.into()),
            PackageManager::Rpm => Some(rpm.into()),
        });
        grains.extend(system::processors(cpuinfo));
        grains.extend(system::memory(meminfo));
    }
    grains.extend(network::names(nodename, hosts));
    if !id.is_empty() {
        grains.insert("machine_id", id.into());
    }
    if !interfaces.is_empty() {
        let (v4, v6): (BTreeSet<_>, _) = addresses(interfaces).partition(IpAddr::is_ipv4);
        grains.extend([("ipv4", json!(v4)), ("ipv6", json!(v6))]);
    }
    ensure!(packed::pack(&grains).len() <= MAX_BYTES, "they take more than 64 KiB");
    Ok(grains)
}

/// Both `ip` and `ifconfig` put an address after the word `inet` or `inet6`.
fn addresses(text: &str) -> impl Iterator<Item = IpAddr> {
    let pairs = text.split_whitespace().zip(text.split_whitespace().skip(1));
    pairs.filter(|(label, _)| matches!(*label, "inet" | "inet6")).filter_map(|(_, address)| {
        address.trim_start_matches("addr:").split(['/', '%']).next()?.parse().ok()
    })
}
