//! `pillar.*`, and `saltutil.refresh_pillar`.

mod supply;

use std::sync::Arc;

use anyhow::Result;
use brine_common::function::Function;
use brine_common::pillar::{Get, Item, Keys, mask};
use brine_wire::Call;
use brine_wire::value::{Value, json};
use serde::Deserialize;
pub(crate) use supply::{HeldPillar, PillarSettings, attend_to_pillar, fetch_first_pillar};
pub(super) use supply::{Supplied, current, fetch_for, follow_grains};

use super::{Host, HostFunction, Origin, Process, Return};
use crate::secrets;

pub(super) const FUNCTIONS: &[HostFunction] = &[
    HostFunction::of::<Get>(),
    HostFunction::of::<Item>(),
    HostFunction::of::<Items>(),
    HostFunction::of::<Keys>(),
    HostFunction::of::<Ls>(),
    HostFunction::of::<Refresh>(),
    HostFunction::of::<Revision>(),
];

/// Salt's status for a pillar that failed.
pub(super) const PILLAR_FAILURE: i32 = 5;

/// Only an answer that a person will see is masked.
pub(super) fn is_masked(host: &Host, unmask: Option<bool>) -> bool {
    let by_default = host.config.pillar.masks() && !matches!(host.origin, Origin::Itself);
    unmask.map_or(by_default, |unmask| !unmask)
}

pub(super) fn takes_unmask(call: &Call) -> bool {
    [Get::NAME, Item::NAME, Items::NAME, "config.get", "config.merge", "config.option"]
        .contains(&&*call.function)
}

/// Masks the values that gpg decrypted in the return of a call, unless that asked to see them. Returns
/// whether there were any.
pub(super) async fn mask_secrets(value: &mut Value, call: &Call, host: &Host) -> bool {
    let unmask = call.kwargs.iter().any(|(name, it)| name == "unmask" && it.value == true);
    // For a person these functions mask every value themselves, unless they were told not to.
    let is_exempt = takes_unmask(call)
        && (unmask || !host.config.pillar.masks() || !matches!(host.origin, Origin::Itself));
    if is_exempt || value.is_boolean() {
        return false;
    }
    // What `brine-call` prints stays on this host, and must not wait for a master that hangs.
    if let Process::Service(minion) = &host.process
        && host.pinned.is_none()
        && !matches!(host.origin, Origin::Call)
    {
        minion.pillar.await_first().await;
    }
    secrets::mask(value)
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Items(Item);

impl Function<Host, Return> for Items {
    const NAME: &str = "pillar.items";
    const HELP: &str = "Compiles the pillar afresh, and answers with all of it or with the keys that \
        are named. Values are masked unless unmask=True.";

    async fn run(self, host: Host) -> Result<Return> {
        let Self(item) = self;
        let masked = is_masked(&host, item.unmask);
        let mut values = match supply::fresh(&host, item.pillarenv.clone())
            .await
            .map(|it| Arc::unwrap_or_clone(it).values)
        {
            Ok(pillar) if item.is_empty() => Value::from(pillar),
            Ok(pillar) => return Ok(Return::ok(item.answer(&pillar, masked))),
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

impl Function<Host, Return> for Item {
    const NAME: &str = "pillar.item";
    const HELP: &str = "Answers with a map of the pillar's keys that are named.";

    async fn run(self, host: Host) -> Result<Return> {
        let (pillar, masked) =
            (current(&host, self.pillarenv.clone()).await?, is_masked(&host, self.unmask));
        Ok(Return::ok(self.answer(&pillar.values, masked)))
    }
}

impl Function<Host, Return> for Get {
    const NAME: &str = "pillar.get";
    const HELP: &str = "Answers with a part of the pillar, such as `db:port`. If there is no pillar \
        it fails, and does not give the default.";

    async fn run(self, host: Host) -> Result<Return> {
        let (pillar, masked) =
            (current(&host, self.pillarenv.clone()).await?, is_masked(&host, self.unmask));
        Ok(Return::ok(self.answer(&pillar.values, masked)))
    }
}

impl Function<Host, Return> for Keys {
    const NAME: &str = "pillar.keys";
    const HELP: &str = "Lists the keys of the pillar, or of a map in it.";

    async fn run(self, host: Host) -> Result<Return> {
        self.answer(&current(&host, None).await?.values).map(Return::ok)
    }
}

#[derive(Deserialize)]
struct Ls {}

impl Function<Host, Return> for Ls {
    const NAME: &str = "pillar.ls";
    const HELP: &str = "Compiles the pillar afresh, and lists its keys.";

    async fn run(self, host: Host) -> Result<Return> {
        Ok(Return::ok(Value::from_iter(supply::fresh(&host, None).await?.values.keys().cloned())))
    }
}

#[derive(Deserialize)]
struct Revision {}

impl Function<Host, Return> for Revision {
    const NAME: &str = "pillar.revision";
    const HELP: &str = "Shows the commit of each git remote that the pillar was compiled from.";

    async fn run(self, host: Host) -> Result<Return> {
        Ok(Return::ok(json!(current(&host, None).await?.revision)))
    }
}

#[derive(Deserialize)]
struct Refresh {
    /// It always waits.
    #[serde(rename = "wait")]
    _wait: Option<bool>,
    /// The master never serves a pillar twice.
    #[serde(rename = "clean_cache")]
    _clean_cache: Option<bool>,
}

impl Function<Host, Return> for Refresh {
    const NAME: &str = "saltutil.refresh_pillar";
    const HELP: &str =
        "Gets the pillar afresh. Once it has returned True, every read is of the new one.";

    async fn run(self, host: Host) -> Result<Return> {
        if let Some(answer) = host.ask_service_unless_local().await? {
            return Ok(answer);
        }
        supply::refresh(&host).await.map(|_| Return::ok(true))
    }
}
