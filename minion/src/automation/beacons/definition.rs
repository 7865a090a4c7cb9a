//! Parses a beacon's definition from the settings or pillar.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_runtime::config::{Seconds, Settings};
use brine_runtime::settings;
use brine_runtime::yaml::{TypeError, convert_with_path};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::gauges::Disks;
use super::inotify::Files;
use super::polling::Probe;
use super::python::PythonBeacon;
use crate::automation::entries::ConfigEntry;
use crate::exec::Catalog;

settings! {
    struct BeaconSettings {
        /// The beacons: what the minion watches and sends events about.
        beacons: Map = Map::new(),
    }
}

pub(super) type ParseFn = fn(&Value) -> Result<BeaconKind, TypeError>;

pub(super) const KINDS: &[(&str, ParseFn)] = &[
    ("diskusage", |args| Disks::parse(args).map(|it| BeaconKind::Polled(Probe::Disks(it.into())))),
    ("inotify", |args| Files::parse(args).map(|it| BeaconKind::Inotify(it.into()))),
    ("load", |args| convert_with_path(args).map(|it| BeaconKind::Polled(Probe::Load(it)))),
    ("memusage", |args| convert_with_path(args).map(|it| BeaconKind::Polled(Probe::Memory(it)))),
    ("service", |args| convert_with_path(args).map(|it| BeaconKind::Polled(Probe::Services(it)))),
];

pub(crate) struct Beacon {
    pub(super) kind: BeaconKind,
    pub(super) options: RunOptions,
    pub(super) is_enabled: bool,
}

pub(super) enum BeaconKind {
    Polled(Probe),
    Inotify(Arc<Files>),
}

/// Options that control when a beacon may send events.
#[derive(Clone, Copy)]
pub(super) struct RunOptions {
    pub(super) interval: Option<Duration>,
    pub(super) disable_during_state_run: bool,
}

/// The arguments that every beacon takes.
#[derive(Deserialize)]
struct CommonArgs {
    beacon_module: Option<String>,
    interval: Option<Seconds>,
    #[serde(default)]
    disable_during_state_run: bool,
    enabled: Option<bool>,
}

const COMMON_KEYS: [&str; 4] = ["beacon_module", "interval", "disable_during_state_run", "enabled"];

impl ConfigEntry for Beacon {
    const KEY: &str = "beacons";

    fn section(settings: &Settings) -> Result<Map> {
        Ok(settings.section::<BeaconSettings>()?.beacons)
    }

    fn parse(name: &str, raw: &Value, catalog: &Catalog<'_>) -> Result<Self, TypeError> {
        let mut items = match raw {
            Value::Object(all) => vec![all.clone()],
            list => convert_with_path::<Vec<Map>>(list)?,
        };
        let mut common = Vec::new();
        for item in &mut items {
            common.push(
                COMMON_KEYS.into_iter().filter_map(|key| Some((key, item.remove(key)?))).collect(),
            );
        }
        items.retain(|item| !item.is_empty());
        let common: CommonArgs = convert_with_path(&merge(common)?.into())?;
        let module = common.beacon_module.as_deref().unwrap_or(name);
        let names = Vec::from_iter(KINDS.iter().map(|(kind, _)| *kind));
        let kind = match KINDS.iter().find(|(kind, _)| *kind == module) {
            _ if catalog.is_python_beacon(module, &names) => {
                BeaconKind::Polled(Probe::Python(PythonBeacon::new(name, module, items)))
            }
            Some((_, parse_kind)) => parse_kind(&merge(items)?.into())?,
            None => {
                return Err(TypeError::new(format!(
                    "Brine has no beacon `{module}`; it has {}, and those synced from `_beacons`",
                    names.join(", ")
                )));
            }
        };
        let options = RunOptions {
            interval: common.interval.map(|seconds| seconds.0),
            disable_during_state_run: common.disable_during_state_run,
        };
        Ok(Self { kind, options, is_enabled: common.enabled != Some(false) })
    }
}

/// Merges Salt's list of maps into one map. A repeated key is an error, as it would hide the first
/// value.
fn merge(items: Vec<Map>) -> Result<Map, TypeError> {
    let mut all = Map::new();
    for (key, value) in items.into_iter().flatten() {
        if all.insert(key.clone(), value).is_some() {
            return Err(TypeError::new("it is given twice").under(&key));
        }
    }
    Ok(all)
}
