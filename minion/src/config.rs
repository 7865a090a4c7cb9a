//! The minion's configuration. Each component declares its own settings, and `Config` collects
//! them.

use anyhow::{Context, Result};
use brine_matchers::Nodegroups;
use brine_outbox::{Outbox, OutboxSettings};
use brine_runtime::config::{Paths, Settings};
use brine_runtime::output::OutputSettings;
use brine_runtime::reloadable::Reloadable;
use brine_runtime::settings;
use brine_sls::tree::EnvironmentRoots;
use brine_wire::MinionId;

use crate::beacons::Beacon;
use crate::daemon::StopSettings;
use crate::grains;
use crate::inventory::InventorySettings;
use crate::jobs::ReturnSettings;
use crate::link::Masters;
use crate::modules::{MineSettings, PillarSettings};
use crate::orders::ConfigEntries;
use crate::schedule::{Startup, Task};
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

/// The settings that SIGHUP reloads.
pub(crate) const RELOADABLE: &[&str] = &[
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
    pub(crate) grains: grains::StaticGrains,
    pub(crate) nodegroups: Reloadable<Nodegroups>,
    pub(crate) sources: Reloadable<Sources>,
    pub(crate) inventory: InventorySettings,
    pub(crate) outbox: OutboxSettings,
    pub(crate) returns: ReturnSettings,
    pub(crate) stop: StopSettings,
    pub(crate) beacons: ConfigEntries<Beacon>,
    pub(crate) schedule: ConfigEntries<Task>,
    pub(crate) startup: Startup,
    pub(crate) mine: MineSettings,
    pub(crate) pillar: PillarSettings,
    pub(crate) file_roots: EnvironmentRoots,
    pub(crate) states: StateSettings,
    pub(crate) output: OutputSettings,
    /// The raw contents of the config files, for `config.get`.
    pub(crate) settings: Settings,
}

impl Config {
    pub(crate) fn read(settings: Settings) -> Result<Self> {
        let host_name = || {
            grains::fqdn().parse().context("the host's name cannot be this minion's id; set `id`")
        };
        let MinionSettings { id, nodegroups } = settings.section()?;
        // Only validated here. A state run reads these settings together with the grains and the
        // pillar.
        settings.section::<Report>()?;
        let config = Self {
            id: id.map_or_else(host_name, Ok)?,
            paths: Paths::new(&settings)?,
            masters: Masters::read(&settings)?,
            grains: grains::StaticGrains::read(&settings)?,
            nodegroups: Reloadable::new(nodegroups),
            sources: Reloadable::new(sources::from_settings(&settings)?),
            inventory: settings.section()?,
            outbox: settings.section()?,
            returns: settings.section()?,
            stop: settings.section()?,
            beacons: Beacon::from_settings(&settings)?,
            schedule: Task::from_settings(&settings)?,
            startup: Startup::read(&settings)?,
            mine: settings.section()?,
            pillar: PillarSettings::read(&settings)?,
            file_roots: EnvironmentRoots::of_files(&settings)?,
            states: settings.section()?,
            output: settings.section()?,
            settings,
        };
        config.settings.check_undeclared()?;
        Ok(config)
    }

    /// Like `read`, but also rejects a malformed nodegroup. At startup, such a nodegroup only fails
    /// the targets that use it.
    pub(crate) fn read_strictly(settings: Settings) -> Result<Self> {
        let config = Self::read(settings)?;
        config.nodegroups.get().check(&config.settings).map(|()| config)
    }

    /// Opens the outbox, which the daemon and all one-shot calls share.
    pub(crate) fn open_outbox(&self) -> Result<Outbox> {
        Outbox::open(&self.paths.data.join("outbox"), &self.outbox, self.masters.recipients())
            .map(|outbox| outbox.with_minion_id(self.id.clone()))
    }
}
