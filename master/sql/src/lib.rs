//! SQL over a snapshot of the index.
