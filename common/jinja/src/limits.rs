//! What one render may cost. The counters belong to the thread, so that any operation can charge them.

use std::cell::Cell;

use crate::{Result, fail};

const STEPS: usize = 10_000_000;

/// Costs are counted in bytes made, and one expression or statement costs this many.
pub(crate) const STEP: usize = 64;

/// How deep calls, includes and values may lie inside each other. Python stops at about as many.
const DEPTH: usize = 400;

pub(crate) const OUTPUT_BYTES: usize = 64 << 20;

/// The most items of a `range`, as in Jinja's sandbox.
pub(crate) const RANGE: i128 = 100_000;

/// An integer of this many bits has 4,300 digits, the most that Python prints.
pub(crate) const INTEGER_BITS: u64 = 14_284;

thread_local! {
    static BUDGET: Cell<usize> = const { Cell::new(usize::MAX) };
    static LEVEL: Cell<usize> = const { Cell::new(0) };
}

/// Limits the work of this thread until it is dropped.
pub(crate) struct Budget {
    outer: (usize, usize),
}

impl Budget {
    pub(crate) fn start() -> Self {
        Self { outer: (BUDGET.replace(STEPS * STEP), LEVEL.get()) }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        BUDGET.set(self.outer.0);
        LEVEL.set(self.outer.1);
    }
}

/// Charges the running render for so many bytes, before they are made.
pub fn spend(bytes: usize) -> Result<()> {
    let Some(left) = BUDGET.get().checked_sub(bytes) else {
        fail!("the template takes more than the limit of {STEPS} steps, or builds too much")
    };
    BUDGET.set(left);
    Ok(())
}

/// Gives back most of the charge for bytes that have been freed again. The rest pays for the time.
pub(crate) fn refund(bytes: usize) {
    BUDGET.set(BUDGET.get().saturating_add(bytes - bytes / 16));
}

/// Runs one level of a recursion whose depth the template decides.
pub fn nested<T>(level: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = LEVEL.get();
    if outer >= DEPTH {
        fail!("recursion deeper than the limit of {DEPTH} levels, or a value that contains itself");
    }
    LEVEL.set(outer + 1);
    let result = with_stack(level);
    LEVEL.set(outer);
    result
}

/// Continues on a new stack if this one is nearly used up.
pub(crate) fn with_stack<T>(work: impl FnOnce() -> T) -> T {
    stacker::maybe_grow(256 << 10, 4 << 20, work)
}
