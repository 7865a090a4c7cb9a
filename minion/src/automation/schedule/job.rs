//! Parses a scheduled job's definition from the settings or pillar.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::settings;
use brine_runtime::yaml::{TypeError, convert_with_path};
use brine_wire::Call;
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::calendar::Calendar;
use super::file::ScheduleFile;
use crate::automation::entries::ConfigEntry;
use crate::exec::Catalog;
use crate::jobs::{LocalRun, MAX_LOCAL_RUN_BYTES};

/// In Salt, `jid_include: false` disables `maxrunning`. This limit still stops hung runs from
/// piling up.
const MAX_UNLISTED_RUNS: usize = 64;

/// 100 years: small enough that an interval plus its splay cannot overflow a clock.
const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

settings! {
    struct ScheduleSettings {
        /// The functions that the daemon runs by itself, and when.
        schedule: Map = Map::new(),
    }
}

pub(crate) struct ScheduledJob {
    /// Its key in the schedule.
    pub(super) key: String,
    pub(crate) local_run: LocalRun,
    pub(crate) is_enabled: bool,
    pub(super) timing: Timing,
    /// The range of the random delay, in milliseconds.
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
struct RawScheduledJob {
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
        let is_valid = (0.0..=MAX_SECONDS).contains(&number);
        is_valid.then_some(Self(number)).ok_or("expected 0 or more, and at most 100 years")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Splay {
    #[serde(default)]
    start: Amount,
    end: Amount,
}

impl ConfigEntry for ScheduledJob {
    const KEY: &str = "schedule";

    fn section(settings: &Settings) -> Result<Map> {
        let ScheduleSettings { schedule } = settings.section()?;
        Ok(ScheduleFile::new(settings).outside_settings()?.unwrap_or(schedule))
    }

    fn parse(key: &str, value: &Value, functions: &Catalog<'_>) -> Result<Self, TypeError> {
        if key.len() + value.to_string().len() > MAX_LOCAL_RUN_BYTES {
            return Err(TypeError::new("a scheduled job may have 512 KiB at most"));
        }
        let raw: RawScheduledJob = convert_with_path(value)?;
        functions
            .ensure_contains(&raw.function)
            .map_err(|why| TypeError::new(why).under("function"))?;
        let (timing, is_listed) = (raw.timing()?, raw.jid_include != Some(false));
        let splay = splay(&raw.splay.unwrap_or(0.into())).map_err(|why| why.under("splay"))?;
        let call = Call {
            function: raw.function,
            args: raw.args.0.into_iter().map(Into::into).collect(),
            kwargs: raw
                .kwargs
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        };
        let local_run = LocalRun {
            call,
            name: Some(raw.name.unwrap_or(key.into())),
            metadata: raw.metadata,
            maxrunning: raw
                .maxrunning
                .map_or(if is_listed { 1 } else { MAX_UNLISTED_RUNS }, Into::into),
            is_listed,
            sends_return: raw.return_job != Some(false),
        };
        let run_on_start = raw.run_on_start.unwrap_or(matches!(timing, Timing::Every(_)));
        let is_enabled = raw.enabled != Some(false);
        Ok(Self { key: key.into(), local_run, is_enabled, timing, splay, run_on_start })
    }

    fn check_default(key: &str, value: &Value) -> Option<Result<(), TypeError>> {
        match key {
            "splay" => Some(splay(value).map(drop)),
            "skip_function" | "skip_during_range" => {
                Some(Err(TypeError::new("it is not supported")))
            }
            _ => None,
        }
    }
}

impl RawScheduledJob {
    fn timing(&self) -> Result<Timing, TypeError> {
        let units = [
            (self.seconds, 1.0),
            (self.minutes, 60.0),
            (self.hours, 3600.0),
            (self.days, 86_400.0),
        ];
        let seconds = units.into_iter().filter_map(|(amount, unit)| Some(amount?.0 * unit));
        let at = |key: &str, calendar: Result<Calendar, String>| {
            calendar.map(Timing::At).map_err(|why| TypeError::new(why).under(key))
        };
        match (seconds.reduce(|sum, more| sum + more), &self.cron, &self.when, &self.once) {
            (None, None, None, None) => Ok(Timing::Never),
            (Some(seconds @ 0.01..=MAX_SECONDS), None, None, None) => {
                Ok(Timing::Every(Duration::from_secs_f64(seconds)))
            }
            (Some(_), None, None, None) => {
                Err(TypeError::new("expected an interval from 0.01 seconds to 100 years"))
            }
            (None, Some(cron), None, None) => at("cron", Calendar::cron(cron)),
            (None, None, Some(when), None) => at("when", Calendar::when(&when.0)),
            (None, None, None, Some(once)) => {
                at("once", Calendar::once(once, self.once_fmt.as_deref()))
            }
            _ => Err(TypeError::new("give only one of an interval, `cron`, `when` and `once`")),
        }
    }
}

fn splay(value: &Value) -> Result<RangeInclusive<u64>, TypeError> {
    let Splay { start, end } = match value {
        Value::Object(_) => convert_with_path(value)?,
        _ => Splay { start: Amount(0.0), end: convert_with_path(value)? },
    };
    let range = (start.0 * 1000.0) as u64..=(end.0 * 1000.0) as u64;
    if range.is_empty() { Err(TypeError::new("`end` is less than `start`")) } else { Ok(range) }
}
