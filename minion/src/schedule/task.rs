//! A scheduled job as it is written in the settings or in pillar.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use brine_common::config::{OneOrMany, Settings};
use brine_common::settings;
use brine_common::yaml::{Misfit, fit};
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::calendar::Calendar;
use crate::functions;
use crate::jobs::{ASSIGNMENT_BYTES, Assignment};
use crate::orders::{Order, Orders};
use crate::service::Minion;

/// In Salt `jid_include: false` lifts `maxrunning`. Runs that never end must still not pile up.
const UNLISTED_RUNS: usize = 64;

/// Any interval, with its splay, can be added to a clock.
const LONGEST_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

settings! {
    struct ScheduleSettings {
        /// The functions that the service runs by itself, and when.
        schedule: Map = Map::new(),
    }
}

pub(crate) struct Task {
    /// Its key in the schedule.
    pub(super) key: String,
    pub(crate) assignment: Assignment,
    pub(crate) is_enabled: bool,
    pub(super) timing: Timing,
    /// In milliseconds.
    pub(super) splay: RangeInclusive<u64>,
    pub(super) run_on_start: bool,
}

pub(super) enum Timing {
    Every(Duration),
    At(Calendar),
    /// Only `run_on_start` and `schedule.run_job` run it.
    Never,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(alias = "func", alias = "fun")]
    function: String,
    #[serde(default, alias = "job_args")]
    args: OneOrMany<Value>,
    #[serde(default, alias = "job_kwargs")]
    kwargs: Map,
    seconds: Option<Amount>,
    minutes: Option<Amount>,
    hours: Option<Amount>,
    days: Option<Amount>,
    cron: Option<String>,
    when: Option<OneOrMany<String>>,
    once: Option<String>,
    once_fmt: Option<String>,
    splay: Option<Value>,
    maxrunning: Option<std::num::NonZeroUsize>,
    return_job: Option<bool>,
    run_on_start: Option<bool>,
    enabled: Option<bool>,
    jid_include: Option<bool>,
    metadata: Option<Map>,
    name: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
struct Amount(f64);

impl TryFrom<f64> for Amount {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        let is_sound = (0.0..=LONGEST_SECONDS).contains(&number);
        is_sound.then_some(Self(number)).ok_or("expected 0 or more, and at most 100 years")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Splay {
    #[serde(default)]
    start: Amount,
    end: Amount,
}

impl Task {
    pub(crate) fn configured(settings: &Settings) -> Result<Orders<Self>> {
        Orders::configured(settings, settings.section::<ScheduleSettings>()?.schedule)
    }

    /// Starts a run, unless `maxrunning` are under way.
    pub(crate) fn start(&self, minion: &Minion) -> bool {
        minion.jobs.unasked.start(&self.assignment, minion)
    }
}

impl Order for Task {
    const KEY: &str = "schedule";

    fn parse(key: &str, value: &Value) -> Result<Self, Misfit> {
        if key.len() + value.to_string().len() > ASSIGNMENT_BYTES {
            return Err(Misfit::new("a scheduled job may have 512 KiB at most"));
        }
        let written: Written = fit(value)?;
        functions::find(&written.function).map_err(|why| Misfit::new(why).under("function"))?;
        let (timing, is_listed) = (written.timing()?, written.jid_include != Some(false));
        let splay = splay(&written.splay.unwrap_or(0.into())).map_err(|why| why.under("splay"))?;
        let call = Call {
            function: written.function,
            args: written.args.0.into_iter().map(Into::into).collect(),
            kwargs: written
                .kwargs
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        };
        let assignment = Assignment {
            call,
            name: Some(written.name.unwrap_or(key.into())),
            metadata: written.metadata,
            maxrunning: written
                .maxrunning
                .map_or(if is_listed { 1 } else { UNLISTED_RUNS }, Into::into),
            is_listed,
            is_returned: written.return_job != Some(false),
        };
        let run_on_start = written.run_on_start.unwrap_or(matches!(timing, Timing::Every(_)));
        let is_enabled = written.enabled != Some(false);
        Ok(Self { key: key.into(), assignment, is_enabled, timing, splay, run_on_start })
    }

    fn check_default(key: &str, value: &Value) -> Option<Result<(), Misfit>> {
        match key {
            "splay" => Some(splay(value).map(drop)),
            "skip_function" | "skip_during_range" => Some(Err(Misfit::new("it is not supported"))),
            _ => None,
        }
    }
}

impl Written {
    fn timing(&self) -> Result<Timing, Misfit> {
        let units = [
            (self.seconds, 1.0),
            (self.minutes, 60.0),
            (self.hours, 3600.0),
            (self.days, 86_400.0),
        ];
        let seconds = units.into_iter().filter_map(|(amount, unit)| Some(amount?.0 * unit));
        let at = |key: &str, calendar: Result<Calendar, String>| {
            calendar.map(Timing::At).map_err(|why| Misfit::new(why).under(key))
        };
        match (seconds.reduce(|sum, more| sum + more), &self.cron, &self.when, &self.once) {
            (None, None, None, None) => Ok(Timing::Never),
            (Some(seconds @ 0.01..=LONGEST_SECONDS), None, None, None) => {
                Ok(Timing::Every(Duration::from_secs_f64(seconds)))
            }
            (Some(_), None, None, None) => {
                Err(Misfit::new("expected an interval from 0.01 seconds to 100 years"))
            }
            (None, Some(cron), None, None) => at("cron", Calendar::cron(cron)),
            (None, None, Some(when), None) => at("when", Calendar::when(&when.0)),
            (None, None, None, Some(once)) => {
                at("once", Calendar::once(once, self.once_fmt.as_deref()))
            }
            _ => Err(Misfit::new("give only one of an interval, `cron`, `when` and `once`")),
        }
    }
}

fn splay(value: &Value) -> Result<RangeInclusive<u64>, Misfit> {
    let Splay { start, end } = match value {
        Value::Object(_) => fit(value)?,
        _ => Splay { start: Amount(0.0), end: fit(value)? },
    };
    let range = (start.0 * 1000.0) as u64..=(end.0 * 1000.0) as u64;
    if range.is_empty() { Err(Misfit::new("`end` is less than `start`")) } else { Ok(range) }
}
