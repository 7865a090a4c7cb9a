//! The history of inventories. It reads no clock, and its only I/O is a sort's temporary files.
//!
//! History stores versions and not changes: an entry names one manifest of one scope. Each master
//! writes entries to its own stream and copies the others', and a [`Cursor`] is a position in every
//! stream. The state at a cursor is, for each scope, the highest version that the cursor covers. An
//! uncovered entry with a higher version gives the changes from that state to it, and any other
//! gives none. So a cursor means the same on every member, in whatever order entries arrived there.
//!
//! ```text
//! writing   draft (own entries), merge (peers') and trim each make an Update, which the caller stores
//! reading   feed moves a cursor over the log; diff compares the chunks of one step, using sort
//! ```

mod cursor;
mod diff;
mod draft;
mod feed;
mod log;
mod merge;
mod sort;
#[cfg(test)]
mod tests;
mod trim;

pub use cursor::{Cursor, MalformedCursor};
pub use diff::{Change, Counts, Diff};
pub use draft::Draft;
pub use feed::{CursorError, Step, TooEarly};
pub use log::{Log, Update};
pub use merge::needs_rest;
pub use sort::Spill;
pub use trim::{Retention, Trim};
