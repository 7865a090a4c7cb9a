//! A beacon as it is written in the settings or in pillar.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_common::config::{Seconds, Settings};
use brine_common::settings;
use brine_common::yaml::{Misfit, fit};
use brine_wire::value::{Map, Value};
use serde::Deserialize;

use super::gauges::Disks;
use super::inotify::Files;
use super::polling::Probe;
use crate::orders::{Order, Orders};

settings! {
    struct BeaconSettings {
        /// What the minion watches, and sends events about.
        beacons: Map = Map::new(),
    }
}

type Reader = fn(&Value) -> Result<Kind, Misfit>;

const KINDS: &[(&str, Reader)] = &[
    ("diskusage", |own| Disks::parse(own).map(|it| Kind::Polled(Probe::Disks(it.into())))),
    ("inotify", |own| Files::parse(own).map(|it| Kind::Inotify(it.into()))),
    ("load", |own| fit(own).map(|it| Kind::Polled(Probe::Load(it)))),
    ("memusage", |own| fit(own).map(|it| Kind::Polled(Probe::Memory(it)))),
    ("service", |own| fit(own).map(|it| Kind::Polled(Probe::Services(it)))),
];

pub(crate) struct Beacon {
    pub(super) kind: Kind,
    pub(super) pace: Pace,
    pub(super) is_enabled: bool,
}

pub(super) enum Kind {
    Polled(Probe),
    Inotify(Arc<Files>),
}

/// When a beacon may speak.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) interval: Option<Duration>,
    pub(super) disable_during_state_run: bool,
}

/// The arguments that every beacon takes.
#[derive(Deserialize)]
struct Common {
    beacon_module: Option<String>,
    interval: Option<Seconds>,
    #[serde(default)]
    disable_during_state_run: bool,
    enabled: Option<bool>,
}

const COMMON: [&str; 4] = ["beacon_module", "interval", "disable_during_state_run", "enabled"];

impl Beacon {
    pub(crate) fn configured(settings: &Settings) -> Result<Orders<Self>> {
        Orders::configured(settings, settings.section::<BeaconSettings>()?.beacons)
    }
}

impl Order for Beacon {
    const KEY: &str = "beacons";

    fn parse(name: &str, written: &Value) -> Result<Self, Misfit> {
        let mut own = arguments(written)?;
        let common = COMMON.into_iter().filter_map(|key| Some((key, own.remove(key)?)));
        let common: Common = fit(&Value::from_iter(common))?;
        let module = common.beacon_module.as_deref().unwrap_or(name);
        let Some((_, read)) = KINDS.iter().find(|(kind, _)| *kind == module) else {
            let kinds = Vec::from_iter(KINDS.iter().map(|(kind, _)| *kind)).join(", ");
            return Err(Misfit::new(format!("Brine has no beacon `{module}`; it has {kinds}")));
        };
        let pace = Pace {
            interval: common.interval.map(|seconds| seconds.0),
            disable_during_state_run: common.disable_during_state_run,
        };
        Ok(Self { kind: read(&own.into())?, pace, is_enabled: common.enabled != Some(false) })
    }
}

/// Salt writes them as a list of maps. A key that comes twice would hide its first value.
fn arguments(written: &Value) -> Result<Map, Misfit> {
    if let Value::Object(all) = written {
        return Ok(all.clone());
    }
    let mut all = Map::new();
    for (key, value) in fit::<Vec<Map>>(written)?.into_iter().flatten() {
        if all.insert(key.clone(), value).is_some() {
            return Err(Misfit::new("it is given twice").under(&key));
        }
    }
    Ok(all)
}
