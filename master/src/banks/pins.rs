//! The groups that are in use on this master, and so stay here whoever owns them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

use super::replica::lock;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    Reading,
    /// The group expires on no master.
    Writing,
}

type Held = (Vec<u8>, Purpose);

#[derive(Debug, Clone, Default)]
pub(super) struct Pins(Arc<Mutex<BTreeMap<Held, usize>>>);

/// While it lasts, its group is neither handed over nor expired here.
#[derive(Debug)]
#[must_use]
pub(crate) struct Pin(Pins, Held);

impl Pins {
    pub(super) fn add(&self, group: &[u8], purpose: Purpose) -> Pin {
        *lock(&self.0).entry((group.into(), purpose)).or_default() += 1;
        Pin(self.clone(), (group.into(), purpose))
    }

    pub(super) fn holds(&self, group: &[u8]) -> bool {
        self.holds_for(group, Purpose::Reading) || self.holds_for(group, Purpose::Writing)
    }

    pub(super) fn holds_for(&self, group: &[u8], purpose: Purpose) -> bool {
        lock(&self.0).contains_key(&(group.into(), purpose))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(&self.0.0).entry(self.1.clone()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
