//! `mine_functions`, as the settings, the pillar or an argument has it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use brine_common::config::Shown;
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::recipe::{self, Recipe};
use crate::config::Config;
use crate::functions;

const KEY: &str = "mine_functions";

/// What is written under the name of each entry. Only those from the pillar can be wrong.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Definitions(pub(super) BTreeMap<String, Value>);

/// `None` unless it is a map, or a list of names.
fn entries(written: Value) -> Option<BTreeMap<String, Value>> {
    match written {
        Value::Object(all) => Some(all.into_iter().map(|(name, it)| (name.into(), it)).collect()),
        Value::Array(names) => {
            names.iter().map(|it| Some((it.as_str()?.into(), Value::Null))).collect()
        }
        _ => None,
    }
}

impl TryFrom<Value> for Definitions {
    type Error = String;

    fn try_from(written: Value) -> Result<Self, String> {
        let all = entries(written)
            .ok_or("expected a map of functions to their arguments, or a list of names")?;
        for (name, definition) in &all {
            Recipe::defined(name, definition).map_err(|why| format!("`{name}`: {why:#}"))?;
        }
        Ok(Self(all))
    }
}

impl Shown for Definitions {
    fn shown(&self) -> String {
        self.0.shown()
    }
}

impl Definitions {
    /// In the order of `config.merge`: a name here hides the same name under the pillar's `master`,
    /// and that hides one at the top of the pillar.
    pub(super) fn with_pillar(&self, pillar: &Map) -> Result<Self> {
        let mut all = BTreeMap::new();
        for part in [&pillar[KEY], &pillar["master"][KEY]].into_iter().filter(|it| !it.is_null()) {
            let part = entries(part.clone());
            all.extend(part.context("`mine_functions` in pillar is not a map of functions")?);
        }
        all.extend(self.0.clone());
        Ok(Self(all))
    }

    /// The call that an alias stands for. Positional arguments replace the definition's, and keywords
    /// are laid over its own. A call that names no alias stays as it is.
    pub(super) fn resolve_alias(&self, given: Call) -> Result<Call> {
        let Some(definition) = self.0.get(&given.function) else { return Ok(given) };
        let Call { function, args, mut kwargs } =
            recipe::call(&given.function, definition.clone())?;
        kwargs.retain(|(name, _)| given.kwargs.iter().all(|(other, _)| other != name));
        kwargs.extend(given.kwargs);
        Ok(Call { function, args: if given.args.is_empty() { args } else { given.args }, kwargs })
    }
}

/// The way to each entry that cannot run, such as `mine_functions.peers`, and the problem.
pub(crate) fn mine_faults(config: &Config, pillar: &Map) -> Vec<(String, String)> {
    let all = match config.mine.mine_functions.with_pillar(pillar) {
        Ok(all) => all,
        Err(why) => return vec![(KEY.into(), why.to_string())],
    };
    let fault = |(name, definition): (&String, &Value)| {
        let found =
            Recipe::defined(name, definition).and_then(|it| functions::find(&it.call.function));
        Some((format!("{KEY}.{name}"), format!("{:#}", found.err()?)))
    };
    all.0.iter().filter_map(fault).collect()
}
