//! Snapshots of the pillar files, each shared by all requests that were waiting when it was opened.
//!
//! A request is never served from files read before it arrived, so a refresh sees every earlier
//! edit. When a whole fleet refreshes at once, the queued requests share one read of the files and
//! one compilation of the templates.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use brine_python::Code;
use brine_runtime::locked::Locked;
use brine_sls::pillar::{PillarError, Roots, Source};

use crate::content::git::GitView;

/// Maximum distinct warnings logged for one snapshot.
const MAX_WARNINGS: usize = 20;

pub(super) struct PillarSnapshots {
    pub(super) roots: Roots,
    latest: Mutex<Option<Arc<PillarSnapshot>>>,
}

pub(super) struct PillarSnapshot {
    opened: Instant,
    pub(super) roots: Result<Source, PillarError>,
    /// The custom modules, with the file server's commits that they were read from.
    code: Mutex<Option<(Option<Arc<GitView>>, Code)>>,
    warnings: Mutex<HashSet<String>>,
}

impl PillarSnapshots {
    pub(super) fn new(roots: Roots) -> Self {
        Self { roots, latest: Mutex::default() }
    }

    /// Returns a snapshot opened after `requested_at`, opening one if needed. Blocks on the disk.
    pub(super) fn opened_after(&self, requested_at: Instant) -> Arc<PillarSnapshot> {
        let mut latest = self.latest.locked();
        if let Some(snapshot) = latest.as_ref().filter(|snapshot| snapshot.opened > requested_at) {
            return snapshot.clone();
        }
        let opened = Instant::now();
        let (roots, code) = (self.roots.open(), Mutex::default());
        latest
            .insert(Arc::new(PillarSnapshot { opened, roots, code, warnings: Mutex::default() }))
            .clone()
    }
}

impl PillarSnapshot {
    /// The custom modules at these commits. `read` is called only if they are not known yet.
    pub(super) fn code(
        &self,
        git: Option<Arc<GitView>>,
        read: impl FnOnce(Option<&GitView>) -> Result<Code>,
    ) -> Result<Code> {
        let mut known = self.code.locked();
        let address = |view: &Option<Arc<GitView>>| view.as_ref().map(Arc::as_ptr);
        if let Some((_, code)) = known.as_ref().filter(|(view, _)| address(view) == address(&git)) {
            return Ok(code.clone());
        }
        let code = read(git.as_deref())?;
        *known = Some((git, code.clone()));
        Ok(code)
    }

    /// Whether to log a warning. Duplicates are suppressed, so that one error is not logged for
    /// every minion.
    pub(super) fn should_log(&self, warning: &str) -> bool {
        let mut logged = self.warnings.locked();
        logged.len() < MAX_WARNINGS && logged.insert(warning.to_owned())
    }
}
