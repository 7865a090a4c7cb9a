//! What this thread has done to the host's files, so that a state can report it however it ends.

use std::cell::RefCell;
use std::path::Path;

use brine_wire::value::Map;

use super::draft::is_draft;

/// How many changed paths are named.
const MOST_PATHS: usize = 1000;

#[derive(Default)]
pub(crate) struct Effects {
    /// Each path with the last thing that was done to it.
    pub(crate) changes: Map,
    pub(crate) warnings: Vec<String>,
}

thread_local! {
    static CURRENT: RefCell<Option<Effects>> = const { RefCell::new(None) };
}

impl Effects {
    /// Runs `task`, and collects its effects.
    pub(crate) fn of<T>(task: impl FnOnce() -> T) -> (T, Self) {
        let outer = CURRENT.replace(Some(Self::default()));
        let result = task();
        (result, CURRENT.replace(outer).unwrap_or_default())
    }
}

pub(super) fn record(path: &Path, change: &str) {
    CURRENT.with_borrow_mut(|effects| {
        if let Some(Effects { changes, .. }) = effects
            && changes.len() < MOST_PATHS
            && !path.iter().any(is_draft)
        {
            changes.insert(path.display().to_string(), change.into());
        }
    });
}

/// For a failure that comes after a change has taken effect. As an error it would keep the state's
/// watchers from firing, in this run and, since nothing is left to change, in every later one.
pub(super) fn warn(warning: String) {
    tracing::warn!("{warning}");
    CURRENT.with_borrow_mut(|effects| {
        if let Some(effects) = effects {
            effects.warnings.push(warning);
        }
    });
}
