//! The settings that say which types of resource a minion has, and where each comes from.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use brine_common::config::{OneOrMany, Paths, Seconds, Settings};
use brine_common::settings;
use brine_wire::{ResourceType, check_id};
use serde::Deserialize;

use super::command::Command;
use super::records::{Format, IdField, Layout};
use super::roster::Roster;
use super::{DriverSettings, Kind, Source, Sources};
use crate::resources::Ssh;

const DUMMY: &str = "dummy";
const DUMMY_COUNT: u64 = 3;
const TIMEOUT: Seconds = Seconds::new(600);
const DRIVER_TIMEOUT: Seconds = Seconds::new(60);
const DRIVER_CONCURRENCY: NonZeroU16 = NonZeroU16::new(64).expect("not zero");
const SSH_CONCURRENCY: NonZeroU16 = NonZeroU16::new(32).expect("not zero");
const ROSTER_INTERVAL: Seconds = Seconds::new(600);

const RESERVED: &str = "the type minion stands for minions themselves; choose another name";
const NO_PROGRAM: &str = "it names no program; write [PROGRAM, ARGUMENT, ...]";

settings! {
    struct Resources {
        /// The types of resource to register. By default, every type that has a source.
        resource_types: Option<OneOrMany<ResourceType>> = None,
        /// For each type, the `file`, `command` or `roster` that lists its resources.
        resource_sources: BTreeMap<ResourceType, Written> = BTreeMap::new(),
        /// How many resources of the type `dummy` to make up: 3, if the type is only listed.
        dummy_resource_count: Option<u64> = None,
        /// Text to put in front of the id of each dummy resource.
        dummy_resource_id_prefix: String = String::new(),
    }
}

/// One entry of `resource_sources`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    roster: Option<PathBuf>,
    ssh_concurrency: Option<NonZeroU16>,
    format: Option<Format>,
    id_field: Option<String>,
    per_host: Option<bool>,
    refresh_interval: Option<Seconds>,
    timeout: Option<Seconds>,
    driver: Option<Vec<String>>,
    driver_functions: Option<Vec<String>>,
    driver_timeout: Option<Seconds>,
    driver_concurrency: Option<NonZeroU16>,
}

