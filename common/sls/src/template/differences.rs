//! The places where a tree's templates gave another result than Salt would.

use std::collections::BTreeMap;
use std::sync::Mutex;

use brine_runtime::locked::Locked;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    pub file: String,
    pub line: usize,
    /// Names the operation, and says what Salt does with it.
    pub what: &'static str,
}

/// Each difference, and whether it has been logged.
#[derive(Default)]
pub struct Differences(Mutex<BTreeMap<Difference, bool>>);

impl Differences {
    pub(super) fn add(&self, what: &'static str, file: &str, line: u32) {
        let difference = Difference { file: file.into(), line: line as usize, what };
        self.0.locked().entry(difference).or_default();
    }

    pub fn all(&self) -> Vec<Difference> {
        self.0.locked().keys().cloned().collect()
    }

    /// Warns of each difference once.
    pub fn log_new(&self) {
        for (Difference { file, line, what }, is_logged) in self.0.locked().iter_mut() {
            if !std::mem::replace(is_logged, true) {
                tracing::warn!("pillar file {file}, line {line}, differs from Salt: {what}");
            }
        }
    }
}
