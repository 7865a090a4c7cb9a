//! The minion's inventories, from its sources to its masters.
//!
//! For each type, a `discovery` drains the source into an `edition` on disk. For each link, a
//! `registrar` has a `courier` for each type, whose `upload`s send what the master lacks. Neither
//! waits for the other: a slow master does not hold up a source, and gets its chunks from disk. Of the
//! couriers to one cluster, the one that has the `duty` uploads.

mod courier;
mod discovery;
mod duty;
mod edition;
mod lookup;
mod registrar;
mod repeats;
mod stock;
mod upload;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use anyhow::Result;
use brine_common::{settings, stored};
use brine_wire::{ResourceType, Scope};
use discovery::{Discovery, Origin};
pub(crate) use registrar::Registrar;
use stock::Stock;

use crate::config::Config;
use crate::resources;

settings! {
    pub(crate) struct InventorySettings {
        /// The most records in a chunk. The usual chunk has a quarter of this.
        resource_register_chunk_size: NonZeroU32 = NonZeroU32::new(10_000).expect("not zero"),
        /// The most records that a source may give. Masters have a limit of the same name.
        max_resources: u64 = 20_000_000,
    }
}

/// The stock of each type that is switched on, and of the minion's own grains.
#[derive(Clone)]
pub(crate) struct Inventories(Arc<BTreeMap<ResourceType, Arc<Stock>>>);

impl Inventories {
    /// Opens what the last run left, and begins to discover every type.
    pub(crate) fn start(config: &Config) -> Result<Self> {
        let dir = config.paths.data.join("inventories");
        stored::private_dir(&dir)?;
        edition::sweep(&dir, config.sources.keys().chain([&ResourceType::minion()]))?;
        let sources = config
            .sources
            .iter()
            .map(|(rtype, source)| (rtype.clone(), Origin::Source(source.clone())));
        let origins =
            sources.chain([(ResourceType::minion(), Origin::Grains(config.grains.clone()))]);
        let stocks = origins.map(|(rtype, origin)| {
            let scope = Scope { minion: config.id.clone(), rtype: rtype.clone() };
            let functions = config.sources.get(&rtype).and_then(resources::functions);
            let stock = Arc::new(Stock::new(
                origin.to_string(),
                functions,
                edition::Edition::open(&dir, &scope),
            ));
            let settings = config.inventory.clone();
            tokio::spawn(
                Discovery { scope, origin, dir: dir.clone(), settings, stock: stock.clone() }
                    .repeat(),
            );
            (rtype, stock)
        });
        Ok(Self(Arc::new(stocks.collect())))
    }
}
