//! Records the file changes that this thread makes, so that a state can report them even if it
//! fails.

use std::cell::RefCell;
use std::path::Path;

use brine_wire::value::Map;

use super::atomic_write::is_temp_file;

/// The maximum number of changed paths to record.
const MAX_PATHS: usize = 1000;

#[derive(Default)]
pub struct Effects {
    /// The last change made to each path.
    pub changes: Map,
    pub warnings: Vec<String>,
}

thread_local! {
    static CURRENT: RefCell<Option<Effects>> = const { RefCell::new(None) };
}

impl Effects {
    /// Runs `task`, and collects its effects.
    pub fn capture<T>(task: impl FnOnce() -> T) -> (T, Self) {
        let outer = CURRENT.replace(Some(Self::default()));
        let result = task();
        (result, CURRENT.replace(outer).unwrap_or_default())
    }
}

pub(super) fn record(path: &Path, change: &str) {
    CURRENT.with_borrow_mut(|effects| {
        if let Some(Effects { changes, .. }) = effects
            && changes.len() < MAX_PATHS
            && !path.iter().any(is_temp_file)
        {
            changes.insert(path.display().to_string(), change.into());
        }
    });
}

/// Records a failure that happens after a change has taken effect. As an error it would stop the
/// state's watchers from firing, in this run and, since nothing is left to change, in every later
/// one.
pub(super) fn warn(warning: String) {
    tracing::warn!("{warning}");
    CURRENT.with_borrow_mut(|effects| {
        if let Some(effects) = effects {
            effects.warnings.push(warning);
        }
    });
}
