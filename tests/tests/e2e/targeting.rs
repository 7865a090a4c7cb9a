//! Targets, and questions about the fleet.
