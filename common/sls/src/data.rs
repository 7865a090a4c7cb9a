//! Path lookup and merging for user data, such as grains and pillar.

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use brine_matchers::{KEY_DELIMITER, walk};
use brine_runtime::arguments::Rest;
use brine_runtime::python;
use brine_wire::Argument;
use brine_wire::value::{Map, Value, json};
use serde::{Deserialize, Deserializer};

use crate::filter_by::{DEFAULT_ENTRY, DEFAULT_GRAIN, key_matches};

/// The value at a path such as `a:b:0`.
pub fn find<'a>(values: &'a Map, path: &str, delimiter: Option<&str>) -> Option<&'a Value> {
    let mut segments = path.split(delimiter.unwrap_or(KEY_DELIMITER));
    let first = values.get(segments.next()?)?;
    segments.try_fold(first, |value, segment| {
        number_key_in_list(value, segment).or_else(|| walk(value, segment))
    })
}

/// In a list of maps, a number is tried as a key before it is tried as an index.
fn number_key_in_list<'a>(list: &'a Value, segment: &str) -> Option<&'a Value> {
    let mut entries =
        list.as_array()?.iter().filter_map(|it| it.as_object()?.get_key_value(segment));
    entries.find(|(key, _)| !key.is_text()).map(|(_, value)| value)
}

/// The settings of Salt's modules that `config.get` finds if nothing else has the name.
pub fn module_defaults() -> &'static Map {
    static PARSED: LazyLock<Map> = LazyLock::new(|| {
        let json = include_str!("module_defaults.json");
        brine_wire::value::text::parse(json)
            .ok()
            .and_then(|it| it.as_object().cloned())
            .expect("it is a map")
    });
    &PARSED
}

/// The `default` argument, which is the empty string if omitted.
pub struct Fallback(pub Value);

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
pub fn text(argument: &Argument) -> String {
    argument.typed.clone().unwrap_or_else(|| python::text(&argument.value))
}

/// Merges `over` into `base`. Maps merge recursively, and everything else is replaced.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

/// The arguments of `grains.get`.
#[derive(Deserialize)]
pub struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    /// Ignored: maps always keep their order.
    #[serde(rename = "ordered")]
    _ordered: Option<bool>,
}

impl Get {
    pub fn lookup(self, values: &Map) -> Value {
        find(values, &self.key, self.delimiter.as_deref()).cloned().unwrap_or(self.default.0)
    }
}

/// The arguments of `grains.item`.
#[derive(Deserialize)]
pub struct Item {
    args: Rest,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
}

impl Item {
    pub fn lookup(self, values: &Map) -> Value {
        let items = self.args.0.iter().map(text).map(|key| {
            let found = find(values, &key, self.delimiter.as_deref());
            (key, found.unwrap_or(&self.default.0).clone())
        });
        items.collect()
    }
}

/// The arguments of `grains.filter_by`.
#[derive(Deserialize)]
pub struct FilterBy {
    lookup_dict: Map,
    grain: Option<String>,
    #[serde(default)]
    merge: Value,
    default: Option<String>,
    base: Option<String>,
}

impl FilterBy {
    pub fn choose(self, grains: &Map) -> Result<Value> {
        let values = match find(grains, self.grain.as_deref().unwrap_or(DEFAULT_GRAIN), None) {
            Some(Value::Array(members)) => members.iter().collect(),
            one => Vec::from_iter(one),
        };
        let entry_for = |value| {
            let text = python::text(value);
            let (_, entry) = self.lookup_dict.iter().find(|(key, _)| key_matches(key, &text))?;
            Some(entry).filter(|entry| !entry.is_null())
        };
        let default = self.lookup_dict.get(self.default.as_deref().unwrap_or(DEFAULT_ENTRY));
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
        // Templates often pass `pillar.get` of a missing key, which is the empty string.
        if ![json!(null), json!(""), json!({}), json!([]), json!(false)].contains(&self.merge) {
            ensure!(self.merge.is_object(), "`merge` must be a map");
            ensure!(chosen.is_object() || chosen.is_null(), "`merge` needs an entry that is a map");
            merge(&mut chosen, self.merge);
        }
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(arguments: Value) -> Result<Value> {
        let grains = json!({"os_family": "Debian", "roles": ["db", "web"], "major": 12});
        brine_wire::value::from_value::<FilterBy>(arguments)?.choose(grains.as_object().unwrap())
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
