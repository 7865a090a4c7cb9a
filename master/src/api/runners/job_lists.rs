//! The `jobs.*` runners that search the job cache.

use anyhow::{Result, ensure};
use brine_matchers::Pattern;
use brine_runtime::cli::UsageError;
use brine_runtime::config::OneOrMany;
use brine_runtime::function::Function;
use brine_wire::minion::jobs::Jid;
use brine_wire::peer::banks::Name;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::jobs::{describe, describe_with_returns, metadata};
use super::{Need, Runner, RunnerContext};
use crate::inventory::history::parse_any_time;
use crate::jobs::{JobHeader, JobViewer};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<LastRun>(Need::Granted),
    Runner::of::<ListJobs>(Need::Granted),
    Runner::of::<ListJobsFilter>(Need::Granted),
];

/// The most jobs in a reply that is sent as one value.
const MAX_COUNT: usize = 100_000;

/// Globs in a list, or separated by commas.
type Globs = Option<OneOrMany<String>>;

/// A job must match each part that is given. A part matches if any of its globs or entries does.
struct Search {
    user: Vec<Pattern>,
    function: Vec<Pattern>,
    target: Vec<Pattern>,
    metadata: Map,
    viewer: JobViewer,
}

impl Search {
    fn new(globs: [Globs; 3], metadata: Option<Map>, run: &RunnerContext) -> Self {
        let [user, function, target] = globs.map(|globs| {
            let texts = globs.map(|globs| globs.0).unwrap_or_default();
            let globs = texts.iter().flat_map(|text| text.split(','));
            Vec::from_iter(globs.map(|glob| Pattern::glob(glob.trim())))
        });
        let (metadata, viewer) = (metadata.unwrap_or_default(), run.job_viewer());
        Self { user, function, target, metadata, viewer }
    }

    /// The header as the user may see it, if the job matches.
    async fn find(&self, jid: Jid, header: JobHeader) -> Result<Option<JobHeader>> {
        let has_metadata = self.metadata.iter().any(|(key, wanted)| {
            metadata(&header).and_then(|given| given.get(key.as_str())) == Some(wanted)
        });
        let is_match = matches_any(&self.user, &header.meta.user)
            && matches_any(&self.function, &header.call.function)
            && (self.metadata.is_empty() || has_metadata);
        if !is_match {
            return Ok(None);
        }
        let header = self.viewer.header(jid, header).await?;
        Ok(header.filter(|JobHeader { meta, .. }| {
            let mut ids = meta.tgt.split(',').filter(|_| meta.tgt_type == "list");
            matches_any(&self.target, &meta.tgt) || ids.any(|id| matches_any(&self.target, id))
        }))
    }
}

fn matches_any(globs: &[Pattern], text: &str) -> bool {
    globs.is_empty() || globs.iter().any(|glob| glob.matches(text).unwrap_or(false))
}

#[derive(Deserialize)]
struct ListJobs {
    search_function: Globs,
    search_target: Globs,
    search_metadata: Option<Map>,
    user: Globs,
    start_time: Option<String>,
    end_time: Option<String>,
    since: Option<String>,
}

impl Function<RunnerContext, ()> for ListJobs {
    const NAME: &str = "jobs.list_jobs";
    const HELP: &str = "Lists the jobs in the cache, or those whose function, target and user match \
        comma-separated globs. start_time (or since) and end_time are ages such as 2h, or times in UTC.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let time = |text: &Option<String>| text.as_deref().map(parse_any_time).transpose();
        let first = time(&self.start_time)?.max(time(&self.since)?).map_or(0, |time| time.0);
        let last = time(&self.end_time)?.map_or(u64::MAX, |time| time.0);
        let globs = [self.user, self.search_function, self.search_target];
        let search = Search::new(globs, self.search_metadata, &run);
        let mut next = Some(Name::from(first.to_be_bytes()));
        while let Some(from) = next {
            let (jobs, later) = run.master.jobs.headers(from).await?;
            let mut found = Vec::new();
            next = later;
            for (jid, header) in jobs {
                if jid.0 > last {
                    next = None;
                    break;
                }
                found.extend(search.find(jid, header).await?.map(|header| (jid, header)));
            }
            run.reply_with_map(move |entries| {
                found
                    .iter()
                    .try_for_each(|(jid, it)| entries.add(jid.to_string(), describe(*jid, it)))
            })
            .await?;
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct ListJobsFilter {
    count: usize,
    filter_find_job: Option<bool>,
}

impl Function<RunnerContext, ()> for ListJobsFilter {
    const NAME: &str = "jobs.list_jobs_filter";
    const HELP: &str = "Lists the latest jobs, oldest first. It leaves out saltutil.find_job, unless \
        filter_find_job=False.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        ensure!(
            self.count <= MAX_COUNT,
            UsageError(format!("count is at most {MAX_COUNT}; jobs.list_jobs lists all"))
        );
        let (viewer, mut found) = (run.job_viewer(), Vec::new());
        let mut jobs = run.master.jobs.newest_first(None, None).await;
        while found.len() < self.count
            && let Some((jid, header)) = jobs.next().await?
        {
            if header.call.function == "saltutil.find_job" && self.filter_find_job != Some(false) {
                continue;
            }
            if let Some(seen) = viewer.header(jid, header).await? {
                let mut job = describe(jid, &seen);
                job["JID"] = jid.to_string().into();
                found.push(job);
            }
        }
        found.reverse();
        run.reply(found).await
    }
}

#[derive(Deserialize)]
struct LastRun {
    function: Globs,
    target: Globs,
    metadata: Option<Map>,
    user: Globs,
}

impl Function<RunnerContext, ()> for LastRun {
    const NAME: &str = "jobs.last_run";
    const HELP: &str = "Shows the latest job that matches, as jobs.print_job does, or False.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let search = Search::new([self.user, self.function, self.target], self.metadata, &run);
        let mut jobs = run.master.jobs.newest_first(None, None).await;
        while let Some((jid, header)) = jobs.next().await? {
            if search.find(jid, header).await?.is_some() {
                let (name, job) = (jid.to_string(), describe_with_returns(jid, &run).await?);
                return run.reply(json!({name: job})).await;
            }
        }
        run.reply(false).await
    }
}
