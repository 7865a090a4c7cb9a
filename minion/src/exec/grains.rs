//! The grains of a call.

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_wire::minion::jobs::Part;
use brine_wire::value::Map;
use brine_wire::{Record, ResourceType};

use super::{CallContext, Process, python};

/// Returns the minion's grains. The daemon uses the ones it registered, so that functions and
/// targeting always agree.
pub(crate) async fn current(ctx: &CallContext) -> Result<Map> {
    if let Some(cached) = ctx.snapshot.as_ref().and_then(|run| run.cached_grains().clone()) {
        return Ok(Map::clone(&cached));
    }
    if let Some(managed) = ctx.managed() {
        return Ok(managed.grains.clone());
    }
    let own = match &ctx.snapshot {
        Some(run) => run.custom_grains().map(|custom| custom.values),
        None => ctx.is_collecting_grains().then(Map::new),
    };
    if let Some(custom) = own {
        let settings = ctx.settings.clone();
        return blocking(move || settings.grains.load_with(&settings.id, &custom)).await;
    }
    if ctx.snapshot.is_none() {
        python::grains::refresh_once(ctx).await;
    }
    last(ctx).await
}

/// Like [`current`] outside a state run, but never runs the tree's `_grains`.
pub(crate) async fn last(ctx: &CallContext) -> Result<Map> {
    let CallContext { settings, process, .. } = ctx.clone();
    blocking(move || {
        let (rtype, id) = (ResourceType::minion(), settings.id.as_str());
        if let Process::Daemon(daemon) = process {
            let part = Part {
                number: 0,
                rtype: rtype.clone(),
                chunk: None,
                chunks: Vec::new(),
                ids: id.to_owned(),
                is_named: false,
            };
            if let Some(registered) = daemon.inventories.find(&part)?.first() {
                return Ok(Record { id, packed: &registered.packed }.grains(&rtype));
            }
        }
        settings.grains.load(&settings.id)
    })
    .await
}
