//! `minion.d/_schedule.conf`, the settings file in which changes to the schedule are saved.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use brine_runtime::config::{Role, Settings};
use brine_runtime::output::yaml_text;
use brine_runtime::{storage, text, yaml};
use brine_system::filesystem::write_atomically;
use brine_wire::value::{Map, Value};

use crate::grains::separate_root;

const KEY: &str = "schedule";

/// New values by key. `None` removes the key.
pub(super) type Updates = Vec<(String, Option<Value>)>;

pub(super) struct ScheduleFile {
    config_dir: PathBuf,
    path: PathBuf,
    /// False if the configuration directory is outside `root_dir`, and so must not be written.
    is_in_config_dir: bool,
}

impl ScheduleFile {
    pub(super) fn new(settings: &Settings) -> Self {
        let (config_dir, root) = (settings.dir().to_owned(), separate_root(settings));
        let parent = root.as_ref().map_or(config_dir.clone(), |root| root.join("etc/brine"));
        let path = parent.join("minion.d/_schedule.conf");
        Self { config_dir, path, is_in_config_dir: root.is_none() }
    }

    /// The saved schedule, if it is in a file that is not read with the other settings.
    pub(super) fn outside_settings(&self) -> Result<Option<Map>> {
        if self.is_in_config_dir { Ok(None) } else { schedule_in(&self.path) }
    }

    /// The schedule that the settings would give a daemon that started now.
    pub(super) fn effective(&self) -> Result<Map> {
        if let Some(saved) = self.outside_settings()? {
            return Ok(saved);
        }
        let settings = Settings::load(Some(&self.config_dir), Role::Minion)?;
        Ok(settings.values()[KEY].as_object().cloned().unwrap_or_default())
    }

    /// Saves `updates`. If another settings file would undo one, the file is left as it was.
    pub(super) fn save(&self, updates: &Updates) -> Result<()> {
        let cannot_write = || format!("cannot write {}", self.path.display());
        let directory = self.path.parent().with_context(cannot_write)?;
        fs::create_dir_all(directory).with_context(cannot_write)?;
        let _lock = storage::lock_dir(directory).with_context(cannot_write)?;
        let before = self.effective()?;
        let wanted = updated(before.clone(), updates);
        if wanted == before {
            return Ok(());
        }
        // This file is merged with the others in its directory, but it hides the schedule of the
        // main file, whose jobs must therefore be copied.
        let hides_others =
            !self.is_in_config_dir || schedule_in(&self.config_dir.join("minion"))?.is_some();
        let own = match hides_others {
            true => wanted.clone(),
            false => updated(schedule_in(&self.path)?.unwrap_or_default(), updates),
        };
        let (old, mut document) = (storage::read(&self.path)?, read(&self.path)?);
        document.insert(KEY, own.into());
        let text = yaml_text(&document.into(), 2);
        write_atomically(&self.path, format!("{}\n", text.trim_end()).as_bytes(), 0o600)?;
        if old.is_none() {
            self.give_to_owner_of_settings(directory).with_context(cannot_write)?;
        }
        let after = self.effective();
        if after.as_ref().is_ok_and(|after| *after == wanted) {
            return Ok(());
        }
        match old {
            Some(old) => write_atomically(&self.path, &old, 0o600)?,
            None => storage::remove(&self.path)?,
        }
        after?;
        bail!(
            "the change cannot be saved in {}, because that file is not included or another \
             settings file overrides it; edit the settings, or use persist=False",
            self.path.display()
        )
    }

    /// The file is private because jobs' arguments may be secret, but a daemon that does not run as
    /// root must be able to read one that root's `brine-call` creates.
    fn give_to_owner_of_settings(&self, directory: &Path) -> std::io::Result<()> {
        let owner = directory.parent().unwrap_or(directory).metadata()?.uid();
        match nix::unistd::Uid::effective().is_root() {
            true => chown(&self.path, Some(owner), None),
            false => Ok(()),
        }
    }
}

pub(super) fn updated(mut schedule: Map, updates: &Updates) -> Map {
    for (key, value) in updates {
        match value {
            Some(value) => schedule.insert(key.as_str(), value.clone()),
            None => schedule.remove(key),
        };
    }
    schedule
}

fn schedule_in(path: &Path) -> Result<Option<Map>> {
    Ok(read(path)?[KEY].as_object().cloned())
}

/// Reads a settings file, which need not exist.
fn read(path: &Path) -> Result<Map> {
    let text = text::decode(&storage::read(path)?.unwrap_or_default())
        .with_context(|| format!("cannot read {}", path.display()))?;
    let document = yaml::load(&text).map_err(|why| anyhow!("{}, {why}", path.display()))?;
    Ok(document.as_object().cloned().unwrap_or_default())
}
