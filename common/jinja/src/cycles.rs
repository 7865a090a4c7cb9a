//! Frees reference cycles, which reference counting alone would leak.
//!
//! A cycle requires mutation after creation: of a container, or of the variables that a macro both
//! captures and is stored in. Such objects are tracked, and cleared when their [`Heap`] is dropped.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

pub(crate) trait Clear {
    fn clear(&self);
}

type Tracked = Vec<Weak<dyn Clear>>;

thread_local! {
    static TRACKED: RefCell<Tracked> = const { RefCell::new(Vec::new()) };
}

/// Owns the tracked objects of one or more renders. It must outlive every value that those renders
/// have used.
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
    /// Makes this the thread's current heap until the guard is dropped.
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
        let mut tracked = TRACKED.replace(std::mem::take(&mut self.outer));
        // A render inside this one may have used the same heap.
        tracked.append(&mut self.heap.0.borrow_mut());
        self.heap.0.replace(tracked);
    }
}
