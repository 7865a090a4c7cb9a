//! A file that exists for as long as a state run does. A beacon that watches its folder hears of the
//! beginning and the end of a run in order with the changes to its own files.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use brine_common::stored;
use tempfile::NamedTempFile;

use crate::config::Config;

pub(crate) struct RunMark {
    _file: NamedTempFile,
}

impl RunMark {
    /// Makes the folder if it is not there.
    pub(crate) fn folder(config: &Config) -> Result<PathBuf> {
        let folder = config.paths.data.join("state.running");
        stored::private_dir(&folder).map(|()| folder)
    }

    /// The caller has the lock, so any other mark was left by a run that was killed.
    pub(super) fn set(config: &Config) -> Result<Self> {
        let folder = Self::folder(config)?;
        for stale in fs::read_dir(&folder)?.flatten() {
            let _ = fs::remove_file(stale.path());
        }
        Ok(Self { _file: NamedTempFile::new_in(folder)? })
    }
}
