//! The sources of a minion's resources. A source streams one record at a time in constant memory,
//! and the inventory is complete only if the read returns `Ok`.

mod entry;
#[cfg(test)]
mod fuzz;
mod settings;
#[cfg(test)]
pub(super) mod tests;

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use brine_wire::types::packed;
use brine_wire::{MinionId, NameError, Record, RecordError, ResourceType};

use super::driver::settings::DriverSettings;
use super::host::HostSource;
use super::readers::command::Command;
use super::readers::error::{Location, ReadError, SinkError, SourceError, quoted};
use super::readers::file::{self, Fingerprint};
use super::readers::records::{Emit, ParseOptions};
use super::url::UrlSource;
use crate::resources::ssh::Ssh;

pub(crate) use self::settings::from_settings;

/// The source of each enabled resource type.
pub(crate) type Sources = BTreeMap<ResourceType, Source>;

/// The source of one type of resource.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    kind: Kind,
    per_host: bool,
    refresh_interval: Option<Duration>,
    driver: Option<DriverSettings>,
    /// The source's settings as text, used to detect changes on reload.
    definition: String,
}

#[derive(Debug, Clone)]
enum Kind {
    File(PathBuf, ParseOptions),
    Command(Command, ParseOptions),
    Url(Box<UrlSource>),
    Host(HostSource),
    Roster(Ssh),
    Dummy { count: u64, prefix: String },
}

impl Source {
    /// Passes each record to `sink`, in source order. Blocks until the source ends.
    pub(crate) fn read(
        &self,
        minion: &MinionId,
        sink: &mut dyn FnMut(Record<'_>, Location) -> Result<(), SinkError>,
    ) -> Result<(), SourceError> {
        self.read_with_previous(minion, 0, sink)
    }

    /// Like [`read`](Self::read), given the record count of the last successful read.
    pub(crate) fn read_with_previous(
        &self,
        minion: &MinionId,
        previous: u64,
        sink: &mut dyn FnMut(Record<'_>, Location) -> Result<(), SinkError>,
    ) -> Result<(), SourceError> {
        let mut prefixed_id = String::new();
        let emit: &mut Emit<'_> = &mut |id, packed, location| {
            // Check before adding the minion's id as a prefix, which would make an empty id look
            // valid.
            if id.is_empty() {
                return Err(ReadError::At(location, RecordError::Id(NameError::Empty).to_string()));
            }
            let id = if self.per_host {
                prefixed_id.clear();
                prefixed_id.extend([minion.as_str(), "/", id]);
                &prefixed_id
            } else {
                id
            };
            sink(Record { id, packed }, location).map_err(|sink_error| match sink_error {
                SinkError::Record(why) => {
                    ReadError::At(location, format!("id {}: {why}", quoted(id)))
                }
                SinkError::Other(why) => ReadError::Aborted(why),
            })
        };
        match &self.kind {
            Kind::File(path, options) => file::read(path, options, emit),
            Kind::Command(command, options) => command.read(options, previous, emit),
            Kind::Url(url) => url.read(emit),
            Kind::Host(host) => host.read(emit),
            Kind::Roster(ssh) => read_roster(ssh, emit),
            Kind::Dummy { count, prefix } => read_dummies(*count, prefix, emit),
        }
        .map_err(|error| SourceError { name: self.to_string(), kind: error })
    }

    /// The current fingerprint of a source that has files. It costs one `stat` for each, so it can
    /// be polled.
    pub(crate) fn fingerprint(&self) -> Option<Fingerprint> {
        match &self.kind {
            Kind::File(path, _) => Some(Fingerprint::of(path)),
            Kind::Roster(ssh) => Some(ssh.roster().fingerprint().with_changes(ssh.late_answers())),
            Kind::Host(host) => host.fingerprint(),
            Kind::Command(..) | Kind::Url(_) | Kind::Dummy { .. } => None,
        }
    }

    /// Whether the source is a file that a process has open for writing, or a package database in a
    /// transaction.
    pub(crate) fn has_open_writer(&self) -> bool {
        match &self.kind {
            Kind::Host(host) => host.is_in_transaction(),
            _ => self.file().is_some_and(file::has_open_writer),
        }
    }

    /// The file that the source's settings name, if any.
    pub(crate) fn file(&self) -> Option<&Path> {
        match &self.kind {
            Kind::File(path, _) => Some(path),
            Kind::Roster(ssh) => Some(ssh.roster().path()),
            Kind::Host(_) | Kind::Command(..) | Kind::Url(_) | Kind::Dummy { .. } => None,
        }
    }

    pub(crate) fn is_builtin(&self) -> bool {
        matches!(self.kind, Kind::Host(_))
    }

    /// Whether both have the same settings, so that a reload can keep this one.
    pub(crate) fn has_same_definition(&self, other: &Self) -> bool {
        self.definition == other.definition
    }

    pub(crate) fn is_per_host(&self) -> bool {
        self.per_host
    }

    pub(crate) fn refresh_interval(&self) -> Option<Duration> {
        self.refresh_interval
    }

    pub(crate) fn driver(&self) -> Option<&DriverSettings> {
        self.driver.as_ref()
    }

    pub(crate) fn ssh(&self) -> Option<&Ssh> {
        if let Kind::Roster(ssh) = &self.kind { Some(ssh) } else { None }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::File(path, _) => write!(f, "file {}", path.display()),
            Kind::Command(command, _) => write!(f, "command {command}"),
            Kind::Url(url) => url.fmt(f),
            Kind::Host(host) => host.fmt(f),
            Kind::Roster(ssh) => ssh.roster().fmt(f),
            Kind::Dummy { .. } => f.write_str("dummy"),
        }
    }
}

fn read_dummies(count: u64, prefix: &str, emit: &mut Emit<'_>) -> Result<(), ReadError> {
    let grains = [("dummy_grain_1", "one"), ("dummy_grain_2", "two"), ("dummy_grain_3", "three")];
    let packed =
        packed::pack(&grains.map(|(key, value)| (key, value.into())).into_iter().collect());
    let mut id = String::new();
    (1..=count).try_for_each(|number| {
        id.clear();
        write!(id, "{prefix}dummy-{number:07}").expect("a String takes every write");
        emit(&id, &packed, Location::line(number))
    })
}

/// Emits each host with its core grains, overridden by the grains in its roster entry.
fn read_roster(ssh: &Ssh, emit: &mut Emit<'_>) -> Result<(), ReadError> {
    let hosts = ssh.roster().load()?;
    ssh.refresh_grains(&hosts);
    hosts.values().try_for_each(|host| {
        let mut grains = ssh.core_grains(host);
        grains.extend(host.grains.clone());
        emit(&host.id, &packed::pack(&grains), Location::line(host.line as u64))
    })
}
