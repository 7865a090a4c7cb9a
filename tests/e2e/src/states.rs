//! States, on real files and with real programs.

mod applications;
mod check;
mod conformance;
mod engine;
mod files;
mod fleets;
mod git;
mod modules;
mod system;
mod templates;
