//! `config.get` and `config.option`

use anyhow::Result;
use brine_common::function::Function;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::{Host, HostFunction, Return, grains, pillar};
use crate::config::Config;
use brine_common::data::{self, Fallback, find};
use brine_common::pillar::mask;

pub(super) const FUNCTIONS: &[HostFunction] =
    &[HostFunction::of::<Get>(), HostFunction::of::<Setting>()];

#[derive(Default, Deserialize)]
struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    merge: Option<Merge>,
    #[serde(default)]
    omit_opts: bool,
    #[serde(default)]
    omit_pillar: bool,
    /// A minion is told none of its master's settings.
    #[serde(rename = "omit_master")]
    _omit_master: Option<bool>,
    #[serde(default)]
    omit_grains: bool,
    unmask: Option<bool>,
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
    const HELP: &str = "Answers with a setting, or else a grain, or else a key of the pillar, or a \
        part of one such as `a:b`. merge=recurse lays the three over one another.";

    async fn run(self, host: Host) -> Result<Return> {
        let settings = if self.omit_opts { Map::new() } else { settings(&host.config) };
        let grains = if self.omit_grains { Map::new() } else { grains::current(&host).await? };
        let find = |values: &_| find(values, &self.key, self.delimiter.as_deref()).cloned();
        if let (None, Some(found)) = (self.merge, find(&settings).or_else(|| find(&grains))) {
            return Ok(Return::ok(found));
        }
        let mut all = Map::new();
        if !self.omit_pillar {
            all.clone_from(&pillar::current(&host, None).await?.values);
        }
        if pillar::is_masked(&host, self.unmask) {
            all.values_mut().for_each(mask);
        }
        if let Some(merge) = self.merge {
            for (key, value) in grains.into_iter().chain(settings) {
                let under = all.entry(key).or_insert(Value::Null);
                match merge {
                    Merge::Recurse => data::merge(under, value),
                    Merge::Overwrite => *under = value,
                }
            }
        }
        Ok(Return::ok(find(&all).unwrap_or(self.default.0)))
    }
}

#[derive(Deserialize)]
struct Setting {
    value: String,
    #[serde(default)]
    default: Fallback,
}

impl Function<Host, Return> for Setting {
    const NAME: &str = "config.option";
    const HELP: &str = "As config.get, for a name that is not split at its colons.";

    async fn run(self, host: Host) -> Result<Return> {
        let (key, default, delimiter) = (self.value, self.default, Some("\0".into()));
        Get { key, default, delimiter, ..Get::default() }.run(host).await
    }
}

/// What the files say, with the id and the folders as they were worked out.
pub(crate) fn settings(config: &Config) -> Map {
    let (mut settings, paths) = (config.settings.values().clone(), &config.paths);
    for (key, folder) in
        [("cachedir", &paths.data), ("pki_dir", &paths.pki), ("sock_dir", &paths.sockets)]
    {
        settings.insert(key, folder.to_string_lossy().into());
    }
    settings.insert("id", config.id.as_str().into());
    settings
}
