//! `builtin: services`: systemd's services, whether or not they are loaded.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use brine_system::services::systemd_is_booted;
use brine_wire::value::json;

use super::{Records, output};

struct Service<'a> {
    state: &'a str,
    sub_state: &'a str,
    /// As `systemctl is-enabled` prints it. `None` if no file has the unit's own name.
    file_state: Option<&'a str>,
    is_loaded: bool,
}

impl Service<'_> {
    const UNLOADED: Self =
        Self { state: "inactive", sub_state: "dead", file_state: None, is_loaded: false };

    fn is_enabled(&self) -> bool {
        self.file_state == Some("enabled")
    }

    /// Leaves out what is no service of its own, and what systemd loads and unloads at will.
    fn is_listed(&self, unit: &str) -> bool {
        match self.file_state {
            Some("alias" | "transient") => false,
            None => self.state != "inactive",
            Some(_) if unit.contains('@') => self.state != "inactive" || self.is_enabled(),
            Some(_) => true,
        }
    }
}

pub(super) fn list() -> Result<Records> {
    ensure!(systemd_is_booted(), "this host was not booted with systemd");
    let table = |verb| {
        output("systemctl", &[verb, "--type=service", "--all", "--no-legend", "--plain", "--full"])
    };
    let (files, units) = (table("list-unit-files")?, table("list-units")?);
    let mut services = BTreeMap::new();
    for line in files.lines() {
        if let [unit, file_state, ..] = Vec::from_iter(line.split_whitespace())[..]
            && !unit.ends_with("@.service")
        {
            services.insert(unit, Service { file_state: Some(file_state), ..Service::UNLOADED });
        }
    }
    for line in units.lines() {
        if let [unit, _, state, sub_state, ..] = Vec::from_iter(line.split_whitespace())[..] {
            let service = services.entry(unit).or_insert(Service::UNLOADED);
            (service.state, service.sub_state, service.is_loaded) = (state, sub_state, true);
        }
    }

    // Neither table says whether a template's instance is enabled, and an older systemd lists an
    // alias as an enabled service.
    let unclear = services.iter().filter(|(_, it)| match it.is_loaded {
        true => it.file_state.is_none(),
        false => it.is_enabled(),
    });
    let unclear = Vec::from_iter(unclear.map(|(unit, _)| *unit));
    let show = ["show", "--property=Id,UnitFileState", "--"];
    let shown = match unclear.is_empty() {
        true => String::new(),
        false => output("systemctl", &[&show[..], &unclear[..]].concat())?,
    };
    for (unit, properties) in unclear.into_iter().zip(shown.split("\n\n")) {
        let get = |name: &str| properties.lines().find_map(|line| line.strip_prefix(name));
        let file_state = match get("Id=") == Some(unit) {
            true => get("UnitFileState=").filter(|it| !it.is_empty()),
            false => Some("alias"),
        };
        services.entry(unit).and_modify(|service| service.file_state = file_state);
    }

    services.retain(|unit, service| service.is_listed(unit));
    ensure!(!services.is_empty(), "systemctl lists no service");
    let records = services.iter().map(|(unit, service)| {
        let name = unit.strip_suffix(".service").unwrap_or(unit);
        let grains = json!({
            "name": name,
            "state": service.state,
            "sub_state": service.sub_state,
            "enabled": service.is_enabled(),
            "unit_file_state": service.file_state,
        });
        (name.to_owned(), grains)
    });
    Ok(records.collect())
}
