//! Links to masters: signing on, and for the service, staying on.

mod serve;
mod sign_on;
mod supervisor;
mod trust;
mod visit;

use std::time::Duration;

use anyhow::Result;
use brine_common::config::{OneOrMany, Seconds, Settings};
use brine_common::settings;
use brine_common::transport::Address;
pub(crate) use sign_on::{Caller, Link};
pub(crate) use supervisor::{Links, stay_connected};
use trust::Fingerprint;
pub(crate) use visit::visit;

use crate::outbox::Audience;

settings! {
    struct LinkSettings {
        /// The masters, as HOST or HOST:PORT. The minion is connected to all of them at once.
        master: Option<OneOrMany<Address>> = None,
        /// The port of a master whose address names none.
        master_port: u16 = 4506,
        /// The fingerprints of the keys that masters may have. Without it, each master's first key is trusted.
        master_finger: Option<OneOrMany<Fingerprint>> = None,
        /// Seconds between heartbeats. A link that is silent for three of them is made again.
        heartbeat_interval: Seconds = Seconds::new(5),
    }
}

/// The masters that the settings name.
#[derive(Debug, Clone)]
pub(crate) struct Masters {
    pub(crate) addresses: Vec<Address>,
    fingerprints: Vec<Fingerprint>,
    heartbeat: Duration,
}

impl Masters {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let link: LinkSettings = settings.section()?;
        let named = match link.master {
            Some(OneOrMany(named)) if named.is_empty() => {
                return Err(settings.invalid("master", "it names no master"));
            }
            Some(OneOrMany(named)) => named,
            None => vec!["localhost".parse().map_err(anyhow::Error::msg)?],
        };
        let mut addresses = Vec::new();
        for address in named.iter().map(|address| address.or_port(link.master_port)) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let fingerprints = link.master_finger.map(|OneOrMany(all)| all).unwrap_or_default();
        Ok(Self { addresses, fingerprints, heartbeat: link.heartbeat_interval.0 })
    }

    /// Whom an event is owed to.
    pub(crate) fn audience(&self) -> Audience {
        Audience::All(self.addresses.clone())
    }
}
