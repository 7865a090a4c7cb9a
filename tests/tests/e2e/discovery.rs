//! Sources, and when they are read.
