//! `grains.*`

use anyhow::{Result, bail, ensure};
use brine_common::arguments::Rest;
use brine_common::function::Function;
use brine_common::python;
use brine_common::service::blocking;
use brine_common::target::{KEY_DELIMITER, Pattern, walk};
use brine_wire::jobs::Part;
use brine_wire::{Argument, Record, ResourceType};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::{Host, HostFunction, Process, Return, refresh};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Delkey>(),
    HostFunction::of::<FilterBy>(),
    HostFunction::of::<Get>(),
    HostFunction::of::<Item>(),
    HostFunction::of::<Items>(),
    HostFunction::of::<Ls>(),
    HostFunction::of::<Setval>(),
];

/// The minion's grains. The service has those that it registered, so that a function and a target
/// never disagree.
pub(super) async fn current(host: &Host) -> Result<Map<String, Value>> {
    let Host { config, process, .. } = host.clone();
    blocking(move || {
        let (rtype, id) = (ResourceType::minion(), config.id.as_str());
        if let Process::Service(minion) = process {
            let part = Part { number: 0, rtype: rtype.clone(), chunk: None, ids: id.to_owned() };
            if let Some(own) = minion.inventories.find(&part)?.first() {
                return Ok(Record { id, packed: &own.packed }.grains(&rtype));
            }
        }
        config.grains.load(&config.id)
    })
    .await
}

/// The value at a path such as `a:b:0`.
pub(super) fn find<'a>(
    values: &'a Map<String, Value>,
    path: &str,
    delimiter: Option<&str>,
) -> Option<&'a Value> {
    let mut segments = path.split(delimiter.unwrap_or(KEY_DELIMITER));
    let first = values.get(segments.next()?)?;
    segments.try_fold(first, walk)
}

/// The `default` argument, which is empty text unless it is given.
pub(super) struct Fallback(pub(super) Value);

impl Default for Fallback {
    fn default() -> Self {
        Self("".into())
    }
}

impl<'de> Deserialize<'de> for Fallback {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Value::deserialize(from).map(Self)
    }
}

/// An argument as it was typed.
pub(super) fn text(argument: &Argument) -> String {
    argument.typed.clone().unwrap_or_else(|| python::text(&argument.value))
}

/// Lays `over` on `base`. Maps are merged at every depth, and all else is replaced.
pub(super) fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

#[derive(Deserialize)]
struct Items {}

impl Function<Host, Return> for Items {
    const NAME: &str = "grains.items";
    const HELP: &str = "Answers with all of the minion's grains.";

    async fn run(self, host: Host) -> Result<Return> {
        current(&host).await.map(Return::ok)
    }
}

#[derive(Deserialize)]
struct Ls {}

impl Function<Host, Return> for Ls {
    const NAME: &str = "grains.ls";
    const HELP: &str = "Lists the names of the grains.";

    async fn run(self, host: Host) -> Result<Return> {
        let mut names = Vec::from_iter(current(&host).await?.into_iter().map(|(name, _)| name));
        names.sort();
        Ok(Return::ok(names))
    }
}

#[derive(Deserialize)]
struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    /// Maps always keep their order.
    #[serde(rename = "ordered")]
    _ordered: Option<bool>,
}

impl Function<Host, Return> for Get {
    const NAME: &str = "grains.get";
    const HELP: &str = "Answers with one grain, or a part of one such as `ip4_interfaces:eth0:0`.";

    async fn run(self, host: Host) -> Result<Return> {
        let grains = current(&host).await?;
        let found = find(&grains, &self.key, self.delimiter.as_deref());
        Ok(Return::ok(found.cloned().unwrap_or(self.default.0)))
    }
}

#[derive(Deserialize)]
struct Item {
    args: Rest,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
}

impl Function<Host, Return> for Item {
    const NAME: &str = "grains.item";
    const HELP: &str = "Answers with a map of the grains that are named.";

    async fn run(self, host: Host) -> Result<Return> {
        let grains = current(&host).await?;
        let items = self.args.0.iter().map(text).map(|key| {
            let found = find(&grains, &key, self.delimiter.as_deref());
            (key, found.unwrap_or(&self.default.0).clone())
        });
        Ok(Return::ok(Map::from_iter(items)))
    }
}

#[derive(Deserialize)]
struct FilterBy {
    lookup_dict: Map<String, Value>,
    grain: Option<String>,
    #[serde(default)]
    merge: Value,
    default: Option<String>,
    base: Option<String>,
}

impl Function<Host, Return> for FilterBy {
    const NAME: &str = "grains.filter_by";
    const HELP: &str = "Picks the entry of `lookup_dict` whose key, a glob, matches a grain (os_family \
        unless named), or else the entry `default`. It is laid over the entry `base`, and `merge` over both.";

    async fn run(self, host: Host) -> Result<Return> {
        self.choose(&current(&host).await?).map(Return::ok)
    }
}

