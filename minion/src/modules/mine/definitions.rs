//! Parses `mine_functions` from the settings, the pillar or an argument.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use brine_runtime::config::Shown;
use brine_wire::Call;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::function::{self, MineFunction, MineSettings};
use crate::exec::Catalog;

const KEY: &str = "mine_functions";

/// The raw definition of each entry, by name. Only those from the pillar can be invalid.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Definitions(pub(super) BTreeMap<String, Value>);

/// Returns `None` unless the value is a map or a list of names.
fn entries(value: Value) -> Option<BTreeMap<String, Value>> {
    match value {
        Value::Object(all) => Some(all.into_iter().map(|(name, it)| (name.into(), it)).collect()),
        Value::Array(names) => {
            names.iter().map(|it| Some((it.as_str()?.into(), Value::Null))).collect()
        }
        _ => None,
    }
}

impl TryFrom<Value> for Definitions {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let all = entries(value)
            .ok_or("expected a map of functions to their arguments, or a list of names")?;
        for (name, definition) in &all {
            MineFunction::from_definition(name, definition)
                .map_err(|why| format!("`{name}`: {why:#}"))?;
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
    /// Merges in the pillar's definitions with the precedence of `config.merge`: these first, then
    /// those under the pillar's `master` key, then those at the pillar's top level.
    pub(super) fn with_pillar(&self, pillar: &Map) -> Result<Self> {
        let mut all = BTreeMap::new();
        for section in [&pillar[KEY], &pillar["master"][KEY]].into_iter().filter(|it| !it.is_null())
        {
            let section = entries(section.clone());
            all.extend(section.context("`mine_functions` in pillar is not a map of functions")?);
        }
        all.extend(self.0.clone());
        Ok(Self(all))
    }

    /// The result of `mine.valid`. An alias is shown as its function with a list of arguments.
    pub(super) fn valid(&self, functions: &Catalog<'_>) -> Map {
        let describe = |(name, definition): (&String, &Value)| {
            let Call { function, args, kwargs } =
                MineFunction::from_definition(name, definition).ok()?.call;
            functions.ensure_contains(&function).ok()?;
            if function == *name {
                return Some((name.clone(), definition.clone()));
            }
            let keywords = kwargs.into_iter().map(|(key, it)| json!({key: it.value}));
            let arguments = Vec::from_iter(args.into_iter().map(|it| it.value).chain(keywords));
            Some((name.clone(), json!({function: arguments})))
        };
        self.0.iter().filter_map(describe).collect()
    }

    /// Expands an alias into its call. Positional arguments replace the definition's, and keywords
    /// are merged over its keywords. A call that is not an alias is returned unchanged.
    pub(super) fn resolve_alias(&self, given: Call) -> Result<Call> {
        let Some(definition) = self.0.get(&given.function) else { return Ok(given) };
        let Call { function, args, mut kwargs } =
            function::call(&given.function, definition.clone())?;
        kwargs.retain(|(name, _)| given.kwargs.iter().all(|(other, _)| other != name));
        kwargs.extend(given.kwargs);
        Ok(Call { function, args: if given.args.is_empty() { args } else { given.args }, kwargs })
    }
}

/// Returns the path (such as `mine_functions.peers`) and error of each entry that cannot run.
pub(crate) fn mine_errors(
    settings: &MineSettings,
    functions: &Catalog<'_>,
    pillar: &Map,
) -> Vec<(String, String)> {
    let all = match settings.mine_functions.with_pillar(pillar) {
        Ok(all) => all,
        Err(why) => return vec![(KEY.into(), why.to_string())],
    };
    let check = |(name, definition): (&String, &Value)| {
        let found = MineFunction::from_definition(name, definition)
            .and_then(|it| functions.ensure_contains(&it.call.function));
        Some((format!("{KEY}.{name}"), format!("{:#}", found.err()?)))
    };
    all.0.iter().filter_map(check).collect()
}
