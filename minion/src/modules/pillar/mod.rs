//! `pillar.*`, and `saltutil.refresh_pillar`.

mod source;

use std::sync::Arc;

use anyhow::Result;
use brine_runtime::function::Function;
use brine_sls::pillar::{Get, Item, Keys, mask};
use brine_wire::Call;
use brine_wire::value::{Value, json};
use serde::Deserialize;
pub(super) use source::{CompiledPillar, current, fetch_for, refresh_after_grains_change};
pub(crate) use source::{PillarCache, PillarSettings, fetch_first_pillar, sync_pillar};

use brine_runtime::secrets;

use super::{CallContext, HostFunction, Origin, Process, Return};

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Get>(),
    HostFunction::of::<Item>(),
    HostFunction::of::<Items>(),
    HostFunction::of::<Keys>(),
    HostFunction::of::<Ls>(),
    HostFunction::of::<Refresh>(),
    HostFunction::of::<Revision>(),
];

/// Salt's retcode for a pillar failure.
pub(super) const PILLAR_FAILURE: i32 = 5;

/// Whether to mask pillar values. By default, only returns that a user will see are masked.
pub(super) fn is_masked(ctx: &CallContext, unmask: Option<bool>) -> bool {
    let by_default = ctx.config.pillar.masks() && !matches!(ctx.origin, Origin::Internal);
    unmask.map_or(by_default, |unmask| !unmask)
}

pub(super) fn takes_unmask(call: &Call) -> bool {
    [Get::NAME, Item::NAME, Items::NAME, "config.get", "config.merge", "config.option"]
        .contains(&&*call.function)
}

/// Masks gpg-decrypted values in a call's return, unless the call asked to see them. Returns
/// whether any were masked.
pub(super) async fn mask_secrets(value: &mut Value, call: &Call, ctx: &CallContext) -> bool {
    let unmask = call.kwargs.iter().any(|(name, it)| name == "unmask" && it.value == true);
    // When a user calls them, these functions do their own masking, unless it is turned off.
    let is_exempt = takes_unmask(call)
        && (unmask || !ctx.config.pillar.masks() || !matches!(ctx.origin, Origin::Internal));
    if is_exempt || value.is_boolean() {
        return false;
    }
    // `brine-call` output stays on this host, so it need not wait for a master that may be hung.
    if let Process::Daemon(minion) = &ctx.process
        && ctx.snapshot.is_none()
        && !matches!(ctx.origin, Origin::Call)
    {
        minion.pillar.await_first().await;
    }
    secrets::mask(value)
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Items(Item);

impl Function<CallContext, Return> for Items {
    const NAME: &str = "pillar.items";
    const HELP: &str = "Recompiles the pillar, and returns all of it or with the keys that \
        are named. Values are masked unless unmask=True.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let Self(item) = self;
        let masked = is_masked(&ctx, item.unmask);
        let mut values = match source::fresh(&ctx, item.pillarenv.clone())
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

impl Function<CallContext, Return> for Item {
    const NAME: &str = "pillar.item";
    const HELP: &str = "Returns a map of the pillar's keys that are named.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        let (pillar, masked) =
            (current(&ctx, self.pillarenv.clone()).await?, is_masked(&ctx, self.unmask));
        Ok(Return::ok(self.lookup(&pillar.values, masked)))
    }
}

impl Function<CallContext, Return> for Get {
    const NAME: &str = "pillar.get";
    const HELP: &str = "Returns a part of the pillar, such as `db:port`. If there is no pillar \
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
        Ok(Return::ok(Value::from_iter(source::fresh(&ctx, None).await?.values.keys().cloned())))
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
        "Fetches a new pillar. Once it has returned True, every read is of the new one.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        if let Some(ret) = ctx.forward_to_daemon_unless_local().await? {
            return Ok(ret);
        }
        source::refresh(&ctx).await.map(|_| Return::ok(true))
    }
}
