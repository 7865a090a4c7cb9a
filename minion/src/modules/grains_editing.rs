//! The `grains.*` functions that edit the grains file.

use anyhow::{Result, bail, ensure};
use brine_matchers::KEY_DELIMITER;
use brine_runtime::daemon::blocking;
use brine_runtime::function::Return;
use brine_runtime::python;
use brine_sls::data::{Fallback, find};
use brine_wire::value::{Map, Value, json};

use super::refresh;
use crate::exec::grains::current;
use crate::exec::{CallContext, functions, pillar};
use crate::grains::StaticGrains;

functions! {
    /// Sets a grain in the grains file, and returns once the masters have it. With `destructive`,
    /// the value None removes it.
    async "grains.setval"(ctx, key: String, val: Value, #[serde(default)] destructive: bool, refresh_pillar: Option<bool>) -> Return {
        set_all(&ctx, Map::from_iter([(key, val)]), destructive, refresh_pillar).await
    }

    /// Like grains.setval, for a map of grains.
    async "grains.setvals"(ctx, grains: Map, #[serde(default)] destructive: bool, refresh_pillar: Option<bool>) -> Return {
        set_all(&ctx, grains, destructive, refresh_pillar).await
    }

    /// Sets a grain, or a nested key such as `a:b`, in the grains file. Replacing a list or a map,
    /// or replacing a scalar with one, needs `force`. With `destructive`, None removes the key.
    async "grains.set"(
        ctx,
        key: String,
        #[serde(default)] val: Fallback,
        #[serde(default)] force: bool,
        #[serde(default)] destructive: bool,
        delimiter: Option<String>,
    ) -> Return {
        let value = Some(val.0).filter(|value| !(destructive && value.is_null()));
        set(&ctx, KeyPath::new(key, delimiter)?, value, force).await
    }

    /// Removes a grain, or a nested key such as `a:b`, from the grains file, and returns once the
    /// masters know. A list or a map needs `force`.
    async "grains.delkey"(ctx, key: String, #[serde(default)] force: bool) -> Return {
        set(&ctx, KeyPath::new(key, None)?, None, force).await
    }

    /// Sets a grain to None, or with `destructive` removes it. A list or a map needs `force`.
    async "grains.delval"(ctx, key: String, #[serde(default)] destructive: bool, #[serde(default)] force: bool) -> Return {
        set(&ctx, KeyPath::new(key, None)?, (!destructive).then_some(Value::Null), force).await
    }

    /// Adds a value, or a list's members, to a grain that is a list or does not exist yet. `convert`
    /// makes any other value the first member.
    async "grains.append"(ctx, key: String, val: Value, #[serde(default)] convert: bool, delimiter: Option<String>) -> Return {
        edit_list(&ctx, KeyPath::new(key, delimiter)?, convert, move |members| {
            if members.contains(&val) {
                return Some(format!("{} is already in the list", python::text(&val)));
            }
            match val {
                Value::Array(more) => members.extend(more),
                one => members.push(one),
            }
            None
        })
        .await
    }

    /// Removes a value from a grain that is a list.
    async "grains.remove"(ctx, key: String, val: Value, delimiter: Option<String>) -> Return {
        edit_list(&ctx, KeyPath::new(key, delimiter)?, false, move |members| {
            let Some(index) = members.iter().position(|member| *member == val) else {
                return Some(format!("{} is not in the list", python::text(&val)));
            };
            members.remove(index);
            None
        })
        .await
    }
}

/// A key such as `a:b`.
struct KeyPath {
    text: String,
    delimiter: String,
    /// The grain's name.
    name: String,
    /// The keys within the grain.
    inner: Vec<String>,
}

impl KeyPath {
    fn new(text: String, delimiter: Option<String>) -> Result<Self> {
        let delimiter = delimiter.unwrap_or_else(|| KEY_DELIMITER.into());
        ensure!(!text.is_empty() && !delimiter.is_empty(), "`key` and `delimiter` cannot be empty");
        let mut inner = Vec::from_iter(text.split(&delimiter).map(str::to_owned));
        Ok(Self { name: inner.remove(0), inner, text, delimiter })
    }

    /// The value that this key has in its grain.
    fn get(&self, grain: &Option<Value>) -> Option<Value> {
        let grains = Map::from_iter([(self.name.as_str(), grain.clone()?)]);
        find(&grains, &self.text, Some(&self.delimiter)).cloned()
    }

