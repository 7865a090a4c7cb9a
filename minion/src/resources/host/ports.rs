//! `builtin: ports`: the listening TCP and UDP sockets of the minion's network namespace.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::accounts::user_name;
use brine_wire::value::json;
use nix::unistd::Uid;

use super::Records;

/// The kernel's states of a TCP socket that listens, and of a UDP socket that has no peer.
const TCP_LISTEN: &str = "0A";
const UDP_UNCONNECTED: &str = "07";

/// A client's UDP socket, such as a resolver's, looks like a server's. One on an unprivileged port
/// is listed only if it stays open for this long.
const MIN_UDP_LIFETIME: Duration = Duration::from_secs(1);
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Socket {
    protocol: &'static str,
    address: SocketAddr,
    uid: u32,
}

/// By inode number.
type Sockets = BTreeMap<u64, Socket>;

/// A process that has a socket open. Among several, the least is shown: the oldest, but a service
/// before the systemd that listens for it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Process {
    is_init: bool,
    started: u64,
    name: String,
}

pub(super) fn list() -> Result<Records> {
    let mut sockets = read_sockets("udp", UDP_UNCONNECTED)?;
    let may_be_client = |it: &Socket| it.address.port() >= FIRST_UNPRIVILEGED_PORT;
    if sockets.values().any(may_be_client) {
        std::thread::sleep(MIN_UDP_LIFETIME);
        let later = read_sockets("udp", UDP_UNCONNECTED)?;
        sockets.retain(|inode, it| !may_be_client(it) || later.contains_key(inode));
    }
    sockets.extend(read_sockets("tcp", TCP_LISTEN)?);

    let processes = find_processes(&sockets);
    let mut all = Vec::from_iter(sockets.iter().map(|(inode, it)| (it, processes.get(inode))));
    all.sort();
    let mut records = Records::new();
    for (Socket { protocol, address, uid }, process) in all {
        // With SO_REUSEPORT, several sockets have one address.
        records.entry(format!("{protocol}/{address}")).or_insert_with(|| {
            let family = if address.is_ipv4() { "ipv4" } else { "ipv6" };
            json!({
                "protocol": protocol,
                "family": family,
                "address": address.ip().to_string(),
                "port": address.port(),
                "process": process.map(|it| &it.name),
                "user": user_name(Uid::from_raw(*uid)),
            })
        });
    }
    Ok(records)
}

fn read_sockets(protocol: &'static str, wanted_state: &str) -> Result<Sockets> {
    let mut sockets = Sockets::new();
    for suffix in ["", "6"] {
        let path = format!("/proc/net/{protocol}{suffix}");
        let context = || format!("cannot read {path}");
        let file = match File::open(&path) {
            Err(error) if suffix == "6" && error.kind() == ErrorKind::NotFound => continue,
            opened => opened.with_context(context)?,
        };
        for line in BufReader::new(file).lines().skip(1) {
            let line = line.with_context(context)?;
            if line.split_whitespace().nth(3) == Some(wanted_state) {
                let socket = parse(protocol, &line);
                let (inode, socket) = socket.with_context(|| format!("{path} has {line:?}"))?;
                sockets.insert(inode, socket);
            }
        }
    }
    Ok(sockets)
}

fn parse(protocol: &'static str, line: &str) -> Option<(u64, Socket)> {
    let [_, local, _, _, _, _, _, uid, _, inode, ..] = Vec::from_iter(line.split_whitespace())[..]
    else {
        return None;
    };
    let (words, port) = local.split_once(':')?;
    // The kernel prints the address as 32-bit words, in the host's byte order.
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    let address = SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?);
    Some((inode.parse().ok()?, Socket { protocol, address, uid: uid.parse().ok()? }))
}

/// The process of each socket, by inode number. Only root sees those of other users.
fn find_processes(sockets: &Sockets) -> BTreeMap<u64, Process> {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut found = BTreeMap::new();
    for dir in entries(Path::new("/proc")).map(|entry| entry.path()) {
        let inodes = entries(&dir.join("fd")).filter_map(|link| {
            let target = fs::read_link(link.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok()
        });
        for inode in inodes.filter(|inode| sockets.contains_key(inode)) {
            if let Some(process) = describe(&dir)
                && found.get(&inode).is_none_or(|other| process < *other)
            {
                found.insert(inode, process);
            }
        }
    }
    found
}

fn describe(dir: &Path) -> Option<Process> {
    let stat = fs::read(dir.join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (pid, rest) = stat.split_once(" (")?;
    let (name, fields) = rest.rsplit_once(") ")?;
    let started = fields.split(' ').nth(19)?.parse().ok()?;
    Some(Process { is_init: pid == "1", started, name: name.into() })
}
