//! The `cron` states for the jobs and variables of a user's crontab.

mod file;

use anyhow::Result;
use brine_runtime::process::which;
use brine_states::{ExtraArguments, Outcome, State};
use brine_system::accounts::{AccountName, users};
use brine_system::crontab::{
    Comment, Crontab, Edit, Identity, JobSpec, Line, Schedule, Special, Time, VariableName,
    VariableValue,
};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent, EnvPresent, EnvAbsent, file::File);

#[derive(Deserialize)]
struct Present {
    name: Line,
    user: Option<AccountName>,
    identifier: Option<Line>,
    minute: Option<Time>,
    hour: Option<Time>,
    daymonth: Option<Time>,
    month: Option<Time>,
    dayweek: Option<Time>,
    special: Option<Special>,
    comment: Option<Comment>,
    #[serde(default)]
    commented: bool,
}

impl State<BlockingContext> for Present {
    const NAME: &str = "cron.present";
    const HELP: &str = "Adds or updates a job in a user's crontab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let has_time = self.times().iter().flatten().any(|time| &**time != "*");
        let warning = (has_time && self.special.is_some())
            .then(|| "The time fields have no effect with `special`, and were ignored.".to_owned());
        let times = Schedule::Fields(self.times());
        let wanted = JobSpec {
            identity: identity(&self.name, self.identifier.as_ref()),
            schedule: self.special.map_or(times, Schedule::Special),
            comment: self.comment,
            commented: self.commented,
        };
        let outcome = edit(context, self.user, "Cron", &self.name, |tab| tab.set(&wanted))?;
        Ok(Outcome { warnings: Vec::from_iter(warning), ..outcome })
    }
}

impl Present {
    fn times(&self) -> [Option<Time>; 5] {
        [&self.minute, &self.hour, &self.daymonth, &self.month, &self.dayweek].map(Clone::clone)
    }
}

#[derive(Deserialize)]
struct Absent {
    name: Line,
    user: Option<AccountName>,
    identifier: Option<Line>,
    special: Option<Special>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "cron.absent";
    const HELP: &str = "Removes a job from a user's crontab.";
    const EXTRA: ExtraArguments = ExtraArguments::IgnoredExcept(&["runas", "umask"]);

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let identity = identity(&self.name, self.identifier.as_ref());
        let schedule = self.special.map(Schedule::Special);
        edit(context, self.user, "Cron", &self.name, |tab| tab.remove(identity, schedule.as_ref()))
    }
}

#[derive(Deserialize)]
struct EnvPresent {
    name: VariableName,
    value: Option<VariableValue>,
    user: Option<AccountName>,
}

impl State<BlockingContext> for EnvPresent {
    const NAME: &str = "cron.env_present";
    const HELP: &str = "Sets a variable for the managed jobs of a user's crontab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let Self { name, value, user } = self;
        edit(context, user, "Cron env", &name, |tab| tab.set_variable(&name, value.as_ref()))
    }
}

#[derive(Deserialize)]
struct EnvAbsent {
    name: VariableName,
    user: Option<AccountName>,
}

impl State<BlockingContext> for EnvAbsent {
    const NAME: &str = "cron.env_absent";
    const HELP: &str = "Removes a variable from the managed section of a user's crontab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        edit(context, self.user, "Cron env", &self.name, |tab| tab.remove_variable(&self.name))
    }
}

fn user_or_root(user: Option<AccountName>) -> Result<AccountName> {
    user.map_or_else(|| "root".to_owned().try_into(), Ok)
}

/// If the user or cron does not exist, there is no crontab. In test mode an earlier state may still
/// add them.
fn has_crontab(user: &AccountName) -> Result<bool> {
    Ok(users::find(user)?.is_some() && which("crontab".as_ref()).is_some())
}

/// The identifier defaults to the command. Salt uses `False` to mean that none is given.
fn identity<'a>(command: &'a Line, identifier: Option<&'a Line>) -> Identity<'a> {
    let given = identifier.filter(|it| !it.eq_ignore_ascii_case("false"));
    Identity { command, identifier: given.or(Some(command)) }
}

fn edit(
    context: &Context<'_>,
    user: Option<AccountName>,
    kind: &str,
    name: &str,
    edit: impl Fn(&mut Crontab) -> Edit,
) -> Result<Outcome> {
    let (user, name) = (user_or_root(user)?, name.trim());
    let has_crontab = has_crontab(&user)?;
    let edit = match edit(&mut Crontab::default()) {
        on_empty_crontab if !has_crontab && (context.test || on_empty_crontab == Edit::Absent) => {
            on_empty_crontab
        }
        _ if context.test => edit(&mut Crontab::read(context.host, &user)?),
        _ => Crontab::edit(context.host, &user, edit)?,
    };
    let done = match edit {
        Edit::Present => return Ok(Outcome::unchanged(format!("{kind} {name} already present"))),
        Edit::Absent => return Ok(Outcome::unchanged(format!("{kind} {name} already absent"))),
        Edit::New => "added",
        Edit::Updated => "updated",
        Edit::Removed => "removed",
    };
    Ok(match context.test {
        true => Outcome::would_change(format!("{kind} {name} is set to be {done}"), Map::new()),
        false => Outcome::changed(format!("{kind} {name} was {done}"), json!({(&*user): name})),
    })
}
