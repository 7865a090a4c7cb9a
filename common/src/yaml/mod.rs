//! The yaml.
