//! The minion's settings. Each part declares its own, and they are gathered here.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use brine_common::config::{Paths, Settings};
use brine_common::output::OutputSettings;
use brine_common::settings;
use brine_common::tree::Folders;
use brine_wire::{MinionId, ResourceType};

use crate::beacons::Beacon;
use crate::functions::{FunctionSettings, MineSettings, PillarSettings};
use crate::grains;
use crate::inventory::InventorySettings;
use crate::jobs::ReturnSettings;
use crate::link::Masters;
use crate::orders::Orders;
use crate::outbox::{Outbox, OutboxSettings};
use crate::schedule::{Startup, Task};
use crate::sources::{self, Source};
use crate::states::StateSettings;

settings! {
    struct MinionSettings {
        /// The name under which masters know this minion. The default is the host's full name.
        id: Option<MinionId> = None,
    }
}

pub(crate) struct Config {
    pub(crate) id: MinionId,
    pub(crate) paths: Paths,
    pub(crate) masters: Masters,
    pub(crate) grains: grains::Static,
    pub(crate) sources: BTreeMap<ResourceType, Source>,
    pub(crate) inventory: InventorySettings,
    pub(crate) outbox: OutboxSettings,
    pub(crate) returns: ReturnSettings,
    pub(crate) functions: FunctionSettings,
    pub(crate) beacons: Orders<Beacon>,
    pub(crate) schedule: Orders<Task>,
    pub(crate) startup: Startup,
    pub(crate) mine: MineSettings,
    pub(crate) pillar: PillarSettings,
    pub(crate) file_roots: Folders,
    pub(crate) states: StateSettings,
    pub(crate) output: OutputSettings,
    /// The files as they were read, for `config.get`.
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn read(settings: Settings) -> Result<Self> {
        let host_name = || {
            grains::fqdn().parse().context("the host's name cannot be this minion's id; set `id`")
        };
        let config = Self {
            id: settings.section::<MinionSettings>()?.id.map_or_else(host_name, Ok)?,
            paths: Paths::new(&settings)?,
            masters: Masters::read(&settings)?,
            grains: grains::Static::read(&settings)?,
            sources: sources::configured(&settings)?,
            inventory: settings.section()?,
            outbox: settings.section()?,
            returns: settings.section()?,
            functions: settings.section()?,
            beacons: Beacon::configured(&settings)?,
            schedule: Task::configured(&settings)?,
            startup: Startup::read(&settings)?,
            mine: settings.section()?,
            pillar: PillarSettings::read(&settings)?,
            file_roots: Folders::of_files(&settings)?,
            states: settings.section()?,
            output: settings.section()?,
            settings,
        };
        config.settings.check_rest()?;
        Ok(config)
    }

    /// The outbox that the service and every one-shot call share.
    pub(crate) fn open_outbox(&self) -> Result<Outbox> {
        Outbox::open(&self.paths.data.join("outbox"), &self.outbox, self.masters.audience())
            .map(|outbox| outbox.speaking_for(self.id.clone()))
    }
}
