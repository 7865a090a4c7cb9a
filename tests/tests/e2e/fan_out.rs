//! Masters replicate to their peers.
