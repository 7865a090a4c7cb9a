//! The `jobs.*` runners that show or cancel single jobs, and `jobs.active`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use brine_runtime::daemon::blocking;
use brine_runtime::function::Function;
use brine_runtime::ipc::NotFound;
use brine_wire::minion::jobs::Jid;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{MapWriter, Need, ReplyItem, Runner, RunnerContext};
use crate::api::typed;
use crate::jobs::{
    CachedJob, JobHeader, NoReturn, Results, TargetStatus, parse_return, shown_arguments,
};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Active>(Need::Granted),
    Runner::of::<Cancel>(Need::Granted),
    Runner::of::<ExitSuccess>(Need::Granted),
    Runner::of::<ListJob>(Need::Granted),
    Runner::of::<LookupJid>(Need::Granted),
    Runner::of::<PrintJob>(Need::Granted),
];

/// The limit on per-target detail in a reply that is sent as one value.
const MAX_DETAIL_BYTES: usize = 8 << 20;

/// The size that each target adds to the detail, excluding its return.
const TARGET_OVERHEAD: usize = 200;

#[derive(Deserialize)]
struct LookupJid {
    jid: String,
    #[serde(default)]
    missing: bool,
}

impl Function<RunnerContext, ()> for LookupJid {
    const NAME: &str = "jobs.lookup_jid";
    const HELP: &str =
        "Shows a job's returns. With missing=True it also shows why each other target has none.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let CachedJob { header, results, .. } = look_up(parse_jid(&self.jid)?, &run).await?;
        run.sink.send(ReplyItem::ReturnsOf(header.call.function)).await?;
        let list = move |entries: &mut MapWriter| {
            let mut missing = BTreeMap::<_, u64>::new();
            results.for_each(|label, status| match status {
                TargetStatus::Returned(_, json) => entries.add(label, parse_return(&json)),
                TargetStatus::Missing(reason) if self.missing => {
                    entries.add(label, reason.to_string().into())
                }
                TargetStatus::Missing(reason) => {
                    *missing.entry(reason.state()).or_default() += 1;
                    Ok(())
                }
                TargetStatus::Skipped(_) => Ok(()),
            })?;
            Ok(Vec::from_iter(missing.iter().map(|(state, count)| format!("{count} {state}")))
                .join(", "))
        };
        match run.reply_with_map(list).await? {
            none if none.is_empty() => Ok(()),
            some => {
                run.sink.warn(format!("without a return: {some}; missing=True names them")).await
            }
        }
    }
}

#[derive(Deserialize)]
struct ListJob {
    jid: String,
}

impl Function<RunnerContext, ()> for ListJob {
    const NAME: &str = "jobs.list_job";
    const HELP: &str =
        "Shows a job: its function and target, each target's state, and each return.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let jid = parse_jid(&self.jid)?;
        let mut job = describe_with_returns(jid, &run).await?;
        job["jid"] = jid.to_string().into();
        run.reply(job).await
    }
}

#[derive(Deserialize)]
struct PrintJob {
    jid: String,
}

impl Function<RunnerContext, ()> for PrintJob {
    const NAME: &str = "jobs.print_job";
    const HELP: &str = "Shows what jobs.list_job does, under the jid.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let job = describe_with_returns(parse_jid(&self.jid)?, &run).await?;
        run.reply(Value::from(Map::from_iter([(self.jid, job)]))).await
    }
}

pub(super) async fn describe_with_returns(jid: Jid, run: &RunnerContext) -> Result<Value> {
    let CachedJob { header, results, .. } = look_up(jid, run).await?;
    let (mut job, summary) =
        (describe(jid, &header), blocking(|| TargetSummary::of(results)).await?);
    job["Counts"] = json!(summary.counts);
    let Some(targets) = summary.targets else {
        run.sink
            .warn("the job is too large to show target by target; use jobs.lookup_jid".into())
            .await?;
        return Ok(job);
    };
    job["Minions"] = json!(Vec::from_iter(targets.keys()));
    job["States"] = Map::from_iter(
        targets.iter().map(|(label, status)| (label.clone(), status.state().into())),
    )
    .into();
    let returns = targets.into_iter().filter_map(|(label, status)| {
        let TargetStatus::Returned(retcode, json) = status else { return None };
        Some((
            label,
            json!({"return": parse_return(&json), "retcode": retcode, "success": retcode == 0}),
        ))
    });
    job["Result"] = Map::from_iter(returns).into();
    Ok(job)
}

#[derive(Deserialize)]
struct ExitSuccess {
    jid: String,
}

