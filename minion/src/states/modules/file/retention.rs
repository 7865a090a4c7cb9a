//! The `file.retention_schedule` state.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, Result, ensure};
use brine_states::{Outcome, State};
use brine_system::filesystem::{AbsolutePath, PathAt};
use brine_wire::value::json;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;
use serde::Deserialize;

use super::{already_correct, existing_directory, report};
use crate::exec::BlockingContext;
use crate::states::table::Context;

#[derive(Deserialize)]
pub(super) struct RetentionSchedule {
    name: AbsolutePath,
    retain: BTreeMap<Rule, Count>,
    /// The format of the files' names. Without it, their modification times are used.
    strptime_format: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rule {
    MostRecent,
    FirstOfHour,
    FirstOfDay,
    FirstOfWeek,
    FirstOfMonth,
    FirstOfYear,
}

/// A number, or `all`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Count(usize);

impl TryFrom<String> for Count {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let count = if text == "all" { Some(usize::MAX) } else { text.parse().ok() };
        count.map(Self).context("expected a number, or `all`")
    }
}

impl Rule {
    /// Picks from files that are sorted by time, and returns their indexes.
    fn retained(self, times: &[DateTime], Count(count): Count) -> Vec<usize> {
        let period = |time: DateTime| match self {
            Self::MostRecent | Self::FirstOfYear => (time.year(), 0, 0, 0),
            Self::FirstOfMonth => (time.year(), time.month(), 0, 0),
            Self::FirstOfWeek => (time.year(), time.iso_week_date().week(), 0, 0),
            Self::FirstOfDay => (time.year(), time.month(), time.day(), 0),
            Self::FirstOfHour => (time.year(), time.month(), time.day(), time.hour()),
        };
        let is_first = |&index: &usize| {
            self == Self::MostRecent
                || index == 0
                || period(times[index - 1]) != period(times[index])
        };
        // As in Salt, one more week is kept, because the turn of a year splits a week in two.
        let count = count.saturating_add((self == Self::FirstOfWeek).into());
        (0..times.len()).rev().filter(is_first).take(count).collect()
    }
}

impl State<BlockingContext> for RetentionSchedule {
    const NAME: &str = "file.retention_schedule";
    const HELP: &str = "Removes the backups in a directory that no rule in `retain` keeps.";

    fn check(&self) -> Result<()> {
        ensure!(!self.retain.is_empty(), "`retain` is empty, so every file would be removed");
        Ok(())
    }

    fn apply(self, context: &Context<'_>) -> Result<Outcome> {
        let (mut files, mut ignored) = (Vec::new(), vec![".".to_owned(), "..".to_owned()]);
        for child in existing_directory(&self.name)?.children()? {
            let name = child.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
            match self.time_of(&child, &name)? {
                Some(time) => files.push((time, name, child)),
                None => ignored.push(name),
            }
        }
        files.sort_by_key(|it| it.0);
        let times = Vec::from_iter(files.iter().map(|it| it.0));
        let kept = self.retain.iter().flat_map(|(rule, count)| rule.retained(&times, *count));
        let (kept, mut retained, mut deleted) = (BTreeSet::from_iter(kept), Vec::new(), Vec::new());
        for (index, (_, name, child)) in files.into_iter().enumerate() {
            if kept.contains(&index) {
                retained.push(name);
            } else {
                (!context.test).then(|| child.remove()).transpose()?;
                deleted.push(name);
            }
        }
        if deleted.is_empty() {
            return Ok(already_correct(&format!("Directory {}", self.name)));
        }
        for names in [&mut retained, &mut deleted, &mut ignored] {
            names.sort_by(|a, b| b.cmp(a));
        }
        let changes = json!({"retained": retained, "deleted": deleted, "ignored": ignored});
        Ok(report(
            context,
            &format!("{} of the backups in {}", deleted.len(), self.name),
            "removed",
            changes,
        ))
    }
}

impl RetentionSchedule {
    /// Returns `None` for a name that does not have the format.
    fn time_of(&self, file: &PathAt, name: &str) -> Result<Option<DateTime>> {
        let Some(format) = self.strptime_format.as_ref().filter(|it| !it.is_empty()) else {
            let found = file.metadata()?;
            let time = Timestamp::new(found.mtime(), found.mtime_nsec() as i32)?;
            return Ok(Some(TimeZone::system().to_datetime(time)));
        };
        let Ok(mut parts) = strtime::parse(format, name) else { return Ok(None) };
        if parts.to_date().is_err() {
            parts.set_month(parts.month().or(Some(1)))?;
            parts.set_day(parts.day().or(Some(1)))?;
        }
        Ok(parts.to_datetime().ok())
    }
}
