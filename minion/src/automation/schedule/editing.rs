//! The `schedule.*` functions that change the schedule, in the daemon and in its settings file.

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::arguments::{Keywords, bind, names};
use brine_runtime::daemon::blocking;
use brine_runtime::function::{Return, documentation};
use brine_wire::Call;
use brine_wire::value::{Map, json};
use serde::Deserialize;

use super::change::{Change, Plan, definition};
use super::file::{ScheduleFile, updated};
use super::{Schedule, saved_entries};
use crate::exec::{CallContext, HostRegistry};

/// The arguments of these functions. Those for the whole schedule take no `name`.
#[derive(Deserialize)]
struct Request {
    name: Option<String>,
    /// Whether to save the change for the next start of the daemon.
    persist: Option<bool>,
    /// Changes only the saved schedule.
    #[serde(default)]
    offline: bool,
    #[serde(default)]
    test: bool,
    kwargs: Keywords,
}

#[derive(Clone, Copy)]
enum Form {
    /// Takes a name and a job's definition.
    Definition(fn(String, Map) -> Change),
    Name(fn(String) -> Change),
    Plain(fn() -> Change),
}

const FUNCTIONS: [(&str, &str, Form); 9] = [
    (
        "schedule.add",
        "Adds a job. Its keywords are the keys of a job in the settings, with job_args and job_kwargs.",
        Form::Definition(Change::Add),
    ),
    (
        "schedule.modify",
        "Replaces a job's definition, as schedule.add takes it. Only `function` is kept if it is not given.",
        Form::Definition(Change::Modify),
    ),
    ("schedule.delete", "Removes a job.", Form::Name(Change::Delete)),
    ("schedule.enable_job", "Enables a job.", Form::Name(|name| Change::EnableJob(name, true))),
    ("schedule.disable_job", "Disables a job.", Form::Name(|name| Change::EnableJob(name, false))),
    ("schedule.enable", "Undoes schedule.disable.", Form::Plain(|| Change::EnableAll(true))),
    ("schedule.disable", "Stops all jobs from starting.", Form::Plain(|| Change::EnableAll(false))),
    ("schedule.purge", "Removes all jobs except the pillar's.", Form::Plain(|| Change::Purge)),
    (
        "schedule.save",
        "Saves the changes that were made with persist=False.",
        Form::Plain(|| Change::Save),
    ),
];

/// `schedule` is `None` in a one-shot call.
pub(super) fn register_functions(registry: &HostRegistry, schedule: Option<&Schedule>) {
    for (name, help, form) in FUNCTIONS {
        let describe = move || {
            let all = names::<Request>();
            let parameters = match form {
                Form::Definition(_) => all,
                Form::Name(_) => &all[..all.len() - 1],
                Form::Plain(_) => &all[1..all.len() - 1],
            };
            documentation(help, parameters)
        };
        let schedule = schedule.cloned();
        registry.insert(name, describe, move |call: &Call, ctx| {
            Ok(Box::pin(bind::<Request>(call)?.run(form, ctx, schedule.clone())))
        });
    }
}

impl Request {
    async fn run(
        mut self,
        form: Form,
        ctx: CallContext,
        schedule: Option<Schedule>,
    ) -> Result<Return> {
        let change = self.change(form)?;
        // Even with --local, or the daemon would not have what the file says.
        if !self.offline
            && let Some(answer) = ctx.forward_to_daemon().await?
        {
            return Ok(answer);
        }
        let (schedule, persists) =
            (schedule.filter(|_| !self.offline), self.persist != Some(false));
        ensure!(
            schedule.is_some() || persists,
            "with persist=False only a running brine-minion has the change, and none is used"
        );
        let _guard = match &schedule {
            Some(schedule) => Some(schedule.edit_lock.lock().await),
            None => None,
        };
        let (is_save, file) =
            (matches!(change, Change::Save), ScheduleFile::new(&ctx.settings.raw));
        let plan = match &schedule {
            Some(schedule) => change.plan(&schedule.entries(&ctx), &ctx.catalog()),
            None => change.plan(&saved_entries(&ctx, self.offline).await?, &ctx.catalog()),
        };
        let Plan { mut updates, changes, subject, done } = match plan {
            Ok(plan) => plan,
            Err(why) => {
                let value = json!({"result": false, "comment": why.to_string(), "changes": {}});
                return Ok(Return { value, retcode: 1 });
            }
        };
        if !self.test && persists {
            let save = move || -> Result<_> {
                if is_save {
                    let mut deleted = file.effective()?;
                    deleted.retain(|key, _| updates.iter().all(|(kept, _)| key.as_str() != kept));
                    updates.extend(deleted.keys().map(|key| (key.to_string(), None)));
                }
                file.save(&updates).map(|()| updates)
            };
            updates = blocking(save).await?;
        }
        if !self.test
            && let Some(schedule) = &schedule
        {
            let settings = updated(schedule.entries(&ctx).settings().clone(), &updates);
            schedule.replace_settings(settings, &ctx);
        }
        let comment = match (changes.is_empty() && !is_save, self.test) {
            (true, _) => format!("{subject} needs no change."),
            (false, true) => format!("{subject} would be {done}."),
            (false, false) => format!("{subject} was {done}."),
        };
        Ok(Return::ok(json!({"result": true, "comment": comment, "changes": changes})))
    }

    fn change(&mut self, form: Form) -> Result<Change> {
        let (name, keywords) = (self.name.take(), std::mem::take(&mut self.kwargs));
        let unknown = keywords.0.first().filter(|_| !matches!(form, Form::Definition(_)));
        if let Some((keyword, _)) = unknown {
            bail!("unknown argument `{keyword}`; there are `persist`, `offline` and `test`");
        }
        Ok(match (form, name) {
            (Form::Plain(change), None) => change(),
            (Form::Plain(_), Some(_)) => {
                bail!("it acts on the whole schedule, and takes no `name`")
            }
            (Form::Name(change), name) => change(name.context("`name` is missing")?),
            (Form::Definition(change), name) => {
                let name = name.context("`name` is missing")?;
                let job = definition(&name, keywords)?;
                change(name, job)
            }
        })
    }
}
