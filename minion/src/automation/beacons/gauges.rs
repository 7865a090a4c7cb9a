//! The `load`, `memusage` and `diskusage` beacons, which compare host metrics with thresholds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use brine_matchers::Pattern;
use brine_runtime::storage::DiskSpace;
use brine_runtime::yaml::{TypeError, convert_with_path};
use brine_wire::value::{Key, Value, json};
use serde::Deserialize;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Load {
    averages: Averages,
    #[serde(default)]
    onchangeonly: bool,
    emitatstartup: Option<bool>,
    /// Whether each average was below, within or above its range at the last poll.
    #[serde(skip)]
    last: Option<[std::cmp::Ordering; 3]>,
}

/// The normal range of each load average. A value within its range fires no event.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Averages {
    #[serde(rename = "1m")]
    one: Option<(f64, f64)>,
    #[serde(rename = "5m")]
    five: Option<(f64, f64)>,
    #[serde(rename = "15m")]
    fifteen: Option<(f64, f64)>,
}

impl Load {
    /// Returns the event body, if any, for a result of `status.loadavg`.
    pub(super) fn evaluate(&mut self, loadavg: &Value) -> Result<Option<Value>> {
        use std::cmp::Ordering::{Equal, Greater, Less};
        let read = |key: &str| loadavg[key].as_f64().context("the host reports no load average");
        let (one, five, fifteen) = (read("1-min")?, read("5-min")?, read("15-min")?);
        let ranges = &self.averages;
        let pairs = [(one, ranges.one), (five, ranges.five), (fifteen, ranges.fifteen)];
        let now = pairs.map(|(load, range)| match range {
            Some((min, _)) if load < min => Less,
            Some((_, max)) if load > max => Greater,
            _ => Equal,
        });
        let previous = match self.last.replace(now) {
            _ if !self.onchangeonly => [Equal; 3],
            None if self.emitatstartup == Some(false) => now,
            last => last.unwrap_or([Equal; 3]),
        };
        let should_fire =
            now.into_iter().zip(previous).any(|(now, previous)| now != Equal && now != previous);
        Ok(should_fire.then(|| json!({"1m": one, "5m": five, "15m": fifteen})))
    }
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Memory {
    percent: Percent,
}

impl Memory {
    /// Returns the event body, if any, for a result of `status.meminfo`.
    pub(super) fn evaluate(&self, meminfo: &Value) -> Result<Option<Value>> {
        let read = |key: &str| {
            let number = meminfo[key]["value"].as_str().and_then(|text| text.parse::<f64>().ok());
            number.with_context(|| format!("the host reports no {key}"))
        };
        let total = read("MemTotal")?;
        let used = self.percent.reached_by(total - read("MemAvailable")?, total);
        Ok(used.map(|used| json!({"memusage": used})))
    }
}

/// For each entry: the mount point as configured, its compiled pattern, and the threshold.
pub(super) struct Disks(Vec<(String, Pattern, Percent)>);

impl Disks {
    pub(super) fn parse(args: &Value) -> Result<Self, TypeError> {
        let is_word = |key: &&Key| key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if let Some(word) = args.as_object().and_then(|all| all.keys().find(is_word)) {
            return Err(TypeError::new("unknown key; expected a mount point").under(word));
        }
        let disk =
            |(mount, percent): (String, Percent)| match Pattern::python_regex(&format!("{mount}$"))
            {
                Ok(pattern) => Ok((mount, pattern, percent)),
                Err(why) => Err(TypeError::new(why).under(&mount)),
            };
        convert_with_path::<BTreeMap<_, _>>(args)?
            .into_iter()
            .map(disk)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Returns an event body for each mount at or over its threshold, and a warning if one could
    /// not be measured. May block for a long time.
    pub(super) fn measure(&self) -> Result<(Vec<Value>, Option<String>)> {
        let table = std::fs::read("/proc/self/mounts").context("cannot read the list of mounts")?;
        let mounts = mount_points(&String::from_utf8_lossy(&table));
        let (mut over_threshold, mut warning) = (Vec::new(), None);
        for (mount_spec, pattern, percent) in &self.0 {
            let matching =
                Vec::from_iter(mounts.iter().filter(|it| pattern.matches(it).unwrap_or(false)));
            if matching.is_empty() {
                warning = Some(format!("nothing is mounted at {mount_spec}"));
            }
            for mount in matching {
                match DiskSpace::of(mount) {
                    Ok(disk) => {
                        let used = disk.used_blocks as f64;
                        let used = percent.reached_by(used, used + disk.available_blocks as f64);
                        over_threshold
                            .extend(used.map(|used| json!({"diskusage": used, "mount": mount})));
                    }
                    Err(error) => warning = Some(format!("cannot measure {mount}: {error}")),
                }
            }
        }
        Ok((over_threshold, warning))
    }
}

fn mount_points(table: &str) -> BTreeSet<String> {
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let unescape = |point: &str| {
        escapes.iter().fold(point.to_owned(), |point, (escape, plain)| point.replace(escape, plain))
    };
    table.lines().filter_map(|line| line.split(' ').nth(1)).map(unescape).collect()
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct Percent(f64);

impl TryFrom<String> for Percent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim_end_matches('%').trim().parse().ok();
        let number = number.filter(|number| (0.0..=100.0).contains(number));
        number.map(Self).ok_or("expected a percentage from 0% to 100%")
    }
}

impl Percent {
    /// Returns `part / whole` as a percentage rounded to 0.1, if it is at or above this threshold.
    fn reached_by(self, part: f64, whole: f64) -> Option<f64> {
        let share = if whole > 0.0 { (part / whole * 1000.0).round() / 10.0 } else { 0.0 };
        (share >= self.0).then_some(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fired(mut arguments: Value, loads: [f64; 6]) -> Vec<f64> {
        arguments["averages"] = json!({"1m": [1, 2]});
        let mut beacon: Load = convert_with_path(&arguments).unwrap();
        let evaluate =
            |load| beacon.evaluate(&json!({"1-min": load, "5-min": 9, "15-min": 9})).unwrap();
        loads.into_iter().filter_map(evaluate).map(|body| body["1m"].as_f64().unwrap()).collect()
    }

    #[test]
    fn load_fires_outside_its_range_or_only_on_leaving_it() {
        let loads = [3.0, 4.0, 2.0, 5.0, 0.5, 0.2];
        assert_eq!(fired(json!({}), loads), [3.0, 4.0, 5.0, 0.5, 0.2]);
        assert_eq!(fired(json!({"onchangeonly": true}), loads), [3.0, 5.0, 0.5]);
        assert_eq!(fired(json!({"onchangeonly": true, "emitatstartup": false}), loads), [5.0, 0.5]);
    }

    #[test]
    fn memory_that_can_be_freed_is_not_used() {
        let meminfo = json!({"MemTotal": {"value": "3000"}, "MemAvailable": {"value": "1000"}});
        let evaluate = |percent| {
            convert_with_path::<Memory>(&json!({"percent": percent})).unwrap().evaluate(&meminfo)
        };
        assert_eq!(evaluate(json!("66.7%")).unwrap(), Some(json!({"memusage": 66.7})));
        assert_eq!(evaluate(json!(67)).unwrap(), None);
    }

    #[test]
    fn a_mount_point_is_unescaped_and_listed_once() {
        let points = mount_points("a /my\\040disk ext4\nb /my\\040disk xfs\nc /\\134040 xfs\n");
        assert_eq!(Vec::from_iter(points), ["/\\040", "/my disk"]);
    }
}
