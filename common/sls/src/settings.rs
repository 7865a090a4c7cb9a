//! The settings that say how a state tree is read. A master sends its own to its minions.

use anyhow::{Context, Result, anyhow, ensure};
use brine_jinja::Syntax;
use brine_runtime::config::Settings;
use brine_wire::value::Value;
use serde::{Deserialize, Serialize};

use crate::template::{self, JinjaOptions};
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
        /// Jinja's options, such as trim_blocks, for top files and for the templates of states and
        /// functions. A minion with a master uses the master's.
        jinja_env: Option<Value> = None,
        /// Jinja's options for the SLS files of states and pillar. A minion with a master uses the
        /// master's.
        jinja_sls_env: Option<Value> = None,
        /// Turn on trim_blocks in both jinja_env and jinja_sls_env.
        jinja_trim_blocks: bool = false,
        /// Turn on lstrip_blocks in both jinja_env and jinja_sls_env.
        jinja_lstrip_blocks: bool = false,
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
        for (name, options) in
            [("jinja_env", &tree.jinja_env), ("jinja_sls_env", &tree.jinja_sls_env)]
        {
            tree.syntax(options.as_ref()).map_err(|why| settings.invalid(name, why.to_string()))?;
        }
        Ok(tree)
    }

    pub fn jinja_options(&self) -> Result<JinjaOptions> {
        Ok(JinjaOptions {
            of_sls: self.syntax(self.jinja_sls_env.as_ref())?.into(),
            of_others: self.syntax(self.jinja_env.as_ref())?.into(),
        })
    }

    fn syntax(&self, options: Option<&Value>) -> Result<Syntax> {
        let mut syntax = Syntax::default();
        if let Some(Value::Object(options)) = options {
            syntax = template::with_options(syntax, options).map_err(|why| anyhow!("{why}"))?;
        } else {
            ensure!(!options.is_some_and(brine_runtime::python::is_true), "expected a map");
        }
        syntax.trim_blocks |= self.jinja_trim_blocks;
        syntax.lstrip_blocks |= self.jinja_lstrip_blocks;
        Ok(syntax)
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
