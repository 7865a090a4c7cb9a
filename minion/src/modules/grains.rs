//! `grains.*`

use anyhow::{Context, Result, bail, ensure};
use brine_matchers::{KEY_DELIMITER, walk};
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Function, Return};
use brine_runtime::python;
use brine_sls::data::{Fallback, FilterBy, Get, Item, find};
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::refresh;
use crate::exec::grains::current;
use crate::exec::{CallContext, functions, pillar};

functions! {
    impl Delkey, FilterBy, Get, HasValue, Item, Items, Ls, Set, Setval;
}

#[derive(Deserialize)]
struct Items {}

impl Function<CallContext, Return> for Items {
    const NAME: &str = "grains.items";
    const HELP: &str = "Returns all of the minion's grains.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        current(&ctx).await.map(Return::ok)
    }
}

#[derive(Deserialize)]
struct Ls {}

impl Function<CallContext, Return> for Ls {
    const NAME: &str = "grains.ls";
    const HELP: &str = "Lists the names of the grains.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let mut names = Vec::from_iter(current(&ctx).await?.into_iter().map(|(name, _)| name));
        names.sort_by(|a, b| a.natural_order(b));
        Ok(Return::ok(names))
    }
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "grains.get";
    const HELP: &str = "Returns one grain, or a nested key such as `ip4_interfaces:eth0:0`.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        Ok(Return::ok(self.lookup(&current(&ctx).await?)))
    }
}

impl Function<CallContext, Return> for Item {
    const NAME: &str = "grains.item";
    const HELP: &str = "Returns a map of the named grains.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        Ok(Return::ok(self.lookup(&current(&ctx).await?)))
    }
}

impl Function<CallContext, Return> for FilterBy {
    const NAME: &str = "grains.filter_by";
    const HELP: &str = "Picks the entry of `lookup_dict` whose key, a glob, matches a grain (os_family \
        unless named), or else the entry `default`. It is merged over the entry `base`, and `merge` over both.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        self.choose(&current(&ctx).await?).map(Return::ok)
    }
}

#[derive(Deserialize)]
struct HasValue {
    key: String,
}

impl Function<CallContext, Return> for HasValue {
    const NAME: &str = "grains.has_value";
    const HELP: &str =
        "Returns whether a grain, or a nested key such as `a:b`, exists and is not empty.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        Ok(Return::ok(find(&current(&ctx).await?, &self.key, None).is_some_and(python::is_true)))
    }
}

#[derive(Deserialize)]
struct Set {
    key: String,
    #[serde(default)]
    val: Fallback,
    #[serde(default)]
    force: bool,
    delimiter: Option<String>,
}

impl Function<CallContext, Return> for Set {
    const NAME: &str = "grains.set";
    const HELP: &str = "Sets a grain, or a nested key such as `a:b`, in the grains file. Replacing a list or \
        a map, or replacing a scalar with one, needs `force`.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let delimiter = self.delimiter.as_deref().unwrap_or(KEY_DELIMITER);
        let path = Vec::from_iter(self.key.split(delimiter).map(str::to_owned));
        let name = path.first().context("the key is empty")?.clone();
        change(&ctx, name.clone(), None, move |grain| {
            let is_nested = |value: &Value| value.is_array() || value.is_object();
            let refusal =
                || format!("`{}` would replace a value of another shape; add force=True", self.key);
            let mut slot = grain.get_or_insert_default();
            for key in &path[1..] {
                if !slot.is_object() {
                    ensure!(self.force || slot.is_null(), refusal());
                    *slot = Map::new().into();
                }
                slot = &mut slot[key.as_str()];
            }
            let Fallback(new) = self.val;
            let is_safe = slot.is_null() || *slot == new || !is_nested(slot) && !is_nested(&new);
            ensure!(self.force || is_safe, refusal());
            *slot = new;
            Ok(Return::ok(json!({"comment": "", "changes": {name: grain}, "result": true})))
        })
        .await
    }
}

#[derive(Deserialize)]
struct Setval {
    key: String,
    val: Value,
    #[serde(default)]
    destructive: bool,
    refresh_pillar: Option<bool>,
}

impl Function<CallContext, Return> for Setval {
    const NAME: &str = "grains.setval";
    const HELP: &str = "Sets a grain in the grains file, and returns once the masters have it. With \
        `destructive`, the value None removes it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        change(&ctx, self.key.clone(), self.refresh_pillar, move |value| {
            *value = Some(self.val.clone()).filter(|val| !(self.destructive && val.is_null()));
            Ok(Return::ok(json!({(self.key): self.val})))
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

impl Function<CallContext, Return> for Delkey {
    const NAME: &str = "grains.delkey";
    const HELP: &str = "Removes a grain, or a nested key such as `a:b`, from the grains file, and returns once \
        the masters know. A list or a map needs `force`.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let name = self.key.split(KEY_DELIMITER).next().unwrap_or_default().to_owned();
        change(&ctx, name.clone(), None, move |grain| {
            let path = Vec::from_iter(self.key.split(KEY_DELIMITER).skip(1));
            let existing =
                grain.as_ref().and_then(|grain| path.iter().copied().try_fold(grain, walk));
            if !self.force && matches!(existing, Some(Value::Array(_) | Value::Object(_))) {
                let comment = format!("`{}` is a list or a map; add force=True", self.key);
                let value = json!({"comment": comment, "changes": {}, "result": false});
                return Ok(Return { value, retcode: 1 });
            }
            match path.split_last() {
                None => *grain = None,
                Some(_) if existing.is_none() => {}
                Some((last, parents)) => {
                    let parent =
                        parents.iter().fold(grain.as_mut(), |value, key| value?.get_mut(key));
                    let Some(Value::Object(parent)) = parent else {
                        bail!("`{}` is inside a list; set the list with grains.setval", self.key);
                    };
                    parent.remove(last);
                }
            }
            Ok(Return::ok(json!({"comment": "", "changes": {name: grain}, "result": true})))
        })
        .await
    }
}

async fn change(
    ctx: &CallContext,
    key: String,
    refresh_pillar: Option<bool>,
    edit: impl FnOnce(&mut Option<Value>) -> Result<Return> + Send + 'static,
) -> Result<Return> {
    if let Some(run) = &ctx.snapshot {
        run.invalidate_grains();
    }
    if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
        return Ok(ret);
    }
    let settings = ctx.settings.clone();
    let outcome = blocking(move || settings.grains.change(&key, edit)).await?;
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
