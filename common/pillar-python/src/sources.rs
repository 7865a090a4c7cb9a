//! Collects the Python files from the state tree and from the directories that settings name.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use brine_python::{Files, Kind, NameLists};
use brine_runtime::config::Settings;
use brine_sls::tree::{Directory, MAX_BYTES, Tree, TreePath};

/// The kinds that a pillar can use.
pub const PILLAR_KINDS: &[Kind] = &[Kind::Modules, Kind::Utils, Kind::Pillar];

brine_runtime::settings! {
    struct Options {
        /// The file server environment whose _modules, _utils, _pillar and _runners are used for
        /// pillar and by runners.
        extmod_saltenv: String = "base".into(),
        /// A directory with more such code, in modules, utils, pillar and runners. The state tree's
        /// files hide its files.
        extension_modules: Option<PathBuf> = None,
        /// Directories of execution modules for pillar and runners, which hide the state tree's.
        module_dirs: Vec<PathBuf> = Vec::new(),
        /// Directories of utility modules for pillar and runners, which hide the state tree's.
        utils_dirs: Vec<PathBuf> = Vec::new(),
        /// Directories of ext_pillar modules, which hide the state tree's.
        pillar_dirs: Vec<PathBuf> = Vec::new(),
        /// Directories of runners, which hide the state tree's.
        runner_dirs: Vec<PathBuf> = Vec::new(),
    }
}

#[derive(Clone)]
pub struct CodeSources {
    options: Options,
    lists: NameLists,
    /// What relative directories start from.
    config_dir: PathBuf,
}

impl CodeSources {
    pub fn read(settings: &Settings) -> Result<Self> {
        let lists = NameLists::read(settings)?;
        Ok(Self { options: settings.section()?, lists, config_dir: settings.dir().into() })
    }

    pub fn environment(&self) -> &str {
        &self.options.extmod_saltenv
    }

    /// Reads the files of these kinds. `tree` is [`Self::environment`], if the file server has it.
    pub fn files(&self, tree: Option<&dyn Tree>, kinds: &[Kind]) -> Result<Files> {
        let (mut files, options) = (Files::new(), &self.options);
        let open = |dir: &PathBuf| Directory::open(&[self.config_dir.join(dir)]);
        for &kind in kinds {
            let dirs = match kind {
                Kind::Modules => &options.module_dirs[..],
                Kind::Utils => &options.utils_dirs,
                Kind::Pillar => &options.pillar_dirs,
                Kind::Runners => &options.runner_dirs,
                _ => &[],
            };
            for dir in dirs {
                add(&mut files, kind, &open(dir)?, "", &|_| true)?;
            }
            if let Some(tree) = tree {
                add(&mut files, kind, tree, kind.directory(), &|path| self.lists.allows(path))?;
            }
            // Salt creates this directory when it first syncs, so it may be missing.
            let extensions = options.extension_modules.as_ref();
            let dir = extensions.map(|dir| self.config_dir.join(dir).join(kind.name()));
            if let Some(dir) = dir.filter(|dir| !matches!(dir.try_exists(), Ok(false))) {
                add(&mut files, kind, &open(&dir)?, "", &|_| true)?;
            }
        }
        Ok(files)
    }
}

/// Adds the files below `directory` that no earlier source has.
fn add(
    files: &mut Files,
    kind: Kind,
    tree: &dyn Tree,
    directory: &str,
    allows: &dyn Fn(&str) -> bool,
) -> Result<()> {
    let directory = TreePath::new(directory)?;
    let mut bytes: usize = files.values().map(Vec::len).sum();
    for (path, entry) in tree.entries(&directory)? {
        let name = path.relative_to(&directory).unwrap_or_default();
        let key = format!("{}/{name}", kind.directory());
        let is_wanted = !name.is_empty() && !name.ends_with(".pyc") && allows(&key);
        if entry.is_directory || !is_wanted || files.contains_key(&key) {
            continue;
        }
        let Some(content) = tree.read(&path).with_context(|| format!("cannot read {key}"))? else {
            continue;
        };
        bytes += content.len();
        ensure!(bytes <= MAX_BYTES, "the custom modules are larger than the limit of 64 MiB");
        files.insert(key, content.to_vec());
    }
    Ok(())
}