/// The source of each type that is turned on. Those that are off are checked too.
pub(crate) fn configured(settings: &Settings) -> anyhow::Result<Sources> {
    let mut resources = settings.section::<Resources>()?;
    let mut sources = BTreeMap::new();
    for (rtype, written) in std::mem::take(&mut resources.resource_sources) {
        let entry = format!("resource_sources.{rtype}");
        if rtype.is_minion() {
            return Err(settings.invalid(&entry, RESERVED));
        }
        let source = match &written.roster {
            Some(path) => written.of_roster(settings.dir().join(path), &Paths::new(settings)?),
            None => written.into_source(settings.dir()),
        };
        sources.insert(rtype, source.map_err(|(key, why)| settings.invalid(&(entry + key), why))?);
    }

    let count = resources.dummy_resource_count;
    if !sources.contains_key(DUMMY) {
        if count.is_some() || resources.resource_types.is_some() {
            let source = dummies(count.unwrap_or(DUMMY_COUNT), resources.dummy_resource_id_prefix);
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

/// The key of an entry that is wrong, after a dot, and why. No key means the whole entry.
type Refusal = (&'static str, &'static str);

impl Written {
    fn into_source(self, folder: &Path) -> Result<Source, Refusal> {
        let (definition, driver) = (format!("{self:?}"), self.driver(folder)?);
        let keys = [(".ssh_concurrency", self.ssh_concurrency.is_some())];
        refuse_given(&keys, "this source has no roster")?;
        let id_field = self.id_field.as_deref().map_or("id", str::trim);
        if id_field.is_empty() {
            return Err((".id_field", "it is empty; name the field that names each record"));
        }
        let mut layout = Layout { format: self.format, id_field: IdField::new(id_field) };
        layout.id_field.is_kept = self.per_host == Some(true);
        let kind = match (self.file, self.command) {
            (Some(_), None) if self.timeout.is_some() => {
                return Err((".timeout", "only a command has a time limit; remove this key"));
            }
            (Some(path), None) => Kind::File(folder.join(path), layout),
            (None, Some(words)) => {
                let mut arguments = anchored(words, folder).ok_or((".command", NO_PROGRAM))?;
                let (program, folder) = (arguments.remove(0), folder.to_owned());
                let Seconds(timeout) = self.timeout.unwrap_or(TIMEOUT);
                Kind::Command(Command { program, arguments, folder, timeout }, layout)
            }
            (Some(_), Some(_)) => {
                return Err((".command", "a source has a file or a command, not both"));
            }
            (None, None) => return Err(("", "a source needs a file, a command or a roster")),
        };
        Ok(Source {
            kind,
            per_host: self.per_host.unwrap_or(false),
            refresh_interval: self.refresh_interval.map(|Seconds(interval)| interval),
            driver,
            definition,
        })
    }

    fn of_roster(&self, path: PathBuf, paths: &Paths) -> Result<Source, Refusal> {
        let keys = [
            (".file", self.file.is_some()),
            (".command", self.command.is_some()),
            (".format", self.format.is_some()),
            (".id_field", self.id_field.is_some()),
            (".per_host", self.per_host.is_some()),
            (".timeout", self.timeout.is_some()),
            (".driver", self.driver(&path)?.is_some()),
        ];
        refuse_given(&keys, "a source with a roster cannot have this key")?;
        let concurrency = self.ssh_concurrency.unwrap_or(SSH_CONCURRENCY);
        Ok(Source {
            kind: Kind::Roster(Ssh::new(Roster::new(path), paths, concurrency)),
            per_host: false,
            definition: format!("{self:?}"),
            refresh_interval: Some(self.refresh_interval.unwrap_or(ROSTER_INTERVAL).0),
            driver: None,
        })
    }

    fn driver(&self, folder: &Path) -> Result<Option<DriverSettings>, Refusal> {
        let Some(words) = self.driver.clone() else {
            let keys = [
                (".driver_functions", self.driver_functions.is_some()),
                (".driver_timeout", self.driver_timeout.is_some()),
                (".driver_concurrency", self.driver_concurrency.is_some()),
            ];
            return refuse_given(&keys, "this source has no driver").map(|()| None);
        };
        let is_name = |name: &String| !name.is_empty() && !name.contains([' ', '*']);
        if !self.driver_functions.iter().flatten().all(is_name) {
            return Err((".driver_functions", "list whole names, as in [test.ping, vm.start]"));
        }
        let mut arguments = anchored(words, folder).ok_or((".driver", NO_PROGRAM))?;
        Ok(Some(DriverSettings {
            program: arguments.remove(0),
            arguments,
            folder: folder.to_owned(),
            functions: self.driver_functions.clone(),
            timeout: self.driver_timeout.unwrap_or(DRIVER_TIMEOUT).0,
            concurrency: self.driver_concurrency.unwrap_or(DRIVER_CONCURRENCY),
        }))
    }
}

/// Refuses the first of these keys that is given.
fn refuse_given(keys: &[(&'static str, bool)], why: &'static str) -> Result<(), Refusal> {
    keys.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(key, _)| Err((key, why)))
}

/// Makes a program's relative path start from `folder`. A bare name is left to `PATH`.
fn anchored(mut words: Vec<String>, folder: &Path) -> Option<Vec<String>> {
    let program = words.first_mut().filter(|program| !program.is_empty())?;
    if program.contains('/') {
        *program = folder.join(&program).components().collect::<PathBuf>().display().to_string();
    }
    Some(words)
}

fn dummies(count: u64, prefix: String) -> Result<Source, String> {
    check_id(&format!("{prefix}dummy-{count:07}"))
        .map_err(|why| format!("an id that starts with this is not valid: {why}"))?;
    let kind = Kind::Dummy { count, prefix };
    let definition = format!("{kind:?}");
    Ok(Source { kind, per_host: false, refresh_interval: None, driver: None, definition })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use brine_common::config::Role;
    use brine_wire::value::json;

    use super::*;
    use crate::sources::tests::{drain, put};

    fn load(folder: &Path, text: &str) -> Result<BTreeMap<ResourceType, Source>, String> {
        std::fs::write(folder.join("minion"), text).unwrap();
        let settings = Settings::load(Some(folder), Role::Minion).unwrap();
        configured(&settings).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn sources_are_read_from_the_folder_of_the_settings() {
        let folder = tempfile::tempdir().unwrap();
        let (dir, name) = (folder.path(), folder.path().display());
        put(&dir.join("vms.json"), "NAMÉ,id\na,1\n");
        let text = "resource_sources:
          vm: {file: vms.json, format: csv, id_field: namé, driver: [./drive, 1.10]}
          pkg: {command: [cat, vms.json], per_host: true, refresh_interval: 300, timeout: 30}";
        let sources = load(dir, text).unwrap();
        let (vm, package) = (&sources["vm"], &sources["pkg"]);
        assert_eq!(vm.to_string(), format!("file {name}/vms.json"));
        assert_eq!(vm.driver().unwrap().program, format!("{name}/drive"));
        assert_eq!(vm.driver().unwrap().arguments, ["1.10"]);
        assert_eq!(drain(vm), Ok(json!({"a": {"id": "1"}})));
        assert_eq!(package.to_string(), "command cat vms.json");
        assert_eq!(package.refresh_interval(), Some(Duration::from_secs(300)));
        assert_eq!(drain(package), Ok(json!({"edge/1": {"NAMÉ": "a", "id": "1"}})));
    }

    #[test]
    fn a_list_of_types_turns_on_only_those() {
        let folder = tempfile::tempdir().unwrap();
        for (line, expected) in [
            ("", &["disk", "vm"][..]),
            ("dummy_resource_count: 5", &["disk", "dummy", "vm"]),
            ("resource_types: [vm, dummy]", &["dummy", "vm"]),
            ("resource_types: vm\ndummy_resource_count: 5", &["vm"]),
            ("resource_types: []", &[]),
        ] {
            let text = format!("resource_sources: {{vm: {{file: a}}, disk: {{file: b}}}}\n{line}");
            let sources = load(folder.path(), &text).unwrap();
            assert_eq!(sources.keys().map(ResourceType::as_str).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_wrong_setting_is_named_with_its_file_and_line() {
        let folder = tempfile::tempdir().unwrap();
        let vm = |line| format!("resource_sources:\n  vm:\n    file: a\n    {line}\n");
        for (text, why) in [
            (vm("fromat: csv"), "line 4: resource_sources.vm"),
            (vm("format: xml"), "line 4: resource_sources.vm.format: "),
            (vm("command: [a]"), "line 4: resource_sources.vm.command: a source has a file or"),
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
            let error = load(folder.path(), &text).unwrap_err();
            assert!(error.contains(&format!("/minion, {why}")), "{error}");
        }
    }
}
