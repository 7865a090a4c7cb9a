//! `cron.*`

use anyhow::Context;
use brine_system::accounts::AccountName;
use brine_system::crontab::{
    Comment, Crontab, Identity, JobSpec, Line, Schedule, Special, Time, VariableName, VariableValue,
};
use brine_wire::value::Value;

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

    /// An alias of cron.list_tab.
    "cron.ls"(ctx, user: AccountName) {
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

    /// Removes a job if it has the given times, and returns `removed` or `absent`.
    "cron.rm_job"(
        ctx,
        user: AccountName,
        cmd: Line,
        minute: Option<Time>,
        hour: Option<Time>,
        daymonth: Option<Time>,
        month: Option<Time>,
        dayweek: Option<Time>,
        identifier: Option<Line>,
    ) {
        let schedule = Schedule::Fields([minute, hour, daymonth, month, dayweek]);
        Crontab::edit(ctx, &user, |tab| tab.remove(identity(&cmd, &identifier), Some(&schedule)))
    }

    /// As `cron.rm_job`, for a time such as `@reboot`.
    "cron.rm_special"(ctx, user: AccountName, cmd: Line, special: Option<Special>, identifier: Option<Line>) {
        let schedule = special.map(Schedule::Special);
        Crontab::edit(ctx, &user, |tab| tab.remove(identity(&cmd, &identifier), schedule.as_ref()))
    }

    /// Returns the job that has this identifier, or else this command, or False.
    "cron.get_entry"(ctx, user: AccountName, identifier: Option<String>, cmd: Option<String>) {
        let wanted = identifier.map(|it| ("identifier", it)).or(cmd.map(|it| ("cmd", it)));
        let (key, wanted) = wanted.context("`identifier` or `cmd` is needed")?;
        let tab = Crontab::read(ctx, &user)?.describe();
        let mut jobs = [&tab["crons"], &tab["special"]].into_iter().filter_map(Value::as_array).flatten();
        Ok(jobs.find(|job| job[key] == wanted.as_str()).cloned().unwrap_or(false.into()))
    }

    /// Adds or changes a variable, and returns `new`, `updated` or `present`.
    "cron.set_env"(ctx, user: AccountName, name: VariableName, value: Option<VariableValue>) {
        Crontab::edit(ctx, &user, |tab| tab.set_variable(&name, value.as_ref()))
    }

    /// Removes a variable, and returns `removed` or `absent`.
    "cron.rm_env"(ctx, user: AccountName, name: VariableName) {
        Crontab::edit(ctx, &user, |tab| tab.remove_variable(&name))
    }

    /// Replaces a user's crontab with a file of this host.
    "cron.write_cron_file"(ctx, user: AccountName, path: String) {
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        Crontab::parse(&text).install(ctx, &user).map(|()| true)
    }
}

fn identity<'a>(command: &'a Line, identifier: &'a Option<Line>) -> Identity<'a> {
    Identity { command, identifier: identifier.as_ref() }
}
