//! States, on real files and with real programs.

mod applications;
mod check;
mod commands;
mod conformance;
mod engine;
mod files;
mod fleets;
mod git;
mod grains;
mod modules;
mod system;
mod template_functions;
mod templates;
