//! `pillar.*`, and `saltutil.refresh_pillar`.

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::function::{Function, Return};
use brine_sls::pillar::{Get, Item, Keys, mask};
use brine_wire::value::{Value, json};
use serde::Deserialize;

use crate::exec::pillar::{current, fresh, is_masked, refresh};
use crate::exec::{CallContext, PILLAR_FAILURE, functions};

functions! {
    impl Get, Item, Items, Keys, Ls, Obfuscate, Refresh, Revision;
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Items(Item);

impl Function<CallContext, Return> for Items {
    const NAME: &str = "pillar.items";
    const HELP: &str = "Recompiles the pillar, and returns all of it, or only the keys that \
        are named. Values are masked unless unmask=True.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(item) = self;
        let masked = is_masked(&ctx, item.unmask);
        let mut values = match fresh(&ctx, item.pillarenv.clone())
            .await
            .map(|it| Arc::unwrap_or_clone(it).values)
        {
            Ok(pillar) if item.is_empty() => Value::from(pillar),
            Ok(pillar) => return Ok(Return::ok(item.lookup(&pillar, masked))),
            Err(error) => {
                let value = json!({"_errors": [format!("{error:#}")]});
                return Ok(Return { value, retcode: PILLAR_FAILURE });
            }
        };
        if masked {
            mask(&mut values);
        }
        Ok(Return::ok(values))
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Obfuscate(Item);

impl Function<CallContext, Return> for Obfuscate {
    const NAME: &str = "pillar.obfuscate";
    const HELP: &str = "Like pillar.items, with each value replaced by its type, such as `<str>`.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(item) = self;
        let pillar = fresh(&ctx, item.pillarenv.clone()).await?;
        let mut values = match item.is_empty() {
            true => Value::from(pillar.values.clone()),
            false => item.lookup(&pillar.values, false),
        };
        replace_by_types(&mut values);
        Ok(Return::ok(values))
    }
}

/// The names are those of Python's types.
fn replace_by_types(value: &mut Value) {
    let name = match value {
        Value::Array(members) => return members.iter_mut().for_each(replace_by_types),
        Value::Object(entries) => return entries.values_mut().for_each(replace_by_types),
        Value::Null => "<NoneType>",
        Value::Bool(_) => "<bool>",
        Value::Number(number) if number.is_f64() => "<float>",
        Value::Number(_) => "<int>",
        Value::String(_) => "<str>",
    };
    *value = name.into();
}

impl Function<CallContext, Return> for Item {
    const NAME: &str = "pillar.item";
    const HELP: &str = "Returns a map of the named pillar keys.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let (pillar, masked) =
            (current(&ctx, self.pillarenv.clone()).await?, is_masked(&ctx, self.unmask));
        Ok(Return::ok(self.lookup(&pillar.values, masked)))
    }
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "pillar.get";
    const HELP: &str = "Returns a pillar value by its key, such as `db:port`. If there is no pillar \
        it fails, and does not give the default.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let (pillar, masked) =
            (current(&ctx, self.pillarenv.clone()).await?, is_masked(&ctx, self.unmask));
        Ok(Return::ok(self.lookup(&pillar.values, masked)))
    }
}

impl Function<CallContext, Return> for Keys {
    const NAME: &str = "pillar.keys";
    const HELP: &str = "Lists the keys of the pillar, or of a map in it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        self.lookup(&current(&ctx, None).await?.values).map(Return::ok)
    }
}

#[derive(Deserialize)]
struct Ls {}

impl Function<CallContext, Return> for Ls {
    const NAME: &str = "pillar.ls";
    const HELP: &str = "Recompiles the pillar, and lists its keys.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        Ok(Return::ok(Value::from_iter(fresh(&ctx, None).await?.values.keys().cloned())))
    }
}

#[derive(Deserialize)]
struct Revision {}

impl Function<CallContext, Return> for Revision {
    const NAME: &str = "pillar.revision";
    const HELP: &str = "Shows the commit of each git remote that the pillar was compiled from.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        Ok(Return::ok(json!(current(&ctx, None).await?.revision)))
    }
}

#[derive(Deserialize)]
struct Refresh {
    /// Ignored: the function always waits.
    #[serde(rename = "wait")]
    _wait: Option<bool>,
    /// Ignored: the master compiles a new pillar for every request.
    #[serde(rename = "clean_cache")]
    _clean_cache: Option<bool>,
}

impl Function<CallContext, Return> for Refresh {
    const NAME: &str = "saltutil.refresh_pillar";
    const HELP: &str =
        "Fetches a new pillar. Once it has returned True, every read uses the new one.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        refresh(&ctx).await.map(|_| Return::ok(true))
    }
}
