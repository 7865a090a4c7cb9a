//! `jobs.*`

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use brine_common::function::Function;
use brine_common::service::blocking;
use brine_common::target::Pattern;
use brine_wire::banks::Name;
use brine_wire::jobs::Jid;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{Entries, Run, Runner};
use crate::jobs::{Header, Miss, Record, Results, Verdict, no_such_job, parse_return};

pub(super) const RUNNERS: &[Runner] = &[
    Runner::of::<Active>(),
    Runner::of::<Cancel>(),
    Runner::of::<ListJob>(),
    Runner::of::<ListJobs>(),
    Runner::of::<LookupJid>(),
];

/// The most that an answer which is one value says about a job's single targets.
const DETAIL_BYTES: usize = 8 << 20;

/// What a target adds to that beside its return.
const TARGET_BYTES: usize = 200;

#[derive(Deserialize)]
struct LookupJid {
    jid: String,
    #[serde(default)]
    missing: bool,
}

impl Function<Run, ()> for LookupJid {
    const NAME: &str = "jobs.lookup_jid";
    const HELP: &str =
        "Shows a job's returns. With missing=True it also shows why each other target has none.";

    async fn run(self, run: Run) -> Result<()> {
        let Record { results, .. } = look_up(parse_jid(&self.jid)?, &run).await?;
        let list = move |entries: &mut Entries| {
            let mut missing = BTreeMap::<_, u64>::new();
            for_each(results, |label, verdict| match verdict {
                Verdict::Returned(_, json) => entries.add(label, parse_return(&json)),
                Verdict::Missing(miss) if self.missing => {
                    entries.add(label, miss.to_string().into())
                }
                Verdict::Missing(miss) => {
                    *missing.entry(miss.state()).or_default() += 1;
                    Ok(())
                }
                Verdict::Skipped(_) => Ok(()),
            })?;
            Ok(Vec::from_iter(missing.iter().map(|(state, count)| format!("{count} {state}")))
                .join(", "))
        };
        match run.answer_entries(list).await? {
            none if none.is_empty() => Ok(()),
            some => {
                run.outlet.warn(format!("without a return: {some}; missing=True names them")).await
            }
        }
    }
}

#[derive(Deserialize)]
struct ListJob {
    jid: String,
}

impl Function<Run, ()> for ListJob {
    const NAME: &str = "jobs.list_job";
    const HELP: &str = "Shows a job: what was asked, each target's state, and each return.";

    async fn run(self, run: Run) -> Result<()> {
        let jid = parse_jid(&self.jid)?;
        let Record { header, results, .. } = look_up(jid, &run).await?;
        let (mut job, survey) = (describe(jid, &header), blocking(|| Survey::of(results)).await?);
        (job["jid"], job["Counts"]) = (jid.to_string().into(), json!(survey.counts));
        let Some(targets) = survey.targets else {
            run.outlet
                .warn("the job is too large to show target by target; use jobs.lookup_jid".into())
                .await?;
            return run.answer(job).await;
        };
        job["Minions"] = json!(Vec::from_iter(targets.keys()));
        job["States"] = Map::from_iter(
            targets.iter().map(|(label, verdict)| (label.clone(), state(verdict).into())),
        )
        .into();
        let returns = targets.into_iter().filter_map(|(label, verdict)| {
            let Verdict::Returned(retcode, json) = verdict else { return None };
            Some((
                label,
                json!({"return": parse_return(&json), "retcode": retcode, "success": retcode == 0}),
            ))
        });
        job["Result"] = Map::from_iter(returns).into();
        run.answer(job).await
    }
}

#[derive(Deserialize)]
struct ListJobs {
    search_function: Option<String>,
    search_target: Option<String>,
}

impl Function<Run, ()> for ListJobs {
    const NAME: &str = "jobs.list_jobs";
    const HELP: &str = "Lists the jobs in the cache, or those whose function and target match some globs between commas.";

