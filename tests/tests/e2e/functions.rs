//! Functions on a minion.
