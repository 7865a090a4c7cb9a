//! One entry of `resource_sources`: its keys, and the source that they describe.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brine_runtime::config::{OneOrMany, Paths, Seconds, Secret};
use brine_wire::value::{Value, from_value};
use encoding_rs::Encoding;
use serde::Deserialize;

use super::{Kind, Source};
use crate::resources::driver::settings::{DriverSettings, DriverState};
use crate::resources::host::{Builtin, HostSource};
use crate::resources::readers::command::Command;
use crate::resources::readers::expression::Expression;
use crate::resources::readers::id_field::IdField;
use crate::resources::readers::records::{Format, ParseOptions};
use crate::resources::readers::roster::Roster;
use crate::resources::ssh::Ssh;
use crate::resources::url::{Address, HeaderValue, UrlSource};

const READ_TIMEOUT: Seconds = Seconds::new(600);
const DRIVER_TIMEOUT: Seconds = Seconds::new(60);
const DRIVER_CONCURRENCY: NonZeroU16 = NonZeroU16::new(64).expect("not zero");
const SSH_CONCURRENCY: NonZeroU16 = NonZeroU16::new(32).expect("not zero");
const ROSTER_INTERVAL: Seconds = Seconds::new(600);

const NO_PROGRAM: &str = "it names no program; write [PROGRAM, ARGUMENT, ...]";

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawSource {
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    url: Option<Secret>,
    next: Option<String>,
    headers: Option<BTreeMap<String, HeaderValue>>,
    ca_file: Option<PathBuf>,
    builtin: Option<Builtin>,
    roster: Option<PathBuf>,
    ssh_concurrency: Option<NonZeroU16>,
    ssh_builds: Option<PathBuf>,
    extra_filerefs: Option<OneOrMany<String>>,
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
    driver_states: Option<Value>,
    driver_timeout: Option<Seconds>,
    driver_concurrency: Option<NonZeroU16>,
}

/// The invalid key with a leading dot, or "" for the whole entry, and the reason.
type FieldError = (&'static str, &'static str);

impl RawSource {
    pub(super) fn source(&self, dir: &Path, paths: &Paths) -> Result<Source, FieldError> {
        self.check_kind()?;
        let driver = self.driver(dir)?;
        let (kind, default_interval) = match self {
            Self { file: Some(path), .. } => {
                let keys = [(".timeout", self.timeout.is_some())];
                reject_if_set(&keys, "only a command or a url has a time limit; remove this key")?;
                (Kind::File(dir.join(path), self.parse_options()?), None)
            }
            Self { command: Some(words), .. } => {
                let mut arguments =
                    resolve_program(words.clone(), dir).ok_or((".command", NO_PROGRAM))?;
                let (program, dir) = (arguments.remove(0), dir.to_owned());
                let command = Command { program, arguments, dir, timeout: self.timeout() };
                (Kind::Command(command, self.parse_options()?), None)
            }
            Self { url: Some(url), .. } => {
                (Kind::Url(self.url_source(url, dir, paths)?.into()), None)
            }
            Self { builtin: Some(builtin), .. } => {
                let keys = [(".per_host", self.per_host == Some(false))];
                reject_if_set(&keys, "a builtin source is always per_host")?;
                reject_if_set(&self.reader_keys(), "a builtin source cannot have this key")?;
                let host = HostSource::new(*builtin);
                (Kind::Host(host.clone()), host.default_refresh_interval())
            }
            Self { roster: Some(path), .. } => {
                let keys = [(".per_host", self.per_host.is_some()), (".driver", driver.is_some())];
                let keys = [&self.reader_keys()[..], &keys].concat();
                reject_if_set(&keys, "a source with a roster cannot have this key")?;
                let concurrency = self.ssh_concurrency.unwrap_or(SSH_CONCURRENCY);
                let OneOrMany(files) = self.extra_filerefs.clone().unwrap_or_default();
                if !files.iter().all(|url| url.starts_with("salt://")) {
                    return Err((".extra_filerefs", "list files or directories as salt://PATH"));
                }
                let builds = self.ssh_builds.as_ref().map(|path| dir.join(path));
                let ssh = Ssh::new(Roster::new(dir.join(path)), paths, concurrency, builds, files);
                (Kind::Roster(ssh), Some(ROSTER_INTERVAL.0))
            }
            _ => {
                return Err(("", "a source needs a file, a command, a url, a builtin or a roster"));
            }
        };
        Ok(Source {
            kind,
            per_host: self.per_host.unwrap_or(self.builtin.is_some()),
            refresh_interval: self.refresh_interval.map(|it| it.0).or(default_interval),
            driver,
            definition: self.definition(),
        })
    }