impl FilterBy {
    fn choose(self, grains: &Map<String, Value>) -> Result<Value> {
        let values = match find(grains, self.grain.as_deref().unwrap_or("os_family"), None) {
            Some(Value::Array(members)) => members.iter().collect(),
            one => Vec::from_iter(one),
        };
        let entry_for = |value| {
            let text = python::text(value);
            let matches = |key: &str| matches!(Pattern::glob(key).matches(&text), Ok(true));
            let (_, entry) = self.lookup_dict.iter().find(|(key, _)| matches(key))?;
            Some(entry).filter(|entry| !entry.is_null())
        };
        let default = self.lookup_dict.get(self.default.as_deref().unwrap_or("default"));
        let mut chosen =
            values.into_iter().find_map(entry_for).or(default).cloned().unwrap_or_default();
        match self.base.and_then(|base| self.lookup_dict.get(&base)).cloned() {
            Some(base) if chosen.is_null() => chosen = base,
            Some(mut base) if base.is_object() => {
                ensure!(chosen.is_object(), "`base` is a map, so the chosen entry must be one");
                merge(&mut base, chosen);
                chosen = base;
            }
            _ => {}
        }
        // Templates pass `pillar.get` of a key that may be absent, which is empty text.
        if ![json!(null), json!(""), json!({}), json!([]), json!(false)].contains(&self.merge) {
            ensure!(self.merge.is_object(), "`merge` must be a map");
            ensure!(chosen.is_object() || chosen.is_null(), "`merge` needs an entry that is a map");
            merge(&mut chosen, self.merge);
        }
        Ok(chosen)
    }
}

#[derive(Deserialize)]
struct Setval {
    key: String,
    val: Value,
    #[serde(default)]
    destructive: bool,
    /// There is no pillar to refresh.
    #[serde(rename = "refresh_pillar")]
    _refresh_pillar: Option<bool>,
}

impl Function<Host, Return> for Setval {
    const NAME: &str = "grains.setval";
    const HELP: &str = "Sets a grain in the grains file, and returns once the masters have it. With \
        `destructive`, the value None removes it.";

    async fn run(self, host: Host) -> Result<Return> {
        change(&host, self.key.clone(), move |value| {
            *value = Some(self.val.clone()).filter(|val| !(self.destructive && val.is_null()));
            Ok(Return::ok(json!({self.key: self.val})))
        })
        .await
    }
}

#[derive(Deserialize)]
struct Delkey {
    key: String,
    #[serde(default)]
    force: bool,
}

impl Function<Host, Return> for Delkey {
    const NAME: &str = "grains.delkey";
    const HELP: &str = "Removes a grain, or a part such as `a:b`, from the grains file, and returns once \
        the masters know. A list or a map needs `force`.";

    async fn run(self, host: Host) -> Result<Return> {
        let name = self.key.split(KEY_DELIMITER).next().unwrap_or_default().to_owned();
        change(&host, name.clone(), move |grain| {
            let path = Vec::from_iter(self.key.split(KEY_DELIMITER).skip(1));
            let doomed =
                grain.as_ref().and_then(|grain| path.iter().copied().try_fold(grain, walk));
            if !self.force && matches!(doomed, Some(Value::Array(_) | Value::Object(_))) {
                let comment = format!("`{}` is a list or a map; add force=True", self.key);
                let value = json!({"comment": comment, "changes": {}, "result": false});
                return Ok(Return { value, retcode: 1 });
            }
            match path.split_last() {
                None => *grain = None,
                Some(_) if doomed.is_none() => {}
                Some((last, parents)) => {
                    let parent =
                        parents.iter().fold(grain.as_mut(), |value, key| value?.get_mut(key));
                    let Some(Value::Object(parent)) = parent else {
                        bail!("`{}` lies in a list; set the list with grains.setval", self.key);
                    };
                    parent.shift_remove(*last);
                }
            }
            Ok(Return::ok(json!({"comment": "", "changes": {name: grain}, "result": true})))
        })
        .await
    }
}

async fn change(
    host: &Host,
    key: String,
    edit: impl FnOnce(&mut Option<Value>) -> Result<Return> + Send + 'static,
) -> Result<Return> {
    if let Some(answer) = host.ask_service_unless_local().await? {
        return Ok(answer);
    }
    let config = host.config.clone();
    let outcome = blocking(move || config.grains.change(&key, edit)).await?;
    match refresh::register_grains(host).await {
        Ok(()) => Ok(outcome),
        Err(error) => {
            Err(error.context("the grains file was written, but a master lacks the change"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(arguments: Value) -> Result<Value> {
        let grains = json!({"os_family": "Debian", "roles": ["db", "web"], "major": 12});
        serde_json::from_value::<FilterBy>(arguments)?.choose(grains.as_object().unwrap())
    }

    #[test]
    fn filter_by_takes_the_first_glob_for_the_first_member_that_has_one() {
        let table = json!({"w*": 1, "d?": 2, "1[0-9]": 3, "Deb*": 4, "default": 5, "other": 6});
        for (grain, expected) in [("roles", 2), ("major", 3), ("os_family", 4), ("absent", 5)] {
            assert_eq!(choose(json!({"lookup_dict": table, "grain": grain})).unwrap(), expected);
        }
        let other = json!({"lookup_dict": table, "grain": "absent", "default": "other"});
        assert_eq!(choose(other).unwrap(), 6);
        assert_eq!(choose(json!({"lookup_dict": {}, "merge": ""})).unwrap(), Value::Null);
    }

    #[test]
    fn filter_by_merges_maps_at_every_depth_and_replaces_lists() {
        let table = json!({"all": {"a": {"x": 1, "y": [1]}}, "Debian": {"a": {"y": [2]}}});
        let chosen = choose(json!({"lookup_dict": table, "base": "all", "merge": {"a": {"z": 3}}}));
        assert_eq!(chosen.unwrap(), json!({"a": {"x": 1, "y": [2], "z": 3}}));
        assert!(choose(json!({"lookup_dict": table, "merge": "text"})).is_err());
    }
}
