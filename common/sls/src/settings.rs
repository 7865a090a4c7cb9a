//! The settings that say how a state tree is read. A master sends its own to its minions.

use anyhow::{Context, Result};
use brine_runtime::config::Settings;
use brine_wire::value::Value;
use serde::{Deserialize, Serialize};

use crate::tree::TreePath;

brine_runtime::shown_by_name!(TopMerging);

brine_runtime::settings! {
    #[derive(PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    pub struct TreeSettings {
        /// The path of the top file in each environment, for states and for pillar. A minion with a
        /// master uses the master's.
        state_top: String = "top.sls".into(),
        /// The only environment whose top file is used. The master's overrides the minion's.
        state_top_saltenv: Option<String> = None,
        /// How the top files of several environments are combined: merge, same or merge_all. A
        /// minion with a master uses the master's.
        top_file_merging_strategy: TopMerging = TopMerging::Merge,
        /// The environments whose top files are read, in order, and the order in which pillar
        /// environments are merged. A minion with a master uses the master's.
        env_order: Vec<String> = Vec::new(),
        /// With the strategy `same`, the environment whose top file serves those that have none. A
        /// minion with a master uses the master's.
        default_top: String = "base".into(),
        /// True, or a list with `pkg`, to run the package manager once for many pkg states. The
        /// minion's overrides the master's.
        state_aggregate: Option<Value> = None,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TopMerging {
    /// The top file in base covers every environment. Another covers only its own, and only if base
    /// has no section for it.
    Merge,
    /// Each top file covers only its own environment.
    Same,
    /// Every section of every top file counts.
    MergeAll,
}

impl TreeSettings {
    pub fn load(settings: &Settings) -> Result<Self> {
        let tree: Self = settings.section()?;
        tree.top_path().map_err(|why| settings.invalid("state_top", format!("{why:#}")))?;
        if let Some(Value::String(_) | Value::Number(_)) = tree.state_aggregate {
            return Err(settings.invalid("state_aggregate", "expected True, False or a list"));
        }
        Ok(tree)
    }

    /// The settings in effect on a minion whose files come from a master with these.
    pub fn over_minions(&self, minion: &Self) -> Self {
        let own_aggregate = minion.state_aggregate.clone().filter(brine_runtime::python::is_true);
        Self {
            state_top_saltenv: self.state_top_saltenv.clone().or(minion.state_top_saltenv.clone()),
            state_aggregate: own_aggregate.or(self.state_aggregate.clone()),
            ..self.clone()
        }
    }

    pub fn top_path(&self) -> Result<TreePath> {
        let path = TreePath::new(self.state_top.trim_start_matches("salt://"))?;
        Some(path).filter(|path| !path.as_str().is_empty()).context("the top file's path is empty")
    }
}
