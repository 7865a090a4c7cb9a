//! The minion's configuration. Each component declares its own settings, and `Config` collects
//! them.

use std::sync::Arc;

use anyhow::Result;
use brine_matchers::Nodegroups;
use brine_runtime::config::{Paths, Settings};
use brine_runtime::output::OutputSettings;
use brine_runtime::reloadable::Reloadable;
use brine_runtime::settings;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::EnvironmentRoots;
use brine_states::ReportOptions;

use super::drain::StopSettings;
use super::functions::builtin_functions;
use super::minion_id::minion_id;
use crate::automation::beacons::Beacon;
use crate::automation::entries::ConfigEntries;
use crate::automation::schedule::{ScheduledJob, Startup};
use crate::client::{Masters, PillarSettings};
use crate::exec::python::Extensions;
use crate::exec::{Catalog, DisabledModules, ExecSettings, HostRegistry};
use crate::grains;
use crate::jobs::ReturnSettings;
use crate::modules::mine::MineSettings;
use crate::resources::inventory::InventorySettings;
use crate::resources::sources;

settings! {
    struct MinionSettings {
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
    pub(crate) exec: Arc<ExecSettings>,
    /// The built-in functions, against which the schedule was checked.
    pub(crate) functions: HostRegistry,
    pub(super) inventory: InventorySettings,
    pub(super) returns: ReturnSettings,
    pub(super) stop: StopSettings,
    pub(super) beacons: ConfigEntries<Beacon>,
    pub(super) schedule: ConfigEntries<ScheduledJob>,
    pub(super) startup: Startup,
    pub(super) mine: MineSettings,
    pub(crate) output: OutputSettings,
}

impl Config {
    pub(crate) fn read(settings: Settings) -> Result<Self> {
        let id = minion_id(&settings)?;
        let MinionSettings { nodegroups } = settings.section()?;
        // Only validated here. A state run reads these settings together with the grains and the
        // pillar.
        settings.section::<ReportOptions>()?;
        // The order of these reads is the order of the settings in `--describe`.
        let paths = Paths::new(&settings)?;
        let masters = Arc::new(Masters::read(&settings, id.clone(), paths.clone())?);
        let grains = grains::StaticGrains::read(&settings, &paths.data)?;
        let sources = Reloadable::new(sources::from_settings(&settings)?);
        let inventory = settings.section()?;
        let outbox = settings.section()?;
        let returns = settings.section()?;
        let stop = settings.section()?;
        let functions = builtin_functions();
        let extensions = Extensions::read(&settings, &paths)?;
        let catalog = Catalog::at_startup(&functions, Some(&extensions));
        let beacons = ConfigEntries::read(&settings, &catalog)?;
        let schedule = ConfigEntries::read(&settings, &catalog)?;
        let startup = Startup::read(&settings)?;
        let mine = settings.section()?;
        let pillar = PillarSettings::read(&settings)?;
        let file_roots = EnvironmentRoots::of_files(&settings)?;
        let states = settings.section()?;
        let disabled = DisabledModules::read(&settings)?;
        let compound = settings.section()?;
        let tree = TreeSettings::load(&settings)?;
        let output = settings.section()?;
        settings.check_undeclared()?;

        let nodegroups = Reloadable::new(nodegroups);
        let exec = Arc::new(ExecSettings {
            id,
            paths,
            masters,
            grains,
            nodegroups,
            sources,
            outbox,
            pillar,
            file_roots,
            states,
            disabled,
            extensions,
            compound,
            tree,
            raw: settings,
        });
        Ok(Self {
            exec,
            functions,
            inventory,
            returns,
            stop,
            beacons,
            schedule,
            startup,
            mine,
            output,
        })
    }

    /// Like `read`, but also rejects a malformed nodegroup. At startup, such a nodegroup only fails
    /// the targets that use it.
    pub(crate) fn read_strictly(settings: Settings) -> Result<Self> {
        let config = Self::read(settings)?;
        config.exec.nodegroups.get().check(&config.exec.raw).map(|()| config)
    }
}
