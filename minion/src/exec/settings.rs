//! The settings that execution functions use.

use std::sync::Arc;

use anyhow::Result;
use brine_matchers::Nodegroups;
use brine_outbox::{Outbox, OutboxSettings};
use brine_runtime::config::{Paths, Settings};
use brine_runtime::reloadable::Reloadable;
use brine_sls::settings::TreeSettings;
use brine_sls::tree::EnvironmentRoots;
use brine_states::StateSettings;
use brine_wire::MinionId;

use super::python::Extensions;
use super::{CompoundSettings, DisabledModules};
use crate::client::{Masters, PillarSettings};
use crate::grains::StaticGrains;
use crate::resources::sources::Sources;

pub(crate) struct ExecSettings {
    pub(crate) id: MinionId,
    pub(crate) paths: Paths,
    pub(crate) masters: Arc<Masters>,
    pub(crate) grains: StaticGrains,
    pub(crate) nodegroups: Reloadable<Nodegroups>,
    pub(crate) sources: Reloadable<Sources>,
    pub(crate) outbox: OutboxSettings,
    pub(crate) pillar: PillarSettings,
    pub(crate) file_roots: EnvironmentRoots,
    pub(crate) states: StateSettings,
    pub(crate) disabled: DisabledModules,
    pub(crate) extensions: Extensions,
    pub(crate) compound: CompoundSettings,
    pub(crate) tree: TreeSettings,
    /// The contents of the config files, for `config.get`, and for a module that reads a section of
    /// its own.
    pub(crate) raw: Settings,
}

impl ExecSettings {
    /// Opens the outbox, which the daemon and all one-shot calls share.
    pub(crate) fn open_outbox(&self) -> Result<Outbox> {
        Outbox::open(&self.paths.data.join("outbox"), &self.outbox, self.masters.recipients())
            .map(|outbox| outbox.with_minion_id(self.id.clone()))
    }
}
