//! The minion's settings. Each part declares its own, and they are gathered here.

use anyhow::{Context, Result};
use brine_common::config::{Paths, Settings};
use brine_common::live::Live;
use brine_common::output::OutputSettings;
use brine_common::settings;
use brine_common::target::Nodegroups;
use brine_common::tree::Folders;
use brine_wire::MinionId;

use crate::beacons::Beacon;
use crate::functions::{MineSettings, PillarSettings};
use crate::grains;
use crate::inventory::InventorySettings;
use crate::jobs::ReturnSettings;
use crate::link::Masters;
use crate::orders::Orders;
use crate::outbox::{Outbox, OutboxSettings};
use crate::schedule::{Startup, Task};
use crate::service::StopSettings;
use crate::sources::{self, Sources};
use crate::states::{Report, StateSettings};

settings! {
    struct MinionSettings {
        /// The name under which masters know this minion. The default is the host's full name.
        id: Option<MinionId> = None,
        /// The groups that `N@` names in `match.compound`. A job's target uses the master's.
        nodegroups: Nodegroups = Nodegroups::default(),
    }
}

/// The settings that SIGHUP changes.
pub(crate) const LIVE: &[&str] = &[
    "nodegroups",
    "resource_sources",
    "resource_types",
    "dummy_resource_count",
    "dummy_resource_id_prefix",
];

pub(crate) struct Config {
    pub(crate) id: MinionId,
    pub(crate) paths: Paths,
    pub(crate) masters: Masters,
    pub(crate) grains: grains::Static,
    pub(crate) nodegroups: Live<Nodegroups>,
    pub(crate) sources: Live<Sources>,
    pub(crate) inventory: InventorySettings,
    pub(crate) outbox: OutboxSettings,
    pub(crate) returns: ReturnSettings,
    pub(crate) stop: StopSettings,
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
        let MinionSettings { id, nodegroups } = settings.section()?;
        // A run reads these together with the grains and the pillar.
        settings.section::<Report>()?;
        let config = Self {
            id: id.map_or_else(host_name, Ok)?,
            paths: Paths::new(&settings)?,
            masters: Masters::read(&settings)?,
            grains: grains::Static::read(&settings)?,
            nodegroups: Live::new(nodegroups),
            sources: Live::new(sources::configured(&settings)?),
            inventory: settings.section()?,
            outbox: settings.section()?,
            returns: settings.section()?,
            stop: settings.section()?,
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

    /// Also refuses a malformed nodegroup, which at a start fails only the targets that use it.
    pub(crate) fn read_strictly(settings: Settings) -> Result<Self> {
        let config = Self::read(settings)?;
        config.nodegroups.get().check(&config.settings).map(|()| config)
    }

    /// The outbox that the service and every one-shot call share.
    pub(crate) fn open_outbox(&self) -> Result<Outbox> {
        Outbox::open(&self.paths.data.join("outbox"), &self.outbox, self.masters.audience())
            .map(|outbox| outbox.speaking_for(self.id.clone()))
    }
}
