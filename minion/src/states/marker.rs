//! A marker file that exists while a state run is in progress. A beacon that watches its directory
//! sees runs start and end in order with the changes to its own files.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use brine_runtime::config::Paths;
use brine_runtime::storage;
use tempfile::NamedTempFile;

pub(crate) struct RunMarker {
    _file: NamedTempFile,
}

impl RunMarker {
    /// Returns the marker's directory, and creates it if necessary.
    pub(crate) fn directory(paths: &Paths) -> Result<PathBuf> {
        let directory = paths.data.join("state.running");
        storage::private_dir(&directory).map(|()| directory)
    }

    /// Creates the marker. The caller holds the state lock, so any existing marker was left by a
    /// killed run and is removed.
    pub(super) fn create(paths: &Paths) -> Result<Self> {
        let directory = Self::directory(paths)?;
        for stale in fs::read_dir(&directory)?.flatten() {
            let _ = fs::remove_file(stale.path());
        }
        Ok(Self { _file: NamedTempFile::new_in(directory)? })
    }
}
