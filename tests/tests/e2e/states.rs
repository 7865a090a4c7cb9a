//! States, on real files and with real programs.

mod conformance;
mod files;
