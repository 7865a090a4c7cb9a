//! Where a minion's resources come from. A source is a generator: it hands over one record at a
//! time, in constant memory, and only a read that returns `Ok` has given a whole inventory.

mod command;
mod driver;
mod error;
mod file;
#[cfg(test)]
mod fuzz;
mod json;
pub(crate) mod process;
mod records;
pub(crate) mod roster;
mod row;
mod settings;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod writers;

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use brine_wire::{MinionId, NameError, Record, RecordError, ResourceType, packed};

use self::command::Command;
pub(crate) use self::driver::DriverSettings;
use self::error::Fault;
pub(crate) use self::error::{Place, SourceError, Stop, quoted};
pub(crate) use self::file::Stamp;
use self::records::{Emit, Layout};
pub(crate) use self::settings::configured;
use crate::resources::Ssh;

/// The source of each type that is turned on.
pub(crate) type Sources = BTreeMap<ResourceType, Source>;

/// The source of one type of resource.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    kind: Kind,
    per_host: bool,
    refresh_interval: Option<Duration>,
    driver: Option<DriverSettings>,
    /// What the settings say of it.
    definition: String,
}

#[derive(Debug, Clone)]
enum Kind {
    File(PathBuf, Layout),
    Command(Command, Layout),
    Roster(Ssh),
    Dummy { count: u64, prefix: String },
}

impl Source {
    /// Gives each record to `sink`, in the source's order. Blocks until the source ends.
    pub(crate) fn read(
        &self,
        minion: &MinionId,
        sink: &mut dyn FnMut(Record<'_>, Place) -> Result<(), Stop>,
    ) -> Result<(), SourceError> {
        self.read_again(minion, 0, sink)
    }

    /// As [`read`](Self::read), for a source whose last good reading gave `previous` records.
    pub(crate) fn read_again(
        &self,
        minion: &MinionId,
        previous: u64,
        sink: &mut dyn FnMut(Record<'_>, Place) -> Result<(), Stop>,
    ) -> Result<(), SourceError> {
        let mut hosted = String::new();
        let emit: &mut Emit<'_> = &mut |id, packed, place| {
            // Behind a minion's id, an empty one would pass for valid.
            if id.is_empty() {
                return Err(Fault::At(place, RecordError::Id(NameError::Empty).to_string()));
            }
            let id = if self.per_host {
                hosted.clear();
                hosted.extend([minion.as_str(), "/", id]);
                &hosted
            } else {
                id
            };
            sink(Record { id, packed }, place).map_err(|stop| match stop {
                Stop::Record(why) => Fault::At(place, format!("id {}: {why}", quoted(id))),
                Stop::Other(why) => Fault::Aborted(why),
            })
        };
        match &self.kind {
            Kind::File(path, layout) => file::read(path, layout, emit),
            Kind::Command(command, layout) => command.read(layout, previous, emit),
            Kind::Roster(ssh) => roster::read(ssh, emit),
            Kind::Dummy { count, prefix } => read_dummies(*count, prefix, emit),
        }
        .map_err(|fault| SourceError { name: self.to_string(), fault })
    }

    /// The present state of a file source. It costs one `stat`, so it can be polled.
    pub(crate) fn stamp(&self) -> Option<Stamp> {
        match &self.kind {
            Kind::File(path, _) => Some(Stamp::of(path)),
            Kind::Roster(ssh) => Some(ssh.roster().stamp().with_changes(ssh.late_answers())),
            Kind::Command(..) | Kind::Dummy { .. } => None,
        }
    }

    /// Whether it is a file that some process has open for writing.
    pub(crate) fn is_unfinished(&self) -> bool {
        match &self.kind {
            Kind::File(path, _) => file::is_unfinished(path),
            Kind::Roster(ssh) => file::is_unfinished(ssh.roster().path()),
            Kind::Command(..) | Kind::Dummy { .. } => false,
        }
    }

    /// Whether a reload can leave it as it is.
    pub(crate) fn is_defined_as(&self, other: &Self) -> bool {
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
            Kind::Roster(ssh) => ssh.roster().fmt(f),
            Kind::Dummy { .. } => f.write_str("dummy"),
        }
    }
}

fn read_dummies(count: u64, prefix: &str, emit: &mut Emit<'_>) -> Result<(), Fault> {
    let grains = [("dummy_grain_1", "one"), ("dummy_grain_2", "two"), ("dummy_grain_3", "three")];
    let packed =
        packed::pack(&grains.map(|(key, value)| (key, value.into())).into_iter().collect());
    let mut id = String::new();
    (1..=count).try_for_each(|number| {
        id.clear();
        write!(id, "{prefix}dummy-{number:07}").expect("a String takes every write");
        emit(&id, &packed, Place(number))
    })
}
