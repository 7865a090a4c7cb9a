//! `config.get`

use anyhow::Result;
use brine_common::function::Function;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::grains::{self, Fallback, find};
use super::{Host, HostFunction, Return};
use crate::config::Config;

pub(super) const FUNCTIONS: &[HostFunction] = &[HostFunction::of::<Get>()];

#[derive(Deserialize)]
struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    merge: Option<Merge>,
    #[serde(default)]
    omit_opts: bool,
    // A minion has neither to omit.
    #[serde(rename = "omit_pillar")]
    _omit_pillar: Option<bool>,
    #[serde(rename = "omit_master")]
    _omit_master: Option<bool>,
    #[serde(default)]
    omit_grains: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Merge {
    /// Maps are merged at every depth.
    Recurse,
    /// A key at the top hides the same key of a later source whole.
    Overwrite,
}

impl Function<Host, Return> for Get {
    const NAME: &str = "config.get";
    const HELP: &str = "Answers with a setting or else a grain, or a part of one such as `a:b`. \
        merge=recurse lays the settings over the grains.";

    async fn run(self, host: Host) -> Result<Return> {
        let settings = if self.omit_opts { Map::new() } else { settings(&host.config) };
        let mut grains = if self.omit_grains { Map::new() } else { grains::current(&host).await? };
        let find = |values| find(values, &self.key, self.delimiter.as_deref()).cloned();
        let found = match self.merge {
            None => find(&settings).or_else(|| find(&grains)),
            Some(merge) => {
                for (key, value) in settings {
                    let grain = grains.entry(key).or_insert(Value::Null);
                    match merge {
                        Merge::Recurse => grains::merge(grain, value),
                        Merge::Overwrite => *grain = value,
                    }
                }
                find(&grains)
            }
        };
        Ok(Return::ok(found.unwrap_or(self.default.0)))
    }
}

/// What the files say, with the id and the folders as they were worked out.
fn settings(config: &Config) -> Map<String, Value> {
    let (mut settings, paths) = (config.settings.values().clone(), &config.paths);
    for (key, folder) in
        [("cachedir", &paths.data), ("pki_dir", &paths.pki), ("sock_dir", &paths.sockets)]
    {
        settings.insert(key.into(), folder.to_string_lossy().into());
    }
    settings.insert("id".into(), config.id.as_str().into());
    settings
}
