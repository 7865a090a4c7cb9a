//! The targeting.
