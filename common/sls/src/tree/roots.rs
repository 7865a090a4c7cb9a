//! The root directories of each environment, from `pillar_roots` or `file_roots`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::yaml;
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use super::Directory;

brine_runtime::settings! {
    struct FileRoots {
        /// The directories of each file server environment. The default is /srv/salt for base, if
        /// it exists.
        file_roots: Option<Map> = None,
    }
}

#[derive(Clone)]
pub struct EnvironmentRoots {
    setting: &'static str,
    /// `None` if the setting is absent.
    configured: Option<IndexMap<String, Vec<PathBuf>>>,
    default: &'static str,
}

impl EnvironmentRoots {
    pub fn of_files(settings: &Settings) -> Result<Self> {
        let value = settings.section::<FileRoots>()?.file_roots;
        Self::new(settings, ("file_roots", value), "/srv/salt")
    }

    pub fn new(
        settings: &Settings,
        (setting, value): (&'static str, Option<Map>),
        default: &'static str,
    ) -> Result<Self> {
        let environment = |(name, dirs): (Key, Value)| match yaml::convert(&dirs) {
            _ if name == "__env__" => Err(settings.invalid(setting, "`__env__` is not supported")),
            Ok(OneOrMany::<PathBuf>(all)) if all.iter().all(|it| it.is_absolute()) => {
                Ok((name.into(), all))
            }
            _ => Err(settings.invalid(setting, format!("`{name}` takes a list of absolute paths"))),
        };
        let configured =
            value.map(|roots| roots.into_iter().map(environment).collect()).transpose()?;
        Ok(Self { setting, configured, default })
    }

    /// The environment names, in the configured order.
    pub fn environments(&self) -> Vec<String> {
        self.configured
            .as_ref()
            .map_or(vec!["base".into()], |named| named.keys().cloned().collect())
    }

    /// Opens a fresh view of an environment's files. A configured directory that cannot be opened
    /// is an error, since an unmounted disk must not look like an empty tree.
    pub fn open(&self, environment: &str) -> Result<Option<Directory>> {
        let default = PathBuf::from(self.default);
        let dirs = match &self.configured {
            Some(named) => named.get(environment).cloned(),
            None if environment != "base" => None,
            None => Some(Vec::from_iter(default.symlink_metadata().is_ok().then_some(default))),
        };
        dirs.map(|dirs| Directory::open(&dirs).context(self.setting)).transpose()
    }
}