    async fn run(self, run: Run) -> Result<()> {
        let passes = |globs: &Option<String>, text: &str| {
            let matches = |glob: &str| Pattern::glob(glob.trim()).matches(text).unwrap_or(false);
            globs.as_ref().is_none_or(|globs| globs.split(',').any(matches))
        };
        let mut next = Some(Name::new());
        while let Some(from) = next {
            let mut jobs;
            (jobs, next) = run.master.jobs.headers(from).await?;
            jobs.retain(|(_, header)| {
                passes(&self.search_function, &header.call.function)
                    && passes(&self.search_target, &header.about.tgt)
            });
            run.answer_entries(move |entries| {
                jobs.iter()
                    .try_for_each(|(jid, it)| entries.add(jid.to_string(), describe(*jid, it)))
            })
            .await?;
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Cancel {
    jid: String,
}

impl Function<Run, ()> for Cancel {
    const NAME: &str = "jobs.cancel";
    const HELP: &str = "Starts a job on no further target, and says how many that stops. Where it is \
        running, it goes on.";

    async fn run(self, run: Run) -> Result<()> {
        let jid = parse_jid(&self.jid)?;
        let cancelled = run.master.jobs.cancel(jid).await?.with_context(|| no_such_job(jid))?;
        run.answer(json!({"jid": jid.to_string(), "cancelled": cancelled})).await
    }
}

#[derive(Deserialize)]
struct Active {}

impl Function<Run, ()> for Active {
    const NAME: &str = "jobs.active";
    const HELP: &str = "Lists the jobs that are running or queued, with the targets that are running and have returned.";

    async fn run(self, run: Run) -> Result<()> {
        for jid in run.master.jobs.open_jobs().await? {
            let Record { header, results, .. } = look_up(jid, &run).await?;
            run.answer_entries(move |entries| {
                let (mut job, survey) = (describe(jid, &header), Survey::of(results)?);
                job["Counts"] = json!(survey.counts);
                if let Some(targets) = survey.targets {
                    let those = |wanted: fn(&Verdict) -> bool| {
                        targets.iter().filter(move |(_, verdict)| wanted(verdict))
                    };
                    // Salt gives each a process id. Here a job has no process of its own.
                    let running =
                        those(|verdict| matches!(verdict, Verdict::Missing(Miss::Running)));
                    job["Running"] = running.map(|(label, _)| json!({label: null})).collect();
                    job["Returned"] = those(|verdict| matches!(verdict, Verdict::Returned(..)))
                        .map(|(label, _)| label.as_str())
                        .collect();
                }
                entries.add(jid.to_string(), job)
            })
            .await?;
        }
        // With no job, the answer is an empty map.
        run.answer_entries(|_| Ok(())).await
    }
}

/// How many of a job's targets are in each state, and each target if they are not too many.
struct Survey {
    counts: BTreeMap<&'static str, u64>,
    targets: Option<BTreeMap<String, Verdict>>,
}

impl Survey {
    fn of(results: Results) -> Result<Self> {
        let (mut survey, mut bytes) =
            (Self { counts: BTreeMap::new(), targets: Some(BTreeMap::new()) }, 0);
        for_each(results, |label, verdict| {
            *survey.counts.entry(state(&verdict)).or_default() += 1;
            bytes += TARGET_BYTES
                + if let Verdict::Returned(_, json) = &verdict { json.len() } else { 0 };
            survey.targets.take_if(|_| bytes > DETAIL_BYTES);
            survey.targets.as_mut().map(|targets| targets.insert(label, verdict));
            Ok(())
        })?;
        Ok(survey)
    }
}

async fn look_up(jid: Jid, run: &Run) -> Result<Record> {
    let record = run.master.jobs.look_up(jid).await?;
    if record.is_stalled {
        let warning = format!(
            "the master that runs job {jid} is out of reach: returns are still taken, and other states are as it last saw them"
        );
        run.outlet.warn(warning).await?;
    }
    Ok(record)
}

fn for_each(
    mut results: Results,
    mut visit: impl FnMut(String, Verdict) -> Result<()>,
) -> Result<()> {
    loop {
        match results.next_page()? {
            end if end.is_empty() => return Ok(()),
            page => page.into_iter().try_for_each(|(label, verdict)| visit(label, verdict))?,
        }
    }
}

fn state(verdict: &Verdict) -> &'static str {
    match verdict {
        Verdict::Returned(..) => "returned",
        Verdict::Missing(miss) => miss.state(),
        Verdict::Skipped(_) => "skipped",
    }
}

fn describe(jid: Jid, header: &Header) -> Value {
    json!({
        "Function": header.call.function, "Arguments": header.call.as_list(), "Target": header.about.tgt,
        "Target-type": header.about.tgt_type, "User": header.about.user, "StartTime": jid.format("%Y, %b %d %H:%M:%S.%6f"),
    })
}

fn parse_jid(text: &str) -> Result<Jid> {
    text.parse().map_err(|why| anyhow!(brine_common::cli::UsageError(why)))
}
