//! Frees values that refer to each other, which reference counting alone would leak.
//!
//! A cycle needs something that was changed after it was made: a container, or the variables that a
//! macro both captures and is stored in. Those are tracked, and emptied when their [`Heap`] ends.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

pub(crate) trait Clear {
    fn clear(&self);
}

type Tracked = Vec<Weak<dyn Clear>>;

thread_local! {
    static TRACKED: RefCell<Tracked> = const { RefCell::new(Vec::new()) };
}

/// Keep it for as long as any value that its renders have seen.
#[derive(Default)]
pub struct Heap(RefCell<Tracked>);

pub(crate) fn track<T: Clear + 'static>(changed: &Rc<T>) {
    TRACKED.with_borrow_mut(|tracked| {
        if tracked.len() == tracked.capacity() {
            tracked.retain(|weak| weak.strong_count() > 0);
            tracked.reserve(tracked.len());
        }
        tracked.push(Rc::downgrade(changed) as Weak<dyn Clear>);
    });
}

impl Heap {
    /// What this thread tracks belongs to the heap until the guard is dropped.
    pub fn enter(&self) -> impl Drop {
        Entered { outer: TRACKED.replace(self.0.take()), heap: self }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.0.take().iter().filter_map(Weak::upgrade).for_each(|alive| alive.clear());
    }
}

struct Entered<'a> {
    heap: &'a Heap,
    outer: Tracked,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        *self.heap.0.borrow_mut() = TRACKED.replace(std::mem::take(&mut self.outer));
    }
}
