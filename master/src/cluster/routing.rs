//! Which masters keep each bank: the settings, and the check that all members have the same.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_common::config::Settings;
use brine_common::settings;
use brine_wire::StoreId;
use brine_wire::banks::BankName;
use brine_wire::cluster::Greeting;
use serde::{Deserialize, Serialize};

use super::View;

/// What consensus keeps, which every member must have.
const CONSENSUS: &[&str] = &["keys", "denied_keys", "master_keys", "members", "plans"];

/// The names of this many rows fit in one message.
const LARGEST_BATCH: usize = 10_000;

settings! {
    struct RoutingSettings {
        /// For each bank, who keeps it: replicate (every master), ring (some) or none (the writer).
        cluster_cache_routing: BTreeMap<String, Route> = BTreeMap::new(),
        /// How many masters keep each key of a bank that is routed by ring.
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
    chosen: BTreeMap<BankName, Route>,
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
        let chosen = section.cluster_cache_routing.iter().map(|(name, &route)| {
            let refuse = |why| settings.invalid(&format!("cluster_cache_routing.{name}"), why);
            Ok((routable(name, route).map_err(refuse)?, route))
        });
        let routing = Self::new(chosen.collect::<Result<_>>()?, &section);
        ensure!(
            routing.replicas > 0,
            settings.invalid("cluster_ring_replicas", "it must be 1 or more")
        );
        let range = format!("it must be from 1 to {LARGEST_BATCH}");
        ensure!(
            (1..=LARGEST_BATCH).contains(&routing.batch_size),
            settings.invalid("cluster_cache_replicate_batch_size", range)
        );
        Ok(routing)
    }

    pub(crate) fn route(&self, bank: BankName) -> Route {
        let default = if bank == BankName::Jobs { Route::Ring } else { Route::Replicate };
        self.chosen.get(&bank).copied().unwrap_or(default)
    }

    /// What peers compare with their own: for each bank, all that decides who keeps it.
    pub(super) fn in_words(&self) -> BTreeMap<String, String> {
        BankName::ALL.map(|bank| (bank.to_string(), self.words(bank))).into()
    }

    fn new(chosen: BTreeMap<BankName, Route>, section: &RoutingSettings) -> Self {
        let replicas = section.cluster_ring_replicas;
        Self { chosen, replicas, batch_size: section.cluster_cache_replicate_batch_size }
    }

    fn words(&self, bank: BankName) -> String {
        match self.route(bank) {
            Route::Replicate => "replicate".into(),
            Route::Ring => format!("ring with cluster_ring_replicas {}", self.replicas),
            Route::None => "none".into(),
        }
    }

    /// How a peer's settings for the bank differ from these, if they do.
    fn difference(&self, bank: BankName, peer: &Greeting) -> Option<String> {
        let (own, theirs) = (self.words(bank), peer.routing.get(bank.as_str())?);
        (own != *theirs).then(|| format!("routes {bank} by {theirs}, and this master by {own}"))
    }

    /// How a peer's settings differ from these, if they do.
    pub(crate) fn differences(&self, peer: &Greeting) -> Option<String> {
        let all = Vec::from_iter(BankName::ALL.iter().flat_map(|it| self.difference(*it, peer)));
        (!all.is_empty())
            .then(|| format!("its cluster_cache_routing differs: it {}", all.join("; it ")))
    }
}

impl View {
    /// Whether a member is within reach, and routes the bank as this master does.
    pub(crate) fn shares(&self, store: StoreId, bank: BankName) -> bool {
        let fellow = self.fellow(store);
        fellow.is_some_and(|(_, peer)| self.routing.difference(bank, &peer.greeting).is_none())
    }

    /// Fails if a member within reach routes the bank otherwise, since no answer is then sure to
    /// be whole.
    pub(crate) fn check_routing(&self, bank: BankName) -> Result<(), String> {
        for (_, peer) in self.linked().filter(|(_, peer)| self.is_fellow(peer.store)) {
            if let Some(how) = self.routing.difference(bank, &peer.greeting) {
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
        None if CONSENSUS.contains(&name) => {
            Err("this is kept by consensus on every master, and cannot be routed".into())
        }
        None => {
            let banks = BankName::ALL.map(BankName::as_str).join(", ");
            Err(format!("there is no such bank; the banks are {banks}"))
        }
    }
}
