//! Reports where a render gives another result than Salt would.
//!
//! An operation calls [`note_difference`], and the interpreter adds the file and line and passes it to
//! [`Host::differs`](crate::Host::differs).

use std::cell::Cell;

thread_local! {
    static PENDING: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// `what` names the operation, and says what Salt does with it.
pub fn note_difference(what: &'static str) {
    PENDING.set(Some(what));
}

pub(crate) fn take_difference() -> Option<&'static str> {
    PENDING.take()
}
