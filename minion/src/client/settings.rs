//! The settings that name the masters, and say how to reach and trust them.

use std::time::Duration;

use anyhow::Result;
use brine_outbox::Recipients;
use brine_runtime::config::{OneOrMany, Paths, Seconds, Settings};
use brine_runtime::settings;
use brine_transport::Address;
use brine_wire::MinionId;
use serde::Deserialize;

use super::failover::Failover;
use super::trust::Fingerprint;

const HEARTBEAT: Duration = Duration::from_secs(5);

/// An unresponsive master is dropped within four intervals, which leaves 4 s of the 10 s failover
/// target to find another.
const FAILOVER_HEARTBEAT: Duration = Duration::from_millis(1500);

const FAILBACK_SECONDS: u32 = 30;

settings! {
    struct LinkSettings {
        /// The masters, as HOST or HOST:PORT: one or a list. The default is localhost.
        master: Option<OneOrMany<Address>> = None,
        /// `str` keeps a link to every master, and `failover` to one at a time. `disable` makes every brine-call local.
        master_type: MasterType = MasterType::Str,
        /// Under failover, shuffle the masters.
        random_master: bool = false,
        /// Under failover, go back to the first master when it answers again.
        master_failback: bool = false,
        /// Seconds between failback attempts. 0 means the default.
        master_failback_interval: u32 = FAILBACK_SECONDS,
        /// The port of a master whose address names none.
        master_port: u16 = 4506,
        /// The fingerprints of the keys that masters may have, or had before a rotation. Without it, each master's first key is trusted.
        master_finger: Option<OneOrMany<Fingerprint>> = None,
        /// Seconds between heartbeats. A link that is silent for three intervals is reconnected.
        /// The default is 5, or 1.5 under failover.
        heartbeat_interval: Option<Seconds> = None,
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MasterType {
    Str,
    Failover,
    Disable,
}

brine_runtime::shown_by_name!(MasterType);

/// The configured masters, and this minion's identity towards them.
#[derive(Debug, Clone)]
pub(crate) struct Masters {
    pub(crate) addresses: Vec<Address>,
    pub(super) minion: MinionId,
    pub(super) paths: Paths,
    pub(super) fingerprints: Vec<Fingerprint>,
    pub(super) heartbeat: Duration,
    /// Whether `master_type` forbids connecting to them.
    pub(crate) are_disabled: bool,
    /// Set if the masters are used one at a time.
    pub(crate) failover: Option<Failover>,
}

impl Masters {
    pub(crate) fn read(settings: &Settings, minion: MinionId, paths: Paths) -> Result<Self> {
        let link: LinkSettings = settings.section()?;
        let configured = match link.master {
            Some(OneOrMany(configured)) if configured.is_empty() => {
                return Err(settings.invalid("master", "it names no master"));
            }
            Some(OneOrMany(configured)) => configured,
            None => vec!["localhost".parse().map_err(anyhow::Error::msg)?],
        };
        let mut addresses = Vec::new();
        for address in configured.iter().map(|address| address.or_port(link.master_port)) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let fingerprints = link.master_finger.map(|OneOrMany(all)| all).unwrap_or_default();
        let interval = Some(link.master_failback_interval).filter(|&seconds| seconds > 0);
        let interval = Duration::from_secs(interval.unwrap_or(FAILBACK_SECONDS).into());
        let failover = (link.master_type == MasterType::Failover).then_some(Failover {
            shuffled: link.random_master,
            failback: link.master_failback.then_some(interval),
        });
        let default_heartbeat = if failover.is_some() { FAILOVER_HEARTBEAT } else { HEARTBEAT };
        let heartbeat =
            link.heartbeat_interval.map_or(default_heartbeat, |Seconds(interval)| interval);
        let are_disabled = link.master_type == MasterType::Disable;
        Ok(Self { addresses, minion, paths, fingerprints, heartbeat, are_disabled, failover })
    }

    pub(crate) fn uses_failover(&self) -> bool {
        self.failover.is_some()
    }

    /// Which masters must receive each event.
    pub(crate) fn recipients(&self) -> Recipients {
        if self.uses_failover() {
            Recipients::AnyOne
        } else {
            Recipients::All(self.addresses.clone())
        }
    }
}