impl Function<RunnerContext, ()> for ExitSuccess {
    const NAME: &str = "jobs.exit_success";
    const HELP: &str =
        "Says for each target of a job whether it has returned with retcode 0, and not False.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let CachedJob { results, .. } = look_up(parse_jid(&self.jid)?, &run).await?;
        let list = move |entries: &mut MapWriter| {
            results.for_each(|label, status| match status {
                TargetStatus::Returned(retcode, json) => {
                    entries.add(label, (retcode == 0 && json != b"false").into())
                }
                TargetStatus::Missing(_) => entries.add(label, false.into()),
                TargetStatus::Skipped(_) => Ok(()),
            })
        };
        run.reply_with_map(list).await
    }
}

#[derive(Deserialize)]
struct Cancel {
    jid: String,
}

impl Function<RunnerContext, ()> for Cancel {
    const NAME: &str = "jobs.cancel";
    const HELP: &str = "Cancels a job on the targets that have not started it, and counts them. Where it is \
        running, it continues.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        let jid = parse_jid(&self.jid)?;
        let cancelled = run.job_viewer().cancel(jid).await?;
        run.reply(json!({"jid": jid.to_string(), "cancelled": cancelled})).await
    }
}

#[derive(Deserialize)]
struct Active {}

impl Function<RunnerContext, ()> for Active {
    const NAME: &str = "jobs.active";
    const HELP: &str = "Lists the jobs that are running or queued, with the targets that are running and have returned.";

    async fn run(self, run: RunnerContext) -> Result<()> {
        for jid in run.master.jobs.open_jobs().await? {
            let CachedJob { header, results, .. } = match look_up(jid, &run).await {
                Err(error) if error.is::<NotFound>() => continue,
                job => job?,
            };
            run.reply_with_map(move |entries| {
                let (mut job, summary) = (describe(jid, &header), TargetSummary::of(results)?);
                job["Counts"] = json!(summary.counts);
                if let Some(targets) = summary.targets {
                    let targets_where = |wanted: fn(&TargetStatus) -> bool| {
                        targets.iter().filter(move |(_, status)| wanted(status))
                    };
                    // Salt shows a process id for each. Brine's jobs have no process of their own.
                    let running = targets_where(|status| {
                        matches!(status, TargetStatus::Missing(NoReturn::Running))
                    });
                    job["Running"] = running.map(|(label, _)| json!({label: null})).collect();
                    job["Returned"] =
                        targets_where(|status| matches!(status, TargetStatus::Returned(..)))
                            .map(|(label, _)| label.as_str())
                            .collect();
                }
                entries.add(jid.to_string(), job)
            })
            .await?;
        }
        // Reply with an empty map if there are no jobs.
        run.reply_with_map(|_| Ok(())).await
    }
}

/// A job's target counts by state, plus each target's status unless that is too large.
struct TargetSummary {
    counts: BTreeMap<&'static str, u64>,
    targets: Option<BTreeMap<String, TargetStatus>>,
}

impl TargetSummary {
    fn of(results: Results) -> Result<Self> {
        let (mut summary, mut bytes) =
            (Self { counts: BTreeMap::new(), targets: Some(BTreeMap::new()) }, 0);
        results.for_each(|label, status| {
            *summary.counts.entry(status.state()).or_default() += 1;
            bytes += TARGET_OVERHEAD
                + if let TargetStatus::Returned(_, json) = &status { json.len() } else { 0 };
            summary.targets.take_if(|_| bytes > MAX_DETAIL_BYTES);
            summary.targets.as_mut().map(|targets| targets.insert(label, status));
            Ok(())
        })?;
        Ok(summary)
    }
}

async fn look_up(jid: Jid, run: &RunnerContext) -> Result<CachedJob> {
    typed::jobs::look_up(jid, &run.job_viewer(), &run.sink).await
}

pub(super) fn describe(jid: Jid, header: &JobHeader) -> Value {
    let mut job = json!({
        "Function": header.call.function, "Arguments": shown_arguments(&header.call), "Target": header.meta.tgt,
        "Target-type": header.meta.tgt_type, "User": header.meta.user, "StartTime": jid.format("%Y, %b %d %H:%M:%S.%6f"),
    });
    if let Some(metadata) = metadata(header) {
        job["Metadata"] = metadata.clone();
    }
    job
}

/// The job's keyword argument `metadata`.
pub(super) fn metadata(header: &JobHeader) -> Option<&Value> {
    let keyword = header.call.kwargs.iter().find(|(name, _)| name == "metadata");
    keyword.map(|(_, argument)| &argument.value)
}

fn parse_jid(text: &str) -> Result<Jid> {
    text.parse().map_err(|why| anyhow!(brine_runtime::cli::UsageError(why)))
}