    /// Finds or makes the place of this key in its grain. As in Salt, a key in a list belongs to a
    /// member that is a map. `force` lets a map replace a scalar on the way.
    fn slot<'a>(
        &self,
        grain: &'a mut Value,
        keys: &[String],
        force: bool,
    ) -> Result<&'a mut Value> {
        let mut slot = grain;
        for key in keys {
            if let Value::Array(members) = slot {
                let owns = |member: &Value| *member == key.as_str() || member.get(key).is_some();
                let owner = members.iter().position(owns);
                let index = key
                    .parse::<usize>()
                    .ok()
                    .filter(|index| owner.is_none() && *index < members.len());
                if owner.or(index).is_none() {
                    members.push(Value::Null);
                }
                let last = members.len() - 1;
                slot = &mut members[owner.or(index).unwrap_or(last)];
                if index.is_some() {
                    continue;
                }
            }
            if !slot.is_object() {
                ensure!(force || slot.is_null() || *slot == key.as_str(), self.refusal());
                *slot = Map::new().into();
            }
            slot = &mut slot[key.as_str()];
        }
        Ok(slot)
    }

    fn remove(&self, grain: &mut Option<Value>) -> Result<()> {
        let (Some((last, parents)), Some(value)) = (self.inner.split_last(), grain.as_mut()) else {
            *grain = None;
            return Ok(());
        };
        match self.slot(value, parents, false)? {
            Value::Object(parent) => drop(parent.remove(last)),
            Value::Array(members) if members.iter().any(|member| member.get(last).is_some()) => {
                members.retain_mut(|member| match member {
                    Value::Object(fields) => fields.remove(last).is_none() || !fields.is_empty(),
                    _ => true,
                });
            }
            _ => bail!("`{}` is a member of a list; use grains.remove", self.text),
        }
        Ok(())
    }

    fn refusal(&self) -> String {
        format!("`{}` would replace a value of another shape; add force=True", self.text)
    }
}

async fn set_all(
    ctx: &CallContext,
    all: Map,
    destructive: bool,
    refresh_pillar: Option<bool>,
) -> Result<Return> {
    change(ctx, refresh_pillar, move |grains| {
        for (name, value) in &all {
            grains.change(name, |grain| {
                *grain = Some(value.clone()).filter(|value| !(destructive && value.is_null()));
                Ok(())
            })?;
        }
        Ok(Return::ok(all))
    })
    .await
}

/// Sets a key, or with `None` removes it.
async fn set(ctx: &CallContext, path: KeyPath, new: Option<Value>, force: bool) -> Result<Return> {
    let edit = move |path: &KeyPath, grain: &mut Option<Value>| {
        let is_nested = |value: &Value| value.is_array() || value.is_object();
        let old = path.get(grain);
        let changes_shape = old.as_ref().is_some_and(|old| {
            !old.is_null() && (is_nested(old) || new.as_ref().is_some_and(is_nested))
        });
        if changes_shape && !force && old != new {
            let value = json!({"comment": path.refusal(), "changes": {}, "result": false});
            return Ok(Return { value, retcode: 1 });
        }
        match new {
            Some(new) => *path.slot(grain.get_or_insert_default(), &path.inner, force)? = new,
            None if old.is_some() => path.remove(grain)?,
            None => {}
        }
        Ok(Return::ok(json!({"comment": "", "changes": {(&path.name): grain}, "result": true})))
    };
    change(ctx, None, move |grains| grains.change(&path.name, |grain| edit(&path, grain))).await
}

/// `edit` returns the reason if it has nothing to do, and that becomes the function's return.
async fn edit_list(
    ctx: &CallContext,
    path: KeyPath,
    convert: bool,
    edit: impl FnOnce(&mut Vec<Value>) -> Option<String> + Send + 'static,
) -> Result<Return> {
    // A grain of the host is not in the file until it is changed.
    let inherited = current(ctx).await?.remove(&path.name);
    let edit = move |path: &KeyPath, grain: &mut Option<Value>| {
        let whole = grain.clone().or(inherited);
        let mut members = match path.get(&whole) {
            Some(Value::Array(members)) => members,
            None => Vec::new(),
            Some(one) if convert => Vec::from_iter(Some(one).filter(|one| !one.is_null())),
            Some(_) => bail!("the grain {} is not a list", path.text),
        };
        if let Some(reason) = edit(&mut members) {
            return Ok(Return::ok(format!("{reason} {}", path.text)));
        }
        let mut whole = whole.unwrap_or_default();
        *path.slot(&mut whole, &path.inner, false)? = members.into();
        *grain = Some(whole);
        Ok(Return::ok(json!({(&path.name): grain})))
    };
    change(ctx, None, move |grains| grains.change(&path.name, |grain| edit(&path, grain))).await
}

/// Runs `edit` in the daemon if there is one, and then tells the masters.
pub(super) async fn change(
    ctx: &CallContext,
    refresh_pillar: Option<bool>,
    edit: impl FnOnce(&StaticGrains) -> Result<Return> + Send + 'static,
) -> Result<Return> {
    // After the edit, since a parallel state may cache the grains at any time before it.
    let invalidate = || ctx.snapshot.iter().for_each(|run| run.invalidate_grains());
    if let Some(ret) = ctx.forward_to_daemon_unless_local().await.transpose() {
        invalidate();
        return ret;
    }
    let settings = ctx.settings.clone();
    let outcome = blocking(move || edit(&settings.grains)).await;
    invalidate();
    let outcome = outcome?;
    match refresh::register_grains(ctx).await {
        Ok(()) => {
            pillar::refresh_after_grains_change(ctx, refresh_pillar).await;
            Ok(outcome)
        }
        Err(error) => {
            Err(error.context("the grains file was written, but a master does not have the change"))
        }
    }
}
