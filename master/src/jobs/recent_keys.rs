//! A bounded set of recent run keys, used to detect duplicate reports of a run.

use std::collections::{HashSet, VecDeque};

use brine_wire::minion::reactions::ReactionKey;

const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(crate) struct RecentKeys {
    keys: HashSet<ReactionKey>,
    oldest_first: VecDeque<ReactionKey>,
}

impl RecentKeys {
    /// Returns whether the key is new.
    pub(crate) fn insert(&mut self, key: ReactionKey) -> bool {
        let is_new = self.keys.insert(key);
        self.oldest_first.extend(is_new.then_some(key));
        if self.oldest_first.len() > CAPACITY {
            self.oldest_first.pop_front().map(|oldest| self.keys.remove(&oldest));
        }
        is_new
    }
}
