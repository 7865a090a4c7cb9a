//! The arguments and implementations of `pillar.get`, `pillar.item` and `pillar.keys`.
//!
//! Templates have their own `pillar.get` and `pillar.item`, in `crate::template::salt::lookups`.

use anyhow::{Result, bail};
use brine_runtime::arguments::Rest;
use brine_runtime::secrets::MASK;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::data::{self, Fallback, find};

/// Hides every value, and keeps the keys and the shape.
pub fn mask(value: &mut Value) {
    match value {
        Value::Array(members) => members.iter_mut().for_each(mask),
        Value::Object(entries) => entries.values_mut().for_each(mask),
        Value::Null => {}
        _ => *value = MASK.into(),
    }
}

fn find_masked(pillar: &Map, key: &str, delimiter: Option<&str>, masked: bool) -> Option<Value> {
    let mut found = find(pillar, key, delimiter)?.clone();
    if masked {
        mask(&mut found);
    }
    Some(found)
}

#[derive(Deserialize)]
pub struct Get {
    key: String,
    #[serde(default)]
    default: Fallback,
    /// Merges the value found into a default of the same type.
    #[serde(default)]
    merge: bool,
    #[serde(default)]
    merge_nested_lists: Option<bool>,
    delimiter: Option<String>,
    pub pillarenv: Option<String>,
    pub unmask: Option<bool>,
}

impl Get {
    pub fn lookup(self, pillar: &Map, masked: bool) -> Value {
        let mut default = self.default.0;
        match find_masked(pillar, &self.key, self.delimiter.as_deref(), masked) {
            None => {}
            Some(found) if self.merge => {
                let lists = default.is_array() || self.merge_nested_lists == Some(true);
                merge(&mut default, found, lists);
            }
            Some(found) => return found,
        }
        default
    }
}

fn merge(base: &mut Value, over: Value, lists: bool) {
    match (base, over) {
        (Value::Array(base), Value::Array(mut over)) if lists => {
            over.retain(|member| !base.contains(member));
            base.append(&mut over);
        }
        (Value::Object(base), Value::Object(over)) if lists => {
            over.into_iter().for_each(|(key, value)| {
                merge(base.entry(key).or_insert(Value::Null), value, lists)
            });
        }
        (base, over) => data::merge(base, over),
    }
}

#[derive(Deserialize)]
pub struct Item {
    args: Rest,
    #[serde(default)]
    default: Fallback,
    delimiter: Option<String>,
    pub pillarenv: Option<String>,
    pub unmask: Option<bool>,
}

impl Item {
    pub fn is_empty(&self) -> bool {
        self.args.0.is_empty()
    }

    pub fn lookup(self, pillar: &Map, masked: bool) -> Value {
        let items = self.args.0.iter().map(data::text).map(|key| {
            let found = find_masked(pillar, &key, self.delimiter.as_deref(), masked);
            (key, found.unwrap_or_else(|| self.default.0.clone()))
        });
        items.collect()
    }
}

#[derive(Deserialize)]
pub struct Keys {
    key: Option<String>,
    delimiter: Option<String>,
}

impl Keys {
    pub fn lookup(self, pillar: &Map) -> Result<Value> {
        let entries = match &self.key {
            None => pillar,
            Some(key) => match find(pillar, key, self.delimiter.as_deref()) {
                Some(Value::Object(entries)) => entries,
                Some(_) => bail!("the pillar's `{key}` is not a map"),
                None => bail!("the pillar has no `{key}`"),
            },
        };
        Ok(entries.keys().cloned().collect())
    }
}
