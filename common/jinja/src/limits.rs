//! Resource limits for one render. The counters are thread-local, so that any operation can charge
//! them.

use std::cell::Cell;

use crate::error::Result;
use crate::fail;

const MAX_STEPS: usize = 10_000_000;

/// The cost of one expression or statement. Costs are measured in bytes allocated.
pub(crate) const STEP: usize = 64;

/// The maximum nesting of calls, includes and values. Python's limit is similar.
const MAX_DEPTH: usize = 400;

pub(crate) const OUTPUT_BYTES: usize = 64 << 20;

/// The maximum length of a `range`, as in Jinja's sandbox.
pub(crate) const RANGE: i128 = 100_000;

/// An integer of this many bits has 4,300 digits, the most that Python prints.
pub(crate) const INTEGER_BITS: u64 = 14_284;

thread_local! {
    static BUDGET: Cell<usize> = const { Cell::new(usize::MAX) };
    static LEVEL: Cell<usize> = const { Cell::new(0) };
}

/// Limits the work of this thread until it is dropped. A render inside another shares its budget.
pub(crate) struct Budget {
    is_outermost: bool,
    outer_level: usize,
}

impl Budget {
    pub(crate) fn start() -> Self {
        let is_outermost = BUDGET.get() > usize::MAX / 2;
        if is_outermost {
            BUDGET.set(MAX_STEPS * STEP);
        }
        Self { is_outermost, outer_level: LEVEL.get() }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        if self.is_outermost {
            BUDGET.set(usize::MAX);
        }
        LEVEL.set(self.outer_level);
    }
}

/// Charges the current render for `bytes`. Call it before allocating them.
pub fn spend(bytes: usize) -> Result<()> {
    let Some(left) = BUDGET.get().checked_sub(bytes) else {
        fail!("the template takes more than the limit of {MAX_STEPS} steps, or builds too much")
    };
    BUDGET.set(left);
    Ok(())
}

/// Refunds most of the charge for freed bytes. The remainder accounts for the time spent.
pub(crate) fn refund(bytes: usize) {
    BUDGET.set(BUDGET.get().saturating_add(bytes - bytes / 16));
}

/// Runs one level of a template-controlled recursion, enforcing the depth limit.
pub fn nested<T>(level: impl FnOnce() -> Result<T>) -> Result<T> {
    let outer = LEVEL.get();
    if outer >= MAX_DEPTH {
        fail!(
            "recursion deeper than the limit of {MAX_DEPTH} levels, or a value that contains itself"
        );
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
