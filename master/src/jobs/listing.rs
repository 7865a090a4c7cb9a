//! Lists the job cache newest first, a page at a time, reading only the part that a page needs.

use std::time::{Duration, Instant};

use anyhow::Result;
use brine_matchers::Pattern;
use brine_runtime::cli::UsageError;
use brine_runtime::clock::Timestamp;
use brine_runtime::daemon::blocking;
use brine_runtime::ipc::NotFound;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::Name;
use brine_wire::value::Value;
use serde::{Deserialize, Serialize};

use super::report::{JobHeader, NoReturn};
use super::results::{Results, TargetStatus};
use super::store::{self, Store};
use super::{JobViewer, Jobs, shown_arguments};

const MAX_PAGE_JOBS: usize = 1000;

/// No more jobs are added to a page once their arguments have this size.
const MAX_PAGE_BYTES: usize = 4 << 20;

/// A page ends after this long, whether or not it is full.
const MAX_PAGE_TIME: Duration = Duration::from_secs(2);

/// The first span of time that is read, in microseconds.
const FIRST_SPAN: u64 = 600_000_000;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct JobQuery {
    /// A glob, as `fun` and `target` are.
    pub(crate) user: Option<String>,
    pub(crate) fun: Option<String>,
    pub(crate) target: Option<String>,
    pub(crate) since: Option<Timestamp>,
    pub(crate) until: Option<Timestamp>,
    pub(crate) outcome: Option<JobOutcome>,
    /// The `next` of the previous page.
    pub(crate) cursor: Option<String>,
    /// 0 means as many as a page can have.
    pub(crate) limit: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum JobOutcome {
    Running,
    Succeeded,
    /// A target failed, or will never return.
    Failed,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobList {
    pub(crate) jobs: Vec<ListedJob>,
    /// It may be set even if the page is short or empty.
    pub(crate) next: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub(crate) struct ListedJob {
    pub(crate) jid: String,
    pub(crate) time: String,
    pub(crate) fun: String,
    pub(crate) user: String,
    pub(crate) tgt: String,
    pub(crate) tgt_type: String,
    pub(crate) arg: Vec<Value>,
    pub(crate) outcome: JobOutcome,
    pub(crate) targets: u64,
    pub(crate) succeeded: u64,
    pub(crate) failed: u64,
}

/// Reads headers backwards. A bank reads only forwards, so this reads spans of time, and adjusts
/// their length until each fits in one of the bank's pages.
pub(crate) struct NewestFirst {
    store: Store,
    /// The jids that are left to read start at `first`, and are below `end`.
    first: u64,
    end: u64,
    /// The next read starts `span` before this. It differs from `end` until the newest job is found.
    anchor: u64,
    span: u64,
    /// The jobs that have been read and not yet returned, oldest first.
    jobs: Vec<(Jid, JobHeader)>,
}

impl NewestFirst {
    pub(crate) async fn next(&mut self) -> Result<Option<(Jid, JobHeader)>> {
        while self.jobs.is_empty() && self.first < self.end {
            let from = self.anchor.saturating_sub(self.span).max(self.first);
            let (mut jobs, next) = self.store.headers(Name::from(store::group(Jid(from)))).await?;
            match next.map(|group| store::jid(&group)).transpose()? {
                // Another member's clock is ahead.
                Some(Jid(next)) if next < self.end && next >= self.anchor => {
                    self.anchor = next + self.span;
                }
                Some(Jid(next)) if next < self.end => self.span = (self.anchor - from).div_ceil(4),
                _ => {
                    jobs.retain(|(jid, _)| jid.0 < self.end);
                    self.span = self.span.saturating_mul(if jobs.is_empty() { 16 } else { 2 });
                    (self.jobs, self.end, self.anchor) = (jobs, from, from);
                }
            }
        }
        Ok(self.jobs.pop())
    }
}

impl Jobs {
    /// The jobs that started from `since` to `until`, both included.
    pub(crate) async fn newest_first(
        &self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> NewestFirst {
        self.wait_for_runners().await;
        let end = until.map_or(u64::MAX, |until| until.0.saturating_add(1));
        NewestFirst {
            store: self.store.clone(),
            first: since.map_or(0, |since| since.0),
            end,
            anchor: end.min(Timestamp::now().0),
            span: FIRST_SPAN,
            jobs: Vec::new(),
        }
    }

    pub(crate) async fn list(&self, query: JobQuery, viewer: &JobViewer) -> Result<JobList> {
        let cursor = query.cursor.as_deref().map(str::parse::<Jid>).transpose();
        let cursor = cursor.map_err(|_| UsageError("the cursor is not one of jobs".into()))?;
        let before = cursor.map(|jid| Timestamp(jid.0.saturating_sub(1)));
        let mut jobs =
            self.newest_first(query.since, before.into_iter().chain(query.until).min()).await;
        let [user, fun, target] =
            [&query.user, &query.fun, &query.target].map(|it| it.as_deref().map(Pattern::glob));
        let limit = if query.limit == 0 { MAX_PAGE_JOBS } else { query.limit.min(MAX_PAGE_JOBS) };
        let (mut list, mut bytes, began, mut last) = (JobList::default(), 0, Instant::now(), None);
        while let Some((jid, header)) = jobs.next().await? {
            let is_full = list.jobs.len() >= limit || bytes >= MAX_PAGE_BYTES;
            if last.is_some() && (is_full || began.elapsed() > MAX_PAGE_TIME) {
                list.next = last.as_ref().map(Jid::to_string);
                break;
            }
            last = Some(jid);
            if !matches(&user, &header.meta.user) || !matches(&fun, &header.call.function) {
                continue;
            }
            let seen = viewer.header(jid, header).await?;
            if !seen.is_some_and(|seen| matches(&target, &seen.meta.tgt)) {
                continue;
            }
            let job = match viewer.look_up(jid).await {
                Err(error) if error.is::<NotFound>() => continue,
                job => job?,
            };
            let listed = blocking(move || ListedJob::of(jid, job.header, job.results)).await?;
            if query.outcome.is_none_or(|outcome| outcome == listed.outcome) {
                bytes += brine_wire::codec::encode(&listed).len();
                list.jobs.push(listed);
            }
        }
        Ok(list)
    }
}

fn matches(glob: &Option<Pattern>, text: &str) -> bool {
    glob.as_ref().is_none_or(|glob| glob.matches(text).unwrap_or(false))
}

impl ListedJob {
    fn of(jid: Jid, header: JobHeader, results: Results) -> Result<Self> {
        let (mut succeeded, mut failed, mut running) = (0, 0, 0);
        results.for_each(|_, status| {
            match status {
                TargetStatus::Returned(0, _) => succeeded += 1,
                TargetStatus::Missing(NoReturn::Running | NoReturn::Waiting | NoReturn::Queued) => {
                    running += 1
                }
                TargetStatus::Returned(..) | TargetStatus::Missing(_) => failed += 1,
                TargetStatus::Skipped(_) => {}
            }
            Ok(())
        })?;
        let outcome = match (running, failed) {
            (0, 0) => JobOutcome::Succeeded,
            (0, _) => JobOutcome::Failed,
            _ => JobOutcome::Running,
        };
        Ok(Self {
            jid: jid.to_string(),
            time: jid.format("%Y-%m-%dT%H:%M:%S.%6fZ"),
            arg: shown_arguments(&header.call),
            fun: header.call.function,
            user: header.meta.user,
            tgt: header.meta.tgt,
            tgt_type: header.meta.tgt_type,
            outcome,
            targets: succeeded + failed + running,
            succeeded,
            failed,
        })
    }
}
