//! The settings that say which top files a pillar has, and how its files are merged.

use anyhow::Result;
use brine_runtime::config::Settings;
use serde::Deserialize;

use crate::settings::TreeSettings;
use crate::template::JinjaOptions;
use crate::tree::TreePath;

brine_runtime::shown_by_name!(Strategy);

brine_runtime::settings! {
    #[derive(Copy)]
    pub(super) struct Merging {
        /// How a pillar file is merged over earlier ones: smart or recurse merge maps at every
        /// depth, overwrite or aggregate replace top-level keys, and none reads only base's top
        /// file.
        pillar_source_merging_strategy: Strategy = Strategy::Smart,
        /// Append a pillar list's new items to the earlier list, instead of replacing it.
        pillar_merge_lists: bool = false,
        /// Let the files that a pillar file includes override its own keys.
        pillar_includes_override_sls: bool = false,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Strategy {
    Smart,
    Recurse,
    Overwrite,
    /// Salt merges only values with a tag of the `yamlex` renderer, and replaces the others.
    Aggregate,
    None,
}

#[derive(Clone)]
pub struct Rules {
    /// The path of the top file in each environment.
    pub top: TreePath,
    pub jinja: JinjaOptions,
    /// The environments to merge before the others.
    pub(super) env_order: Vec<String>,
    pub(super) merging: Merging,
}

impl Rules {
    pub(super) fn read(settings: &Settings) -> Result<Self> {
        let tree = TreeSettings::load(settings)?;
        Ok(Self {
            top: tree.top_path()?,
            jinja: tree.jinja_options()?,
            env_order: tree.env_order,
            merging: settings.section()?,
        })
    }
}

impl Merging {
    /// Whether values under the same top-level key are merged, as opposed to replaced.
    pub(super) fn is_recursive(self) -> bool {
        !matches!(self.pillar_source_merging_strategy, Strategy::Overwrite | Strategy::Aggregate)
    }

    pub(super) fn joins_lists(self) -> bool {
        self.pillar_merge_lists && self.pillar_source_merging_strategy != Strategy::None
    }
}
