//! What the master does by itself: the reactor, and keeping plans up to date.

pub(crate) mod plans;
pub(crate) mod reactor;
