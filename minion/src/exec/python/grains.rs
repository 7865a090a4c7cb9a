//! Runs the tree's `_grains`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use brine_python::{Code, Error, Grains, Kind};

use super::host::MinionHost;
use super::{Mode, Python};
use crate::client::CallOrigin;
use crate::exec::{BlockingContext, CallContext, Process, opts};
use crate::grains::CustomGrains;

/// Runs the grain modules of `code`. If any fails, the grains that are missing keep their values
/// from `last`, so that the failure does not change which targets and pillar match this minion.
pub(crate) fn collect(
    ctx: &BlockingContext,
    code: &Code,
    last: &CustomGrains,
) -> Result<CustomGrains> {
    if !code.has(Kind::Grains) {
        return Ok(CustomGrains::default());
    }
    let extensions = &ctx.call_ctx.settings.extensions;
    let mode = Mode::Grains(Arc::new(opts::settings(&ctx.call_ctx)));
    let python = Python { mode, ..Python::new(extensions.pool.session(code.clone())) };
    // The grains come before the first sign-on, so their functions use no master.
    let mut call_ctx = ctx.call_ctx.for_origin(CallOrigin::Internal);
    call_ctx.process = Process::OneShot { local: true, timeout: Duration::ZERO };
    call_ctx.python = Some(python.clone());
    let ctx = BlockingContext { call_ctx, cancellation: ctx.cancellation.clone() };

    let timeout = extensions.settings.custom_grains_timeout.0;
    let (new, failures) = match python.session.grains(&MinionHost::new(&ctx, &python), timeout) {
        Ok(Grains { values, failures }) => {
            (values, Vec::from_iter(failures.iter().map(ToString::to_string)))
        }
        Err(Error::Cancelled(error)) => return Err(error),
        Err(error) => (Default::default(), vec![error.to_string()]),
    };
    failures.iter().for_each(|failure| tracing::warn!("{}", warning(failure)));
    let mut values = if failures.is_empty() { Default::default() } else { last.values.clone() };
    values.extend(new);
    Ok(CustomGrains { code: code.id().into(), values, failures })
}

pub(crate) fn warning(failure: &str) -> String {
    format!(
        "a grain module failed, so its grains keep their last values, if they had any: {failure}"
    )
}

/// Runs the grain modules that were last synced, and saves their grains.
pub(crate) async fn refresh(ctx: &CallContext) -> Result<()> {
    ctx.settings.extensions.has_collected_grains.store(true, Ordering::Relaxed);
    let refresh = |ctx: &BlockingContext| {
        let settings = &ctx.call_ctx.settings;
        let last = settings.grains.custom()?;
        let new = collect(ctx, &settings.extensions.current(), &last)?;
        if new == last { Ok(()) } else { settings.grains.save_custom(&new) }
    };
    ctx.clone().blocking(refresh).await
}

/// Like [`refresh`], unless this process has done so. After an error, the saved grains apply.
pub(crate) async fn refresh_once(ctx: &CallContext) {
    if !ctx.settings.extensions.has_collected_grains.load(Ordering::Relaxed)
        && let Err(error) = refresh(ctx).await
    {
        tracing::warn!("the custom grains were not refreshed: {error:#}");
    }
}
