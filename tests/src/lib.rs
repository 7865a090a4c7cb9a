//! Brine's process harness, end-to-end tests, benchmark and demo