    /// Rejects a second kind of source, and the keys of a kind that this source is not.
    fn check_kind(&self) -> Result<(), FieldError> {
        let kinds = [
            (".file", self.file.is_some()),
            (".command", self.command.is_some()),
            (".url", self.url.is_some()),
            (".builtin", self.builtin.is_some()),
        ];
        let mut given = kinds.iter().filter(|(_, is_given)| *is_given).map(|(key, _)| *key);
        match (given.next(), given.next()) {
            (Some(key), _) if self.roster.is_some() => {
                return Err((key, "a source with a roster cannot have this key"));
            }
            (_, Some(key)) => {
                return Err((key, "a source has only one of file, command, url and builtin"));
            }
            _ => {}
        }
        if self.roster.is_none() {
            let keys = [
                (".ssh_concurrency", self.ssh_concurrency.is_some()),
                (".ssh_builds", self.ssh_builds.is_some()),
                (".extra_filerefs", self.extra_filerefs.is_some()),
            ];
            reject_if_set(&keys, "this source has no roster")?;
        }
        let keys = [
            (".next", self.next.is_some()),
            (".headers", self.headers.is_some()),
            (".ca_file", self.ca_file.is_some()),
        ];
        if self.url.is_some() { Ok(()) } else { reject_if_set(&keys, "this source has no url") }
    }

    /// The keys of a source that parses text, and whether each is set.
    fn reader_keys(&self) -> [(&'static str, bool); 6] {
        [
            (".format", self.format.is_some()),
            (".id_field", self.id_field.is_some()),
            (".select", self.select.is_some()),
            (".sheet", self.sheet.is_some()),
            (".encoding", self.encoding.is_some()),
            (".timeout", self.timeout.is_some()),
        ]
    }

    /// Secrets do not print, so their hash stands for them.
    fn definition(&self) -> String {
        let values = self.headers.iter().flatten().map(|(_, value)| value.as_written());
        let secrets = Vec::from_iter(values.chain(self.url.as_ref().map(Secret::expose)));
        format!("{self:?} {}", blake3::hash(secrets.join("\n").as_bytes()))
    }

    fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(READ_TIMEOUT).0
    }

    fn url_source(&self, url: &Secret, dir: &Path, paths: &Paths) -> Result<UrlSource, FieldError> {
        let (address, credentials) =
            Address::parse(url.expose().trim()).map_err(|why| (".url", why))?;
        let headers = self.headers.clone().unwrap_or_default();
        for (name, value) in &headers {
            value.check(name).map_err(|why| (".headers", why))?;
        }
        if self.next.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err((".next", "it is empty; write a jq expression, such as '.next'"));
        }
        Ok(UrlSource {
            address,
            credentials: credentials.map(|it| it.to_owned().into()),
            headers,
            next: self.next.as_deref().map(Expression::new),
            options: self.parse_options()?,
            ca_file: self.ca_file.as_ref().map(|path| dir.join(path)),
            timeout: self.timeout(),
            dir: dir.to_owned(),
            scratch_dir: paths.data.to_path_buf(),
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

    fn driver(&self, dir: &Path) -> Result<Option<DriverSettings>, FieldError> {
        let Some(words) = self.driver.clone() else {
            let keys = [
                (".driver_functions", self.driver_functions.is_some()),
                (".driver_states", self.driver_states.is_some()),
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
            states: self.driver_states.as_ref().map(driver_states).transpose()?,
            timeout: self.driver_timeout.unwrap_or(DRIVER_TIMEOUT).0,
            concurrency: self.driver_concurrency.unwrap_or(DRIVER_CONCURRENCY),
        }))
    }
}

/// Reads a list of names, or a map from each name to its options.
fn driver_states(given: &Value) -> Result<BTreeMap<String, DriverState>, FieldError> {
    let invalid = (
        ".driver_states",
        "list whole names, as in [ntp.managed], or map each to its `pillar` keys and `watch`",
    );
    let states: BTreeMap<String, Option<DriverState>> = match given {
        Value::Array(_) => from_value::<Vec<String>>(given.clone())
            .map(|names| names.into_iter().map(|name| (name, None)).collect()),
        _ => from_value(given.clone()),
    }
    .map_err(|_| invalid)?;
    let is_name = |name: &String| name.split('.').count() == 2 && !name.contains([' ', '*']);
    if !states.keys().all(is_name) {
        return Err(invalid);
    }
    Ok(states.into_iter().map(|(name, state)| (name, state.unwrap_or_default())).collect())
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
