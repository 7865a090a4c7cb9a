//! The folders of each environment, as `pillar_roots` and `file_roots` name them.

use std::path::PathBuf;

use anyhow::{Context, Result};
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use super::Directory;
use crate::config::{OneOrMany, Settings};
use crate::yaml;

crate::settings! {
    struct FileRoots {
        /// The folders of each environment of files. The default is /srv/salt for base, if it exists.
        file_roots: Option<Map> = None,
    }
}

#[derive(Clone)]
pub struct Folders {
    setting: &'static str,
    /// `None` unless they were set.
    named: Option<IndexMap<String, Vec<PathBuf>>>,
    default: &'static str,
}

impl Folders {
    pub fn of_files(settings: &Settings) -> Result<Self> {
        let value = settings.section::<FileRoots>()?.file_roots;
        Self::new(settings, ("file_roots", value), "/srv/salt")
    }

    pub(crate) fn new(
        settings: &Settings,
        (setting, value): (&'static str, Option<Map>),
        default: &'static str,
    ) -> Result<Self> {
        let environment = |(name, folders): (Key, Value)| match yaml::convert(&folders) {
            _ if name == "__env__" => Err(settings.invalid(setting, "`__env__` is not supported")),
            Ok(OneOrMany::<PathBuf>(all)) if all.iter().all(|it| it.is_absolute()) => {
                Ok((name.into(), all))
            }
            _ => Err(settings.invalid(setting, format!("`{name}` takes a list of absolute paths"))),
        };
        let named = value.map(|roots| roots.into_iter().map(environment).collect()).transpose()?;
        Ok(Self { setting, named, default })
    }

    /// In the order in which they were named.
    pub fn environments(&self) -> Vec<String> {
        self.named.as_ref().map_or(vec!["base".into()], |named| named.keys().cloned().collect())
    }

    /// An environment's files as they are from now on. A folder that was set and cannot be opened
    /// is an error, since a disk that is not mounted must not look like an empty tree.
    pub fn open(&self, environment: &str) -> Result<Option<Directory>> {
        let default = PathBuf::from(self.default);
        let folders = match &self.named {
            Some(named) => named.get(environment).cloned(),
            None if environment != "base" => None,
            None => Some(Vec::from_iter(default.symlink_metadata().is_ok().then_some(default))),
        };
        folders.map(|folders| Directory::open(&folders).context(self.setting)).transpose()
    }
}
