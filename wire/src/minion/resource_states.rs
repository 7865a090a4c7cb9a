//! What a master and a minion agree on for states on resources.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Call, MinionId, ResourceType};

/// Among a type's [`Functions`](super::register::Functions), says that the minion runs each
/// [`StateCall`] for it. An older master does not know the word, and so sends none of them.
pub const HAS_STATES: &str = "@states";

/// Among a type's functions, says that its hosts also have the rest of each [agent's
/// module](is_in_agent_module). Only the hosts that a job's target names get those functions, so
/// that `brine '*' pkg.upgrade` acts on minions alone.
pub const HAS_AGENT: &str = "@agent";

/// Whether the function is in a module that the agent on a roster's host runs as jobs.
pub fn is_in_agent_module(function: &str) -> bool {
    let modules = ["cmd.", "file.", "group.", "pkg.", "service.", "user."];
    // A list of several functions is only for minions.
    !function.contains(',') && modules.iter().any(|module| function.starts_with(module))
}

const FROM_TOP: &str = "state.highstate state.show_highstate state.show_lowstate \
    state.show_state_usage state.show_states state.show_top";

const DIRECT: &str = "pillar.get pillar.item pillar.items pillar.keys pillar.ls state.high \
    state.id_exists state.low state.show_low_sls state.show_sls state.single state.sls \
    state.sls_exists state.sls_id state.template_str state.top";

/// A call that a minion runs for a resource, with the resource's pillar and the state tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StateCall {
    /// The top file selects the states. It runs on a resource that the top file or the job's target
    /// names.
    FromTop,
    /// It runs only on a resource that the job's target names, by its id or with `T@`.
    Direct,
}

impl StateCall {
    pub fn is_name(function: &str) -> bool {
        Self::of(&Call { function: function.into(), ..Call::default() }).is_some()
    }

    pub fn of(call: &Call) -> Option<Self> {
        let is_in = |names: &str| names.split_whitespace().any(|name| name == call.function);
        if ["state.apply", "state.test"].contains(&&*call.function) {
            let keyword = call.kwargs.iter().filter(|(name, _)| name == "mods").map(|(_, it)| it);
            let has_mods = call.args.iter().take(1).chain(keyword).any(|it| !it.value.is_null());
            return Some(if has_mods { Self::Direct } else { Self::FromTop });
        }
        is_in(FROM_TOP).then_some(Self::FromTop).or(is_in(DIRECT).then_some(Self::Direct))
    }
}

/// A resource, with the minion that manages it. It is displayed as `type:id`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceName {
    pub minion: MinionId,
    pub rtype: ResourceType,
    pub id: String,
}

impl fmt::Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.rtype, self.id)
    }
}

/// Asks for the pillar of one of the minion's resources, for the grains that it has registered.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CompileResourcePillar {
    pub rtype: ResourceType,
    pub id: String,
    /// `pillarenv`: the only environment to use.
    pub environment: Option<String>,
}
