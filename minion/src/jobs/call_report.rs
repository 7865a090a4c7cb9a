//! Reports a run of `brine-call` to the masters' job caches.
//!
//! The local daemon queues the report, so the call waits for no master. Without a daemon, only a
//! call that has just reached a master sends it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use brine_runtime::clock::Timestamp;
use brine_runtime::function::Return;
use brine_runtime::secrets;
use brine_wire::minion::jobs::{Jid, LocalRunReport, PartId, ReturnBatch, ReturnContent, Returns};
use brine_wire::value::{Value, text};
use brine_wire::{Argument, Call, codec};
use tokio::time::timeout;

use super::local_runs::{LocalRuns, MAX_LOCAL_RUN_BYTES, RETURN_BYTES};
use crate::client::{Link, SessionError, has_signed_on, with_masters};
use crate::exec::CallContext;

/// The call that passes a report to the daemon. Its arguments are the run's, followed by its
/// function, retcode and return.
pub(crate) const FUNCTION: &str = "report a run";

/// How long a call waits for a daemon or a master that has stopped responding.
const TIMEOUT: Duration = Duration::from_millis(500);

/// Salt's placeholder for a value that is left out.
const TRIMMED: &str = "VALUE_TRIMMED";

/// `None` for a call that sends an event, which is its record.
pub(crate) fn build(mut call: Call, outcome: &Return) -> Option<LocalRunReport> {
    if call.function.starts_with("event.") {
        return None;
    }
    secrets::mask_call(&mut call);
    if codec::encode(&call).len() > MAX_LOCAL_RUN_BYTES {
        (call.args, call.kwargs) = (vec![Value::from(TRIMMED).into()], Vec::new());
    }
    // These show the pillar or the host's own secrets to whoever is at its terminal.
    let shows_secrets = ["pillar.", "config.", "sdb.", "vault.", "environ.", "shadow."];
    let mut value = match shows_secrets.iter().any(|module| call.function.starts_with(module)) {
        true => TRIMMED.into(),
        false => outcome.value.clone(),
    };
    secrets::mask(&mut value);
    let json = Some(text::encode(&value)).filter(|json| json.len() <= RETURN_BYTES);
    let json = json.unwrap_or_else(|| text::encode(&TRIMMED.into())).into_bytes();
    Some(LocalRunReport { call, schedule: None, metadata: None, retcode: outcome.retcode, json })
}

/// A failure is not the call's, and is only logged.
pub(crate) async fn send(run: LocalRunReport, ctx: &CallContext) {
    let send = async {
        if ctx.call_daemon(Arc::new(as_call(&run))).await?.is_none() && has_signed_on() {
            let part = PartId(Jid(Timestamp::now().0), 0);
            let batch = ReturnBatch { part, content: ReturnContent::LocalRun(run.into()) };
            let deliver = move |link| deliver(link, batch.clone());
            with_masters(&ctx.settings.masters, TIMEOUT, deliver).await?;
        }
        anyhow::Ok(())
    };
    if let Err(error) = timeout(TIMEOUT, send).await.unwrap_or_else(|late| Err(late.into())) {
        tracing::debug!("the run may be missing from the job cache: {error:#}");
    }
}

async fn deliver(link: Link, batch: ReturnBatch) -> Result<(), SessionError> {
    let returns = Returns { origin: link.master.store, batches: vec![batch], only_copy: false };
    link.session.sender.call(returns).await.map_err(anyhow::Error::from)?;
    Ok(())
}

fn as_call(run: &LocalRunReport) -> Call {
    let Call { function, mut args, kwargs } = run.call.clone();
    let json = String::from_utf8_lossy(&run.json).into_owned();
    let last = [Value::from(function), Value::from(i64::from(run.retcode)), Value::from(json)];
    args.extend(last.map(Argument::from));
    Call { function: FUNCTION.into(), args, kwargs }
}

/// Queues a report in the daemon. The reply does not wait for the disk.
pub(crate) fn accept(mut call: Call, local_runs: LocalRuns, ctx: CallContext) -> Result<Return> {
    let mut last = || call.args.pop().map(|argument| argument.value).unwrap_or_default();
    let (json, retcode, function) = (last(), last(), last());
    call.function = function.as_str().context("the report has no function")?.to_owned();
    let run = LocalRunReport {
        call,
        schedule: None,
        metadata: None,
        retcode: retcode.as_i64().unwrap_or(1) as i32,
        json: json.as_str().unwrap_or_default().as_bytes().to_vec(),
    };
    tokio::spawn(async move { local_runs.add(run, &ctx.settings.masters).await });
    Ok(Return::ok(true))
}
