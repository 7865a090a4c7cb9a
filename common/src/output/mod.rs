//! The output.
