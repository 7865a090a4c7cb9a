//! The `grains.*` functions that read grains.

use anyhow::Result;
use brine_runtime::function::{Function, Return};
use brine_runtime::python;
use brine_sls::data::{FilterBy, Get, Item, find};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use crate::exec::grains::current;
use crate::exec::{CallContext, functions};

functions! {
    impl Fetch, FilterBy, Get, Item;

    /// Returns all of the minion's grains. `sanitize` hides the host's names and serial number.
    async "grains.items"(ctx, #[serde(default)] sanitize: bool) {
        let grains = current(&ctx).await?;
        Ok(if sanitize { sanitized(grains) } else { grains })
    }

    /// Lists the names of the grains.
    async "grains.ls"(ctx) {
        let mut names = Vec::from_iter(current(&ctx).await?.into_iter().map(|(name, _)| name));
        names.sort_by(|a, b| a.natural_order(b));
        Ok(Value::from(names))
    }

    /// Returns whether a grain, or a nested key such as `a:b`, exists.
    async "grains.has_value"(ctx, key: String) {
        Ok(find(&current(&ctx).await?, &key, None).is_some())
    }

    /// Returns whether a grain, written as text, is `value`.
    async "grains.equals"(ctx, key: String, value: Value) {
        let found = find(&current(&ctx).await?, &key, None).map(python::text);
        Ok(found.unwrap_or_default() == python::text(&value))
    }
}

fn sanitized(mut grains: Map) -> Map {
    for (name, value) in &mut grains {
        *value = match name.as_str() {
            "id" | "fqdn" => "MINION.DOMAINNAME".into(),
            "host" | "localhost" | "nodename" => "MINION".into(),
            "domain" => "DOMAINNAME".into(),
            "serialnumber" => {
                let mut characters = Vec::from_iter(python::text(value).chars());
                let shown = characters.len() * 3 / 4;
                characters[shown..].fill('X');
                String::from_iter(characters).into()
            }
            _ => continue,
        };
    }
    grains
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Fetch(Get);

impl Function<CallContext, Return> for Fetch {
    const NAME: &str = "grains.fetch";
    const HELP: &str = "An alias of grains.get.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        self.0.run(ctx).await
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
