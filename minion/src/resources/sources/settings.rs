//! The settings that say which types of resource a minion has, and where each comes from.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use brine_runtime::config::{OneOrMany, Paths, Seconds, Settings};
use brine_runtime::settings;
use brine_wire::{ResourceType, check_id};
use encoding_rs::Encoding;
use serde::Deserialize;

use super::{Kind, Source, Sources};
use crate::resources::driver::settings::DriverSettings;
use crate::resources::readers::command::Command;
use crate::resources::readers::expression::Expression;
use crate::resources::readers::id_field::IdField;
use crate::resources::readers::records::{Format, ParseOptions};
use crate::resources::readers::roster::Roster;
use crate::resources::ssh::Ssh;

const DUMMY: &str = "dummy";
const DUMMY_COUNT: u64 = 3;
const COMMAND_TIMEOUT: Seconds = Seconds::new(600);
const DRIVER_TIMEOUT: Seconds = Seconds::new(60);
const DRIVER_CONCURRENCY: NonZeroU16 = NonZeroU16::new(64).expect("not zero");
const SSH_CONCURRENCY: NonZeroU16 = NonZeroU16::new(32).expect("not zero");
const ROSTER_INTERVAL: Seconds = Seconds::new(600);

const RESERVED: &str = "the type minion stands for minions themselves; choose another name";
const NO_PROGRAM: &str = "it names no program; write [PROGRAM, ARGUMENT, ...]";

settings! {
    struct ResourceSettings {
        /// The types of resource to register. By default, every type that has a source.
        resource_types: Option<OneOrMany<ResourceType>> = None,
        /// For each type, the `file`, `command` or `roster` that lists its resources.
        resource_sources: BTreeMap<ResourceType, RawSource> = BTreeMap::new(),
        /// How many resources of the type `dummy` to generate. Defaults to 3 if the type is listed
        /// in `resource_types`.
        dummy_resource_count: Option<u64> = None,
        /// Text to put in front of the id of each dummy resource.
        dummy_resource_id_prefix: String = String::new(),
    }
}

/// One entry of `resource_sources`.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawSource {
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    roster: Option<PathBuf>,
    ssh_concurrency: Option<NonZeroU16>,
    format: Option<Format>,
    id_field: Option<OneOrMany<String>>,
    select: Option<String>,
    sheet: Option<String>,
    encoding: Option<String>,
    per_host: Option<bool>,
    refresh_interval: Option<Seconds>,
    timeout: Option<Seconds>,
    driver: Option<Vec<String>>,
    driver_functions: Option<Vec<String>>,
    driver_timeout: Option<Seconds>,
    driver_concurrency: Option<NonZeroU16>,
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
        let source = match &raw.roster {
            Some(path) => raw.roster_source(settings.dir().join(path), &Paths::new(settings)?),
            None => raw.into_source(settings.dir()),
        };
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

/// The invalid key with a leading dot, or "" for the whole entry, and the reason.
type FieldError = (&'static str, &'static str);

