//! The Python that this minion has synced, and the settings that say what it syncs.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use brine_python::{Code, Files, Kind, NameLists, Pool};
use brine_runtime::config::{OneOrMany, Paths, Seconds, Settings};
use brine_runtime::storage;
use brine_sls::tree::{Directory, Tree, TreePath};
use brine_states::Url;

use crate::client::FileServer;

/// The kinds of modules that a minion loads.
pub(crate) const KINDS: [Kind; 5] =
    [Kind::Beacons, Kind::Grains, Kind::Modules, Kind::States, Kind::Utils];

brine_runtime::settings! {
    pub(crate) struct SyncSettings {
        /// Sync the tree's Python at the start of every state run.
        autoload_dynamic_modules: bool = true,
        /// Remove synced Python files that the tree no longer has.
        clean_dynamic_modules: bool = true,
        /// How long each file in `_grains` may take, in seconds.
        custom_grains_timeout: Seconds = Seconds::new(30),
        /// Directories on this host with execution modules, or with directories such as `states`.
        module_dirs: OneOrMany<String> = OneOrMany::default(),
        /// Directories on this host with state modules.
        states_dirs: OneOrMany<String> = OneOrMany::default(),
        /// Directories on this host with grain modules.
        grains_dirs: OneOrMany<String> = OneOrMany::default(),
        /// Directories on this host with utility modules.
        utils_dirs: OneOrMany<String> = OneOrMany::default(),
        /// Directories on this host with beacon modules.
        beacons_dirs: OneOrMany<String> = OneOrMany::default(),
    }
}

pub(crate) struct Extensions {
    pub(crate) pool: Pool,
    pub(crate) settings: SyncSettings,
    pub(crate) lists: NameLists,
    /// Whether this process has run `_grains`.
    pub(super) has_collected_grains: AtomicBool,
    /// Names the environments that the current code came from, one on each line.
    environments_file: PathBuf,
}

fn is_module(path: &str) -> bool {
    [".py", ".so", ".zip"].iter().any(|suffix| path.ends_with(suffix))
}

impl Extensions {
    pub(crate) fn read(raw: &Settings, paths: &Paths) -> Result<Self> {
        let pool = Pool::new(&raw.section()?, &paths.data);
        let settings: SyncSettings = raw.section()?;
        let lists = NameLists::read(raw)?;
        let environments_file = paths.data.join("synced-environments");
        Ok(Self { pool, settings, lists, has_collected_grains: false.into(), environments_file })
    }

    /// The code of a job that starts now. If it cannot be read there is none, so that a sync can
    /// still run and replace it.
    pub(crate) fn current(&self) -> Code {
        let is_denied = |error: &anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == ErrorKind::PermissionDenied)
        };
        self.pool.current().and_then(|code| self.with_local(code)).unwrap_or_else(|error| {
            if !is_denied(&error) {
                tracing::warn!("the synced Python is not used: {error:#}");
            }
            Code::default()
        })
    }

    /// The environments of the last sync that found any code.
    pub(crate) fn environments(&self) -> Vec<String> {
        let text = std::fs::read_to_string(&self.environments_file).unwrap_or_default();
        text.lines().map(str::to_owned).collect()
    }

    /// Gives `code` to later jobs, in every process.
    pub(crate) fn publish(&self, code: &Code, environments: &[String]) -> Result<()> {
        self.pool.set_current(code)?;
        match if code.is_empty() { &[][..] } else { environments } {
            same if self.environments() == same => Ok(()),
            [] => storage::remove(&self.environments_file),
            other => storage::replace(&self.environments_file, other.join("\n").as_bytes()),
        }
    }

    /// Downloads the modules among `urls`. A later file replaces an earlier one of the same path.
    pub(crate) fn download(files: &FileServer, urls: Vec<Url>, lists: &NameLists) -> Result<Files> {
        let is_wanted = |url: &Url| is_module(url.path.as_str()) && lists.allows(url.path.as_str());
        let wanted = urls.into_iter().filter(is_wanted).map(|url| (url.path.to_string(), url));
        let wanted = BTreeMap::from_iter(wanted);
        files.prefetch(wanted.values().cloned());
        let read = |(path, url): (String, Url)| {
            let bytes = files.tree(&url.environment)?.read(&url.path)?;
            Ok((path, bytes.with_context(|| format!("there is no file {url}"))?.to_vec()))
        };
        wanted.into_iter().map(read).collect()
    }

    /// Stores the current code with its files of `kinds` replaced by `new`.
    pub(crate) fn store(&self, kinds: &[Kind], mut new: Files) -> Result<Code> {
        let cleans = self.settings.clean_dynamic_modules;
        if !cleans || kinds.len() < KINDS.len() {
            let is_replaced = |path: &str| {
                kinds.iter().any(|kind| path.split('/').next() == Some(kind.directory()))
            };
            let mut kept = self.pool.current()?.read()?;
            kept.retain(|path, _| !(cleans && is_replaced(path)));
            kept.append(&mut new);
            new = kept;
        }
        self.pool.store(&new)
    }

    /// Adds the files of `module_dirs` and the like, which replace synced ones of the same name.
    pub(crate) fn with_local(&self, code: Code) -> Result<Code> {
        let SyncSettings {
            module_dirs, states_dirs, grains_dirs, utils_dirs, beacons_dirs, ..
        } = &self.settings;
        let mut local = Files::new();
        let own_dirs = [beacons_dirs, grains_dirs, module_dirs, states_dirs, utils_dirs];
        for (kind, OneOrMany(own)) in KINDS.into_iter().zip(own_dirs) {
            let shared = module_dirs.0.iter().map(Path::new);
            let shared = shared.flat_map(|dir| [dir.join(kind.name()), dir.join(kind.directory())]);
            for dir in shared.chain(own.iter().map(PathBuf::from)).filter(|dir| dir.is_dir()) {
                let tree = Directory::open(&[dir])?;
                let is_of_other_kind = |path: &TreePath| {
                    let top = path.dir().split('/').next().unwrap_or_default();
                    KINDS.iter().any(|it| it.name() == top.trim_start_matches('_'))
                };
                for path in tree.list()?.iter() {
                    if is_module(path.as_str())
                        && !is_of_other_kind(path)
                        && let Some(bytes) = tree.read(path)?
                    {
                        local
                            .entry(format!("{}/{path}", kind.directory()))
                            .or_insert(bytes.to_vec());
                    }
                }
            }
        }
        if local.is_empty() {
            return Ok(code);
        }
        let mut all = code.read()?;
        all.append(&mut local);
        self.pool.store(&all)
    }
}
