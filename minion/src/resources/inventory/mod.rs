//! Reads the minion's inventories from their sources and uploads them to its masters.
//!
//! For each resource type, `discovery` reads the source into a `file` on disk. For each master
//! session, `sync` runs one `uploader` per type, which sends the chunks that the master is missing.
//! Neither side waits for the other: uploads read from disk, so a slow master does not delay a
//! source. Among the uploaders to one cluster, the holder of the `lease` uploads.

mod discovery;
mod duplicates;
mod file;
mod lease;
mod lookup;
mod preview;
mod renames;
mod sync;
mod type_inventory;
mod upload;
mod uploader;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use brine_runtime::clock::Timestamp;
use brine_runtime::config::Paths;
use brine_runtime::reloadable::Reloadable;
use brine_runtime::{settings, storage};
use brine_wire::{MinionId, ResourceType, Scope};

use super::sources::{Source, Sources};
use crate::grains::StaticGrains;
use discovery::{Discovery, InventoryOrigin};
use type_inventory::TypeInventory;

pub(crate) use preview::preview;
pub(crate) use sync::InventorySync;

settings! {
    pub(crate) struct InventorySettings {
        /// The maximum number of records in a chunk. A typical chunk has a quarter of this.
        resource_register_chunk_size: NonZeroU32 = NonZeroU32::new(10_000).expect("not zero"),
        /// The maximum number of records from one source. Masters have a limit of the same name.
        max_resources: u64 = 20_000_000,
    }
}

impl InventorySettings {
    fn check_count(&self, records: u64) -> Result<()> {
        let limit = self.max_resources;
        ensure!(records <= limit, "there are more than {limit} records; raise max_resources");
        Ok(())
    }
}

/// The inventory of each enabled resource type, and of the minion's own grains.
#[derive(Clone)]
pub(crate) struct Inventories {
    by_type: Reloadable<BTreeMap<ResourceType, Arc<TypeInventory>>>,
    minion: MinionId,
    dir: PathBuf,
    settings: InventorySettings,
    /// The daemon's start time. A type that is not in `by_type` is treated as removed at this time.
    started: Timestamp,
}

impl Inventories {
    /// Opens the inventories saved by the previous run, and starts discovery for every type.
    pub(crate) fn start(
        settings: InventorySettings,
        paths: &Paths,
        minion: &MinionId,
        grains: &StaticGrains,
        sources: &Sources,
    ) -> Result<Self> {
        let inventories = Self {
            by_type: Reloadable::default(),
            minion: minion.clone(),
            dir: paths.data.join("inventories"),
            settings,
            started: Timestamp::now(),
        };

        storage::private_dir(&inventories.dir)?;
        file::remove(&inventories.dir, sources.keys().chain([&ResourceType::minion()]))?;
        sources.iter().for_each(|(rtype, source)| inventories.set(rtype, Some(source)));
        inventories.add(&ResourceType::minion(), InventoryOrigin::Grains(Box::new(grains.clone())));
        Ok(inventories)
    }

    /// Sets a type's source and triggers a read. With `None`, its inventory becomes empty.
    pub(crate) fn set(&self, rtype: &ResourceType, source: Option<&Source>) {
        let origin =
            source.cloned().map(Box::new).map_or(InventoryOrigin::Removed, InventoryOrigin::Source);
        match self.by_type.get().get(rtype) {
            Some(inventory) => {
                inventory.origin.replace(origin);
                inventory.request_refresh();
            }
            None => self.add(rtype, origin),
        }
    }

    fn add(&self, rtype: &ResourceType, origin: InventoryOrigin) {
        let scope = Scope { minion: self.minion.clone(), rtype: rtype.clone() };
        let (dir, settings) = (self.dir.clone(), self.settings.clone());
        let inventory =
            Arc::new(TypeInventory::new(origin, file::InventoryFile::open(&dir, &scope)));
        let mut by_type = BTreeMap::clone(&self.by_type.get());
        by_type.insert(rtype.clone(), inventory.clone());
        self.by_type.replace(by_type);
        let origin = inventory.origin.get();
        tokio::spawn(Discovery { scope, origin, dir, settings, inventory }.run());
    }
}
