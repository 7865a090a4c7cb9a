//! The root directories of each environment, from `pillar_roots` or `file_roots`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use brine_runtime::config::{OneOrMany, Settings};
use brine_runtime::yaml;
use brine_wire::value::{Key, Map, Value};
use indexmap::IndexMap;

use super::Directory;
use super::ignored::IgnoredFiles;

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
    ignored: Arc<IgnoredFiles>,
}

impl EnvironmentRoots {
    pub fn of_files(settings: &Settings) -> Result<Self> {
        let value = settings.section::<FileRoots>()?.file_roots;
        let roots = Self::new(settings, ("file_roots", value), "/srv/salt")?;
        Ok(Self { ignored: IgnoredFiles::read(settings)?.into(), ..roots })
    }

    pub fn new(
        settings: &Settings,
        (setting, value): (&'static str, Option<Map>),
        default: &'static str,
    ) -> Result<Self> {
        let environment = |(name, dirs): (Key, Value)| match yaml::convert(&dirs) {
            _ if name == "__env__" => Err(settings.invalid(setting, "`__env__` is not supported")),
            Ok(OneOrMany::<String>(all)) if all.iter().all(|dir| !dir.is_empty()) => {
                let all = all.iter().map(|dir| expand(dir)).collect::<Result<Vec<_>>>();
                let all = all.map_err(|why| settings.invalid(setting, format!("{why:#}")))?;
                Ok((name.into(), all.concat()))
            }
            _ => Err(settings.invalid(setting, format!("`{name}` takes a list of directories"))),
        };
        let configured =
            value.map(|roots| roots.into_iter().map(environment).collect()).transpose()?;
        Ok(Self { setting, configured, default, ignored: Arc::default() })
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
        let open = |dirs: Vec<_>| Directory::open_without(&dirs, self.ignored.clone());
        dirs.map(open).transpose().context(self.setting)
    }
}

/// The directories that a root names. As in Salt, it may be a glob, and a relative one starts from
/// the working directory.
fn expand(root: &str) -> Result<Vec<PathBuf>> {
    let absolute = |path: &Path| {
        std::path::absolute(path).with_context(|| format!("cannot find the directory {root}"))
    };
    let is_glob = |path: &Path| path.to_string_lossy().contains(['*', '?', '[']);
    let path = Path::new(root);
    let parent = path.ancestors().find(|part| !is_glob(part)).unwrap_or(path);
    // A glob in a missing directory stays as it is, so that it fails like any missing root.
    if !is_glob(path) || path.exists() || !Path::new(".").join(parent).exists() {
        return Ok(vec![absolute(path)?]);
    }
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut dirs = Vec::new();
    for found in glob::glob_with(root, options).with_context(|| format!("`{root}`"))? {
        let found = found?;
        if found.is_dir() {
            dirs.push(absolute(&found)?);
        }
    }
    Ok(dirs)
}
