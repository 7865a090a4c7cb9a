//! Functions on resources.
