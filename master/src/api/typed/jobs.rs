//! Reads one job and its returns.

use std::collections::BTreeMap;

use anyhow::Result;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::ReplySink;
use brine_wire::minion::jobs::Jid;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::page::{PageBuilder, Paging};
use crate::api::runners::Lossless;
use crate::inventory::history::format_time;
use crate::jobs::{CachedJob, JobViewer, Jobs, TargetStatus, parse_return, shown_arguments};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Job {
    pub(crate) jid: String,
    #[schema(format = DateTime)]
    pub(crate) time: String,
    pub(crate) fun: String,
    /// Keyword arguments come last, in a map that has `__kwarg__`.
    #[schema(value_type = Vec<Value>)]
    pub(crate) arg: Lossless,
    pub(crate) tgt: String,
    pub(crate) tgt_type: String,
    pub(crate) user: String,
    /// The number of targets in each `state` of a `Return`.
    pub(crate) states: BTreeMap<String, u64>,
    /// How many of the returns have a retcode other than 0.
    pub(crate) failed: u64,
    /// Its master is unreachable, so only the returns are known to be current.
    pub(crate) is_stalled: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Return {
    /// An id, or `type:id` where that alone would be ambiguous.
    pub(crate) target: String,
    /// `returned`, `running`, `waiting`, `not connected`, `expired`, `lost`, or `skipped` for a
    /// resource whose type does not have the function.
    pub(crate) state: String,
    /// Null unless it has returned.
    #[schema(required)]
    pub(crate) retcode: Option<i32>,
    #[schema(value_type = Value)]
    pub(crate) r#return: Lossless,
    /// Why it has not returned.
    #[schema(required)]
    pub(crate) reason: Option<String>,
}

impl Return {
    fn new(target: String, status: TargetStatus) -> Self {
        let state = status.state().into();
        let (retcode, value, reason) = match status {
            TargetStatus::Returned(retcode, json) => {
                (Some(retcode), Some(parse_return(&json)), None)
            }
            TargetStatus::Missing(reason) => (None, None, Some(reason.to_string())),
            TargetStatus::Skipped(rtype) => {
                (None, None, Some(format!("The type {rtype} does not have the function.")))
            }
        };
        Self { target, state, retcode, r#return: Lossless(value.unwrap_or_default()), reason }
    }
}

/// Looks up a job, and warns if what is known of it may be stale.
pub(in crate::api) async fn look_up(
    jid: Jid,
    viewer: &JobViewer,
    sink: &ReplySink,
) -> Result<CachedJob> {
    let job = viewer.look_up(jid).await?;
    if job.is_stalled {
        let warning = format!(
            "the master that runs job {jid} is unreachable: returns are still accepted, and other states are as it last saw them"
        );
        sink.warn(warning).await?;
    }
    Ok(job)
}

pub(super) async fn describe(jid: Jid, viewer: &JobViewer) -> Result<Job> {
    let CachedJob { header, results, is_stalled } = viewer.look_up(jid).await?;
    let mut job = Job {
        jid: jid.to_string(),
        time: format_time(jid.0),
        arg: Lossless(shown_arguments(&header.call).into()),
        fun: header.call.function,
        tgt: header.meta.tgt,
        tgt_type: header.meta.tgt_type,
        user: header.meta.user,
        states: BTreeMap::new(),
        failed: 0,
        is_stalled,
    };
    blocking(move || {
        results.for_each(|_, status| {
            *job.states.entry(status.state().into()).or_default() += 1;
            job.failed += u64::from(matches!(status, TargetStatus::Returned(code, _) if code != 0));
            Ok(())
        })?;
        Ok(job)
    })
    .await
}

/// A job's targets are fixed and its returns are not, so pages are ordered by target.
pub(super) async fn list_returns(
    jid: Jid,
    paging: Paging,
    viewer: &JobViewer,
    sink: ReplySink,
) -> Result<()> {
    let mut page = PageBuilder::new(paging)?;
    let results = look_up(jid, viewer, &sink).await?.results;
    let read = move || {
        results.for_each(|target, status| {
            let bytes = if let TargetStatus::Returned(_, json) = &status { json.len() } else { 0 };
            page.offer(target, bytes, status);
            Ok(())
        })?;
        anyhow::Ok(page.finish(Return::new))
    };
    sink.send(blocking(read).await?).await
}

pub(super) async fn follow_returns(
    jid: Jid,
    viewer: &JobViewer,
    jobs: &Jobs,
    sink: ReplySink,
) -> Result<()> {
    let mut follower = jobs.follow(jid, look_up(jid, viewer, &sink).await?.results);
    sink.send(Vec::<Return>::new()).await?;
    while let Some(outcomes) = follower.next_page().await? {
        let returns = outcomes.into_iter().map(|(target, status)| Return::new(target, status));
        sink.send(Vec::from_iter(returns)).await?;
    }
    Ok(())
}
