//! The `cron.present` and `cron.absent` states.

use anyhow::{Result, ensure};
use brine_runtime::process::which;
use brine_states::{Outcome, State};
use brine_system::accounts::{AccountName, users};
use brine_system::crontab::{
    Comment, Crontab, Edit, Identity, JobSpec, Line, Schedule, Special, Time,
};
use brine_wire::value::{Map, json};
use serde::Deserialize;

use crate::exec::BlockingContext;
use crate::states::table::{Context, states};

states!(Present, Absent);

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

    fn check(&self) -> Result<()> {
        let has_time = self.times().iter().flatten().any(|time| &**time != "*");
        ensure!(
            self.special.is_none() || !has_time,
            "`special` cannot be combined with another time"
        );
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let times = Schedule::Fields(self.times());
        let wanted = JobSpec {
            identity: identity(&self.name, self.identifier.as_ref()),
            schedule: self.special.map_or(times, Schedule::Special),
            comment: self.comment,
            commented: self.commented,
        };
        edit(context, self.user, &self.name, |tab| tab.set(&wanted))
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
    // These do not identify a job. They are accepted so that `present` can be changed to `absent`.
    #[serde(rename = "minute")]
    _minute: Option<Time>,
    #[serde(rename = "hour")]
    _hour: Option<Time>,
    #[serde(rename = "daymonth")]
    _daymonth: Option<Time>,
    #[serde(rename = "month")]
    _month: Option<Time>,
    #[serde(rename = "dayweek")]
    _dayweek: Option<Time>,
    #[serde(rename = "comment")]
    _comment: Option<Comment>,
}

impl State<BlockingContext> for Absent {
    const NAME: &str = "cron.absent";
    const HELP: &str = "Removes a job from a user's crontab.";

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let identity = identity(&self.name, self.identifier.as_ref());
        edit(context, self.user, &self.name, |tab| tab.remove(identity, self.special.as_ref()))
    }
}

/// The identifier defaults to the command. Salt uses `False` to mean that none is given.
fn identity<'a>(command: &'a Line, identifier: Option<&'a Line>) -> Identity<'a> {
    let given = identifier.filter(|it| !it.eq_ignore_ascii_case("false"));
    Identity { command, identifier: given.or(Some(command)) }
}

fn edit(
    context: &Context<'_>,
    user: Option<AccountName>,
    name: &str,
    edit: impl Fn(&mut Crontab) -> Edit,
) -> Result<Outcome> {
    let (user, name) = (user.map_or_else(|| "root".to_owned().try_into(), Ok)?, name.trim());
    // If the user or cron does not exist, there is no job. In test mode an earlier state may still
    // add them.
    let has_crontab = users::find(&user)?.is_some() && which("crontab".as_ref()).is_some();
    let edit = match edit(&mut Crontab::default()) {
        on_empty_crontab if !has_crontab && (context.test || on_empty_crontab == Edit::Absent) => {
            on_empty_crontab
        }
        _ if context.test => edit(&mut Crontab::read(context.host, &user)?),
        _ => Crontab::edit(context.host, &user, edit)?,
    };
    let done = match edit {
        Edit::Present => return Ok(Outcome::unchanged(format!("Cron {name} already present"))),
        Edit::Absent => return Ok(Outcome::unchanged(format!("Cron {name} already absent"))),
        Edit::New => "added",
        Edit::Updated => "updated",
        Edit::Removed => "removed",
    };
    Ok(match context.test {
        true => Outcome::would_change(format!("Cron {name} is set to be {done}"), Map::new()),
        false => Outcome::changed(format!("Cron {name} was {done}"), json!({(&*user): name})),
    })
}
