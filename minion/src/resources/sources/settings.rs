//! The settings that say which types of resource a minion has, and where each comes from.

use std::collections::BTreeMap;

use brine_runtime::config::{OneOrMany, Paths, Settings};
use brine_runtime::settings;
use brine_wire::{ResourceType, check_id};

use super::entry::RawSource;
use super::{Kind, Source, Sources};

const DUMMY: &str = "dummy";
const DUMMY_COUNT: u64 = 3;

const RESERVED: &str = "the type minion stands for minions themselves; choose another name";

settings! {
    struct ResourceSettings {
        /// The types of resource to register. By default, every type that has a source.
        resource_types: Option<OneOrMany<ResourceType>> = None,
        /// For each type, the `file`, `command`, `url`, `builtin` or `roster` that lists its resources.
        resource_sources: BTreeMap<ResourceType, RawSource> = BTreeMap::new(),
        /// How many resources of the type `dummy` to generate. Defaults to 3 if the type is listed
        /// in `resource_types`.
        dummy_resource_count: Option<u64> = None,
        /// Text to put in front of the id of each dummy resource.
        dummy_resource_id_prefix: String = String::new(),
    }
}

/// Returns the source of each enabled type. Disabled types are validated too.
pub(crate) fn from_settings(settings: &Settings) -> anyhow::Result<Sources> {
    let mut resources = settings.section::<ResourceSettings>()?;
    let mut sources = BTreeMap::new();
    for (rtype, raw) in std::mem::take(&mut resources.resource_sources) {
        let entry = format!("resource_sources.{rtype}");
        if rtype.is_minion() {
            return Err(settings.invalid(&entry, RESERVED));
        }
        let source = raw.source(settings.dir(), &Paths::new(settings)?);
        sources.insert(rtype, source.map_err(|(key, why)| settings.invalid(&(entry + key), why))?);
    }

    let count = resources.dummy_resource_count;
    if !sources.contains_key(DUMMY) {
        if count.is_some() || resources.resource_types.is_some() {
            let source =
                dummy_source(count.unwrap_or(DUMMY_COUNT), resources.dummy_resource_id_prefix);
            let source = source.map_err(|why| settings.invalid("dummy_resource_id_prefix", why))?;
            sources.insert(DUMMY.parse()?, source);
        }
    } else if count.is_some() {
        let why = "the type dummy has an entry in resource_sources too; remove one of them";
        return Err(settings.invalid("dummy_resource_count", why));
    }

    let Some(OneOrMany(listed)) = resources.resource_types else { return Ok(sources) };
    if let Some(rtype) = listed.iter().find(|&rtype| !sources.contains_key(rtype)) {
        let why = match rtype.is_minion() {
            true => RESERVED.to_owned(),
            false => format!("the type {rtype} has no source; give it one in resource_sources"),
        };
        return Err(settings.invalid("resource_types", why));
    }
    sources.retain(|rtype, _| listed.contains(rtype));
    Ok(sources)
}

fn dummy_source(count: u64, prefix: String) -> Result<Source, String> {
    check_id(&format!("{prefix}dummy-{count:07}"))
        .map_err(|why| format!("an id that starts with this is not valid: {why}"))?;
    let kind = Kind::Dummy { count, prefix };
    let definition = format!("{kind:?}");
    Ok(Source { kind, per_host: false, refresh_interval: None, driver: None, definition })
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use brine_runtime::config::Role;
    use brine_wire::value::json;

    use super::*;
    use crate::resources::sources::tests::{read_all, write_file};

    fn load(dir: &Path, text: &str) -> Result<BTreeMap<ResourceType, Source>, String> {
        std::fs::write(dir.join("minion"), text).unwrap();
        let settings = Settings::load(Some(dir), Role::Minion).unwrap();
        from_settings(&settings).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn paths_are_relative_to_the_config_directory() {
        let temp = tempfile::tempdir().unwrap();
        let (dir, name) = (temp.path(), temp.path().display());
        write_file(&dir.join("vms.json"), "NAMÉ,id\na,1\n");
        let text = "resource_sources:
          vm: {file: vms.json, format: csv, id_field: namé, driver: [./drive, 1.10]}
          pkg: {command: [cat, vms.json], per_host: true, refresh_interval: 300, timeout: 30}";
        let sources = load(dir, text).unwrap();
        let (vm, package) = (&sources["vm"], &sources["pkg"]);
        assert_eq!(vm.to_string(), format!("file {name}/vms.json"));
        assert_eq!(vm.driver().unwrap().program, format!("{name}/drive"));
        assert_eq!(vm.driver().unwrap().arguments, ["1.10"]);
        assert_eq!(read_all(vm), Ok(json!({"a": {"id": "1"}})));
        assert_eq!(package.to_string(), "command cat vms.json");
        assert_eq!(package.refresh_interval(), Some(Duration::from_secs(300)));
        assert_eq!(read_all(package), Ok(json!({"edge/1": {"NAMÉ": "a", "id": "1"}})));
    }

    #[test]
    fn a_list_of_types_turns_on_only_those() {
        let dir = tempfile::tempdir().unwrap();
        for (line, expected) in [
            ("", &["disk", "vm"][..]),
            ("dummy_resource_count: 5", &["disk", "dummy", "vm"]),
            ("resource_types: [vm, dummy]", &["dummy", "vm"]),
            ("resource_types: vm\ndummy_resource_count: 5", &["vm"]),
            ("resource_types: []", &[]),
        ] {
            let text = format!("resource_sources: {{vm: {{file: a}}, disk: {{file: b}}}}\n{line}");
            let sources = load(dir.path(), &text).unwrap();
            assert_eq!(sources.keys().map(ResourceType::as_str).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_wrong_setting_is_named_with_its_file_and_line() {
        let dir = tempfile::tempdir().unwrap();
        let vm = |line| format!("resource_sources:\n  vm:\n    file: a\n    {line}\n");
        for (text, why) in [
            (vm("fromat: csv"), "line 4: resource_sources.vm"),
            (vm("format: xml"), "line 4: resource_sources.vm.format: "),
            (vm("command: [a]"), "line 4: resource_sources.vm.command: a source has only one"),
            (vm("timeout: 5"), "line 4: resource_sources.vm.timeout: only a command"),
            (vm("driver: []"), "line 4: resource_sources.vm.driver: it names no program"),
            (vm("driver_timeout: 5"), "line 4: resource_sources.vm.driver_timeout: this source"),
            (vm("id_field: ''"), "line 4: resource_sources.vm.id_field: it is empty"),
            (
                "resource_sources:\n  vm: {command: ls -l}".into(),
                "line 2: resource_sources.vm.command: ",
            ),
            ("resource_sources:\n  vm: {}".into(), "line 2: resource_sources.vm: a source needs"),
            (
                "resource_sources:\n  minion: {file: a}".into(),
                "line 2: resource_sources.minion: the type",
            ),
            ("resource_types: [minion]".into(), "line 1: resource_types: the type minion stands"),
            ("resource_types: [vm]".into(), "line 1: resource_types: the type vm has no source"),
            (
                "resource_types: dummy\ndummy_resource_id_prefix: \"\\t\"".into(),
                "line 2: dummy_resource_id_prefix",
            ),
            (
                "resource_sources: {dummy: {file: a}}\ndummy_resource_count: 1".into(),
                "line 2: dummy_resource_count",
            ),
        ] {
            let error = load(dir.path(), &text).unwrap_err();
            assert!(error.contains(&format!("/minion, {why}")), "{error}");
        }
    }
}
