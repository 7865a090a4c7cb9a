//! Settings for which masters store each bank, and the check that all members agree on them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_runtime::config::Settings;
use brine_runtime::settings;
use brine_wire::StoreId;
use brine_wire::peer::banks::BankName;
use brine_wire::peer::cluster::PeerState;
use serde::{Deserialize, Serialize};

use super::View;

/// Data that Raft replicates to every member, and that therefore cannot be routed.
const RAFT_DATA: &[&str] = &["keys", "denied_keys", "master_keys", "members", "plans"];

/// The largest batch size. The names of this many rows fit in one message.
const MAX_BATCH_SIZE: usize = 10_000;

settings! {
    struct RoutingSettings {
        /// For each bank, which masters store it: replicate (all), ring (some) or none (only the
        /// writer).
        cluster_cache_routing: BTreeMap<String, Route> = BTreeMap::new(),
        /// How many masters store each key of a bank that is routed by ring.
        cluster_ring_replicas: usize = 2,
        /// The most rows of a bank in one message between masters.
        cluster_cache_replicate_batch_size: usize = 1000,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Route {
    Replicate,
    Ring,
    None,
}

#[derive(Debug, Clone)]
pub(crate) struct Routing {
    configured: BTreeMap<BankName, Route>,
    pub(crate) replicas: usize,
    pub(crate) batch_size: usize,
}

impl Default for Routing {
    fn default() -> Self {
        Self::new(BTreeMap::new(), &RoutingSettings::default())
    }
}

impl Routing {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let section: RoutingSettings = settings.section()?;
        let configured = section.cluster_cache_routing.iter().map(|(name, &route)| {
            let refuse = |why| settings.invalid(&format!("cluster_cache_routing.{name}"), why);
            Ok((routable(name, route).map_err(refuse)?, route))
        });
        let routing = Self::new(configured.collect::<Result<_>>()?, &section);
        ensure!(
            routing.replicas > 0,
            settings.invalid("cluster_ring_replicas", "it must be 1 or more")
        );
        let range = format!("it must be from 1 to {MAX_BATCH_SIZE}");
        ensure!(
            (1..=MAX_BATCH_SIZE).contains(&routing.batch_size),
            settings.invalid("cluster_cache_replicate_batch_size", range)
        );
        Ok(routing)
    }

    pub(crate) fn route(&self, bank: BankName) -> Route {
        let default = if bank == BankName::Jobs { Route::Ring } else { Route::Replicate };
        self.configured.get(&bank).copied().unwrap_or(default)
    }

    /// Describes each bank's routing, for peers to compare with their own.
    pub(super) fn describe_all(&self) -> BTreeMap<String, String> {
        BankName::ALL.map(|bank| (bank.to_string(), self.describe(bank))).into()
    }

    fn new(configured: BTreeMap<BankName, Route>, section: &RoutingSettings) -> Self {
        let replicas = section.cluster_ring_replicas;
        Self { configured, replicas, batch_size: section.cluster_cache_replicate_batch_size }
    }

    fn describe(&self, bank: BankName) -> String {
        match self.route(bank) {
            Route::Replicate => "replicate".into(),
            Route::Ring => format!("ring with cluster_ring_replicas {}", self.replicas),
            Route::None => "none".into(),
        }
    }

    /// Describes how a peer's routing of the bank differs from this master's, if it does.
    fn difference(&self, bank: BankName, peer: &PeerState) -> Option<String> {
        let (local, remote) = (self.describe(bank), peer.routing.get(bank.as_str())?);
        (local != *remote).then(|| format!("routes {bank} by {remote}, and this master by {local}"))
    }

    /// Describes how a peer's routing differs from this master's, if it does.
    pub(crate) fn differences(&self, peer: &PeerState) -> Option<String> {
        let all = Vec::from_iter(BankName::ALL.iter().flat_map(|it| self.difference(*it, peer)));
        (!all.is_empty())
            .then(|| format!("its cluster_cache_routing differs: it {}", all.join("; it ")))
    }
}

impl View {
    /// Whether a member is reachable and routes the bank as this master does.
    pub(crate) fn has_same_routing(&self, store: StoreId, bank: BankName) -> bool {
        let link = self.peer_link(store);
        link.is_some_and(|(_, peer)| self.routing.difference(bank, &peer.state).is_none())
    }

    /// Fails if a reachable member routes the bank differently, because reads might then be
    /// incomplete.
    pub(crate) fn check_routing(&self, bank: BankName) -> Result<(), String> {
        for (_, peer) in self.linked().filter(|(_, peer)| self.is_active_peer(peer.store)) {
            if let Some(how) = self.routing.difference(bank, &peer.state) {
                let member = &peer.member;
                return Err(format!("{member} {how}; give both the same cluster_cache_routing"));
            }
        }
        Ok(())
    }
}

fn routable(name: &str, route: Route) -> Result<BankName, String> {
    match BankName::ALL.into_iter().find(|bank| bank.as_str() == name) {
        Some(BankName::Grains | BankName::ResourceGrains) if route == Route::None => {
            Err("every master needs this bank to resolve targets; use replicate or ring".into())
        }
        Some(bank) => Ok(bank),
        None if RAFT_DATA.contains(&name) => {
            Err("Raft replicates this to every master, and cannot be routed".into())
        }
        None => {
            let banks = BankName::ALL.map(BankName::as_str).join(", ");
            Err(format!("there is no such bank; the banks are {banks}"))
        }
    }
}
