//! Works out what a request changes in the schedule, without changing anything.

use anyhow::{Result, bail, ensure};
use brine_runtime::arguments::Keywords;
use brine_runtime::spelling;
use brine_runtime::yaml::TypeError;
use brine_wire::value::{Map, Value, json};

use super::ScheduledJob;
use super::file::Updates;
use crate::automation::entries::{ConfigEntries, ConfigEntry, ENABLED};
use crate::exec::Catalog;

/// The keywords that define a job.
const KEYWORDS: &[&str] = &[
    "function",
    "seconds",
    "minutes",
    "hours",
    "days",
    "cron",
    "when",
    "once",
    "once_fmt",
    "job_args",
    "job_kwargs",
    "splay",
    "maxrunning",
    "return_job",
    "run_on_start",
    "enabled",
    "jid_include",
    "metadata",
];

pub(super) enum Change {
    Add(String, Map),
    /// Replaces a job's definition. Only its `function` is kept if none is given.
    Modify(String, Map),
    Delete(String),
    EnableJob(String, bool),
    EnableAll(bool),
    Purge,
    Save,
}

pub(super) struct Plan {
    /// Includes values that the schedule has already, since they may not have been saved.
    pub(super) updates: Updates,
    pub(super) changes: Map,
    /// What is changed and how, such as `Job backup` and `added`.
    pub(super) subject: String,
    pub(super) done: &'static str,
}

/// Builds a job's definition with the keys and defaults that Salt gives it.
pub(super) fn definition(name: &str, Keywords(given): Keywords) -> Result<Map> {
    let mut job = Map::new();
    for (keyword, argument) in given {
        ensure!(
            KEYWORDS.contains(&keyword.as_str()),
            "the argument `{keyword}` is not supported; {}",
            spelling::suggestion(&keyword, KEYWORDS)
        );
        let value = match (keyword.as_str(), argument.value, argument.typed) {
            (_, Value::Null, _) => continue,
            // YAML reads `17:00` as a number.
            ("when" | "once", Value::Number(_), Some(typed)) => typed.into(),
            (_, value, _) => value,
        };
        job.insert(keyword.strip_prefix("job_").unwrap_or(&keyword), value);
    }
    let defaults = [
        ("maxrunning", json!(1)),
        ("name", json!(name)),
        ("enabled", json!(true)),
        ("jid_include", json!(true)),
    ];
    for (key, default) in defaults {
        job.entry(key).or_insert(default);
    }
    Ok(job)
}

impl Change {
    /// An error says why the request is refused.
    pub(super) fn plan(
        self,
        entries: &ConfigEntries<ScheduledJob>,
        functions: &Catalog<'_>,
    ) -> Result<Plan> {
        let existing = |name: &str| match (entries.settings().get(name), entries.pillar().get(name))
        {
            _ if !is_job(name) => bail!("{name:?} cannot be the name of a job."),
            (Some(job), _) => Ok(job),
            (None, Some(_)) => bail!("Job {name} is in the pillar, and must be changed there."),
            (None, None) => bail!("Job {name} does not exist."),
        };
        Ok(match self {
            Self::Add(name, job) => {
                ensure!(is_job(&name), "{name:?} cannot be the name of a job.");
                ensure!(entries.get(&name).is_none(), "Job {name} already exists in schedule.");
                let job = checked(&name, job, functions)?;
                Plan::for_job(name, Some(job), "added", Some("added".into()))
            }
            Self::Modify(name, mut job) => {
                let mut old = existing(&name)?.clone();
                job.entry("function").or_insert(old["function"].clone());
                let job = checked(&name, job, functions)?;
                if let Value::Object(old) = &mut old {
                    old.entry(ENABLED).or_insert(true.into());
                }
                let change = (old != job).then(|| json!({"old": old, "new": job}));
                Plan::for_job(name, Some(job), "modified", change)
            }
            Self::Delete(name) => {
                existing(&name)?;
                Plan::for_job(name, None, "deleted", Some("removed".into()))
            }
            Self::EnableJob(name, enabled) => {
                let in_pillar =
                    entries.pillar().get(&name).filter(|_| !entries.settings().contains_key(&name));
                let is_done = |job: &Value| (job[ENABLED] != false) == enabled;
                if in_pillar.is_some_and(is_done) {
                    return Ok(Plan {
                        updates: Vec::new(),
                        ..Plan::for_job(name, None, word(enabled), None)
                    });
                }
                let mut job = existing(&name)?.clone();
                let change = (!is_done(&job)).then(|| word(enabled).into());
                if let (Value::Object(fields), Some(_)) = (&mut job, &change) {
                    fields.insert(ENABLED, enabled.into());
                }
                Plan::for_job(name, Some(job), word(enabled), change)
            }
            Self::EnableAll(enabled) => {
                let change =
                    (entries.is_enabled() != enabled).then(|| ("schedule", word(enabled).into()));
                Plan::for_all(
                    vec![(ENABLED.into(), Some(enabled.into()))],
                    word(enabled),
                    Map::from_iter(change),
                )
            }
            Self::Purge => {
                // Salt keeps its own jobs, whose names begin with `__`.
                let names = entries
                    .settings()
                    .keys()
                    .filter(|name| is_job(name) && !name.starts_with("__"));
                let changes = Map::from_iter(names.map(|name| (name, "removed".into())));
                Plan::for_all(
                    changes.keys().map(|name| (name.to_string(), None)).collect(),
                    "purged",
                    changes,
                )
            }
            Self::Save => {
                let all =
                    entries.settings().iter().map(|(key, it)| (key.to_string(), Some(it.clone())));
                Plan::for_all(all.collect(), "saved", Map::new())
            }
        })
    }
}

impl Plan {
    fn for_job(
        name: String,
        job: Option<Value>,
        done: &'static str,
        change: Option<Value>,
    ) -> Self {
        let changes = Map::from_iter(change.map(|change| (name.as_str(), change)));
        Self { subject: format!("Job {name}"), updates: vec![(name, job)], changes, done }
    }

    fn for_all(updates: Updates, done: &'static str, changes: Map) -> Self {
        Self { subject: "The schedule".into(), updates, changes, done }
    }
}

/// Some keys of the schedule are options for all jobs.
fn is_job(name: &str) -> bool {
    !name.is_empty() && name != ENABLED && ScheduledJob::check_default(name, &Value::Null).is_none()
}

fn checked(name: &str, job: Map, functions: &Catalog<'_>) -> Result<Value> {
    let job = Value::from(job);
    match ScheduledJob::parse(name, &job, functions) {
        Ok(_) => Ok(job),
        Err(TypeError { path, problem }) => bail!("Job {name} is invalid: {name}{path}: {problem}"),
    }
}

fn word(enabled: bool) -> &'static str {
    if enabled { "enabled" } else { "disabled" }
}
