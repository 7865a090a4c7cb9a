//! The mine.