impl RawSource {
    fn into_source(self, dir: &Path) -> Result<Source, FieldError> {
        let (definition, driver) = (format!("{self:?}"), self.driver(dir)?);
        let keys = [(".ssh_concurrency", self.ssh_concurrency.is_some())];
        reject_if_set(&keys, "this source has no roster")?;
        let options = self.parse_options()?;
        let kind = match (self.file, self.command) {
            (Some(_), None) if self.timeout.is_some() => {
                return Err((".timeout", "only a command has a time limit; remove this key"));
            }
            (Some(path), None) => Kind::File(dir.join(path), options),
            (None, Some(words)) => {
                let mut arguments = resolve_program(words, dir).ok_or((".command", NO_PROGRAM))?;
                let (program, dir) = (arguments.remove(0), dir.to_owned());
                let Seconds(timeout) = self.timeout.unwrap_or(COMMAND_TIMEOUT);
                Kind::Command(Command { program, arguments, dir, timeout }, options)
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

    fn parse_options(&self) -> Result<ParseOptions, FieldError> {
        let mut id_field = match &self.id_field {
            Some(OneOrMany(names)) => IdField::joined(names)
                .ok_or((".id_field", "it is empty; name the field that names each record"))?,
            None => IdField::default(),
        };
        id_field.is_kept = self.per_host == Some(true);
        if self.select.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err((".select", "it is empty; write a jq expression, such as '.items[]'"));
        }
        let unknown =
            (".encoding", "no encoding has this name; use one such as windows-1252 or shift_jis");
        let encoding = self.encoding.as_deref().map(|name| find_encoding(name).ok_or(unknown));
        Ok(ParseOptions {
            format: self.format,
            id_field,
            select: self.select.as_deref().map(Expression::new),
            sheet: self.sheet.clone(),
            encoding: encoding.transpose()?,
        })
    }

    fn roster_source(&self, path: PathBuf, paths: &Paths) -> Result<Source, FieldError> {
        let keys = [
            (".file", self.file.is_some()),
            (".command", self.command.is_some()),
            (".format", self.format.is_some()),
            (".id_field", self.id_field.is_some()),
            (".select", self.select.is_some()),
            (".sheet", self.sheet.is_some()),
            (".encoding", self.encoding.is_some()),
            (".per_host", self.per_host.is_some()),
            (".timeout", self.timeout.is_some()),
            (".driver", self.driver(&path)?.is_some()),
        ];
        reject_if_set(&keys, "a source with a roster cannot have this key")?;
        let concurrency = self.ssh_concurrency.unwrap_or(SSH_CONCURRENCY);
        Ok(Source {
            kind: Kind::Roster(Ssh::new(Roster::new(path), paths, concurrency)),
            per_host: false,
            definition: format!("{self:?}"),
            refresh_interval: Some(self.refresh_interval.unwrap_or(ROSTER_INTERVAL).0),
            driver: None,
        })
    }

    fn driver(&self, dir: &Path) -> Result<Option<DriverSettings>, FieldError> {
        let Some(words) = self.driver.clone() else {
            let keys = [
                (".driver_functions", self.driver_functions.is_some()),
                (".driver_timeout", self.driver_timeout.is_some()),
                (".driver_concurrency", self.driver_concurrency.is_some()),
            ];
            return reject_if_set(&keys, "this source has no driver").map(|()| None);
        };
        let is_name = |name: &String| !name.is_empty() && !name.contains([' ', '*']);
        if !self.driver_functions.iter().flatten().all(is_name) {
            return Err((".driver_functions", "list whole names, as in [test.ping, vm.start]"));
        }
        let mut arguments = resolve_program(words, dir).ok_or((".driver", NO_PROGRAM))?;
        Ok(Some(DriverSettings {
            program: arguments.remove(0),
            arguments,
            dir: dir.to_owned(),
            functions: self.driver_functions.clone(),
            timeout: self.driver_timeout.unwrap_or(DRIVER_TIMEOUT).0,
            concurrency: self.driver_concurrency.unwrap_or(DRIVER_CONCURRENCY),
        }))
    }
}

/// Accepts the web's names, also with Python's hyphens, as in `latin-1`.
fn find_encoding(name: &str) -> Option<&'static Encoding> {
    let find = |name: &str| Encoding::for_label_no_replacement(name.as_bytes());
    find(name).or_else(|| find(&name.replace('-', "")))
}

/// Fails on the first of these keys that is set.
fn reject_if_set(keys: &[(&'static str, bool)], why: &'static str) -> Result<(), FieldError> {
    keys.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(key, _)| Err((key, why)))
}

/// Resolves a program's relative path against `dir`. A bare name is left for `PATH` lookup.
fn resolve_program(mut words: Vec<String>, dir: &Path) -> Option<Vec<String>> {
    let program = words.first_mut().filter(|program| !program.is_empty())?;
    if program.contains('/') {
        *program = dir.join(&program).components().collect::<PathBuf>().display().to_string();
    }
    Some(words)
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
            let error = load(dir.path(), &text).unwrap_err();
            assert!(error.contains(&format!("/minion, {why}")), "{error}");
        }
    }
}
