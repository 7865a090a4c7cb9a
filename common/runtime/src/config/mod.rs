//! Settings. Each component declares its own next to its code, with [`settings!`], and
//! reads them with [`Settings::section`]. Undeclared keys are checked last.
//!
//! [`settings!`]: crate::settings

pub mod describe;
mod files;
mod fixed;
mod paths;
mod salt_settings;
#[cfg(test)]
mod tests;
mod undeclared;
mod values;

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, anyhow, ensure};
use brine_wire::value::{Map, Value};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;

pub use self::describe::Shown;
use self::files::ConfigFiles;
pub use self::fixed::fixed_settings;
pub use self::paths::Paths;
pub use self::values::{Seconds, Secret};
use crate::locked::Locked;
pub use crate::yaml::OneOrMany;
use crate::yaml::{MapEntry, Node, Position};

/// Declares a struct of settings, each with its help, type and default, as a [`Section`].
///
/// ```text
/// settings! {
///     pub struct Listening {
///         /// The port that minions connect to.
///         ret_port: u16 = 4506,
///     }
/// }
/// ```
#[macro_export]
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $section:ident {
            $($(#[doc = $help:literal])* $name:ident: $type:ty = $default:expr),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Debug, Clone)]
        $visibility struct $section {
            $($(#[doc = $help])* $visibility $name: $type,)*
        }

        impl ::std::default::Default for $section {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl $crate::config::Section for $section {
            const DECLARED: &'static [$crate::config::Declared] = &[$(
                $crate::config::Declared {
                    name: stringify!($name),
                    help: concat!($($help),*),
                    default: || <$type as $crate::config::Shown>::shown(&$default),
                },
            )*];

            fn read(settings: &$crate::config::Settings) -> ::anyhow::Result<Self> {
                let mut section = <Self as ::std::default::Default>::default();
                $(settings.read_into(stringify!($name), &mut section.$name)?;)*
                Ok(section)
            }
        }
    };
}

/// One component's settings. [`settings!`](crate::settings) implements this.
pub trait Section: Sized {
    const DECLARED: &'static [Declared];

    #[doc(hidden)]
    fn read(settings: &Settings) -> anyhow::Result<Self>;
}

#[derive(Debug, Clone, Copy)]
pub struct Declared {
    pub name: &'static str,
    /// The lines of the doc comment, each with its leading space.
    pub help: &'static str,
    pub default: fn() -> String,
}

/// Selects the master's or the minion's settings and directories.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Master,
    Minion,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Master => "master",
            Self::Minion => "minion",
        }
    }
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The parsed configuration files of one role. Clones share the set of declared settings.
#[derive(Clone)]
pub struct Settings {
    role: Role,
    dir: PathBuf,
    files: ConfigFiles,
    entries: Vec<MapEntry>,
    values: Map,
    declared: Arc<Mutex<IndexMap<&'static str, Declared>>>,
}

impl Settings {
    /// Reads `DIR/ROLE` and what it includes, by default `DIR/ROLE.d/*.conf`. No file need exist,
    /// but a `dir` that is given must.
    pub fn load(dir: Option<&Path>, role: Role) -> anyhow::Result<Self> {
        let dir = match dir {
            Some(dir) => {
                let context =
                    || format!("cannot use {} as the configuration directory", dir.display());
                let is_dir = dir.metadata().with_context(context)?.is_dir();
                ensure!(is_dir, "{}: it is not a directory", context());
                std::path::absolute(dir).with_context(context)?
            }
            None => paths::default_config_dir()?,
        };
        let mut files = ConfigFiles::default();
        let entries = files.read_all(&dir.join(role.name()))?;
        let values = entries.iter().map(|entry| (entry.name.clone(), entry.value.to_value()));
        Ok(Self { dir, files, values: values.collect(), entries, ..Self::empty(role) })
    }

