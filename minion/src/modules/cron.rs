//! `cron.*`

use brine_system::accounts::AccountName;
use brine_system::crontab::{Comment, Crontab, Identity, JobSpec, Line, Schedule, Special, Time};

use crate::exec::functions;

functions! {
    /// Returns a user's crontab as text.
    "cron.raw_cron"(ctx, user: AccountName) {
        Ok(Crontab::read(ctx, &user)?.text())
    }

    /// Returns the managed jobs and variables of a user's crontab, and the lines before them.
    "cron.list_tab"(ctx, user: AccountName) {
        Ok(Crontab::read(ctx, &user)?.describe())
    }

    /// Adds or changes a job, and returns `new`, `updated` or `present`.
    "cron.set_job"(
        ctx,
        user: AccountName,
        minute: Time,
        hour: Time,
        daymonth: Time,
        month: Time,
        dayweek: Time,
        cmd: Line,
        #[serde(default)] commented: bool,
        comment: Option<Comment>,
        identifier: Option<Line>,
    ) {
        let schedule = Schedule::Fields([minute, hour, daymonth, month, dayweek].map(Some));
        let wanted = JobSpec { identity: identity(&cmd, &identifier), schedule, comment, commented };
        Crontab::edit(ctx, &user, |tab| tab.set(&wanted))
    }

    /// As `cron.set_job`, for a time such as `@reboot`.
    "cron.set_special"(
        ctx,
        user: AccountName,
        special: Special,
        cmd: Line,
        #[serde(default)] commented: bool,
        comment: Option<Comment>,
        identifier: Option<Line>,
    ) {
        let (identity, schedule) = (identity(&cmd, &identifier), Schedule::Special(special));
        Crontab::edit(ctx, &user, |tab| tab.set(&JobSpec { identity, schedule, comment, commented }))
    }

    /// Removes a job, and returns `removed` or `absent`.
    "cron.rm_job"(ctx, user: AccountName, cmd: Line, identifier: Option<Line>) {
        Crontab::edit(ctx, &user, |tab| tab.remove(identity(&cmd, &identifier), None))
    }
}

fn identity<'a>(command: &'a Line, identifier: &'a Option<Line>) -> Identity<'a> {
    Identity { command, identifier: identifier.as_ref() }
}
