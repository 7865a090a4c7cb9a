//! States, on real files and with real programs.

mod applications;
mod arguments;
mod check;
mod commands;
mod conformance;
mod engine;
mod files;
mod fleets;
mod functions;
mod git;
mod grains;
mod jinja_options;
mod modules;
mod parallel;
mod system;
mod template_functions;
mod templates;
mod top_files;