    /// Like [`load`](Self::load), but a user who has no master of their own gets the system's. Its
    /// settings hold secrets, so other users take the defaults for them.
    pub fn for_master_client(dir: Option<&Path>) -> anyhow::Result<Self> {
        let (system_dir, defaults) = (Path::new(paths::SYSTEM_DIR), Self::empty(Role::Master));
        let has_own_master = || {
            Self::load(None, Role::Master).map_or(paths::home().is_ok(), |own| {
                !own.values.is_empty() || Paths::new(&own).is_ok_and(|it| it.sockets.exists())
            })
        };
        let is_system = match dir {
            _ if nix::unistd::Uid::effective().is_root() => false,
            Some(dir) => dir == system_dir,
            None => Paths::new(&defaults)?.sockets.exists() && !has_own_master(),
        };
        if !is_system {
            return Self::load(dir, Role::Master);
        }
        let is_forbidden = |name: &str| {
            let opened = std::fs::File::open(system_dir.join(name));
            opened.is_err_and(|why| why.kind() == std::io::ErrorKind::PermissionDenied)
        };
        match is_forbidden("master") || is_forbidden("master.d") {
            true => Ok(Self::empty(Role::Master)),
            false => Self::load(Some(system_dir), Role::Master),
        }
    }

    /// The settings of a host with no configuration files.
    pub fn empty(role: Role) -> Self {
        let declared = IndexMap::from_iter(files::DECLARED.map(|setting| (setting.name, setting)));
        let (files, entries, values) = Default::default();
        let (dir, declared) = (paths::SYSTEM_DIR.into(), Arc::new(declared.into()));
        Self { role, dir, files, entries, values, declared }
    }

    /// Replaces a setting with the value of a flag.
    pub fn set(&mut self, key: &str, value: Value) {
        let (name, node) = (key.into(), Node::from(&value));
        self.entries.retain(|entry| entry.name != key);
        self.entries.push(MapEntry { name, key: Node::from(&Value::from(key)), value: node });
        self.values.insert(key, value);
    }

    /// The configuration directory, as an absolute path.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Every value in the files, including secrets, without defaults.
    pub fn values(&self) -> &Map {
        &self.values
    }

    /// A setting's default, if a section read so far declares it and it is not null.
    pub fn default_of(&self, key: &str) -> Option<Value> {
        let shown = self.declared().get(key)?.default;
        crate::yaml::load(&shown()).ok().filter(|value| !value.is_null())
    }

    /// Reads one section. A key that is absent or null takes its default.
    pub fn section<S: Section>(&self) -> anyhow::Result<S> {
        self.declared().extend(S::DECLARED.iter().map(|setting| (setting.name, *setting)));
        S::read(self)
    }

    #[doc(hidden)]
    pub fn read_into<T: DeserializeOwned>(&self, key: &str, field: &mut T) -> anyhow::Result<()> {
        if let Some(value) = self.files.get(&self.entries, key)? {
            *field = value;
        }
        Ok(())
    }

    /// An error about `key`, with the file and line that set it. A nested key is written
    /// `outer.inner`.
    pub fn invalid(&self, key: &str, why: impl Display) -> anyhow::Error {
        match files::locate(&self.entries, key) {
            Some(at) => anyhow!("{}: {key}: {why}", self.files.location(at)),
            None => anyhow!("{}: {key}: {why}", self.dir.join(self.role.name()).display()),
        }
    }

    /// A setting's value with the position of each part, for a component that parses it itself.
    pub fn node(&self, key: &str) -> Option<&Node> {
        self.entries.iter().find(|entry| entry.name == key).map(|entry| &entry.value)
    }

    /// The file and line of a part of a [`node`](Self::node).
    pub fn location(&self, at: Position) -> String {
        self.files.location(at)
    }

    /// Warns about each key that no section read so far declares. Fails if ignoring one would
    /// change what is applied or trusted.
    pub fn check_undeclared(&self) -> anyhow::Result<()> {
        for warning in self.files.warnings.iter().chain(&undeclared::check(self)?) {
            tracing::warn!("{warning}");
        }
        Ok(())
    }

    fn declared(&self) -> MutexGuard<'_, IndexMap<&'static str, Declared>> {
        self.declared.locked()
    }
}

/// Omits the values, which include secrets.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings").field("dir", &self.dir).finish_non_exhaustive()
    }
}
